"""The shape of an estimator's networks, and their starting weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from tnlearn.compiler.network import Prologue
from tnlearn.estimators.model.stabilizers import NARROW, Bounded, is_blind_at_zero, term_scales
from tnlearn.estimators.model.trend import Trend, TrendMLP
from tnlearn.modules.mlp import TNMLP, activation_module
from tnlearn.modules.whole import prologue_of
from tnlearn.neuron import CompiledNeuron, compile
from tnlearn.runtime.network import CompiledNetwork, network_of
from tnlearn.runtime.router import backend

Weights = dict[str, Tensor]
"""One member's parameters, with the names and shapes that `TNMLP` has."""


def layer_weights(layer: int, weight: Tensor, bias: Tensor, inner: Mapping[str, Tensor]) -> Weights:
    own = {"weight": weight, "bias": bias, **{f"inner.{name}": tensor for name, tensor in inner.items()}}
    return {f"layers.{layer}.{name}": tensor for name, tensor in own.items()}


@dataclass(frozen=True)
class Architecture:
    """One member network for each expression.

    A lone neuron is in every hidden layer, and with `neuron_in_head` in the output layer too. In a portfolio
    it is in the first layer only, so that the members' later layers are alike and run as one batch.
    Its `recipe` is "auto", "race" for a searcher's neurons, or nothing for a list that the user gave.
    """

    expressions: tuple[str, ...]
    portfolio: bool
    sizes: tuple[int, ...]
    activations: tuple[str, ...]
    stabilize: bool
    neuron_in_head: bool = False
    recipe: str = ""

    def neurons(self, member: int) -> list[CompiledNeuron]:
        """The neuron of each layer."""
        layers = len(self.sizes) - 1
        own = 1 if self.portfolio else max(1, layers - (not self.neuron_in_head))
        return [compile(self.expressions[member])] * own + [compile("x")] * (layers - own)

    def inner_shapes(self, member: int) -> dict[tuple[int, str], tuple[int, ...]]:
        """The shape of each parameter that the terms learn, by its layer and name."""
        return {
            (layer, name): (*values.shape[:-1], width)
            for layer, (neuron, width) in enumerate(zip(self.neurons(member), self.sizes))
            for name, values in neuron.starting_values(1).items()
        }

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

    @cached_property
    def shared_activations(self) -> list[nn.Module]:
        """`activation_modules` that belong to no network, made once for all who only call them."""
        return self.activation_modules()

    def compiled(self, member: int, prepared: bool = False) -> CompiledNetwork | None:
        """A member as one description, unless an activation has none. If `prepared`, it takes the first terms."""
        prologues, neurons = [Prologue(), *map(prologue_of, self.shared_activations)], self.neurons(member)
        neurons[0] = compile("x") if prepared else neurons[0]
        layers = tuple((prologue, neuron.basis) for prologue, neuron in zip(prologues, neurons))
        return None if None in prologues else network_of(layers)

    def network(self, member: int, weights: Weights, trend: Trend | None = None) -> TNMLP:
        """A member with these weights. It is built on no device, so it draws no random numbers."""
        kind = TrendMLP if trend else TNMLP
        network = kind(self.sizes, self.activation_modules(), self.neurons(member), device="meta")
        own = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}
        network.load_state_dict(own, assign=True)
        if trend:
            network.trend = trend
        return network

    @backend("torch")  # on the host, whichever route is forced for training
    def start(
        self,
        member: int,
        sample: Tensor,
        generator: torch.Generator,
        kept: Weights | None,
        as_given: bool,
        target_size: float,
    ) -> tuple[Weights, Weights]:
        """A member's starting weights, unless they are `kept` from a fit, and the factors on their learning rates.

        Inputs that are `as_given` are not centred or alike in size. The outputs start and learn at `target_size`.
        """
        weights: Weights = {}
        scales: Weights = {}
        activations = [*self.shared_activations, nn.Identity()]
        for layer, (neuron, activation) in enumerate(zip(self.neurons(member), activations)):
            n_in, n_out = self.sizes[layer : layer + 2]
            raw, size = as_given and layer == 0, target_size if layer == len(activations) - 1 else 1
            factors = (
                term_scales(neuron, sample, raw) if self.stabilize else sample.new_ones(neuron.blocks, n_in)
            )
            scale = (size * factors).flatten().expand(n_out, -1)
            inner = neuron.starting_values(n_in, dtype=sample.dtype)
            if kept:
                weight, bias = kept[f"layers.{layer}.weight"], kept[f"layers.{layer}.bias"]
                inner = {name: kept[f"layers.{layer}.inner.{name}"] for name in inner}
            else:
                bound = 1 / math.sqrt(n_in)
                weight = sample.new_empty(scale.shape).uniform_(-bound, bound, generator=generator) * scale
                bias = sample.new_empty(n_out).uniform_(-bound, bound, generator=generator) * size
                if self.stabilize and not layer:
                    # A feature that is always 0 gives no gradient, so random weights on it would stay.
                    weight *= sample.any(0).repeat(neuron.blocks)
                if self.stabilize and (raw or n_out < NARROW or "x" not in neuron.terms):
                    # Centred on the data, no unit starts dead, which a narrow layer would not survive.
                    offset = neuron.linear(sample, weight).mean(0).nan_to_num(0.0, 0.0, 0.0)
                    bias = bias * (n_out >= NARROW) - offset
            weights |= layer_weights(layer, weight, bias, inner)
            ones = {name: torch.ones_like(tensor) for name, tensor in inner.items()}
            scales |= layer_weights(layer, scale, torch.full_like(bias, size), ones)
            sample = activation(neuron.linear(sample, weight, bias, inner))
        return weights, scales
