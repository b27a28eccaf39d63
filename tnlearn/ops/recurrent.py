"""One recurrent layer over a whole sequence, in one or both directions, or over one step, on its three routes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.errors import BackendError
from tnlearn.ops import expand, recurrent_fused, recurrent_steps
from tnlearn.ops.linear import LINEAR
from tnlearn.ops.op import Call, Grads, Op, match_parameters, needs_plain_torch
from tnlearn.ops.recurrent_cells import CELLS, MODES
from tnlearn.ops.recurrent_steps import Scan
from tnlearn.ops.recurrent_unrolled import Layer, unrolled
from tnlearn.runtime import recurrent as plans
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.dispatch import forced_route, is_fast, resolve

_FEW_STEPS = 4  # below this, plain autograd is the fastest way on a CPU


@lru_cache(maxsize=1024)
def plan(call: Call, device: torch.device, itemsize: int, fast: bool, columns: int) -> Scan:
    """The route and tile for a recurrent weight of that many `columns`."""
    basis, (mode, directions, batch, _) = call.basis, call.options
    cell, width, tile = CELLS[mode], columns // basis.size, None
    route = resolve(call.route, device, basis.missing)
    if route in ("auto", "fused"):
        shape = plans.Shape(
            basis.gpu(device), itemsize, fast, basis.size, cell.gates, width, directions, batch
        )
        route = plans.route(shape) if route == "auto" else route
        if route == "fused" and (tile := plans.tile(shape)) is None:
            raise BackendError(f"the 'fused' route cannot run: {width} hidden units do not fit on this GPU")
    return Scan(basis, route, fast, cell, directions, width, batch, tile)


def _scan(call: Call, weight: Tensor) -> tuple[Scan, Any]:
    """The plan, and the module of its launchers."""
    scan = plan(call, weight.device, weight.itemsize, is_fast(weight.dtype), weight.shape[1])
    return scan, recurrent_fused if scan.route == "fused" else recurrent_steps


def _outputs(call: Call, layer: Layer) -> tuple[list[Tensor], Tensor | None]:
    """Room for the output and the final states and, if backward may run, for the states of every step."""
    mode, directions, batch, keep = call.options
    cell, new, rows = CELLS[mode], layer.w_hh.new_empty, layer.x.shape[:-1]
    width = layer.w_hh.shape[1] // call.basis.size
    outputs = [new((*rows, directions * width))]
    if not layer.is_step:
        outputs.append(new((directions, batch, width)))
    if cell.has_memory:
        outputs.append(torch.empty_like(outputs[-1]))
    wide = torch.float64 if layer.w_hh.dtype == torch.float64 else torch.float32
    return outputs, new((directions, 1 + cell.has_extra, *rows, width), dtype=wide) if keep else None


def _through(call: Call, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor) -> Grads:
    return LINEAR.plan(call, x, weight).backward(needs, dy, x, weight) if any(needs) else [None] * 3


class Recurrent(Op):
    """Its tensors are a `Layer`; its options are the cell, directions, batch, and whether backward may run.

    If it may, the output and the final states are followed by the gates and states of every step.
    """

    takes_none = True

    def hidden(self, call: Call) -> int:
        return 2 * call.options[3]

    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        def plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return F.linear(expand.torch_expand(call.basis, x, weight.dtype), weight, bias)

        return unrolled(CELLS[call.options[0]], plain, call.options[1], Layer(*tensors))

    def empty_outputs(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        layer = Layer(*tensors)
        outputs, kept = _outputs(call, layer)
        gates = layer.w_ih.new_empty((*layer.x.shape[:-1], layer.w_ih.shape[0]))
        return outputs if kept is None else [*outputs, gates, kept]

    def forward(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        x, sizes, h, c, w_ih, w_hh, b_ih, b_hh = layer = Layer(*tensors)
        scan, launchers = _scan(call, w_hh)
        gates = LINEAR.plan(call, x, w_ih).forward(x, w_ih, b_ih)
        outputs, kept = _outputs(call, layer)
        finals = outputs if layer.is_step else outputs[1:]
        launchers.forward(scan, sizes, gates, w_hh, b_hh, (h, c), outputs[0], finals, kept)
        return outputs if kept is None else [*outputs, gates, kept]

    def backward(self, call: Call, needs: Sequence[bool], grads: Sequence[Any], *saved: Any) -> Grads:
        x, sizes, h, c, w_ih, w_hh, _, _, gates, kept = saved
        need_x, _, need_h, need_c, need_w_ih, need_w_hh, need_b_ih, need_b_hh = needs
        scan, launchers = _scan(call, w_hh)
        directions, (dy, *dfinals) = scan.directions, grads
        if dy is None:
            dy = gates.new_zeros((*x.shape[:-1], directions * scan.width))
        if len(dfinals) == scan.cell.has_memory:  # one step, whose h is its output
            dfinals.insert(0, None)
        dstarts = (h.new_empty(h.shape) if need_h else None, c.new_empty(c.shape) if need_c else None)
        dp, dq = torch.empty_like(gates), None
        if directions > 1 or scan.cell.splits_last:
            dq = dp.new_empty((directions, *x.shape[:-1], scan.cell.gates * scan.width))
        launchers.backward(scan, sizes, gates, kept, w_hh, dy, dfinals, dp, dq, dstarts)
        dx, dw_ih, db_ih = _through(call, (need_x, need_w_ih, need_b_ih), dp, x, w_ih)
        hidden = [
            _through(call, (False, need_w_hh, need_b_hh), dp if dq is None else dq[d], kept[d, 0], weight)
            for d, weight in enumerate(w_hh.chunk(directions) if directions > 1 else [w_hh])
        ]
        _, dw_hh, db_hh = joined(hidden)
        return dx, None, *dstarts, dw_ih, dw_hh, db_ih, db_hh


_RECURRENT = Recurrent("recurrent", inputs=len(Layer._fields))


def joined(groups: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """One group of tensors or Nones, from those of each direction or layer."""
    if len(groups) == 1:
        return groups[0]
    return [None if same[0] is None else torch.cat(same) for same in zip(*groups)]


def layer_of(x: Tensor, sizes: Tensor | None, states: Sequence[Tensor], weights: Sequence[Any]) -> Layer:
    """`states` may be empty. `weights` is (w_ih, w_hh, b_ih, b_hh), or the first two."""
    return Layer(x, sizes, *(*states, None, None)[:2], *weights)


def recurrent(basis: Basis, mode: str, directions: int, layer: Layer) -> Sequence[Tensor]:
    """What `unrolled` returns. The caller has checked the shapes."""
    x, sizes, h, c, w_ih, w_hh, b_ih, b_hh = layer
    w_ih, b_ih = match_parameters(x, w_ih, b_ih)
    w_hh, b_hh = match_parameters(x, w_hh, b_hh)
    tensors, route = (x, sizes, h, c, w_ih, w_hh, b_ih, b_hh), forced_route()
    given = [tensor for tensor in tensors if tensor is not None]
    keep = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in given])  # noqa: C419
    batch = x.shape[-2] if sizes is None else int(sizes[0])
    call = Call(basis, route, (MODES.index(mode), directions, batch, int(keep)))
    short = x.is_cpu and route in ("auto", "torch") and layer.steps < _FEW_STEPS
    if short or x.numel() == 0 or needs_plain_torch(*given):
        return _RECURRENT.reference(call, *tensors)
    outputs = _RECURRENT(call, *tensors)
    return outputs[: 1 + (not layer.is_step) + (mode == "LSTM")]
