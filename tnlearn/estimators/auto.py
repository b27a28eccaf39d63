"""What `neurons="auto"` chooses: its neuron, its network and how they start and train.

The first layer learns a few waves and steps for every feature, and a gain for each term. There are two kinds of
network: one with smooth terms, of which it keeps few, and one with fine terms. Five of each kind each hold out
another fifth of the rows, which choose its best epoch and the weights of the two kinds.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from tnlearn.estimators.data.split import FOLDS
from tnlearn.estimators.model.architecture import Architecture, Weights, layer_weights
from tnlearn.estimators.training.optimizers import OPTIMIZERS, Optimizer

if TYPE_CHECKING:
    from tnlearn.estimators.training.flat import FlatNetworks


class Kind(NamedTuple):
    """A kind of member.

    Attributes:
        frequency: the deviation of its waves' starting frequencies.
        sparsity: the L1 penalty on its gains, as a share of the validation loss.
    """

    neuron: str
    frequency: float
    sparsity: float


KINDS = (
    Kind("g*x + waves(x, 3, learn=True) + steps(x, 3, sharpness=5, learn=True); g=1", 1.5, 1e-2),
    Kind("g*x + waves(x, 4, learn=True) + steps(x, 2, sharpness=16, learn=True); g=1", 10.0, 1.5e-3),
)
LAYERS, ACTIVATION, RATE = (96, 64), "silu", 0.025

_ROWS = 3000  # the decay and the sparsities suit a table of this length
_DECAY = 0.1
_HEIGHT = 0.3  # where the gain of a wave or a step starts
_INNER_RATE = 2.0  # the factor on the rate of what the terms learn
_GAINS = ("g", "heights")


def neurons() -> list[str]:
    """Each member's."""
    return [kind.neuron for kind in KINDS for _ in range(FOLDS)]


def batch_size(rows: int) -> int:
    return 128 * min(8, math.ceil(math.sqrt(rows / 20_000)))


def optimizer(rows: int) -> Optimizer:
    """AdamW with a short memory of the gradient's size. More rows need less decay."""
    rule = OPTIMIZERS["adam"].rule._replace(second_decay=0.95)
    return Optimizer(rule, _DECAY * min(1, math.sqrt(_ROWS / rows)))


def _stem(name: str) -> str:
    return name.rpartition(".")[2].partition("_")[0]


def gain_penalties(flat: "FlatNetworks", rows: int) -> Tensor:
    """The factor on each gain's absolute value, for a loss of 1. It switches off what only fits noise."""
    buffer = torch.zeros((flat.members, flat.size), dtype=torch.float32)
    for member in range(flat.members):
        for name, view in flat.unpack(buffer, member).items():
            if _stem(name) in _GAINS:
                view.fill_(KINDS[member // FOLDS].sparsity * math.sqrt(_ROWS / rows))
    return buffer


def _draw(kind: Kind, name: str, start: Tensor, sample: Tensor, generator: torch.Generator) -> Tensor:
    """A learned parameter's starting values, which differ from member to member."""
    uniform = torch.empty_like(start).uniform_(generator=generator)
    if name == "frequencies":
        return uniform.normal_(0, kind.frequency, generator=generator)
    if name == "phases":
        return 2 * math.pi * uniform
    if name == "knots":  # one in each equal share of the rows
        shares = (torch.arange(len(start))[:, None] + uniform) / len(start)
        return sample.sort(0).values.gather(0, (shares * len(sample)).long().clamp(max=len(sample) - 1))
    return _HEIGHT * start if name == "heights" else start


def start(
    architecture: Architecture,
    member: int,
    sample: Tensor,
    generator: torch.Generator,
    kept: Weights | None,
    target_size: float,
) -> tuple[Weights, Weights]:
    """As `Architecture.start`. The output layer starts at 0, so training starts from the trend."""
    weights: Weights = {}
    scales: Weights = {}
    layers = architecture.neurons(member)
    for layer, (neuron, n_in, n_out) in enumerate(zip(layers, architecture.sizes, architecture.sizes[1:])):
        is_last, fan_in = layer == len(layers) - 1, neuron.blocks * n_in
        bound, rate = (0, target_size) if is_last else (1 / math.sqrt(fan_in), 1)
        weight = sample.new_empty(n_out, fan_in).uniform_(-bound, bound, generator=generator)
        bias = sample.new_empty(n_out).uniform_(-bound, bound, generator=generator)
        if not layer:  # a feature that is always 0 gives no gradient, so random weights on it would stay
            weight *= sample.any(0).repeat(neuron.blocks)
        starts = neuron.starting_values(n_in, dtype=sample.dtype)
        inner = {
            name: _draw(KINDS[member // FOLDS], _stem(name), own, sample, generator)
            for name, own in starts.items()
        }
        weights |= layer_weights(layer, weight, bias, inner)
        rates = {name: torch.full_like(own, _INNER_RATE) for name, own in inner.items()}
        scales |= layer_weights(layer, torch.full_like(weight, rate), torch.full_like(bias, rate), rates)
    return kept or weights, scales
