"""A linear layer's output from its terms, with one of torch's matrix products for each use of a term."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from tnlearn.compiler.description import UNWEIGHTED
from tnlearn.ops import expand
from tnlearn.ops.op import cast
from tnlearn.runtime.basis import Basis


def reference(
    basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, learned: Sequence[Tensor] = ()
) -> Tensor:
    """The layer in differentiable torch."""
    if basis.is_sum:
        return F.linear(expand.torch_expand(basis, x, weight.dtype, learned), weight, bias)
    return project(
        basis, [cast(term, weight.dtype) for term in expand.torch_terms(basis, x, learned)], weight, bias
    )


def project(
    basis: Basis,
    terms: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    kept: list[Tensor] | None = None,
) -> Tensor:
    """The output, in differentiable torch. The projections that its gradient reads are added to `kept`."""
    description, blocks = basis.description, basis.split_weight(weight)
    parts: dict[int, Tensor] = {}
    for p, k, block in description.uses:
        if block == UNWEIGHTED:
            parts[p] = terms[k].sum(-1, keepdim=True, dtype=weight.dtype)
        elif p in parts:
            parts[p] = parts[p] + F.linear(terms[k], blocks[block])
        elif p in basis.added:
            parts[p], bias = F.linear(terms[k], blocks[block], bias), None
        else:
            parts[p] = F.linear(terms[k], blocks[block])
    if kept is not None:
        kept += [parts[p] for p in description.kept]
    y = cast(basis.torch.combine(*parts.values()), weight.dtype)
    if not blocks:
        y = y * weight.new_ones(weight.shape[0])
    return y if bias is None else y + bias
