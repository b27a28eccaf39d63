"""The curve that each edge of a linear or convolution layer has learned."""

import inspect
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fusion

from tnlearn.errors import InputError
from tnlearn.modules.base import NeuronModule, restart_learned
from tnlearn.modules.example import visit_inputs
from tnlearn.modules.starts import start_
from tnlearn.neuron import CompiledNeuron


def _is_linear_in_weight(neuron: CompiledNeuron) -> bool:
    return not neuron.description.kept and not neuron.description.unweighted


class EdgeModule(NeuronModule):
    """A layer that adds up one function of one input for each edge, that is, for each weight of its twin."""

    weight: Any
    bias: Any

    def reset_parameters(self) -> None:
        """Start the weight, the bias and the learned parameters as a new layer's do."""
        (weight,) = self._weights_with_terms()
        start_(weight, self.neuron)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -weight.bound, weight.bound)
        restart_learned(self.neuron, self.inner)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Add `param` under `name`, as any module does; but refuse a weight with a BatchNorm folded in, if that is wrong.

        torch's `fuse_conv_bn_eval` and `fuse_linear_bn_eval` scale the weight to scale the output, which with products
        gives another function. They offer no hook, but they call this to set the weight of their copy.
        """
        if name == "weight" and not _is_linear_in_weight(self.neuron):
            callers = traceback.walk_stack(inspect.currentframe())
            if any(frame.f_globals.get("__name__") == fusion.__name__ for frame, _ in callers):
                raise ValueError(
                    f"a BatchNorm cannot be folded into '{self.symbolic_expression}', since its output is not "
                    "proportional to its weight; keep the BatchNorm as a layer of its own"
                )
        super().register_parameter(name, param)

    def edges(self, points: Tensor | Sequence[float]) -> Tensor:
        """Each edge's curve at `points`: the twin's weight shape, then an axis for the points. The bias is left out.

        For a `TNLinear` that is (out_features, in_features, P). `points` is (P,), or (P, inputs) to give each
        feature or channel points of its own. The curves have gradients, so a penalty may use them.

        >>> from tnlearn import TNLinear
        >>> TNLinear(3, 2, "silu(x) + bspline(x)").edges(torch.linspace(-1, 1, 50)).shape
        torch.Size([2, 3, 50])
        """
        blocks = self._edge_weights()
        points = torch.as_tensor(points, dtype=blocks.dtype, device=blocks.device)
        inputs = blocks.shape[1]
        if points.dim() == 1:
            points = points[:, None].expand(-1, inputs)
        if points.dim() != 2 or points.shape[1] != inputs:
            raise InputError(f"the points must be (P,) or (P, {inputs}), not {tuple(points.shape)}")
        return self._as_twins(torch.einsum("pki,kie->pie", self._terms_on(points), blocks)).movedim(0, -1)

    def _edge_weights(self) -> Tensor:
        """The weight as (blocks, inputs, edges of one input)."""
        if self.neuron.has_products:
            raise ValueError(
                f"a product of projections mixes the inputs, so the edges of '{self.symbolic_expression}' "
                "have no curves of their own"
            )
        return self._by_input(torch.stack(self.term_weights()))

    def _terms_on(self, rows: Tensor) -> Tensor:
        """Each block's function of (rows, inputs), as (rows, blocks, inputs)."""
        return self.neuron.expand(rows, self.inner).unflatten(1, (self.neuron.blocks, rows.shape[1]))

    def _rows_of(self, input: Tensor, most: int) -> Tensor:
        """An input of the layer as (rows, inputs), in float64 on the weight's device.

        Beyond `most` rows, it is a sample of them and each feature's extremes.
        """
        rows = self._inputs_last(input.detach())
        rows = rows.reshape(-1, rows.shape[-1])
        if not len(rows) or not rows.isfinite().all():
            raise InputError("the inputs of a layer must be finite, and there must be at least one")
        if len(rows) > most:
            generator = torch.Generator().manual_seed(0)
            chosen = torch.randperm(len(rows), generator=generator, device="cpu")[: most - 2]
            rows = torch.cat([rows[chosen], torch.stack(rows.aminmax(dim=0))])
        return rows.to(self.weight.device, torch.float64)

    def term_weights(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _by_input(self, blocks: Tensor) -> Tensor:
        """(n, *the twin's weight shape) as (n, inputs, edges of one input)."""
        raise NotImplementedError

    def _as_twins(self, by_input: Tensor) -> Tensor:
        """The inverse of `_by_input`."""
        raise NotImplementedError

    def _inputs_last(self, input: Tensor) -> Tensor:
        """An input of the layer, checked, with its features or channels on the last axis."""
        raise NotImplementedError

    def _with_neuron(self, neuron: CompiledNeuron) -> "EdgeModule":
        """A layer with the same settings and another neuron, on the meta device."""
        raise NotImplementedError


def inputs_of_layers(model: nn.Module, x: Any, most: int) -> dict[EdgeModule, Tensor]:
    """The rows that reach each linear or convolution layer when `model` runs on `x`, in the order of the calls."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, EdgeModule):
        return {model: model._rows_of(torch.as_tensor(x), most)}
    found: dict[EdgeModule, list[Tensor]] = {}

    def keep(layer: EdgeModule, input: Tensor) -> None:
        found.setdefault(layer, []).append(layer._rows_of(input, most).clone())

    visit_inputs(model, x, [layer for layer in model.modules() if isinstance(layer, EdgeModule)], keep)
    if not found:
        raise ValueError(f"this {type(model).__name__} calls no task-based linear or convolution layer")
    return {layer: torch.cat(rows) for layer, rows in found.items()}
