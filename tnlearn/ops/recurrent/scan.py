"""The shape of a recurrent layer's run over a sequence, which all of its routes share."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.compiler.cells import Cell
from tnlearn.runtime.basis import Basis


class Scan(NamedTuple):
    """Its rows are the steps' batches, one after another."""

    basis: Basis
    fast: bool
    cell: Cell
    directions: int
    width: int
    steps: int
    batch: int
    rows: int


class Outputs(NamedTuple):
    """The shapes of what a forward pass returns. Without a backward pass, `gates` and `kept` are None."""

    shown: list[tuple[int, ...]]  # y and the final states; for one step, the new states alone
    gates: tuple[int, ...] | None  # (rows, D * G * H), for D directions, G gates and the width H
    kept: tuple[int, ...] | None  # (D, 1 or 2, rows, H): each step's old h, and the cell's second value


def first_rows(sizes: Tensor) -> Tensor:
    """The first row of each step of a packed sequence with these batch `sizes`, and then the number of rows."""
    return F.pad(sizes.cumsum(0, dtype=torch.int64), (1, 0))
