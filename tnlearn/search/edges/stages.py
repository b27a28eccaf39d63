"""A trained model as its linear layers and activations, and how much each edge matters on some rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tnlearn.compiler.backends.bytecode import Floats
from tnlearn.compiler.ir import Node
from tnlearn.errors import InputError
from tnlearn.inputs.arrays import from_torch
from tnlearn.modules.linear import TNLinear
from tnlearn.modules.mlp import TNMLP
from tnlearn.modules.whole import prologue_of


@dataclass
class Stage:
    """A linear layer as the rows meet it.

    Attributes:
        inputs: (rows, in).
        means: of each edge, (out, in).
        effects: (out, in), the largest share of an output's variance that each edge's own variance makes.
    """

    layer: TNLinear | nn.Linear
    inputs: Floats
    means: Floats
    effects: Floats


def steps_of(model: nn.Module) -> Iterator[nn.Module]:
    """The linear layers and activations, in the order of a call."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    forward = getattr(type(model), "forward", None)  # a scripted module has none
    if forward is nn.Sequential.forward:
        yield from (step for child in model for step in steps_of(child))  # type: ignore[attr-defined]
    elif isinstance(model, TNMLP) and forward is TNMLP.forward:
        for layer, activation in zip(model.layers, [*model.activations, nn.Identity()]):
            yield from (*steps_of(layer), *steps_of(activation))
    elif not isinstance(model, nn.Dropout):
        if not isinstance(model, TNLinear | nn.Linear):
            activation_of(model)
        yield model


def activation_of(module: nn.Module) -> Node:
    if (prologue := prologue_of(module)) is None or prologue.norm:
        raise ValueError(
            f"a formula cannot be read through {type(module).__name__}: the model must be a TNLinear, a TNMLP, "
            "or an nn.Sequential of those, nn.Linear and common elementwise activations"
        )
    return prologue.activation


def edge_values(layer: TNLinear | nn.Linear, points: Floats) -> Floats:
    """(out, in, points), for (points, in)."""
    with torch.no_grad():
        at = torch.from_numpy(points).to(layer.weight)
        curves = layer.edges(at) if isinstance(layer, TNLinear) else layer.weight[..., None] * at.T
    return np.asarray(from_torch(curves), dtype=np.float64)


@torch.inference_mode(False)
@torch.enable_grad()
def stages_of(steps: Sequence[nn.Module], values: Tensor) -> list[Stage]:
    """Each linear layer's stage."""
    values, met = values.clone().requires_grad_(), []
    for step in steps:
        inputs, values = values, step(values.clone())  # an activation may work in place
        if isinstance(step, TNLinear | nn.Linear):
            met.append((step, np.asarray(from_torch(inputs), dtype=np.float64), values))
    outputs = np.asarray(from_torch(values), dtype=np.float64)
    if not np.isfinite(outputs).all():
        raise InputError("the model is not finite on x")
    gains = [np.zeros(node.shape[1]) for _, _, node in met]
    for output, variance in zip(values.T, outputs.var(0)):
        slopes = torch.autograd.grad(output.sum(), [node for _, _, node in met], retain_graph=True)
        for gain, slope in zip(gains, slopes):
            np.maximum(gain, from_torch(slope.double().square().mean(0)) / (variance or np.inf), out=gain)
    curves = (edge_values(layer, inputs) for layer, inputs, _ in met)
    return [
        Stage(layer, inputs, edges.mean(2), edges.var(2) * gain[:, None])
        for (layer, inputs, _), edges, gain in zip(met, curves, gains)
    ]


@torch.no_grad()
def outputs_of(model: nn.Module, inputs: Tensor) -> Floats:
    """(rows, outputs) of the model itself in evaluation mode. A hook may make it more than its steps."""
    modes = {module: module.training for module in model.modules()}
    try:
        return np.asarray(from_torch(model.eval()(inputs.clone())), dtype=np.float64)
    finally:
        for module, training in modes.items():
            module.training = training
