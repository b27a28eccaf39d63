"""`convert`: give a trained torch model task-based layers, and keep its outputs."""

import math
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from tnlearn.compiler.description import UNWEIGHTED
from tnlearn.compiler.ir import walk
from tnlearn.errors import ExpressionError
from tnlearn.modules import conv
from tnlearn.modules.base import NeuronModule
from tnlearn.modules.conversion.difference import difference
from tnlearn.modules.conversion.finite import why_not_finite
from tnlearn.modules.conversion.weight_reads import reads_of
from tnlearn.modules.conversion.weight_ties import ties_of
from tnlearn.modules.example import outputs_on
from tnlearn.modules.linear import TNLinear
from tnlearn.modules.starts import summands_of
from tnlearn.modules.transformer import TNTransformerEncoder, TNTransformerEncoderLayer
from tnlearn.neuron import CompiledNeuron, compile
from tnlearn.ops.conv.builtin import is_channels_last, to_channels_last
from tnlearn.runtime.private_torch import has_gradient_hooks, hooks_of

Filter = str | Iterable[str] | Callable[[str], bool]
Swap = tuple[list[str], nn.Module]  # the names of a layer, and the layer that it is to become

_CONV = "in_channels out_channels kernel_size stride padding dilation groups padding_mode"
_TWINS: dict[type[nn.Module], tuple[Any, str]] = {  # each class's task-based one, and their settings
    nn.Linear: (TNLinear, "in_features out_features"),
    nn.Conv1d: (conv.TNConv1d, _CONV),
    nn.Conv2d: (conv.TNConv2d, _CONV),
    nn.Conv3d: (conv.TNConv3d, _CONV),
    nn.ConvTranspose1d: (conv.TNConvTranspose1d, f"{_CONV} output_padding"),
    nn.ConvTranspose2d: (conv.TNConvTranspose2d, f"{_CONV} output_padding"),
    nn.ConvTranspose3d: (conv.TNConvTranspose3d, f"{_CONV} output_padding"),
}
_LISTED = 5  # names in a warning, for each reason


def convert(
    model: nn.Module,
    expression: str | CompiledNeuron,
    include: Filter | None = None,
    exclude: Filter | None = None,
    example: Any = None,
) -> nn.Module:
    """Swap the linear and convolution layers of `model` for task-based ones, in place, and return it.

    Each layer's weight becomes that of the term `x`, and the other terms start at zero, so the outputs stay
    as they were. Make the optimizer afterwards. A warning names the layers that are left alone, and says why.

    Args:
        model: any torch module.
        expression: the new layers' terms, such as "x + sin(x)". It must have the term `x`.
        include, exclude: the layers to take, and to leave. Each is a pattern such as "encoder.*.fc1", a list
            of them, or a function of the name. A pattern that fits a module fits all the layers in it.
        example: an input on which to check that the outputs stay: a tensor, a tuple of arguments, or a dict
            of keyword arguments.

    Raises:
        ExpressionError: if there is no term `x`, or a term or its slope is not finite in a layer's dtype.
        ValueError: if the outputs on `example` would change. It names the layer, and the model is as it was.

    >>> model = convert(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)), "x + sin(x)", exclude="2")
    >>> [type(layer).__name__ for layer in model]
    ['TNLinear', 'ReLU', 'Linear']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    neuron = compile(expression)
    _check_neuron(neuron)
    layers, obstacles = _layers(model), left_alone(model)
    names = [name for aliases in layers.values() for name in aliases]
    taken = set(names) if include is None else _matching(include, names)
    excluded = set() if exclude is None else _matching(exclude, names)
    skipped: dict[str, str] = {}
    # All are built before any is swapped, so that a failure leaves the model as it was.
    swaps: list[Swap] = []
    for layer, aliases in layers.items():
        if taken.intersection(aliases) and excluded.isdisjoint(aliases):
            if aliases[0] in obstacles:
                skipped[aliases[0]] = obstacles[aliases[0]]
            else:
                swaps.append((aliases, _replacement(layer, neuron)))
    if example is not None and swaps:
        _check_example(model, swaps, example)
    if skipped or not swaps:
        warnings.warn(_report(len(swaps), skipped), stacklevel=2)
    _swap(model, swaps)
    return model


def _swap(model: nn.Module, swaps: list[Swap]) -> ExitStack:
    """Make the swaps. To leave the context that this returns undoes them."""
    undo = ExitStack()
    for names, replacement in swaps:
        _become(model.get_submodule(names[0]), replacement, undo)
        for name in names:
            parent = model.get_submodule(name.rpartition(".")[0])
            if type(parent) is nn.TransformerEncoderLayer:  # its inference kernel would skip the terms
                undo.callback(setattr, parent, "__class__", type(parent))
                parent.__class__ = TNTransformerEncoderLayer
    return undo


def _check_example(model: nn.Module, swaps: list[Swap], example: Any) -> None:
    before = outputs_on(model, example)
    if not before:
        raise ValueError("the model returns no tensor on the example, so there is nothing to check")

    def change_after(count: int) -> str:
        with _swap(model, swaps[:count]):
            return difference(model, example, before)

    if change_after(len(swaps)):
        count = bisect_left(range(len(swaps)), True, key=lambda count: bool(change_after(count)))
        if not count:
            raise ValueError("the model's outputs on the example differ from call to call")
        name = swaps[count - 1][0][0] or "the model itself"
        raise ValueError(f"once {name} is swapped, {change_after(count)}; put that layer in `exclude`")


def left_alone(model: nn.Module) -> dict[str, str]:
    """The linear and convolution layers of `model` that `convert` would not swap, each with the reason."""
    ties, reasons = ties_of(model), {}
    for layer, aliases in _layers(model).items():
        if layer in ties:
            reasons[aliases[0]] = f"its weight is tied to {ties[layer]}"
        elif readers := [reader for name in aliases for reader in _readers(model, name)]:
            reasons[aliases[0]] = f"its weight is read directly by {type(readers[0]).__name__}"
        elif reason := _obstacle(layer):
            reasons[aliases[0]] = reason
    return reasons


def _check_neuron(neuron: CompiledNeuron) -> None:
    if "x" not in neuron.terms:
        raise ExpressionError(f"convert keeps the weights as the term x, which '{neuron.expression}' lacks")
    products = [term for term in neuron.parts if term.has_products]
    if sum(term.blocks for term in neuron.parts) != neuron.blocks or not all(map(_can_start, products)):
        raise ExpressionError(
            "a product can start at zero and still learn only if each factor has a weight of its own, as in "
            f"<w1, x>*<w2, x>; '{neuron.expression}' has a power, a tied weight or a factor without one"
        )
    _check_finite(neuron, torch.float64)


def _check_finite(neuron: CompiledNeuron, dtype: torch.dtype) -> None:
    for term in neuron.parts:
        if reason := why_not_finite(term, dtype):
            raise ExpressionError(reason)


def _can_start(product: CompiledNeuron) -> bool:
    blocks = [use.block for use in product.description.uses]
    powers = any(node.op == "pow" for node in walk([product.description.formula]))
    return len(set(blocks) - {UNWEIGHTED}) == len(blocks) and not powers


def _layers(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Each linear or convolution layer, with all of its names: one module may stand in several places."""
    layers: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if issubclass(type(module), tuple(_TWINS)) and not isinstance(module, NeuronModule):
            layers[module].append(name)
    return layers


def _ancestors(name: str) -> list[str]:
    """The names of the modules on the way to `name`, and then `name`."""
    return list(accumulate(name.split("."), "{}.{}".format))


def _matching(wanted: Filter, names: list[str]) -> set[str]:
    if callable(wanted):
        return set(filter(wanted, names))
    found = set()
    for pattern in [wanted] if isinstance(wanted, str) else wanted:
        fitting = {name for name in names if any(fnmatchcase(part, pattern) for part in _ancestors(name))}
        if not fitting:
            examples = ", ".join(map(repr, names[:_LISTED]))
            raise ValueError(f"{pattern!r} fits no linear or convolution layer; the names begin {examples}")
        found |= fitting
    return found


def _readers(model: nn.Module, name: str) -> list[nn.Module]:
    """The modules above the layer `name` that read its weight, nearest first."""
    readers = []
    for path in reversed(["", *_ancestors(name)[:-1]]):
        module: Any = model.get_submodule(path)
        # These read the weights only for an inference kernel that `TNTransformerEncoderLayer` turns off.
        ours = type(module) is nn.TransformerEncoderLayer or isinstance(module, TNTransformerEncoderLayer)
        stacks = (nn.TransformerEncoder, TNTransformerEncoder)
        ignored = (*stacks, nn.TransformerEncoderLayer, TNTransformerEncoderLayer) if ours else stacks
        if reads_of(module.__class__, ignored).covers(name[len(path) :].lstrip(".")):
            readers.append(module)
    return readers


def _obstacle(layer: Any) -> str:
    """What a task-based layer in its place would lose, or "" if nothing."""
    if type(layer) not in _TWINS:
        return f"it is a {type(layer).__name__}, which may compute something else"
    if "forward" in vars(layer) or hooks_of(layer):
        return "it has hooks"
    if set(layer.state_dict()) - {"weight", "bias"} or type(layer.weight) is not nn.Parameter:
        return "it holds something other than a plain weight and bias"
    if not layer.weight.is_floating_point():
        return f"its weight is {layer.weight.dtype}"
    if has_gradient_hooks(layer.weight):
        return "its weight has hooks"
    if layer.weight.shape != (shape := type(layer)(**_settings(layer)).weight.shape):
        return f"its weight is {tuple(layer.weight.shape)}, but its settings say {tuple(shape)}"
    return ""


def _settings(layer: nn.Module) -> dict[str, Any]:
    """The arguments of a layer like this one. On no device, it draws no random numbers."""
    return {"device": "meta", **{name: getattr(layer, name) for name in _TWINS[type(layer)][1].split()}}


def _replacement(layer: Any, neuron: CompiledNeuron) -> nn.Module:
    old = layer.weight.detach()
    _check_finite(neuron, old.dtype)
    new = _TWINS[type(layer)][0](**_settings(layer), symbolic_expression=neuron)
    zeros = old.new_zeros(new.weight.shape)
    new.weight = nn.Parameter(
        to_channels_last(zeros) if is_channels_last(old) else zeros, layer.weight.requires_grad
    )
    with torch.no_grad():
        blocks = new.term_weights()
        blocks[sum(term.blocks for term in neuron.parts[: neuron.terms.index("x")])].copy_(old)
        for factors, _ in summands_of(neuron):
            for members, _ in factors[:-1]:  # with two factors at zero, neither would have a gradient
                for k in members:
                    blocks[k].copy_(nn.init.kaiming_uniform_(torch.empty_like(old), math.sqrt(5)))
    features = layer.in_features if isinstance(layer, nn.Linear) else layer.in_channels
    new._add_inner(features, device=old.device, dtype=old.dtype)
    new.requires_grad_(layer.weight.requires_grad).train(layer.training)
    vars(new.weight).update(vars(layer.weight))
    return new


def _become(layer: nn.Module, new: nn.Module, undo: ExitStack) -> None:
    """The layer stays the same object, so that what was set on it stays, and so does every reference to it."""
    undo.callback(_restore, layer, type(layer), dict(vars(layer)), layer.weight)
    common = vars(nn.Module())
    vars(layer).update({name: value for name, value in vars(new).items() if name not in common})
    layer.__class__, layer.weight, layer._modules = type(new), new.weight, layer._modules | new._modules


def _restore(layer: nn.Module, kind: type[nn.Module], attributes: dict[str, Any], weight: Any) -> None:
    layer.__class__, layer.__dict__, layer.weight = kind, attributes, weight


def _report(swapped: int, skipped: dict[str, str]) -> str:
    by_reason = defaultdict(list)
    for name, reason in skipped.items():
        by_reason[reason].append(name or "the model itself")
    lines = [f"convert swapped {swapped} linear and convolution layers, and left {len(skipped)} alone"]
    for reason, names in by_reason.items():
        more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        lines.append(f"  {', '.join(names[:_LISTED])}{more}: {reason}")
    return "\n".join(lines)
