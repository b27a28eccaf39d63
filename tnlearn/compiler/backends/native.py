"""The native emitter: Python on SIMD vectors, for Numba to compile.

Only the terms depend on the expression. The products, the normalisation and the loops over layers and rows
are one text for every network, which calls each layer's terms through their address.
"""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

from tnlearn.compiler.backends.spell import spell
from tnlearn.compiler.backends.templates import called_by, docstring, fill, listed
from tnlearn.compiler.description import Description
from tnlearn.compiler.ir import ZERO, Node, make, var
from tnlearn.compiler.loops import Loop, U, hoisted, is_family, loop_of
from tnlearn.compiler.lower import gradient, missing
from tnlearn.compiler.reading.parser import substitute
from tnlearn.compiler.reading.printer import show


class Tiling(NamedTuple):
    """The type of the numbers, and the bytes in one of the processor's vector registers."""

    itemsize: int
    register: int

    @property
    def dtype(self) -> str:
        return f"float{8 * self.itemsize}"

    @property
    def lanes(self) -> int:
        return self.register // self.itemsize

    @property
    def wide(self) -> int:
        return 2 * self.lanes

    @property
    def rows(self) -> int:
        return 512 // self.itemsize

    @property
    def pitch(self) -> int:
        return self.rows + 64 // self.itemsize


_AVX2 = Tiling(4, 32)


def source(description: Description, tiling: Tiling = _AVX2) -> str:
    """The modules that a linear layer runs, one after another: its terms, then those that serve every expression."""
    if lacking := missing(description.terms, "native"):
        return (
            docstring(f"No kernels: the native route has no {', '.join(lacking)}. See .torch_source.") + "\n"
        )
    texts = [terms_source(description, tiling)]
    texts += [] if description.is_sum else [formula_source(description, tiling)]
    shared = ["forward", "passes", "backward", *["splines"] * any(live_pieces(description))]
    return "\n\n".join([*texts, *(shared_source(name, tiling) for name in shared)])


def live_pieces(description: Description) -> list[int]:
    """For each term, how many pieces the spline kernels take of it, which is a multiple of four; or 0.

    Those kernels skip the members that are 0, but spend about three times as long on each of the others. So a
    short spline is multiplied whole, like any other term.
    """
    counts = [len(loop_of(term).pieces) if is_family(term) else 0 for term in description.terms]
    counts = [-(-count // 4) * 4 for count in counts]
    return [
        count if description.is_sum and size > 3 * count else 0
        for count, size in zip(counts, description.sizes)
    ]


def slots_of(description: Description) -> list[int]:
    """Where each term starts in the tile of terms, and then where they end.

    A term with `live_pieces` has its first live member and those there. Any other has one slot for each value.
    """
    pairs = zip(live_pieces(description), description.sizes)
    return [0, *accumulate(1 + pieces if pieces else size for pieces, size in pairs)]


@lru_cache(maxsize=1024)
def terms_source(
    description: Description, tiling: Tiling, dense: bool = False, gradients: bool = True
) -> str:
    """A module with `expand`, which gives the terms of a tile; and if `gradients` are wanted, with `contract`.

    If it is `dense`, every spline has a slot for each member.
    """
    title = f"Native kernels for the terms {listed(description.terms)}."
    return native_module(
        "terms",
        title,
        tiling,
        declared=[node.name for node in description.declared],
        learns=bool(description.learned),
        forward=_Printer(description, dense, backward=False).terms(),
        backward=_Printer(description, dense, backward=True).terms() if gradients else None,
    )


@lru_cache(maxsize=256)
def formula_source(description: Description, tiling: Tiling) -> str:
    """A module with `combine` and `separate`: a layer's output from its projections, and their gradients."""
    slopes = enumerate(description.slopes)
    return native_module(
        "formula",
        "Native kernels for a formula of projections.",
        tiling,
        projections=range(len(description.slopes)),
        kept=description.kept,
        forward=_statements([("store(out + at, x + ({}))", description.formula)]),
        backward=_statements(
            [(f"store(projections + ({p} * size + at), {{}})", slope) for p, slope in slopes]
        ),
    )


@lru_cache(maxsize=64)
def loss_source(formula: Node, softmax: bool, tiling: Tiling) -> str:
    """A module with `loss`. `formula` is the loss of the output x, given its target y and its `level`.

    It may also read n, the number of outputs. With `softmax`, x is the logarithm of the outputs' softmax.
    """
    statements = _statements([("value = {}", formula), ("slope = {}", gradient(formula, var("g")))])
    return native_module(
        "loss", "The native kernel of a loss.", tiling, statements=statements, softmax=softmax
    )


@cache
def shared_source(name: str, tiling: Tiling) -> str:
    """The module of the template `name`, which serves every expression."""
    return native_module(name, f"Native kernels for any expression: {name}.", tiling)


def native_module(name: str, title: str, tiling: Tiling, **context: object) -> str:
    """The template `name`, after the header and the helpers that it calls."""
    header, moves, body = (
        fill(f"native/{part}", tiling=tiling, **context) for part in ("header", "moves", name)
    )
    parts = [header, called_by(body, moves), body]
    return f"{docstring(title)}\n\n" + "\n\n".join(part for part in parts if part.strip())


class _Term(NamedTuple):
    """The statements of one term. A family with `steps` has a loop, and statements inside and after it."""

    text: str
    before: list[str]
    inside: list[str]
    after: list[str]
    slot: int
    steps: int = 0
    members: int = 0
    own: Sequence[int] = ()  # the first row in `inner` of each parameter that the family learns


class _Printer:
    """The statements of `expand`, or with `backward` those of `contract`, for one vector of x."""

    def __init__(self, description: Description, dense: bool, backward: bool) -> None:
        self.description, self.backward = description, backward
        self.pieces = [0] * len(description.terms) if dense else live_pieces(description)
        self.slots = description.offsets if dense else slots_of(description)
        self.has_slope = False

    def terms(self) -> list[_Term]:
        return [self._term(k, node) for k, node in enumerate(self.description.terms)]

    def _term(self, k: int, node: Node) -> _Term:
        term = _Term(show(node), [], [], [], self.slots[k])
        if not is_family(node):
            return term._replace(before=self._values([node], term.slot))
        loop = loop_of(node)
        if loop.first is None or not self.pieces[k]:
            return self._loop(k, term, hoisted(loop))
        if not self.backward:
            pieces = [substitute(piece, {U.name: loop.argument}) for piece in loop.pieces]
            pieces += [ZERO] * (self.pieces[k] - len(pieces))
            return term._replace(before=self._values([loop.first, *pieces], term.slot))
        grads = [var(f"g{j}") for j in range(len(loop.pieces))]
        du = _sum(gradient(piece, g, U) for piece, g in zip(loop.pieces, grads))
        lines = [f"{g.name} = load({_place(term.slot + 1 + j)}, WIDE)" for j, g in enumerate(grads)]
        lines += _statements([("du = {}", substitute(du, {U.name: loop.argument}))])
        return term._replace(before=lines + _statements(self._slopes(loop.argument, var("du"))))

    def _values(self, nodes: Sequence[Node], slot: int) -> list[str]:
        stores = [(f"store({_place(slot + j)}, {{}})", node) for j, node in enumerate(nodes)]
        if not self.backward:
            return _statements(stores)
        return [f"g = load({_place(slot)}, WIDE)", *_statements(stores + self._slopes(nodes[0], var("g")))]

    def _slopes(self, node: Node, g: Node) -> list[tuple[str, Node]]:
        """Add what flows from `g`, the gradient of `node`, to x and to the declared parameters."""
        found = [("slope += {}" if self.has_slope else "slope = {}", gradient(node, g))]
        self.has_slope = True
        for a in self.description.declared:
            if (part := gradient(node, g, a)) is not ZERO:
                found.append((f"d_{a.name} += where(inside, {{}}, 0.0)", part))
        return found

    def _loop(self, k: int, term: _Term, loop: Loop) -> _Term:
        rows = [self.description.learned_rows[i] for i in self.description.learned_by(k)]
        before: list[tuple[str, Node]] = []
        inside = [(f"store({_place(j, 'member')}, {{}})", member) for j, member in enumerate(loop.members)]
        loads, after = [], []
        if self.backward:
            grads = [var(f"g{j}") for j in range(len(loop.members))]
            loads = [f"{g.name} = load({_place(j, 'member')}, WIDE)" for j, g in enumerate(grads)]
            du, *own = (_sum(map(make, ["mul"] * len(grads), grads, slopes)) for slopes in zip(*loop.slopes))
            before.append(("du = {}", ZERO))
            inside.append(("du += {}", du))
            for row, part in zip(rows, own):
                inside.append(
                    (f"d_inner[({row} + step) * width + f] += total(where(inside, {{}}, 0.0))", part)
                )
            after = _statements(self._slopes(loop.argument, var("du")))
        state = loop.state_of(node for _, node in inside)
        before += [(f"{name.name} = {{}}", start) for name, (start, _) in state.items()]
        changing = [name.name for name, (_, following) in state.items() if following is not name]
        inside += [(f"next_{name} = {{}}", state[var(name)][1]) for name in changing]
        steps = [*loads, *_statements(inside), *(f"{name} = next_{name}" for name in changing)]
        return _Term(
            term.text, _statements(before), steps, after, term.slot, loop.steps, len(loop.members), rows
        )


def _place(slot: int, first: str = "term") -> str:
    return f"{first} + {slot} * slot" if slot else first


def _sum(parts: Iterable[Node]) -> Node:
    first, *rest = parts
    return make("add", first, *rest) if rest else first


def _statements(uses: Sequence[tuple[str, Node]]) -> list[str]:
    """Each statement, with its node's value in the hole. LLVM finds what separate calls have in common."""
    codes = spell([node for _, node in uses], "native")
    return [line for (form, _), code in zip(uses, codes) for line in (*code.setup, form.format(code.value))]
