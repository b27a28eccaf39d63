"""Whether a model's outputs on an example input are still those from before `convert`."""

from typing import Any

import torch
from torch import Tensor, nn

from tnlearn.modules.example import outputs_on


def difference(model: nn.Module, example: Any, before: list[Tensor]) -> str:
    """How the outputs on `example` differ from those `before`, or "" if only by rounding."""
    try:
        after = outputs_on(model, example)
    except (RuntimeError, ValueError, IndexError) as error:
        return f"the model fails on the example ({error})"
    if [tensor.shape for tensor in after] != [tensor.shape for tensor in before]:
        return "the outputs on the example change their shapes"
    # A GPU may compute float32 in TF32, which has the precision of float16.
    dtypes = {
        torch.float16 if p.is_cuda and p.dtype == torch.float32 else p.dtype
        for p in model.parameters()
        if p.is_floating_point()
    }
    tolerance = max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.5
    for new, old in zip(after, before):
        finite = old.isfinite()
        change, size = (new - old)[finite].norm(), old[finite].norm()
        if not change <= tolerance * size:
            return f"an output on the example changes by {change / size:.3g} of its size"
    return ""
