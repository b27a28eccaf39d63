"""Which layers have their `weight` read by a module above them, found in its methods' bytecode.

A module that computes `F.linear(x, self.fc.weight)` would break if `fc` became a task-based layer. Bytecode
needs neither an example input nor a source file, and covers the branches that one call would not take.
"""

import dis
import inspect
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import NamedTuple

from torch import nn

_HARMLESS = {"dtype", "device", "is_cuda", "requires_grad", "requires_grad_", "new_zeros", "new_ones"}
_ALL_PARAMETERS = {"parameters", "named_parameters", "get_parameter", "state_dict", "_parameters"}
_SET_UP = re.compile(r"(^|_)(init|initialize|reset)(_|$)")

Path = tuple[str, ...]


class _Load(NamedTuple):
    """A run of attribute loads, such as `self.fc.weight`."""

    path: Path
    of_self: bool
    is_called: bool


class Reads(NamedTuple):
    """The ends of paths to layers whose weight is read, and to modules that hold such layers.

    `holders` are modules whose children may be read, and `owners` those whose `parameters()` are.
    """

    layers: frozenset[Path]
    holders: frozenset[Path]
    owners: frozenset[Path]

    def covers(self, name: str) -> bool:
        """Whether the layer with this name, relative to the reader, is among them."""
        path = tuple(name.split("."))
        return any(path[:end] in self.owners for end in range(1, len(path))) or any(
            path[i:] in self.layers or path[i:-1] in self.holders for i in range(len(path))
        )


@lru_cache(maxsize=256)
def reads_of(kind: type, ignored: tuple[type, ...] = ()) -> Reads:
    """What the methods of a class read, but for those that set weights up and those of the bases `ignored`."""
    methods = [
        (name, list(_paths_of(member)))
        for base in set(kind.__mro__) - {object, nn.Module, *ignored}
        for name, member in vars(base).items()
        if not _SET_UP.search(name)
    ]
    computing = _reached_from_forward(methods)
    layers: set[Path] = set()
    holders: set[Path] = set()
    owners: set[Path] = set()
    for name, paths in methods:
        # Outside a call, `parameters()` is how a layer is frozen or given to an optimizer.
        accessors = {"weight", *_ALL_PARAMETERS} if name in computing else {"weight"}
        named, reads_unnamed = set(), False
        for path, of_self, called in paths:
            at = next((i for i, part in enumerate(path) if part in accessors), None)
            if at is None:
                named.add(path[:-1] if called else path)  # a call of a layer is no read of its weight
            elif not _HARMLESS.intersection(path[at + 1 : at + 2]):
                layers.add(path[:at])
                reads_unnamed |= at == 0 and not of_self
                if path[at] != "weight":
                    owners.add(path[:at])
        if reads_unnamed:  # `layer.weight` or `self.layers[0].weight`: it may be any that the method names
            holders |= named
    return Reads(frozenset(layers | holders) - {()}, frozenset(holders) - {()}, frozenset(owners))


def _reached_from_forward(methods: list[tuple[str, list[_Load]]]) -> set[str]:
    """`forward`, the attributes of `self` that it names, those that these name, and so on."""
    reached: set[str] = set()
    found = {"forward"}
    while found:
        reached |= found
        found = {p[0] for name, paths in methods if name in found for p, of_self, _ in paths if of_self}
        found -= reached
    return reached


def _paths_of(member: object) -> Iterator[_Load]:
    """The attribute paths in a method, and in the global functions that it names."""
    function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    if isinstance(function, FunctionType) and isinstance(function := inspect.unwrap(function), FunctionType):
        yield from _paths(function.__code__)
        for name in function.__code__.co_names:
            if isinstance(helper := function.__globals__.get(name), FunctionType):
                yield from _paths(helper.__code__)


def _paths(code: CodeType) -> Iterator[_Load]:
    path: list[str] = []
    of_self = called = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(instruction.argval)
            # From Python 3.12, the low bit of LOAD_ATTR's argument marks the load of a method.
            marked = sys.version_info >= (3, 12) and bool((instruction.arg or 0) & 1)
            called = instruction.opname == "LOAD_METHOD" or marked
        elif instruction.opname in ("PRECALL", "CALL") and path[-1:] == ["parameters"]:
            continue  # `next(self.fc.parameters()).dtype` is one run
        elif instruction.opname != "EXTENDED_ARG":
            if path:
                yield _Load(tuple(path), of_self, called)
            loaded = instruction.argval  # one instruction may load two variables
            path, of_self = [], (loaded[-1] if isinstance(loaded, tuple) and loaded else loaded) == "self"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _paths(constant)
