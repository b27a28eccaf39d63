"""How weights start: for each block, a multiple of one shared linear map, plus noise of its own."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tnlearn.compiler.description import UNWEIGHTED
from tnlearn.compiler.ir import Node, walk
from tnlearn.neuron import CompiledNeuron
from tnlearn.runtime.router import backend

_DEFAULT_NOISE = 0.02  # what each term adds at the start, beside the linear map
_POWER_NOISE = 0.1  # a factor that is squared or tied has no gradient at zero


class Weight(NamedTuple):
    """One of a layer's weights, with its blocks side by side along `axis`.

    `fan_in` is how many weights of a block reach one output, and the twin's weight starts within `bound`.
    """

    tensor: Tensor
    axis: int
    fan_in: float
    bound: float

    def keeping_variance(self) -> "Weight":
        """The same, with the bound at which a plain layer's outputs vary as much as its inputs."""
        return self._replace(bound=(3 / (self.fan_in or 1)) ** 0.5)


def starts_as_twin(neuron: CompiledNeuron) -> bool:
    """Whether every block starts as the twin's weight does, as it does in a sum of single terms."""
    return not neuron.has_products and neuron.blocks == len(neuron.terms)


def start_(weight: Weight, neuron: CompiledNeuron) -> None:
    """The default start. Single terms start as the twin's weight does; families and products near a linear layer."""
    if starts_as_twin(neuron) or weight.tensor.is_meta or (shares := linear_shares(neuron)) is None:
        nn.init.uniform_(weight.tensor, -weight.bound, weight.bound)
    else:
        # At the twin's bound the signal would shrink in each layer, until the noise of the other terms hid it.
        draw_(weight.keeping_variance(), shares, noise_scales(neuron, _DEFAULT_NOISE))


def draw_(weight: Weight, shares: Sequence[float], noise: Sequence[float]) -> None:
    """Block k becomes `shares[k]` times one shared draw plus `noise[k]` times its own, both within the bound."""
    tensor, axis = weight.tensor, weight.axis
    if not tensor.numel():
        return
    shape = (*tensor.shape[:axis], len(noise), -1, *tensor.shape[axis + 1 :])
    own = torch.empty(tensor.shape, device=tensor.device, dtype=tensor.dtype).view(shape)
    shared = torch.empty_like(own.narrow(axis, 0, 1))
    for draw in (own, shared):
        draw.uniform_(-weight.bound, weight.bound)
    by_block = [-1] + [1] * (own.dim() - axis - 1)
    own.mul_(own.new_tensor(noise).view(by_block)).addcmul_(shared, own.new_tensor(shares).view(by_block))
    assign_(tensor, own.view(tensor.shape))


@torch.no_grad()
def assign_(parameter: Any, value: Tensor) -> None:
    """Copy `value` into a parameter, which FSDP may have sharded."""
    if hasattr(parameter, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, parameter.device_mesh, parameter.placements)
    parameter.copy_(value)


class Samples(NamedTuple):
    """Each block's function and its slope on a grid, (points, blocks), with the standard normal's weights.

    A function that is not finite all over the grid is given as zero.
    """

    x: Tensor
    values: Tensor
    slopes: Tensor
    density: Tensor


def samples_of(neuron: CompiledNeuron) -> Samples:
    x = torch.linspace(-4, 4, 4000, dtype=torch.float64, device="cpu")
    with backend("torch"):
        values = neuron.expand(x[:, None])
    values = values.where(values.isfinite().all(0), 0)
    (slopes,) = torch.gradient(values, spacing=float(x[1] - x[0]), dim=0)
    return Samples(x, values, slopes, (-(x**2) / 2).softmax(0))


class Summand(NamedTuple):
    """One part of a neuron's output: a family, a single term, or a product.

    `factors` has the blocks of each of its weighted factors, with the factor's power.
    """

    factors: list[tuple[range, int]]
    is_product: bool


def summands_of(neuron: CompiledNeuron) -> list[Summand]:
    description, found = neuron.description, []

    def blocks_of(projection: Node) -> list[range]:
        uses = [use for use in description.uses if f"p{use.projection}" == projection.name]
        return [range(u.block, u.block + description.sizes[u.term]) for u in uses if u.block != UNWEIGHTED]

    formula = description.formula
    for part in formula.args if formula.op == "add" else [formula]:
        nodes = walk([part])
        powers = {node.args[0]: int(node.args[1].value) for node in nodes if node.op == "pow"}
        projections = [node for node in nodes if node.op == "var"]
        factors = [(blocks, powers.get(node, 1)) for node in projections for blocks in blocks_of(node)]
        if len(projections) == 1 and not powers:
            found += [Summand([factor], False) for factor in factors]
        elif factors:
            found.append(Summand(sorted(factors, key=lambda factor: factor[0].start), True))
    return found


@lru_cache(maxsize=256)
def linear_shares(neuron: CompiledNeuron) -> tuple[float, ...] | None:
    """A multiple of each block's function, so that those outside products add up to x; None if they cannot.

    Without the term `x`, it is the closest fit in value and in slope, for inputs that are standard normal.
    """
    x, values, slopes, density = samples_of(neuron)
    plain = sorted({k for part in summands_of(neuron) if not part.is_product for k in part.factors[0][0]})
    shares = x.new_zeros(neuron.blocks)
    if exact := [k for k in plain if values[:, k].equal(x)]:
        shares[exact[0]] = 1
        return tuple(shares.tolist())
    roots = density.sqrt().repeat(2)
    design = torch.cat([values, slopes])[:, plain] * roots[:, None]
    target = torch.cat([x, torch.ones_like(x)]) * roots
    # The ridge keeps terms that nearly cancel from taking large weights.
    lengths = design.norm(dim=0).clamp_min(1)
    design = design / lengths
    gram = design.T @ design
    gram.diagonal().add_(1e-3)
    shares[plain] = torch.linalg.solve(gram, design.T @ target) / lengths
    fitted = values @ shares
    if not density @ (fitted * x) > 0.01:
        return None
    return tuple((shares / (density @ fitted**2).sqrt()).tolist())


@lru_cache(maxsize=256)
def noise_scales(neuron: CompiledNeuron, noise: float) -> tuple[float, ...]:
    """For each block, the scale at which its term adds `noise` times as much as x would, in value and in slope.

    In a product, that is the last factor's scale. The others are not small, or none of them would learn.
    """
    _, values, slopes, density = samples_of(neuron)
    sizes = density @ (values**2 + slopes**2) / 2
    summands = summands_of(neuron)
    users = Counter(blocks for part in summands for blocks, _ in part.factors)
    scales = {}
    for factors, is_product in sorted(summands, key=lambda part: not part.is_product):
        for blocks, power in factors:
            if is_product and (power > 1 or users[blocks] > 1):
                scale = max(noise, _POWER_NOISE)
            else:
                scale = noise if blocks == factors[-1][0] else 1
            scales.update(dict.fromkeys(blocks, scale / max(1, float(sizes[blocks].sum())) ** 0.5))
    return tuple(scales[k] for k in range(neuron.blocks))
