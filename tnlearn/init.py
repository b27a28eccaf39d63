"""Starts for the weights of task-based layers, in the style of `torch.nn.init`.

Each function takes a layer or a whole model, changes its task-based layers in place, and returns it.
"""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tnlearn.modules.base import NeuronModule
from tnlearn.modules.curves.edges import EdgeModule
from tnlearn.modules.example import visit_inputs
from tnlearn.modules.starts import draw_, linear_shares, noise_scales, samples_of, summands_of
from tnlearn.neuron import CompiledNeuron

__all__ = ["linear_start_", "preserve_variance_", "siren_"]

Model = TypeVar("Model", bound=nn.Module)


def linear_start_(module: Model, gain: float = 1.0) -> Model:
    """Start each layer as a linear one: the term `x` gets weights as in its `torch.nn` twin, and the others zeros.

    In a product of projections only the last factor is zero, so that it has a gradient. A factor that is squared
    or shared would have none at zero, and starts small. A neuron without `x` starts as the mix of its terms that
    comes closest to `x`. Biases stay as they are.

    Args:
        module: a layer or a model. It is changed in place, and returned.
        gain: a factor on the weights of the linear map.

    Raises:
        ValueError: if a layer's terms cannot come near `x`, as `x**2` cannot. Nothing is then changed.

    >>> from tnlearn import TNLinear
    >>> [bool(block.any()) for block in linear_start_(TNLinear(4, 2, "x + x**2")).term_weights()]
    [True, False]
    """
    layers = _layers_of(module)
    for name, layer in layers.items():
        if linear_shares(layer.neuron) is None:
            raise ValueError(
                f"{name or 'the layer'} cannot start as a linear layer: the terms of "
                f"'{layer.symbolic_expression}' do not come near x; add the term x"
            )
    for layer in layers.values():
        shares = [gain * share for share in linear_shares(layer.neuron) or ()]
        for weight in layer._weights_with_terms():
            draw_(weight, shares, noise_scales(layer.neuron, 0))
    return module


def preserve_variance_(module: Model, x: Any = None, gain: float = 1.0) -> Model:
    """Draw the weights so that each layer's outputs have a mean square of about `gain**2`, and zero its biases.

    Each term gives an equal part of that mean square. A family counts as one term.

    Args:
        module: a layer or a model. It is changed in place, and returned.
        x: an input of `module`, or a tuple of its arguments. Linear and convolution layers are then scaled in
            turn, for the inputs that reach them. Without it, every layer's input is taken to be standard normal.
        gain: the root mean square that the outputs should have.

    Raises:
        ValueError: if a term is not finite on those inputs.

    >>> from tnlearn import TNLinear
    >>> layer = preserve_variance_(TNLinear(300, 300, "x + x**2 + fourier(x, 4)"))
    >>> round(layer(torch.randn(500, 300)).std().item())
    1
    """
    waiting = {layer: name for name, layer in _layers_of(module).items()}

    def start(layer: Any, inputs: Tensor | None = None) -> None:
        if layer not in waiting:  # it has been called before
            return
        name = waiting.pop(layer)
        scales = _variance_scales(layer.neuron, _mean_squares(layer, inputs), gain, name or "the layer")
        for weight in layer._weights_with_terms():
            draw_(weight.keeping_variance(), [0] * len(scales), scales)
        for key, parameter in layer.named_parameters(recurse=False):
            if "bias" in key:
                nn.init.zeros_(parameter)

    if x is not None:
        for layer in [layer for layer in waiting if not isinstance(layer, EdgeModule)]:
            start(layer)
        visit_inputs(module, x, waiting, start)
    for layer in list(waiting):
        start(layer)
    return module


def siren_(module: Model, w0: float = 30.0) -> Model:
    """The start of Sitzmann et al., "Implicit Neural Representations with Periodic Activation Functions" (2020).

    The sines may be the terms of the layers, such as `sin(30*x)`, or an activation `torch.sin` between plain
    layers. A layer's weights start uniform within sqrt(6 / inputs), divided by the factor inside the next sine.

    Args:
        module: a layer or a model, whose layers are in the order in which they run. It is changed in place, and
            returned.
        w0: if the first layer's term is `x`, it takes the coordinates, in [-1, 1], and its frequencies start
            within `w0 / inputs`. Raise it for finer detail.

    >>> from tnlearn import TNMLP
    >>> siren = siren_(TNMLP((2, 64, 64, 1), "identity", ["x", "sin(30*x)", "sin(30*x)"]))
    >>> bool(siren.layers[0].weight.abs().max() <= 1 / 2)
    True
    """
    layers = list(_layers_of(module).values())
    for i, layer in enumerate(layers):
        neuron, is_last = layer.neuron, i + 1 == len(layers)
        frequency = _frequency((layer if is_last else layers[i + 1]).neuron)
        for weight in layer._weights_with_terms():
            fan_in = max(1, weight.fan_in * neuron.blocks)
            bound = w0 / fan_in if i == 0 and neuron.expression == "x" else math.sqrt(6 / fan_in)
            nn.init.uniform_(weight.tensor, -bound / frequency, bound / frequency)
        if isinstance(layer, EdgeModule) and layer.bias is not None and not is_last:
            bound = w0 / (frequency * math.sqrt(fan_in))
            nn.init.uniform_(layer.bias, -bound, bound)
    return module


def _layers_of(module: nn.Module) -> dict[str, NeuronModule]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"a start is for a layer or a model, not a {type(module).__name__}")
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, NeuronModule)}
    if not layers:
        raise ValueError(f"this {type(module).__name__} has no task-based layer")
    return layers


@torch.no_grad()
def _mean_squares(layer: Any, inputs: Tensor | None) -> Tensor:
    """The mean square of each block's function, on `inputs` or on standard normal ones."""
    if inputs is None:
        samples = samples_of(layer.neuron)
        return samples.density @ samples.values**2
    return layer._terms_on(layer._rows_of(inputs, 4096)).square().mean((0, 2))


def _variance_scales(neuron: CompiledNeuron, squares: Tensor, gain: float, name: str) -> list[float]:
    """For each block, the standard deviation of its weights times the root of the fan-in."""
    summands, scales = summands_of(neuron), [0.0] * neuron.blocks
    for factors, _ in summands:
        # A normal variable of variance v has the mean square (2n - 1)!! * v**n in its n-th power.
        moments = math.prod(math.prod(range(1, 2 * power, 2)) for _, power in factors)
        variance = (gain**2 / len(summands) / moments) ** (1 / sum(power for _, power in factors))
        for blocks, _ in factors:
            total = float(squares[blocks].sum())
            if not 0 < total < math.inf:
                raise ValueError(
                    f"a term of '{neuron.expression}' is not finite, or is zero throughout, on the inputs of "
                    f"{name}; pass inputs `x` that suit it"
                )
            scales[blocks.start : blocks.stop] = [math.sqrt(variance / total)] * len(blocks)
    return scales


def _frequency(neuron: CompiledNeuron) -> float:
    """w for the term sin(w*x), and 1 for x: the steepest slope of any term over its largest value, or 1 if less."""
    samples = samples_of(neuron)
    ratios = samples.slopes.abs().amax(0) / samples.values.abs().amax(0)
    return max([1.0, *ratios.nan_to_num(0).tolist()])
