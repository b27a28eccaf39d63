"""What keeps a deep polynomial trainable: bounded activations, and terms that start at a common size."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tnlearn.compiler.ir import X, const, make
from tnlearn.compiler.network import Prologue
from tnlearn.compiler.reading.parser import substitute
from tnlearn.modules.mlp import activation_module
from tnlearn.modules.whole import PrologueModule, prologue_of
from tnlearn.neuron import CompiledNeuron
from tnlearn.ops.network.op import normalised
from tnlearn.runtime.router import backend

NARROW = 8  # normalising takes two degrees of freedom from a layer, which one below this width cannot spare
NORM_EPSILON = 1e-5
_CAP = 3.0  # the root mean square that a narrow layer approaches
_GAINS = {"sigmoid": 4.0, "softmax": 2.0}  # these are nearly linear on values of size 1
_LIFTS = {"tanh": 2.0, "elu": 2.0}  # these go down to -1, and a lifted value starts at 1
_NONLINEAR = 0.1  # beside a linear term, the others start and learn at this fraction


@lru_cache(maxsize=256)
def _bounded(inner: Prologue, norm: Any, epsilon: float, factor: float, lift: float) -> Prologue:
    activation = substitute(inner.activation, {"x": X if factor == 1 else make("mul", const(factor), X)})
    return Prologue(make("add", activation, const(lift)) if lift else activation, norm, epsilon)


class Bounded(PrologueModule):
    """An activation on normalised values, plus `lift`. It has no parameters."""

    def __init__(self, name: str, width: int, lift: bool) -> None:
        super().__init__()
        self.activation = activation_module(name)
        self.width, self.gain = width, _GAINS.get(name, 1.0)
        self.lift = _LIFTS.get(name, 1.0) if lift else 0.0

    def _steps(self) -> tuple[Any, float, float]:
        """The normalisation, its epsilon, and the factor after it."""
        if self.width < NARROW:
            return "rms", _CAP**2, _CAP * self.gain
        return "layer", NORM_EPSILON, self.gain

    @property
    def prologue(self) -> Prologue | None:
        inner = prologue_of(self._modules["activation"])
        return inner and _bounded(inner, *self._steps(), self.lift)

    def forward(self, input: Tensor) -> Tensor:
        norm, epsilon, factor = self._steps()
        input = normalised(input, self.width, norm, epsilon)
        output = self.activation(input if factor == 1 else factor * input)
        return output + self.lift if self.lift else output

    def extra_repr(self) -> str:
        return f"width={self.width}, gain={self.gain}, lift={self.lift}"


@backend("torch")  # these probes run on the host, whichever route is forced for training
def term_values(term: CompiledNeuron, x: Tensor) -> Tensor:
    """A term at each element of `x`, as a neuron of one input with weights of 1."""
    return term.linear(x.unsqueeze(-1), x.new_ones((1, term.blocks))).squeeze(-1)


@torch.inference_mode(False)
@torch.enable_grad()
def values_and_slopes(term: CompiledNeuron, points: Tensor) -> tuple[Tensor, Tensor]:
    x = points.clone().requires_grad_()
    values = term_values(term, x)
    return values.detach(), torch.autograd.grad(values.sum(), x)[0] if values.requires_grad else 0 * points


def is_blind_at_zero(neuron: CompiledNeuron) -> bool:
    """Whether the neuron is flat at 0 but not far from it, as x**2 is. It cannot use centred inputs."""
    points = torch.tensor([0.0, -4.0, 4.0], dtype=torch.float64)
    values, slopes = map(torch.stack, zip(*(values_and_slopes(term, points) for term in neuron.parts)))
    return bool(values.isfinite().all() and (slopes[:, 0] == 0).all() and (slopes[:, 2].abs() > 0.01).any())


def term_scales(neuron: CompiledNeuron, inputs: Tensor, each_input: bool) -> Tensor:
    """The factors on a layer's starting weights and learning rates, as (blocks, inputs), from a sample of its inputs.

    A block has one factor, unless `each_input` has units of its own.
    """
    terms = neuron.expand(inputs.double()).unflatten(1, (neuron.blocks, -1))
    squares = terms.square().mean(0)
    squares = squares if each_input else squares.mean(1, keepdim=True).expand_as(squares)
    scales = 1 / squares.sqrt().clamp(min=1).nan_to_num(1.0, 1.0)
    points = torch.tensor([[-1.7], [0.3], [2.9]], dtype=torch.float64)
    linear = (neuron.expand(points) == points).all(0)[:, None]
    return (torch.where(linear, scales, _NONLINEAR * scales) if linear.any() else scales).float()
