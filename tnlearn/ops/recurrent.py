"""One recurrent layer over a whole sequence, in one or both directions, on its three routes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.ops import expand, linear, recurrent_fused, recurrent_steps
from tnlearn.ops.op import Call, Grads, Op, match_parameters, needs_plain_torch
from tnlearn.ops.recurrent_cells import CELLS, MODES
from tnlearn.ops.recurrent_steps import Scan
from tnlearn.ops.recurrent_unrolled import Layer, unrolled
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.dispatch import forced_route, is_fast, resolve
from tnlearn.runtime.recurrent import route as faster_route

_FEW_STEPS = 4  # below this, plain autograd is the fastest way on a CPU


def _scan(call: Call, layer: Layer) -> Scan:
    mode, directions, batch, _ = call.options
    basis, weight = call.basis, layer.w_hh
    steps = len(layer.x if layer.sizes is None else layer.sizes)
    route, fast = resolve(call.route, weight.device, basis.missing), is_fast(weight.dtype)
    width = weight.shape[1] // basis.size
    scan = Scan(basis, route, fast, CELLS[mode], directions, width, steps, batch, layer.sizes)
    if route == "auto":
        return scan._replace(route=faster_route(recurrent_fused.shape_of(scan, weight)))
    return scan


def _launchers(scan: Scan) -> Any:
    return recurrent_fused if scan.route == "fused" else recurrent_steps


def _outputs(call: Call, layer: Layer) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """Room for the output, the final states and, if backward may run, the states of every step."""
    mode, directions, batch, keep = call.options
    cell, weight, rows = CELLS[mode], layer.w_hh, layer.x.shape[:-1]
    width, wide = weight.shape[1] // call.basis.size, torch.promote_types(weight.dtype, torch.float32)
    y = weight.new_empty((*rows, directions * width))
    finals = [weight.new_empty((directions, batch, width)) for _ in range(1 + cell.has_memory)]
    every_step = (directions, 1 + cell.has_extra, math.prod(rows), width)
    return y, finals, weight.new_empty(every_step, dtype=wide) if keep else None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


class Recurrent(Op):
    """Its tensors are a `Layer`; its options are the cell, directions, batch, and whether backward may run.

    If it may, the output and the final states are followed by the gates and states of every step.
    """

    def hidden(self, call: Call) -> int:
        return 2 * call.options[3]

    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        def plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return F.linear(expand.torch_expand(call.basis, x, weight.dtype), weight, bias)

        return unrolled(CELLS[call.options[0]], plain, call.options[1], Layer(*tensors))

    def empty_outputs(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        layer = Layer(*tensors)
        y, finals, kept = _outputs(call, layer)
        if kept is None:
            return [y, *finals]
        return [y, *finals, y.new_empty((kept.shape[2], layer.w_ih.shape[0])), kept]

    def forward(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        layer = Layer(*tensors)
        scan = _scan(call, layer)
        (gates,) = linear.LINEAR.forward(call, _rows(layer.x), layer.w_ih, layer.b_ih)
        y, finals, kept = _outputs(call, layer)
        _launchers(scan).forward(
            scan, gates, layer.w_hh, layer.b_hh, (layer.h, layer.c), _rows(y), finals, kept
        )
        return [y, *finals] if kept is None else [y, *finals, gates, kept]

    def backward(self, call: Call, needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> Grads:
        layer, need, (gates, kept) = Layer(*saved[: self.inputs]), Layer(*needs), saved[-2:]  # type: ignore[arg-type]
        scan = _scan(call, layer)
        dstarts = [
            s.new_empty(s.shape) if s is not None and wanted else None
            for s, wanted in zip(layer[2:4], need[2:4])
        ]
        dp, dq = torch.empty_like(gates), None
        if scan.directions > 1 or scan.cell.splits_last:
            dq = dp.new_empty((scan.directions, len(dp), scan.cell.gates * scan.width))
        dfinals = grads[1 : 2 + scan.cell.has_memory]
        _launchers(scan).backward(scan, gates, kept, layer.w_hh, _rows(grads[0]), dfinals, dp, dq, dstarts)

        def through(wanted: Sequence[Any], dy: Tensor, x: Tensor, weight: Tensor) -> Grads:
            return linear.LINEAR.backward(call, wanted, [dy], x, weight, None) if any(wanted) else [None] * 3

        dx, dw_ih, db_ih = through((need.x, need.w_ih, need.b_ih), dp, _rows(layer.x), layer.w_ih)
        hidden = [
            through((False, need.w_hh, need.b_hh), dp if dq is None else dq[d], kept[d, 0], weight)[1:]
            for d, weight in enumerate(layer.w_hh.chunk(scan.directions))
        ]
        dw_hh, db_hh = map(_joined, zip(*hidden))
        return None if dx is None else dx.view(layer.x.shape), None, *dstarts, dw_ih, dw_hh, db_ih, db_hh


_RECURRENT = Recurrent("recurrent", inputs=len(Layer._fields))


def _joined(tensors: Sequence[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 or tensors[0] is None else torch.cat(list(tensors))


def layer_of(
    x: Tensor, sizes: Tensor | None, states: Sequence[Tensor], weights: Sequence[Sequence[Any]]
) -> Layer:
    """`states` may be empty. `weights` has (w_ih, w_hh, b_ih, b_hh), or the first two, for each direction."""
    h, c = (*states, None, None)[:2]
    w_ih, w_hh, *biases = [_joined(same) for same in zip(*weights)]
    b_ih, b_hh = biases or (None, None)
    return Layer(x, sizes, h, c, w_ih, w_hh, b_ih, b_hh)


def recurrent(basis: Basis, mode: str, directions: int, layer: Layer) -> Sequence[Tensor]:
    """The output, (..., D * H), then each final state, (D, batch, H). The caller has checked the shapes."""
    x, sizes, route, index = layer.x, layer.sizes, forced_route(), MODES.index(mode)
    w_ih, b_ih = match_parameters(x, layer.w_ih, layer.b_ih)
    w_hh, b_hh = match_parameters(x, layer.w_hh, layer.b_hh)
    layer = Layer(x, sizes, layer.h, layer.c, w_ih, w_hh, b_ih, b_hh)
    tensors = [tensor for tensor in layer if tensor is not None]
    keep = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])  # noqa: C419
    call = Call(basis, route, (index, directions, x.shape[1] if sizes is None else int(sizes[0]), int(keep)))
    short = x.is_cpu and route in ("auto", "torch") and (x if sizes is None else sizes).shape[0] < _FEW_STEPS
    if short or x.numel() == 0 or needs_plain_torch(*tensors):
        return _RECURRENT.reference(call, *layer)
    return _RECURRENT(call, *layer)[: 2 + CELLS[index].has_memory]
