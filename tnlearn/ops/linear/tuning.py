"""The route and the tiles of a linear layer on a GPU: pure functions, set with bench/tune_linear.py on Hopper GPUs."""

import re
from functools import lru_cache
from typing import NamedTuple

from tnlearn.compiler.backends.triton import GROUP, can_share_pass
from tnlearn.compiler.description import Description
from tnlearn.compiler.functions import FUNCTIONS
from tnlearn.compiler.ir import Node, var, walk
from tnlearn.compiler.loops import is_family, loop_of
from tnlearn.compiler.lower import gradient, lower
from tnlearn.runtime.gpus import Gpu
from tnlearn.runtime.tiles import Tile, cover, fit


class LinearShape(NamedTuple):
    """All that a linear tile depends on. The row count is not here, so a new batch size compiles nothing."""

    gpu: Gpu
    itemsize: int  # of the weight
    x_itemsize: int
    fast: bool
    terms: int  # blocks of weights
    n_in: int
    n_out: int


def route(description: Description, shape: LinearShape, rows: int) -> str | None:
    """The faster Triton route. Fusing saves memory traffic; cuBLAS multiplies faster.

    It is None for families and learned parameters, whose kernels have not run on a GPU yet.
    """
    if not description.is_elementary:
        return None
    uses = len(description.uses)
    if _may_spill(description, shape):
        return "expand"
    # With products, the expand route makes three of them for each use, and a small layer waits for the host.
    is_small = rows * shape.n_in * shape.n_out * uses <= 1 << 30 and shape.n_in * uses <= 3072
    if is_small and not description.is_sum:
        return "fused"
    # A fused program walks all of a row's terms alone, so long rows need many programs; and each tile of
    # outputs computes the terms again.
    widest, longest = {2: (256, 3072), 4: (128, 768), 8: (64, 768)}[shape.itemsize]
    if uses > GROUP:
        widest //= 4
    too_few_programs = uses * shape.n_in > longest and rows < 4096
    return "expand" if shape.n_out > widest or too_few_programs else "fused"


def _may_spill(description: Description, shape: LinearShape) -> bool:
    """Whether the input's gradient, which holds all terms at once, may run out of registers.

    These limits, and that of `shares_pass`, are where offline compiles for sm_90 began to spill.
    """
    return is_heavy(description) or (len(description.terms) > GROUP and shape.n_in > 32)


def is_heavy(description: Description) -> bool:
    """Whether the terms are too many or too costly for registers, at any width."""
    return len(description.uses) > 2 * GROUP or _work(_functions(description)) > 64


def _functions(description: Description) -> tuple[Node, ...]:
    """What a kernel computes and differentiates for each element, outside the loops of families."""
    terms = [loop_of(term).argument if is_family(term) else term for term in description.terms]
    return (*terms, description.prologue.activation)


@lru_cache(maxsize=256)
def _work(terms: tuple[Node, ...]) -> int:
    """The operations in the terms and their gradients. A function counts for several, as it takes more registers."""
    slopes = [gradient(term, var(f"g{k}")) for k, term in enumerate(terms)]
    ops = [node.op for node in walk(lower([*terms, *slopes], "triton")) if node.args]
    spellings = [FUNCTIONS[op].triton if op in FUNCTIONS else "" for op in ops]
    return sum(
        10 if re.match(r"libdevice|tl\.(erf|log)", text) else 4 if "FAST" in text else 1 for text in spellings
    )


def tiles(description: Description, shape: LinearShape) -> tuple[Tile, Tile, Tile]:
    """The tiles of forward, of the input's gradient and of the weight's."""
    if not description.is_sum:
        chosen = _with_products(shape, len(description.slopes), len(description.kept))
    else:
        chosen = forward(shape), grad_input(shape), grad_weight(shape)
    chosen = chosen if description.is_elementary else _with_state(*chosen)
    return _with_rows(shape, *chosen, description.is_elementary) if description.prologue.norm else chosen


def widest_row(description: Description, shape: LinearShape) -> int:
    """The widest rows that a tile may hold whole, to normalise them or to pass them on to another layer.

    Wider ones spilled in offline compiles.
    """
    if is_heavy(description) or len(description.slopes) > GROUP:
        return 0
    is_plain = description.is_sum and description.is_elementary and len(description.terms) <= GROUP
    if shape.itemsize == 8:
        return 16
    return 64 if is_plain and shape.gpu.capability == 90 else 32


def rows_beside(width: int, shape: LinearShape) -> int:
    """How many whole rows of that width a tile holds. At full precision each number takes more registers."""
    return 64 if shape.fast or width <= 32 else 32


def shares_pass(description: Description, shape: LinearShape, tile: Tile) -> bool:
    """Whether the weight-gradient kernel, with `tile`, also writes the input gradient."""
    fits = can_share_pass(description) and shape.n_out <= tile.outs and shape.fast
    return fits and _work(_functions(description)) <= 32


def forward(shape: LinearShape) -> Tile:
    outs = cover(shape.n_out, 128 if shape.fast else 64)
    if shape.itemsize == 8:
        tile = Tile(64, 16, outs, 4, 3)
    elif not shape.fast:
        tile = Tile(64, cover(shape.n_in, 32), outs, 4, 2)
    else:
        cols = cover(shape.n_in, 64 if shape.n_in <= 64 and shape.n_in % 32 and outs <= 32 else 32)
        tile = Tile(128, cols, outs, 4 if max(cols, outs) <= 32 and shape.itemsize == 2 else 8, 3)

    def shared(t: Tile) -> int:
        weights = min(shape.terms, GROUP) * t.outs * t.cols
        loads = t.stages * (t.rows * t.cols * shape.x_itemsize + weights * shape.itemsize)
        return max(loads + (t.rows * t.cols + weights) * _staged(shape), t.rows * t.outs * shape.itemsize)

    return fit(tile, shape.gpu, shared)


def grad_input(shape: LinearShape) -> Tile:
    outs = 64 if shape.gpu.capability == 90 and shape.itemsize < 8 else 32
    crowded = shape.n_out > outs and (shape.terms >= GROUP or shape.gpu.capability != 90)
    cols = {2: 32 if crowded else 64, 4: 32, 8: 16}[shape.itemsize]

    def shared(t: Tile) -> int:
        operands = (t.rows + t.cols) * t.outs
        return operands * (t.stages * shape.itemsize + _staged(shape)) + t.rows * t.cols * 8

    stages = 2 if shape.itemsize == 8 else 3
    return fit(Tile(64, cover(shape.n_in, cols), cover(shape.n_out, outs), 4, stages), shape.gpu, shared)


def grad_weight(shape: LinearShape) -> Tile:
    # A warp takes 16 inputs. Its registers hold one accumulator for each term, and any spill is ruinous.
    roomy = shape.terms < GROUP and (shape.fast or shape.n_in > 32)
    outs = 64 if roomy else 32
    if shape.itemsize == 8:
        outs = 32 if shape.terms < GROUP and shape.n_in > 16 and shape.gpu.capability == 90 else 16
    outs = cover(shape.n_out, outs)
    cols = cover(shape.n_in, 64)
    crowded = (cols, outs) == (32, 64) or shape.gpu.capability > 90
    rows = 32 if shape.itemsize == 2 and not crowded else 16

    def shared(t: Tile) -> int:
        loads = t.stages * t.rows * (t.cols * shape.x_itemsize + t.outs * shape.itemsize)
        operands = (min(shape.terms, GROUP) * t.cols + t.rows) * t.outs + t.rows * (t.cols + t.outs)
        return loads + operands * _staged(shape)

    return fit(Tile(rows, cols, outs, max(cols // 16, outs // 32), 3), shape.gpu, shared)


def _with_products(shape: LinearShape, projections: int, kept: int) -> tuple[Tile, Tile, Tile]:
    """Registers hold every projection, and backward loads the `kept` ones with dy."""

    def narrowed(most: int) -> LinearShape:
        return shape._replace(n_out=min(shape.n_out, most), terms=max(shape.terms, 1))

    def shallow(tile: Tile) -> Tile:
        return tile._replace(stages=1 if kept > 4 else 2 if kept > 2 else tile.stages)

    roomy = shape.fast or shape.gpu.capability == 90
    outs = cover((128 if roomy else 64) // cover(projections, 8, least=2), 64)
    back = narrowed(32 if shape.itemsize < 8 else 16)
    y, dx = forward(narrowed(outs)), grad_input(back)
    if shape.itemsize == 8:  # the stages that a sum of terms has in float64 were not measured with products
        y, dx = y._replace(stages=min(y.stages, 2)), dx._replace(stages=3)
    return y, shallow(dx), shallow(grad_weight(back))


def _with_state(y: Tile, dx: Tile, dw: Tile) -> tuple[Tile, Tile, Tile]:
    """A family's state and the learned parameters take registers beside each x, so a thread gets fewer of those."""
    return (
        y._replace(rows=64, cols=16, warps=4),
        dx._replace(cols=16),
        dw._replace(rows=16, outs=min(dw.outs, 32), warps=dw.cols // 16),
    )


def _with_rows(
    shape: LinearShape, y: Tile, dx: Tile, dw: Tile, is_elementary: bool
) -> tuple[Tile, Tile, Tile]:
    """Each tile is as wide as the input, as that of the weight's gradient is already, and takes fewer outputs."""
    cols = cover(shape.n_in, 64)
    rows = outs = rows_beside(cols, shape)
    return (
        y._replace(rows=rows, cols=cols, outs=min(y.outs, outs), warps=4),
        dx._replace(rows=rows, cols=cols, outs=min(dx.outs, 32)),
        dw._replace(outs=min(dw.outs, outs if is_elementary else 16)),
    )


def _staged(shape: LinearShape) -> int:
    """The bytes of shared memory that one element of a product's operand passes through."""
    return 6 if shape.itemsize == 4 and not shape.fast else shape.itemsize
