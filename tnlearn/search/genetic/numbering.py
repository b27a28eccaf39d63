"""A hash table on arrays, which numbers thousands of keys in a call where a dict takes them one by one."""

import numpy as np

from tnlearn.compiler.backends.bytecode import Integers


class Numbering:
    """Numbers the distinct rows of `width` integers from 0, as they come. It keeps only their 64-bit hashes."""

    def __init__(self, width: int) -> None:
        self.mixing = np.random.default_rng(0).integers(2**63, size=width) * 2 + 1
        self.hashes = self.numbers = np.zeros(0, dtype=np.int64)  # a free slot has the hash 0
        self.count = 0

    def __call__(self, rows: Integers) -> tuple[Integers, Integers]:
        """The number of each row, and for each new number the index of a row that has it."""
        if 2 * (self.count + len(rows)) > len(self.hashes):
            held, size = np.flatnonzero(self.hashes != 0), 4 << (self.count + len(rows)).bit_length()
            hashes, numbers = self.hashes[held], self.numbers[held]
            self.hashes, self.numbers = np.zeros(size, dtype=np.int64), np.full(size, -1, dtype=np.int32)
            self.numbers[self._slots(hashes)] = numbers
        slots = self._slots(np.einsum("ij,j", rows, self.mixing) | 1)
        new = np.flatnonzero(self.numbers[slots] < 0)
        self.numbers[slots[new]] = new  # of equal rows, one is left
        new = new[self.numbers[slots[new]] == new]
        self.numbers[slots[new]] = self.count + np.arange(len(new))
        self.count += len(new)
        return self.numbers[slots], new

    def _slots(self, hashes: Integers) -> Integers:
        """Where each hash is, or has now been put. Its top bits name a first slot, and the rest a stride."""
        last = len(self.hashes) - 1
        slots = tried = (hashes >> 64 - last.bit_length()) & last
        waiting = np.arange(len(hashes))
        while len(waiting):
            held = self.hashes[tried]
            self.hashes[tried] = held + (held == 0) * hashes
            lost = np.flatnonzero(self.hashes[tried] != hashes)
            waiting, hashes = waiting[lost], hashes[lost]
            slots[waiting] = tried = (tried[lost] + hashes) & last
        return slots
