"""The expansion in native code: every term of a matrix x, side by side, and the gradient of that."""

import torch
from torch import Tensor

from tnlearn.compiler.backends.native import shared_source, terms_source
from tnlearn.compiler.description import Description
from tnlearn.runtime.native import library, records, threads
from tnlearn.runtime.native.program import tiling_of

_PART = 1 << 14  # values of terms; a thread that gets fewer gains nothing
_FEATURES = 16  # of a tile


class NativeExpansion:
    """The passes over a contiguous x whose memory is (rows, width). `inner` is None if nothing is learned.

    Types of 16 bits are computed in float32.
    """

    def __init__(self, description: Description, rows: int, width: int, itemsize: int) -> None:
        self.dtype = torch.float64 if itemsize == 8 else torch.float32
        tiling, size = tiling_of(self.dtype), description.offsets[-1]
        sources = shared_source("expansion", tiling), terms_source(description, tiling, dense=True)
        self._libraries = shared, terms = library.load(*sources)
        self._entry = threads.Entry(shared.address("expansion"))
        self._expand, self._contract = terms.address("expand"), terms.address("contract")
        # A learned parameter is one number for a feature, and one thread adds up its gradient over all rows.
        transposes = bool(description.learned) or width < 2 * tiling.wide
        band = rows if description.learned else tiling.rows if transposes else _FEATURES
        self._shape = (rows, width, size, _FEATURES, transposes, band)
        self._parts, self._work = max(1, rows * width * size // _PART), (size + 2) * _FEATURES * tiling.pitch

    def forward(self, x: Tensor, inner: Tensor | None, e: Tensor) -> None:
        wide = e if e.dtype is self.dtype else torch.empty_like(e, dtype=self.dtype)
        self._run(self._expand, x, wide, inner, None, None)
        if wide is not e:
            e.copy_(wide)

    def backward(self, x: Tensor, inner: Tensor | None, g: Tensor) -> tuple[Tensor, Tensor | None]:
        """The gradients of x and of `inner`."""
        dx = torch.empty_like(x, dtype=self.dtype)
        d_inner = None if inner is None else dx.new_zeros(inner.shape)
        self._run(self._contract, x, g, inner, dx, d_inner)
        return dx.to(x.dtype), None if inner is None or d_inner is None else d_inner.to(inner.dtype)

    def _run(self, terms: int, *tensors: Tensor | None) -> None:
        if 0 in self._shape[:2]:
            return
        ready = [
            t if t is None else (t if t.dtype is self.dtype else t.to(self.dtype)).contiguous()
            for t in tensors
        ]
        parts = min(torch.get_num_threads(), self._parts)
        work = threads.working_memory(parts * self._work * self.dtype.itemsize)
        pointers = [0 if t is None else t.data_ptr() for t in ready]
        job = records.Expansion._make([0, 0, terms, *self._shape, *pointers, work.address])
        threads.run(self._entry, records.packed([job]).tobytes(), parts)
