"""Which layers have their `weight` read by a module above them, found in its methods' bytecode.

A module that computes `F.linear(x, self.fc.weight)` would break if `fc` became a task-based layer. Bytecode
needs neither an example input nor a source file, and covers the branches that one call would not take.
"""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import NamedTuple

from torch import nn

_HARMLESS = {"dtype", "device", "is_cuda", "requires_grad", "requires_grad_", "new_zeros", "new_ones"}
_SET_UP = re.compile(r"(^|_)(init|initialize|reset)(_|$)")

Path = tuple[str, ...]


class Reads(NamedTuple):
    """`layers` are the ends of paths to layers whose weight is read. So may be the items of `holders`."""

    layers: frozenset[Path]
    holders: frozenset[Path]

    def covers(self, name: str) -> bool:
        """Whether the layer with this name, relative to the reader, is among them."""
        path = tuple(name.split("."))
        return any(path[i:] in self.layers or path[i:-1] in self.holders for i in range(len(path)))


@lru_cache(maxsize=256)
def reads_of(kind: type, ignored: tuple[type, ...] = ()) -> Reads:
    """What the methods of a class read, but for those that set weights up and those of the bases `ignored`."""
    layers: set[Path] = set()
    holders: set[Path] = set()
    for base in set(kind.__mro__) - {object, nn.Module, *ignored}:
        for name, member in vars(base).items():
            if _SET_UP.search(name):
                continue
            handed, unnamed = set(), False
            for path, of_self, called in _paths_of(member):
                if "weight" not in path:
                    handed.add(path[:-1] if called else path)  # a call of a layer is no read of its weight
                    continue
                at = path.index("weight")
                if not _HARMLESS.intersection(path[at + 1 : at + 2]):
                    layers.add(path[:at])
                    unnamed |= not at and not of_self
            if unnamed:  # `layer.weight` or `self.layers[0].weight`: it may be any that the method names
                holders |= handed
    return Reads(frozenset(layers | holders) - {()}, frozenset(holders) - {()})


def _paths_of(member: object) -> Iterator[tuple[Path, bool, bool]]:
    """The attribute paths in a method, and in the global functions that it names."""
    function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    if isinstance(function, FunctionType) and isinstance(function := inspect.unwrap(function), FunctionType):
        yield from _paths(function.__code__)
        for name in function.__code__.co_names:
            if isinstance(helper := function.__globals__.get(name), FunctionType):
                yield from _paths(helper.__code__)


def _paths(code: CodeType) -> Iterator[tuple[Path, bool, bool]]:
    """Each run of attribute loads, with whether it starts at `self` and whether it ends in a call."""
    path: list[str] = []
    of_self = called = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(instruction.argval)
            called = instruction.opname == "LOAD_METHOD" or "NULL|self" in instruction.argrepr
        elif instruction.opname != "EXTENDED_ARG":
            if path:
                yield tuple(path), of_self, called
            loaded = instruction.argval  # one instruction may load two variables
            path, of_self = [], (loaded[-1] if isinstance(loaded, tuple) and loaded else loaded) == "self"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _paths(constant)
