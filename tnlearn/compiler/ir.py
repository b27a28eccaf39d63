"""The intermediate representation: frozen nodes, of which equal ones are one object."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tnlearn.locks import COMPILING

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Node:
    """One operation on `args`. Build it with `make`, so that `is`, `==` and `hash` take constant time.

    `op` names a row of the table of functions or of families, or is one of: "const" (`value`), "var" (`name`),
    "learned" (`name`, starting `value`), "at" (what follows an `@`), "project" (weight `name`, or none).
    """

    op: str
    args: tuple[Node, ...]
    value: float
    name: str
    depth: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.op, self.args, self.value, self.name)

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    def with_args(self, args: Iterable[Node]) -> Node:
        """The same operation on other arguments. A leaf stays as it is."""
        return make(self.op, *args, name=self.name) if self.args else self


_NODES: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


def _intern(op: str, args: tuple[Node, ...], value: float, name: str) -> Node:
    key = (op, args, value, name)
    with COMPILING:
        node = _NODES.get(key)
        if node is None:
            node = _NODES[key] = Node(*key, depth=max((arg.depth + 1 for arg in args), default=0))
        return node


def make(op: str, *args: Node, name: str = "") -> Node:
    return _intern(op, args, 0.0, name)


def const(value: float) -> Node:
    return _intern("const", (), float(value) + 0.0, "")  # adding zero turns -0.0 into 0.0


def var(name: str) -> Node:
    return make("var", name=name)


def learned(name: str, start: float) -> Node:
    return _intern("learned", (), float(start) + 0.0, name)


X, ZERO, ONE = var("x"), const(0), const(1)


def walk(roots: Iterable[Node], skip: Container[Node] = ()) -> list[Node]:
    """Each distinct node under `roots` once, arguments first. It does not recurse: gradients are deep."""
    done: dict[Node, None] = {}
    parents: list[Node] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in done and node not in skip:
                if node.args:
                    parents.append(node)
                    pending.append(iter(node.args))
                    break
                done[node] = None
        else:
            pending.pop()
            if parents:
                done[parents.pop()] = None
    return list(done)


def learned_in(roots: Iterable[Node]) -> list[Node]:
    """The learned parameters under `roots`, by name."""
    return sorted((node for node in walk(roots) if node.op == "learned"), key=lambda node: node.name)


def transform(roots: Iterable[Node], visit: Callable[[Node, list[T]], T]) -> list[T]:
    """What `visit(node, results for its arguments)` gives for each root, bottom up."""
    roots = list(roots)
    results: dict[Node, T] = {}
    for node in walk(roots):
        results[node] = visit(node, [results[arg] for arg in node.args])
    return [results[root] for root in roots]


def replaced(roots: Iterable[Node], new: Mapping[Node, Node]) -> list[Node]:
    """`roots` with each node of `new` replaced. Nothing is folded."""
    return transform(roots, lambda node, args: new.get(node) or node.with_args(args))
