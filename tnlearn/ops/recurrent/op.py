"""One recurrent layer over a whole sequence, in one or both directions, or over one step, on each of its routes."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.compiler.cells import CELLS, MODES, Cell
from tnlearn.errors import BackendError
from tnlearn.ops.expand import torch_expand
from tnlearn.ops.linear.op import LINEAR, LinearPasses, linear
from tnlearn.ops.op import Call, Grads, Op, Traits, match_parameters, needs_plain_torch
from tnlearn.ops.recurrent import tuning
from tnlearn.ops.recurrent.fused_route import FusedRecurrence
from tnlearn.ops.recurrent.steps import Scan, SteppedRecurrence
from tnlearn.ops.recurrent.unrolled import unrolled
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.native.tuning import expansion_wins
from tnlearn.runtime.router import allows_torch, choose, forced_route, is_fast

_LARGE_STEP = 1 << 17  # gate values; past this, passes over all steps leave the cache of a CPU


class RecurrentPlan(NamedTuple):
    route: str
    scan: Scan
    recurrence: FusedRecurrence | SteppedRecurrence
    inputs: LinearPasses  # the input's projection
    states: LinearPasses  # one direction's projection of the state, for the gradient of its weight
    shapes: Sequence[tuple[int, ...]]  # of the outputs
    kept: tuple[int, ...] | None


def _shapes(call: Call, x: torch.Size, columns: int, packed: bool) -> tuple[list[Any], Any]:
    """The shapes of the outputs; and, if backward may run, the shape of the states that it keeps."""
    mode, directions, batch, keep = call.options
    cell, width, is_step = CELLS[mode], columns // call.basis.size, len(x) == 2 and not packed
    finals = [(batch, width) if is_step else (directions, batch, width)] * (1 + cell.has_memory)
    kept = (directions, len(cell.updates), *x[:-1], width) if keep else None
    return finals if is_step else [(*x[:-1], directions * width), *finals], kept


@lru_cache(maxsize=1024)
def plan_for(
    call: Call, device: torch.device, x: torch.Size, packed_steps: int, columns: int, *types: Any
) -> RecurrentPlan:
    """`columns` is the width of the recurrent weight. `types` are its itemsize, that of x, and `is_fast`."""
    basis, (mode, directions, batch, _), (itemsize, x_itemsize, fast) = call.basis, call.options, types
    cell, width, rows, gpu = CELLS[mode], columns // basis.size, x[:-1], basis.gpu(device)
    steps = packed_steps or rows.numel() // batch
    scan = Scan(basis, fast, cell, directions, width, steps, batch, rows.numel())
    shape = tuning.RecurrentShape(gpu, itemsize, fast, basis.size, cell.gates, width, directions, batch)
    route = _choose(call, device, shape)
    recurrence: FusedRecurrence | SteppedRecurrence = SteppedRecurrence(scan, route)
    if route == "fused":
        if (tile := tuning.tile(shape)) is None:
            raise BackendError(f"the 'fused' route cannot run: {width} hidden units do not fit on this GPU")
        recurrence = FusedRecurrence(scan, tile, gpu.processors)

    def projection(n_in: int, n_out: int, x_itemsize: int) -> LinearPasses:
        x, weight = torch.Size([*rows, n_in]), torch.Size([n_out, basis.size * n_in])
        return LINEAR.passes(Call(basis, call.route), Traits(device, x, weight, itemsize, x_itemsize, fast))[
            0
        ]

    of_input = projection(x[-1], directions * cell.gates * width, x_itemsize)
    of_state = projection(width, cell.gates * width, max(itemsize, 4))
    return RecurrentPlan(
        route, scan, recurrence, of_input, of_state, *_shapes(call, x, columns, packed_steps > 0)
    )


def _choose(call: Call, device: torch.device, shape: tuning.RecurrentShape) -> str:
    """A family has no whole-sequence kernel, and its expansion in Triton has not run on a GPU yet."""
    basis, dtype = call.basis, {4: torch.float32, 8: torch.float64}.get(shape.itemsize, torch.bfloat16)
    route = choose(
        call.route,
        device,
        basis.nodes,
        triton=lambda: tuning.route(shape) if basis.is_elementary else None,
        native=lambda: "native" if expansion_wins(basis.description, False, dtype) else None,
    )
    return "expand" if route == "fused" and not basis.is_elementary else route


def _kept(shape: tuple[int, ...], weight: Tensor) -> Tensor:
    return weight.new_empty(shape, dtype=torch.float64 if weight.dtype == torch.float64 else torch.float32)


def _plain_linear(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(torch_expand(basis, x, weight.dtype), weight, bias)


class Recurrent(Op):
    """Its tensors are x, sizes, h, c, w_ih, w_hh, b_ih and b_hh, as in `unrolled`, with the directions joined.

    Its options are the cell, the directions, the batch, and whether backward may run. If it may, the outputs
    are followed by the gates and states of every step.
    """

    takes_none = True

    def hidden(self, call: Call) -> int:
        return 2 * call.options[3]

    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        (x, sizes, h, c, *parameters), (mode, directions, _, _) = tensors, call.options
        parts = [[None] * directions if tensor is None else tensor.chunk(directions) for tensor in parameters]
        starts, plain = [state for state in (h, c) if state is not None], partial(_plain_linear, call.basis)
        return unrolled(CELLS[mode], plain, x, sizes, starts, list(zip(*parts)))

    def empty_outputs(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        x, sizes, _, _, w_ih, w_hh, _, _ = tensors
        shapes, kept = _shapes(call, x.shape, w_hh.shape[1], sizes is not None)
        hidden = [] if kept is None else [w_ih.new_empty((*x.shape[:-1], w_ih.shape[0])), _kept(kept, w_hh)]
        return [*map(w_hh.new_empty, shapes), *hidden]

    def plan(self, call: Call, *tensors: Any) -> RecurrentPlan:
        x, sizes, _, _, _, w_hh, _, _ = tensors
        types = (w_hh.itemsize, x.itemsize, is_fast(w_hh.dtype))
        return plan_for(call, x.device, x.shape, 0 if sizes is None else len(sizes), w_hh.shape[1], *types)

    def forward(self, plan: RecurrentPlan, *tensors: Any) -> Sequence[Tensor]:
        x, sizes, h, c, w_ih, w_hh, b_ih, b_hh = tensors
        gates, outputs = plan.inputs.forward(x, w_ih, b_ih), list(map(w_hh.new_empty, plan.shapes))
        kept = None if plan.kept is None else _kept(plan.kept, w_hh)
        finals = outputs[-1 - plan.scan.cell.has_memory :]
        plan.recurrence.forward(sizes, gates, w_hh, b_hh, (h, c), outputs[0], finals, kept)
        return outputs if kept is None else [*outputs, gates, kept]

    def backward(
        self, plan: RecurrentPlan, needs: Sequence[bool], grads: Sequence[Any], *saved: Any
    ) -> Grads:
        x, sizes, h, c, w_ih, w_hh, _, _, gates, kept = saved
        need_x, _, need_h, need_c, need_w_ih, need_w_hh, need_b_ih, need_b_hh = needs
        scan, (dy, *dfinals) = plan.scan, grads
        if dy is None:
            dy = gates.new_zeros(plan.shapes[0])
        if len(dfinals) == scan.cell.has_memory:  # one step, whose h is its output
            dfinals.insert(0, None)
        dstarts = (h.new_empty(h.shape) if need_h else None, c.new_empty(c.shape) if need_c else None)
        dp, dq = gates.new_empty(gates.shape), None
        if scan.directions > 1 or scan.cell.splits_last:
            dq = dp.new_empty((scan.directions, *x.shape[:-1], scan.cell.gates * scan.width))
        plan.recurrence.backward(sizes, gates, w_hh, kept, dy, dfinals, dp, dq, *dstarts)
        dx = dw_ih = db_ih = dw_hh = db_hh = None
        if need_x or need_w_ih or need_b_ih:
            dx, dw_ih, db_ih = plan.inputs.backward((need_x, need_w_ih, need_b_ih), dp, x, w_ih)
        if need_w_hh or need_b_hh:
            weights = enumerate(w_hh.chunk(2) if scan.directions > 1 else [w_hh])
            wanted, back = (False, need_w_hh, need_b_hh), plan.states.backward
            each = [back(wanted, dp if dq is None else dq[d], kept[d, 0], w) for d, w in weights]
            _, dw_hh, db_hh = joined(each)
        return dx, None, *dstarts, dw_ih, dw_hh, db_ih, db_hh


_RECURRENT = Recurrent("recurrent", inputs=8)


def joined(groups: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """One group of tensors or Nones, from those of each direction or layer."""
    if len(groups) == 1:
        return groups[0]
    return [None if same[0] is None else torch.cat(same) for same in zip(*groups)]


def recurrent(
    basis: Basis, mode: str, x: Tensor, sizes: Tensor | None, starts: Sequence[Tensor], weights: Any
) -> Sequence[Tensor]:
    """What `unrolled` returns, for a sum of fixed terms, on the route that suits it. Shapes are not checked."""
    index, forced, is_step = MODES.index(mode), forced_route(), sizes is None and x.dim() == 2
    project = _plain_linear if basis.is_elementary else linear  # only families repay the choice of a route
    loop = partial(unrolled, CELLS[index], partial(project, basis), x, sizes, starts)
    on_cpu = x.is_cpu and allows_torch(forced)
    is_short = on_cpu and (is_step or (x if sizes is None else sizes).shape[0] < _few_steps(CELLS[index]))
    if (
        is_short and basis.is_elementary and x.dtype is weights[0][0].dtype
    ):  # F.linear follows autocast, and checks the rest
        return loop(weights)
    weights = [_matched(x, *own) for own in weights]
    tensors = (x, sizes, *(*starts, None, None)[:2], *joined(weights))
    given = [tensor for tensor in tensors if tensor is not None]
    if is_short or x.numel() == 0 or needs_plain_torch(*given):
        return loop(weights)
    batch, gates = x.shape[-2] if sizes is None else int(sizes[0]), weights[0][1].shape[0]
    # Step by step, the input's weight gets a gradient in every step, which only a narrow layer can afford.
    if on_cpu and not torch.compiler.is_compiling() and gates < batch and gates * batch > _LARGE_STEP:
        return loop(weights, by_step=True)
    keep = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in given])  # noqa: C419
    outputs = _RECURRENT(Call(basis, forced, (index, len(weights), batch, int(keep))), *tensors)
    return outputs[: 1 + (not is_step) + (mode == "LSTM")]


def route(basis: Basis, mode: str, directions: int, x: Tensor, w_hh: Tensor) -> str:
    """The route of `recurrent`, for a sequence whose first step is `x`. `w_hh` is one direction's weight."""
    w_hh, _ = match_parameters(x, w_hh, None)
    if x.numel() == 0 or needs_plain_torch(x, w_hh):
        return "torch"
    call = Call(basis, forced_route(), (MODES.index(mode), directions, x.shape[0], 0))
    return _RECURRENT.plan(call, x, None, None, None, None, w_hh, None, None).route


def _few_steps(cell: Cell) -> int:
    """On a CPU, the plain loop is faster for fewer steps than this: it has less to set up."""
    if torch.compiler.is_compiling():  # each unrolled length is a graph of its own
        return 4
    return (5 if cell.gates > 1 else 8) * (1 if torch.is_grad_enabled() else 2)


def _matched(x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> tuple[Any, ...]:
    (w_ih, b_ih), (w_hh, b_hh) = match_parameters(x, w_ih, b_ih), match_parameters(x, w_hh, b_hh)
    return w_ih, w_hh, b_ih, b_hh
