"""The equations of each recurrent cell in torch, and their derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_times_sigmoid_slope = torch.ops.aten.sigmoid_backward  # (a, y) to a * y * (1 - y), in one pass
_times_tanh_slope = torch.ops.aten.tanh_backward  # (a, y) to a * (1 - y * y)


class Cell:
    """One step, from the sums p = W_ih f(x) + b_ih and q = W_hh f(h) + b_hh, each cut into `gates` parts.

    Beside h a cell may have a second value, `extra`, which backward needs too.
    """

    mode: str  # torch's name for it
    gates = 1
    has_extra = False
    has_memory = False  # whether `extra` is a state, handed from step to step
    splits_last = False  # whether the last gate is q's part alone, with p's part as `extra`

    def step(self, gates: Sequence[Tensor], h: Tensor, extra: Any) -> tuple[Tensor, Any]:
        """The new h and `extra`. Each of `gates`, a part of p + q, is overwritten by what backward needs."""
        raise NotImplementedError

    def slopes(self, out: Tensor, gates: Sequence[Tensor], h: Tensor, extra: Any) -> Sequence[Tensor]:
        """All of backward that does not wait for a later step, for many steps at once.

        `h` is the state before each step, and so is `extra` if it is a state. This fills `out`,
        (steps, batch, gates, width), and returns the `parts` of `back`, with the steps on their first axis.
        """
        raise NotImplementedError

    def back(self, dh: Tensor, dc: Any, parts: Sequence[Tensor]) -> Tensor | None:
        """Turn one step of `out` into q's gradient, and `dc` into the old c's. Returns the old h's, less q's share."""
        raise NotImplementedError


class Tanh(Cell):
    mode = "RNN_TANH"

    def step(self, gates: Sequence[Tensor], h: Tensor, extra: Any) -> tuple[Tensor, Any]:
        return gates[0].tanh_(), None

    def slopes(self, out: Tensor, gates: Sequence[Tensor], h: Tensor, extra: Any) -> Sequence[Tensor]:
        return [_times_tanh_slope(h.new_ones(()), gates[0], grad_input=out[:, :, 0])]

    def back(self, dh: Tensor, dc: Any, parts: Sequence[Tensor]) -> Tensor | None:
        parts[0].mul_(dh)
        return None


class Relu(Cell):
    mode = "RNN_RELU"

    def step(self, gates: Sequence[Tensor], h: Tensor, extra: Any) -> tuple[Tensor, Any]:
        return gates[0].relu_(), None

    def slopes(self, out: Tensor, gates: Sequence[Tensor], h: Tensor, extra: Any) -> Sequence[Tensor]:
        return out[:, :, 0], gates[0]

    def back(self, dh: Tensor, dc: Any, parts: Sequence[Tensor]) -> Tensor | None:
        # A mask, not a factor: where the unit is off, a term such as sqrt(x) hands back an infinite dh.
        torch.ops.aten.threshold_backward.grad_input(dh, parts[1], 0, grad_input=parts[0])
        return None


class Lstm(Cell):
    mode, gates, has_extra, has_memory = "LSTM", 4, True, True

    def step(self, gates: Sequence[Tensor], h: Tensor, extra: Any) -> tuple[Tensor, Any]:
        i, f, g, o = gates
        c = torch.addcmul(f.sigmoid_() * extra, i.sigmoid_(), g.tanh_())
        return o.sigmoid_() * c.tanh(), c

    def slopes(self, out: Tensor, gates: Sequence[Tensor], h: Tensor, extra: Any) -> Sequence[Tensor]:
        (i, f, g, o), (di, df, dg, do) = gates, out.unbind(2)
        shown = (f * extra).addcmul_(i, g).tanh_()
        _times_sigmoid_slope(g, i, grad_input=di)
        _times_sigmoid_slope(extra, f, grad_input=df)
        _times_tanh_slope(i, g, grad_input=dg)
        _times_sigmoid_slope(shown, o, grad_input=do)
        return out[:, :, :3].transpose(1, 2), do, _times_tanh_slope(o, shown, grad_input=shown), f

    def back(self, dh: Tensor, dc: Any, parts: Sequence[Tensor]) -> Tensor | None:
        difg, do, through, f = parts
        difg.mul_(dc.addcmul_(dh, through))
        do.mul_(dh)
        dc.mul_(f)
        return None


class Gru(Cell):
    mode, gates, has_extra, splits_last = "GRU", 3, True, True

    def step(self, gates: Sequence[Tensor], h: Tensor, extra: Any) -> tuple[Tensor, Any]:
        r, z, q = gates
        n = torch.addcmul(extra, r.sigmoid_(), q).tanh_()
        return torch.lerp(n, h, z.sigmoid_()), n

    def slopes(self, out: Tensor, gates: Sequence[Tensor], h: Tensor, extra: Any) -> Sequence[Tensor]:
        """The last part ends up as the gradient of p's last part."""
        (r, z, q), (dr, dz, dq) = gates, out.unbind(2)
        dn = _times_tanh_slope(1 - z, extra)
        _times_sigmoid_slope(dn * q, r, grad_input=dr)
        _times_sigmoid_slope(h - extra, z, grad_input=dz)
        torch.mul(dn, r, out=dq)
        return out.transpose(1, 2), z, dn

    def back(self, dh: Tensor, dc: Any, parts: Sequence[Tensor]) -> Tensor | None:
        dq, z, dn = parts
        dq.mul_(dh)
        dn.mul_(dh)
        return dh.mul_(z)


CELLS = (Tanh(), Relu(), Lstm(), Gru())
MODES = tuple(cell.mode for cell in CELLS)
