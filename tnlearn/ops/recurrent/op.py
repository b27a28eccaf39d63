"""One recurrent layer over a whole sequence, in one or both directions, or over one step, on each of its routes."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from tnlearn.compiler.cells import CELLS, MODES, Cell
from tnlearn.errors import BackendError
from tnlearn.ops.expand import torch_expand
from tnlearn.ops.linear import op as linear_op
from tnlearn.ops.op import (
    Call,
    Grads,
    Op,
    Traits,
    addressable,
    is_recording,
    match_parameters,
    needs_plain_torch,
    widen,
)
from tnlearn.ops.recurrent import tuning
from tnlearn.ops.recurrent.fused_route import FusedRecurrence
from tnlearn.ops.recurrent.native_route import NativeRecurrent, takes_native
from tnlearn.ops.recurrent.projected import ProjectedRecurrent, empty_kept, joined
from tnlearn.ops.recurrent.scan import Outputs, Scan
from tnlearn.ops.recurrent.steps import SteppedRecurrence
from tnlearn.ops.recurrent.unrolled import unrolled
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.private_torch import is_transforming, is_watched, matcher_of
from tnlearn.runtime.router import allows_torch, choose, forced_route, is_fast

Plan = NativeRecurrent | ProjectedRecurrent


def _outputs(call: Call, x: torch.Size, columns: int, packed: bool) -> Outputs:
    mode, directions, batch, keep = call.options
    cell, width, is_step = CELLS[mode], columns // call.basis.size, len(x) == 2 and not packed
    finals: list[tuple[int, ...]]
    finals = [(batch, width) if is_step else (directions, batch, width)] * cell.states
    shown = finals if is_step else [(*x[:-1], directions * width), *finals]
    if not keep:
        return Outputs(shown, None, None)
    gates, kept = (*x[:-1], directions * cell.gates * width), (directions, len(cell.updates), *x[:-1], width)
    return Outputs(shown, gates, kept)


@lru_cache(maxsize=1024)
def plan_for(
    call: Call,
    device: torch.device,
    x: torch.Size,
    packed_steps: int,
    columns: int,
    dtype: torch.dtype,
    x_itemsize: int,
    fast: bool,
) -> Plan:
    """`columns` and `dtype` are those of the recurrent weight."""
    basis, (mode, directions, batch, _), itemsize = call.basis, call.options, dtype.itemsize
    cell, width, rows, gpu = CELLS[mode], columns // basis.size, x[:-1], basis.gpu(device)
    steps, outputs = packed_steps or rows.numel() // batch, _outputs(call, x, columns, packed_steps > 0)
    scan = Scan(basis, fast, cell, directions, width, steps, batch, rows.numel())
    if takes_native(basis, call.route, device, dtype, cell.gates * width * basis.size * (x[-1] + width)):
        return NativeRecurrent(scan, outputs, x[-1], dtype)
    shape = tuning.RecurrentShape(gpu, itemsize, fast, basis.size, cell.gates, width, directions, batch)
    route = _triton_or_torch(basis, call.route, device, shape)
    recurrence: FusedRecurrence | SteppedRecurrence = SteppedRecurrence(scan, route)
    if route == "fused":
        if (tile := tuning.tile(shape)) is None:
            raise BackendError(f"the 'fused' route cannot run: {width} hidden units do not fit on this GPU")
        recurrence = FusedRecurrence(scan, tile, gpu.processors)

    def projection(n_in: int, n_out: int, x_itemsize: int) -> linear_op.LinearPasses:
        x, weight = torch.Size([*rows, n_in]), torch.Size([n_out, basis.size * n_in])
        traits = Traits(device, x, weight, itemsize, x_itemsize, fast)
        return linear_op.LINEAR.passes(Call(basis, call.route), traits)[0]

    of_input = projection(x[-1], directions * cell.gates * width, x_itemsize)
    of_state = projection(width, cell.gates * width, max(itemsize, 4))
    return ProjectedRecurrent(route, scan, outputs, recurrence, of_input, of_state)


def _triton_or_torch(basis: Basis, forced: str, device: torch.device, shape: tuning.RecurrentShape) -> str:
    """A family has no whole-sequence kernel, and its expansion in Triton has not run on a GPU yet."""
    is_elementary = basis.is_elementary
    route = choose(forced, device, basis.nodes, triton=lambda: tuning.route(shape) if is_elementary else None)
    return "expand" if route == "fused" and not is_elementary else route


def _plain_linear(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, learned: Any) -> Tensor:
    return F.linear(torch_expand(basis, x, weight.dtype, learned), weight, bias)


class Recurrent(Op):
    """Its tensors are x, sizes, h and c, then the weight, the bias and `inner` of the input, and those of the state.

    They are as in `unrolled`, with the directions joined on the first axis. Its options are the cell, the
    directions, the batch, and whether backward may run. If it may, the gates and states of every step follow
    the outputs.
    """

    takes_none = True

    def hidden(self, call: Call) -> int:
        return 2 * call.options[3]

    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        (x, sizes, h, c, *parameters), (mode, directions, _, _) = tensors, call.options
        parts = [[None] * directions if tensor is None else tensor.chunk(directions) for tensor in parameters]
        for inner in (2, 5):
            parts[inner] = [call.basis.split_learned(part) for part in parts[inner]]
        starts, plain = [state for state in (h, c) if state is not None], partial(_plain_linear, call.basis)
        return unrolled(CELLS[mode], plain, x, sizes, starts, list(zip(*parts)))

    def empty_outputs(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        x, sizes, w_hh = tensors[0], tensors[1], tensors[7]
        shown, gates, kept = _outputs(call, x.shape, w_hh.shape[1], sizes is not None)
        hidden = [] if kept is None else [w_hh.new_empty(gates), empty_kept(kept, w_hh)]
        return [*map(w_hh.new_empty, shown), *hidden]

    def plan(self, call: Call, *tensors: Any) -> Plan:
        x, sizes, w_hh = tensors[0], tensors[1], tensors[7]
        steps, dtype = 0 if sizes is None else len(sizes), w_hh.dtype
        return plan_for(call, x.device, x.shape, steps, w_hh.shape[1], dtype, x.itemsize, is_fast(dtype))

    def forward(self, plan: Plan, *tensors: Any) -> Sequence[Tensor]:
        return plan.forward(*tensors)

    def backward(self, plan: Plan, needs: Sequence[bool], grads: Sequence[Any], *saved: Any) -> Grads:
        dy, *dfinals = grads
        if len(dfinals) < plan.scan.cell.states:  # one step, whose h is its output
            dfinals.insert(0, None)
        dh, dc = (*dfinals, None)[:2]
        return plan.backward(needs, dy, dh, dc, *saved)

    def run_planned(self, call: Call, plan: Plan, tensors: Sequence[Any]) -> Sequence[Tensor]:
        """The outputs of an eager call, for plain tensors that are known to suit `plan`."""
        return self._apply((self, call, plan), *tensors) if call.options[3] else plan.forward(*tensors)


_RECURRENT = Recurrent("recurrent", inputs=10)


def recurrent(
    basis: Basis, mode: str, x: Tensor, sizes: Tensor | None, starts: Sequence[Tensor], weights: Any
) -> Sequence[Tensor]:
    """What `unrolled` returns, on the route that suits the call. The caller has checked the shapes."""
    forced = forced_route()
    if _is_native(basis, forced, x, weights[0][0], weights[0][3]):
        tensors = _tensors(basis, x, sizes, starts, weights)
        if found := _native_plan(basis, forced, mode, len(weights), tensors):
            return _RECURRENT.run_planned(*found, tensors)
    cell, weights = CELLS[MODES.index(mode)], [_matched(x, *own) for own in weights]
    w_hh, is_step = weights[0][3], sizes is None and x.dim() == 2
    if forced == "native" and w_hh.itemsize == 2:  # it has no such types
        wide = [[widen(t) if isinstance(t, Tensor) else t for t in own] for own in weights]
        with torch.autocast(x.device.type, enabled=False):
            outputs = recurrent(basis, mode, widen(x), sizes, [widen(start) for start in starts], wide)
        return [output.to(w_hh.dtype) for output in outputs]
    # To choose a route in each step pays only for families, learned parameters and products.
    linear = _plain_linear if basis.is_sum and basis.is_elementary else linear_op.linear
    loop = partial(unrolled, cell, partial(linear, basis), x, sizes, starts, weights)
    steps = 1 if is_step else (x if sizes is None else sizes).shape[0]
    is_short = x.is_cpu and allows_torch(forced) and steps < _few_steps(cell)
    if is_short or basis.learns or not basis.is_sum:
        return loop()
    tensors = _tensors(basis, x, sizes, starts, weights)
    if x.numel() == 0 or needs_plain_torch(*[tensor for tensor in tensors if tensor is not None]):
        return loop()
    call = _call(basis, forced, mode, len(weights), tensors)
    return _RECURRENT(call, *tensors)[: cell.states + (not is_step)]


def route(basis: Basis, mode: str, directions: int, x: Tensor, w_ih: Tensor, w_hh: Tensor) -> str:
    """The route of `recurrent`, for a sequence whose first step is `x`. The weights are one direction's."""
    forced, (matched, _) = forced_route(), match_parameters(x, w_hh, None)
    if x.numel() == 0 or needs_plain_torch(x, matched):
        return "torch"
    if _is_native(basis, forced, x, w_ih, matched):
        return "native"
    if basis.learns or not basis.is_sum:
        width = w_hh.shape[0] // CELLS[MODES.index(mode)].gates
        return linear_op.route(basis, x.new_empty((x.shape[0], width)), w_hh)
    tensors = (x, *[None] * 6, matched)
    return _RECURRENT.plan(_call(basis, forced, mode, directions, tensors), *tensors).route


def _tensors(basis: Basis, x: Tensor, sizes: Any, starts: Sequence[Tensor], weights: Any) -> tuple[Any, ...]:
    """Those of `Recurrent`, from the arguments of `recurrent`."""
    each, join = [], basis.join_learned
    for w_ih, b_ih, learned_ih, w_hh, b_hh, learned_hh in weights:
        each.append((w_ih, b_ih, join(learned_ih), w_hh, b_hh, join(learned_hh)))
    return x, sizes, *(*starts, None, None)[:2], *joined(each)


def _call(basis: Basis, forced: str, mode: str, directions: int, tensors: Sequence[Any]) -> Call:
    x, sizes = tensors[:2]
    batch = x.shape[-2] if sizes is None else int(sizes[0])
    keep = is_recording() and any([t is not None and t.requires_grad for t in tensors])  # noqa: C419
    return Call(basis, forced, (MODES.index(mode), directions, batch, int(keep)))


def _is_native(basis: Basis, forced: str, x: Tensor, w_ih: Tensor, w_hh: Tensor) -> bool:
    """Where a call is compiled or traced, that is left to the operation's plan."""
    if not basis.is_sum or torch.compiler.is_compiling() or is_watched() or torch.jit.is_tracing():
        return False
    return takes_native(basis, forced, x.device, w_hh.dtype, w_ih.numel() + w_hh.numel())


_native_plans: dict[Any, tuple[Callable[..., bool], tuple[Call, Plan]]] = {}
_MOST_PLANS = 1024


def _native_plan(
    basis: Basis, forced: str, mode: str, directions: int, tensors: Sequence[Any]
) -> tuple[Call, Plan] | None:
    """The call and its plan, if native code can take these tensors as they are.

    To check a cell's tensors one by one takes longer than its step, so a repeated call is checked all at once.
    """
    x, sizes, h, w_hh = tensors[0], tensors[1], tensors[2], tensors[7]
    if type(x) not in (Tensor, Parameter) or is_transforming():
        return None
    given = [tensor for tensor in tensors if tensor is not None]
    shapes = x.shape, w_hh.shape, 0 if sizes is None else int(sizes[0]), h is None, len(given)
    key = basis, forced, mode, directions, shapes, x.requires_grad, is_recording()
    if (known := _native_plans.get(key)) and known[0](*given):
        return known[1]
    kinds = {(tensor.dtype, tensor.device) for tensor in given if tensor is not sizes}
    if len(kinds) > 1 or x.itemsize == 2 or x.numel() == 0 or torch.is_autocast_enabled("cpu"):
        return None
    if needs_plain_torch(*given) or addressable(given) is not given:
        return None
    if len(_native_plans) >= _MOST_PLANS:
        _native_plans.clear()
    call = _call(basis, forced, mode, directions, tensors)
    _native_plans[key] = known = matcher_of(given), (call, _RECURRENT.plan(call, *tensors))
    return known[1]


def _few_steps(cell: Cell) -> int:
    """On a CPU, the plain loop is faster than the "torch" route's passes for fewer steps than this."""
    if torch.compiler.is_compiling():  # each unrolled length is a graph of its own
        return 4
    return (5 if cell.gates > 1 else 8) * (1 if torch.is_grad_enabled() else 2)


def _matched(
    x: Tensor, w_ih: Tensor, b_ih: Any, learned_ih: Any, w_hh: Tensor, b_hh: Any, learned_hh: Any
) -> Any:
    return *match_parameters(x, w_ih, b_ih), learned_ih, *match_parameters(x, w_hh, b_hh), learned_hh
