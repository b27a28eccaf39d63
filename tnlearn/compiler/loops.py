"""From a family's node to the loop that gives its members and their slopes, in IR that any backend can print."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from tnlearn.compiler.families import FAMILIES
from tnlearn.compiler.ir import ONE, ZERO, Node, const, make, transform, var, walk
from tnlearn.compiler.lower import gradient
from tnlearn.compiler.reading.parser import call, rule, substitute

U, STEP, FIRST = var("u"), var("m"), var("first")


class Loop(NamedTuple):
    """A family, as formulas in `U`, in the number of the step, `STEP`, in `state`, and in `own`.

    Attributes:
        argument: what `U` is, as a function of x.
        steps: how many times the loop runs.
        members: what each step gives.
        slopes: for each of those, its derivative in `U`, and then in each of `own`.
        own: the variables c0, c1, ... for what the family learns: each has a value for every step and feature.
        state: the variables that a step hands to the next, each with its start and what it becomes.
        first: for a spline, the first member that is not 0, as a function of x. It is a whole number from
            -len(pieces) to `steps`. `members` then picks from `pieces` by the variable `FIRST`.
        pieces: the values of that member and of those after it. Some may lie past either end of the family.
        position: where x lies among a spline's intervals, as a `clamp`. `U` is its fraction.
    """

    argument: Node
    steps: int
    members: tuple[Node, ...]
    slopes: tuple[tuple[Node, ...], ...]
    own: tuple[Node, ...]
    state: dict[Node, tuple[Node, Node]]
    first: Node | None = None
    pieces: tuple[Node, ...] = ()
    position: Node = ZERO

    @property
    def size(self) -> int:
        return self.steps * len(self.members)

    def state_of(self, roots: Iterable[Node]) -> dict[Node, tuple[Node, Node]]:
        """The part of `state` that `roots` depend on."""
        needed = set(walk(roots))
        for _ in self.state:
            needed.update(walk(after for name, (_, after) in self.state.items() if name in needed))
        return {name: values for name, values in self.state.items() if name in needed}


def is_family(node: Node) -> bool:
    return node.op in FAMILIES


def size_of(term: Node) -> int:
    """How many blocks of weights a term has."""
    return loop_of(term).size if is_family(term) else 1


def learnable_starts(term: Node) -> dict[str, tuple[float, ...]]:
    """The parameters that a term learns as a family, each with its starting value for every step."""
    if not is_family(term) or not loop_of(term).own:
        return {}
    settings = _settings(term)
    steps = [{**settings, "m": const(m)} for m in range(loop_of(term).steps)]
    starts = FAMILIES[term.op].learnable.items()
    return {name: tuple(substitute(rule(text), step).value for step in steps) for name, text in starts}


@lru_cache(maxsize=1024)
def loop_of(family: Node, recurrent: bool = True) -> Loop:
    """Without `recurrent`, the steps are independent where the row allows it, so that all can run at once."""
    row, settings = FAMILIES[family.op], _settings(family)
    steps = int(substitute(rule(row.steps), settings).value)
    if row.pieces:
        pieces = row.pieces({name: node.value for name, node in settings.items()})
        position = substitute(rule(row.position), {**settings, "u": family.args[0]})
        return _piecewise(position, steps, [rule(piece) for piece in pieces])
    learns = bool(settings.get("learn", ZERO).value)
    if row.members and (learns or not recurrent or not row.recurrence):
        own = tuple(var(f"c{i}") for i in range(len(row.learnable))) if learns else ()
        values = own or [substitute(rule(text), settings) for text in row.learnable.values()]
        members = _formulas(row.members, {**settings, **dict(zip(row.learnable, values))})
        slopes = tuple(tuple(gradient(member, ONE, of) for of in (U, *own)) for member in members)
        return Loop(family.args[0], steps, members, slopes, own, {})
    return _recurrence(family, steps)


def _recurrence(family: Node, steps: int) -> Loop:
    row, settings = FAMILIES[family.op], _settings(family)
    state: dict[Node, tuple[Node, Node]] = {}
    for name, text in row.state.items():
        start, after = _formulas(text, settings)
        state[var(name)] = start, after
    members, rates = _formulas(row.recurrence, settings), {name: var(f"d_{name.name}") for name in state}
    if row.slopes:
        derivatives = _formulas(row.slopes, settings)
    else:  # the state carries its own derivatives
        derivatives = tuple(_derivative(member, rates) for member in members)
        for variable, (start, after) in list(state.items()):
            state[rates[variable]] = _derivative(start, {}), _derivative(after, rates)
    return Loop(family.args[0], steps, members, tuple((slope,) for slope in derivatives), (), state)


def hoisted(loop: Loop) -> Loop:
    """`loop` with all that no step changes moved into its state, whose starts are then functions of x.

    Its steps no longer read `U` or `FIRST`.
    """
    changing, state = {STEP, *loop.own, *loop.state}, dict(loop.state)
    names: dict[Node, Node] = {}

    def held(node: Node) -> Node:
        if node.is_const or node in changing:
            return node
        name = names.setdefault(node, var(f"held{len(names)}"))
        state[name] = node, name
        return name

    def visit(node: Node, args: list[Node]) -> Node:
        if changing.isdisjoint(args):
            return node
        changing.add(moved := make(node.op, *map(held, args)))
        return moved

    def steps(roots: Iterable[Node]) -> tuple[Node, ...]:
        return tuple(map(held, transform(roots, visit)))

    members, slopes = steps(loop.members), tuple(map(steps, loop.slopes))
    for name, (start, after) in loop.state.items():
        state[name] = start, steps([after])[0]
    scope = {U.name: loop.argument, FIRST.name: loop.first or ZERO}
    state = {name: (substitute(start, scope), after) for name, (start, after) in state.items()}
    return loop._replace(members=members, slopes=slopes, state=state)


def _settings(family: Node) -> dict[str, Node]:
    return dict(zip(FAMILIES[family.op].parameters[1:], family.args[1:]))


def _formulas(texts: str, scope: dict[str, Node]) -> tuple[Node, ...]:
    return tuple(substitute(rule(text), scope) for text in texts.split(";"))


def _derivative(node: Node, rates: dict[Node, Node]) -> Node:
    """The derivative of `node` in `U`, where each variable of `rates` has the derivative that is given there."""
    parts = (gradient(node, rate, of) for of, rate in {U: ONE, **rates}.items())
    first, *rest = [part for part in parts if part is not ZERO] or [ZERO]
    return call("add", first, *rest) if rest else first


def _piecewise(position: Node, steps: int, pieces: Sequence[Node]) -> Loop:
    before = len(pieces) - 1
    position = make("clamp", position, const(-1), const(steps + before))  # an infinite u gives zeros too
    interval = make("floor", position)
    first = make("where", make("ne", position, position), ZERO, make("add", interval, const(-before)))

    def picked(values: Iterable[Node]) -> Node:
        node, place = ZERO, make("add", STEP, make("neg", FIRST))
        for index, value in reversed(list(enumerate(values))):
            node = make("where", make("eq", place, const(index)), value, node)
        return node

    slope = picked(gradient(piece, ONE, U) for piece in pieces)
    fraction = make("add", position, make("neg", interval))
    return Loop(fraction, steps, (picked(pieces),), ((slope,),), (), {}, first, tuple(pieces), position)
