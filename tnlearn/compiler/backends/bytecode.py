"""Terms as postfix programs, and the interpreters for a set of operations.

A search tries too many terms to compile each, so it compiles their operations once and passes terms as data.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tnlearn.compiler.backends.native import Tiling, native_module
from tnlearn.compiler.backends.spell import spell
from tnlearn.compiler.backends.torch import function_body
from tnlearn.compiler.backends.triton import render
from tnlearn.compiler.functions import FUNCTIONS
from tnlearn.compiler.ir import Node, X, const, make, transform, var, walk
from tnlearn.compiler.reading.parser import substitute
from tnlearn.compiler.reading.printer import show

Integers = NDArray[np.integer]
Floats = NDArray[np.float64]

OPERANDS = tuple(map(var, "abcd"))


class Operation(NamedTuple):
    """An instruction. It replaces the top `arity` values of the stack, `OPERANDS`, by `node`."""

    node: Node
    arity: int

    @property
    def operands(self) -> list[str]:
        return [operand.name for operand in OPERANDS[: self.arity]]


class Schedule(NamedTuple):
    """An order in which to fill a table of values: x, the `constants` that are used, then each step's results.

    Attributes:
        steps: an operation's code, and how many rows it fills.
        operands: (most operands, results), the rows that each result is computed from.
        roots: the row of each program's value.
    """

    constants: Floats
    steps: list[tuple[int, int]]
    operands: Integers
    roots: Integers


@dataclass(frozen=True, eq=False)
class Programs:
    """Postfix programs, end to end: program i is `codes[offsets[i]:offsets[i + 1]]`.

    Code 0 pushes x, and codes 1 to n are the n `operations`. Code n + 1 + i pushes `constants[i]`.
    """

    operations: tuple[Operation, ...]
    constants: Floats
    codes: Integers
    offsets: Integers

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def _arities(self) -> Integers:
        return arities(self.operations, len(self.constants))[self.codes]

    @property
    def depth(self) -> int:
        """The most values that any program has on its stack."""
        earlier = np.repeat(np.arange(len(self)), np.diff(self.offsets))
        return int((np.cumsum(1 - self._arities) - earlier).max(initial=1))

    def call_any(self, functions: frozenset[str]) -> NDArray[np.bool_]:
        """Whether each program calls one of `functions`."""
        calls = _codes_that_call(self.operations, functions).take(self.codes, mode="clip")
        return np.logical_or.reduceat(calls, self.offsets[:-1])

    def schedule(self) -> Schedule:
        """All programs together, in steps that each apply one operation to many values."""
        codes, arity, length = self.codes, self._arities, len(self.codes)
        calls, first = np.flatnonzero(arity), len(self.operations) + 1
        # Operand m of an instruction is the last value before it that stood m above its result on the stack.
        places = np.cumsum(1 - arity) * length + np.arange(length)
        ordered, sources = np.sort(places), np.tile(calls - 1, (arity.max(initial=1), 1))
        for slot, row in enumerate(sources[:-1]):  # the last operand stands just before it
            inner = np.flatnonzero(arity[calls] > slot + 1)
            row[inner] = ordered[np.searchsorted(ordered, places[calls[inner]] + slot * length) - 1] % length

        levels, level = np.zeros(length, dtype=np.int16), 0
        while level <= levels.max():  # each pass settles one more level
            levels[calls] = 1 + levels.take(sources).max(0)
            level += 1
        keys = levels[calls].astype(np.int64) * first + codes[calls]
        order, counts = np.sort(keys << 32 | np.arange(len(keys))) & 0xFFFFFFFF, np.bincount(keys)
        steps = [(key % first, count) for key, count in enumerate(counts.tolist()) if count]

        used = np.bincount(codes, minlength=first + len(self.constants))[first:] > 0
        rows = np.concatenate([np.zeros(first, dtype=np.int64), used.cumsum()])[codes]
        rows[calls[order]] = 1 + used.sum() + np.arange(len(calls))
        return Schedule(self.constants[used], steps, rows[sources[:, order]], rows[self.offsets[1:] - 1])

    def take(self, indices: Integers) -> Programs:
        starts, lengths = self.offsets[indices], np.diff(self.offsets)[indices]
        offsets = np.concatenate([[0], lengths.cumsum()])
        places = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Programs(self.operations, self.constants, self.codes[places], offsets)

    def bind(self, values: Floats, owners: Integers) -> Programs:
        """Program i takes row `owners[i]` of `values` in place of the first constants, which `encode` keeps free."""
        first, width = len(self.operations) + 1, values.shape[1]
        moves = np.repeat(len(self.constants) + width * owners, np.diff(self.offsets))
        codes = self.codes + moves * ((first <= self.codes) & (self.codes < first + width))
        constants = np.concatenate([self.constants, values.ravel()])
        return Programs(self.operations, constants, codes, self.offsets)

    def recoded(self, operations: tuple[Operation, ...]) -> Programs:
        """The same programs for an interpreter of `operations`, which include theirs."""
        places = {operation: code for code, operation in enumerate(operations, 1)}
        constants = np.arange(len(self.constants)) + len(operations) + 1
        codes = np.concatenate([[0, *map(places.__getitem__, self.operations)], constants])
        return Programs(operations, self.constants, codes[self.codes], self.offsets)

    def decode(self, index: int) -> Node:
        """Program `index` as IR."""
        stack: list[Node] = []
        for code in self.codes[self.offsets[index] : self.offsets[index + 1]].tolist():
            if 0 < code <= len(self.operations):
                node, arity = operation = self.operations[code - 1]
                stack[-arity:] = [substitute(node, dict(zip(operation.operands, stack[-arity:])))]
            else:
                stack.append(const(self.constants[code - len(self.operations) - 1]) if code else X)
        return stack[0]


def arities(operations: Sequence[Operation], constants: int) -> Integers:
    """How many values each code takes from the stack."""
    own = [operation.arity for operation in operations]
    return np.concatenate([[0, *own], np.zeros(constants, dtype=int)])


@lru_cache(maxsize=64)
def _codes_that_call(operations: tuple[Operation, ...], functions: frozenset[str]) -> NDArray[np.bool_]:
    """For x, each operation, and then any constant."""
    calls = (any(node.op in functions for node in walk([operation.node])) for operation in operations)
    return np.array([False, *calls, False])


def _instruction(node: Node) -> tuple[Operation, list[Node]]:
    """The operation at the top of `node`, with its settings and whole exponent built in, and its operands."""
    fixed = FUNCTIONS[node.op].settings
    if node.op == "pow":
        fixed = (False, node.args[1].is_const and node.args[1].value.is_integer())
    names = iter(OPERANDS)
    top = make(node.op, *(arg if setting else next(names) for arg, setting in zip(node.args, fixed)))
    operands = list(node.args) if node.op == "add" else [a for a, held in zip(node.args, fixed) if not held]
    return Operation(top, fixed.count(False)), operands


_USUAL_NODES = (
    *(make(op, X, X) for op in ("add", "mul", "div")),
    *(make(op, X) for op in ("neg", "abs", "sqrt", "exp", "log", "sin", "cos", "tanh")),
    *(make("pow", X, const(power)) for power in range(2, 13)),
)
_USUAL = tuple(_instruction(node)[0] for node in _USUAL_NODES)
"""Every interpreter that `encode` asks for has these, so that most searches share one compiled kernel."""

_A, _B = OPERANDS[:2]
COMMON = (*_USUAL, Operation(make("relu", _A), 1), Operation(make("add", _A, make("neg", _B)), 2))
"""Those, and what else a genetic search is most often given."""


def encode(terms: Sequence[Node], parameters: Sequence[Node] = ()) -> Programs:
    """A program for each term. The variables `parameters` are the first constants, for the caller to set."""
    nodes = walk(terms)
    instructions = {node: _instruction(node) for node in nodes if node.args}
    operations = tuple(dict.fromkeys([*_USUAL, *(operation for operation, _ in instructions.values())]))
    constants = [*parameters, *(node for node in nodes if node.is_const)]
    codes = {item: code for code, item in enumerate((X, *operations, *constants))}

    def visit(node: Node, args: list[list[int]]) -> list[int]:
        if not args:
            return [codes[node]]
        operation, operands = instructions[node]
        parts = [args[node.args.index(operand)] for operand in operands]
        if node.op == "add":
            return parts[0] + [code for part in parts[1:] for code in (*part, codes[operation])]
        return [*(code for part in parts for code in part), codes[operation]]

    programs = transform(terms, visit)
    flat = np.array([code for program in programs for code in program], dtype=np.int32)
    values = np.array([node.value for node in constants], dtype=np.float64)
    return Programs(operations, values, flat, np.cumsum([0, *map(len, programs)]))


def triton_interpreter(operations: Sequence[Operation], depth: int) -> str:
    """A module with the kernel `row_sums`, for programs that need a stack of at most `depth`."""
    bodies = [(op, show(op.node), spell([op.node], "triton", like="a")[0]) for op in operations]
    depth = max(depth, *(operation.arity for operation in operations))
    title = "A Triton kernel that interprets postfix programs."
    return render(["population"], title, operations=bodies, depth=depth)


def native_interpreter(operations: Sequence[Operation], tiling: Tiling) -> str:
    """A native module with the entry `row_sums`."""
    bodies = [(op, show(op.node), spell([op.node], "native")[0]) for op in operations]
    title = "A native interpreter of postfix programs."
    return native_module("population", title, tiling, operations=bodies)


def torch_interpreter(operations: Sequence[Operation]) -> str:
    """A module with a function `operation_<code>(x, *operands)` for each operation."""
    lines = [
        '"""The operations of postfix programs, in torch."""',
        "",
        "import torch",
        "import torch.nn.functional as F",
    ]
    for code, operation in enumerate(operations, 1):
        lines += ["", "", f"def operation_{code}(x, {', '.join(operation.operands)}):"]
        lines += function_body(spell([operation.node], "torch", like="a")[0])
    return "\n".join(lines) + "\n"
