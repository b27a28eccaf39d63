"""The shape of an estimator's networks, and their starting weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from tnlearn.estimators.model.stabilizers import NARROW, Bounded, is_blind_at_zero, term_scales
from tnlearn.modules.mlp import TNMLP, activation_module
from tnlearn.neuron import CompiledNeuron, compile
from tnlearn.runtime.router import backend

Weights = list[Tensor]
"""One member's weight and bias of each layer in turn, in the shapes that `TNLinear` has."""


@dataclass(frozen=True)
class Architecture:
    """One member network for each expression.

    A lone neuron is in every hidden layer, and with `neuron_in_head` in the output layer too. In a portfolio
    it is in the first layer only, so that the members' later layers are alike and run as one batch.
    """

    expressions: tuple[str, ...]
    portfolio: bool
    sizes: tuple[int, ...]
    activations: tuple[str, ...]
    stabilize: bool
    neuron_in_head: bool = False

    def neurons(self, member: int) -> list[CompiledNeuron]:
        """The neuron of each layer."""
        layers = len(self.sizes) - 1
        own = 1 if self.portfolio else max(1, layers - (not self.neuron_in_head))
        return [compile(self.expressions[member])] * own + [compile("x")] * (layers - own)

    @cached_property
    def lifted(self) -> bool:
        """Whether the neuron's inputs are moved clear of zero."""
        deep = len(self.sizes) > 2 and not self.portfolio
        return self.stabilize and deep and is_blind_at_zero(compile(self.expressions[0]))

    def activation_modules(self) -> list[nn.Module]:
        if not self.stabilize:
            return [activation_module(name) for name in self.activations]
        lifts = [self.lifted] * (len(self.activations) - 1) + [False]
        return [Bounded(*args) for args in zip(self.activations, self.sizes[1:], lifts)]

    def network(self, member: int, weights: Sequence[Tensor]) -> TNMLP:
        """A member with these weights. It is built on no device, so it draws no random numbers."""
        network = TNMLP(self.sizes, self.activation_modules(), self.neurons(member), device="meta")
        own = [tensor.clone(memory_format=torch.contiguous_format) for tensor in weights]
        network.load_state_dict(dict(zip(network.state_dict(), own, strict=True)), assign=True)
        return network

    @backend("torch")  # on the host, whichever route is forced for training
    def start(
        self, member: int, sample: Tensor, generator: torch.Generator, given: Weights | None
    ) -> tuple[Weights, Weights]:
        """A member's starting weights, unless they are `given`, and the factors on their learning rates."""
        weights: Weights = []
        scales: Weights = []
        activations = [*self.activation_modules(), nn.Identity()]
        for layer, (neuron, activation) in enumerate(zip(self.neurons(member), activations)):
            n_in, n_out = self.sizes[layer : layer + 2]
            blocks = term_scales(neuron, sample) if self.stabilize else sample.new_ones(neuron.blocks)
            scale = blocks.repeat_interleave(n_in).expand(n_out, -1)
            if given:
                weight, bias = given[2 * layer : 2 * layer + 2]
            else:
                bound = 1 / math.sqrt(n_in)
                weight = sample.new_empty(scale.shape).uniform_(-bound, bound, generator=generator) * scale
                bias = sample.new_empty(n_out).uniform_(-bound, bound, generator=generator)
                if self.stabilize and not layer:
                    # A feature that is always 0 gives no gradient, so random weights on it would stay.
                    weight *= sample.any(0).repeat(neuron.blocks)
                if self.stabilize and (n_out < NARROW or "x" not in neuron.terms):
                    # Centred on the data, no unit starts dead, which a narrow layer would not survive.
                    offset = neuron.linear(sample, weight).mean(0).nan_to_num(0.0, 0.0, 0.0)
                    bias = bias * (n_out >= NARROW) - offset
            weights += [weight, bias]
            scales += [scale, torch.ones_like(bias)]
            sample = activation(neuron.linear(sample, weight, bias))
        return weights, scales
