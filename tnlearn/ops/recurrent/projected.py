"""A recurrent layer as a linear layer on the input of all steps, followed by the recurrence alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnlearn.ops.linear.op import LinearPasses
from tnlearn.ops.op import Grads
from tnlearn.ops.recurrent.fused_route import FusedRecurrence
from tnlearn.ops.recurrent.scan import Outputs, Scan
from tnlearn.ops.recurrent.steps import SteppedRecurrence


class ProjectedRecurrent(NamedTuple):
    """The passes of `Recurrent` on every route but "native", for terms that learn nothing."""

    route: str
    scan: Scan
    outputs: Outputs
    recurrence: FusedRecurrence | SteppedRecurrence
    of_input: LinearPasses
    of_state: LinearPasses  # of one direction, for the gradient of its weight

    def forward(self, *tensors: Any) -> Sequence[Tensor]:
        x, sizes, h, c, w_ih, b_ih, _, w_hh, b_hh, _ = tensors
        gates, outputs = self.of_input.forward(x, w_ih, b_ih), list(map(w_hh.new_empty, self.outputs.shown))
        kept = None if self.outputs.kept is None else empty_kept(self.outputs.kept, w_hh)
        finals = outputs[-self.scan.cell.states :]
        self.recurrence.forward(sizes, gates, w_hh, b_hh, (h, c), outputs[0], finals, kept)
        return outputs if kept is None else [*outputs, gates, kept]

    def backward(self, needs: Sequence[bool], dy: Any, dh: Any, dc: Any, *saved: Any) -> Grads:
        x, sizes, h, c, w_ih, _, _, w_hh, _, _, gates, kept = saved
        need_x, _, need_h, need_c, need_w_ih, need_b_ih, _, need_w_hh, need_b_hh, _ = needs
        scan = self.scan
        if dy is None:
            dy = gates.new_zeros(self.outputs.shown[0])
        dstarts = (h.new_empty(h.shape) if need_h else None, c.new_empty(c.shape) if need_c else None)
        dp, dq = gates.new_empty(gates.shape), None
        if scan.directions > 1 or scan.cell.splits_last:
            dq = dp.new_empty((scan.directions, *x.shape[:-1], scan.cell.gates * scan.width))
        self.recurrence.backward(sizes, gates, w_hh, kept, dy, (dh, dc), dp, dq, *dstarts)
        dx = dw_ih = db_ih = dw_hh = db_hh = None
        if need_x or need_w_ih or need_b_ih:
            dx, dw_ih, db_ih = self.of_input.backward((need_x, need_w_ih, need_b_ih), dp, x, w_ih)
        if need_w_hh or need_b_hh:
            weights = enumerate(w_hh.chunk(2) if scan.directions > 1 else [w_hh])
            wanted, back = (False, need_w_hh, need_b_hh), self.of_state.backward
            each = [back(wanted, dp if dq is None else dq[d], kept[d, 0], w) for d, w in weights]
            _, dw_hh, db_hh = joined(each)
        return dx, None, *dstarts, dw_ih, db_ih, None, dw_hh, db_hh, None


def empty_kept(shape: tuple[int, ...], weight: Tensor) -> Tensor:
    """States are kept in float32 at least."""
    return weight.new_empty(shape, dtype=torch.float64 if weight.dtype == torch.float64 else torch.float32)


def joined(groups: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """One group of tensors or Nones, from those of each direction or layer."""
    if len(groups) == 1:
        return groups[0]
    return [None if same[0] is None else torch.cat(same) for same in zip(*groups)]
