"""The importer of what tnlearn 0.2 saved: the state dicts of its layers, and its MLP files."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tnlearn.compiler.ir import Node, X
from tnlearn.compiler.printer import show
from tnlearn.modules.finite import where_not_finite
from tnlearn.modules.mlp import TNMLP, Activation
from tnlearn.modules.old_terms import base_functions, legacy_functions, shares
from tnlearn.modules.transformer import TNTransformerDecoderLayer
from tnlearn.neuron import CompiledNeuron

Model = TypeVar("Model", bound=nn.Module)
State = dict[str, Tensor]
Blocks = list[tuple[Node, Tensor]]
"""The old weights of one layer, each with the function of x that it multiplied."""

_MLP_KEY = re.compile(r"(?:module\.)?(\d+)\.(?:bias|weight|(?:[wcb]_)?weights\.\d+)")
_RESET_GATE = (
    "the GRU cell of tnlearn 0.2 ignored the reset gate, so no GRU gives its outputs; train it again"
)


def import_state_dict(
    model: Model,
    state_dict: Mapping[str, Tensor] | str | os.PathLike[str],
    expression: str | Mapping[str, str],
) -> Model:
    """Load what tnlearn 0.2 saved into the same model, built from this version's layers, and return it.

    The outputs are then those that tnlearn 0.2 gave. Where they could not be, a `ValueError` says why, and
    the model is unchanged.

    Args:
        state_dict: the state dict, or the file that holds it.
        expression: as it was written there. The file does not record it, and a factor such as that of
            `0.5*torch.sin(x)` was part of the term, and moves into the weights. Where layers differ, it
            is a dict from the names of modules to their expressions, with "" for all others.

    >>> from tnlearn import TNLinear
    >>> old = {"weight": torch.tensor([[1.0, 1.0, 1.0]])}
    >>> import_state_dict(TNLinear(1, 1, "x + x**2", bias=False), old, "x + 0.5*x**2 + x*x").weight.data
    tensor([[1.0000, 1.5000]])
    """
    own = model.state_dict()
    state = _tensors(state_dict, wrapped=any(key.startswith("module.") for key in own))
    for name, layer in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        try:
            _check_computes_the_same(layer)
            if hasattr(layer, "term_weights"):
                old = {
                    key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)
                }
                new = _translate(layer, old, _expression_of(name, expression))
                state.update({prefix + key: tensor for key, tensor in (old | new).items()})
        except ValueError as error:
            raise ValueError(f"cannot import {name or type(layer).__name__}: {error}") from error
    _check_fit(state, own)
    model.load_state_dict(state)
    return model


def is_mlp_state(contents: object) -> bool:
    """Whether `contents` is what the `save` of an estimator of tnlearn 0.2 wrote."""
    return (
        isinstance(contents, Mapping)
        and bool(contents)
        and all(_MLP_KEY.fullmatch(str(key)) and isinstance(value, Tensor) for key, value in contents.items())
    )


def has_plain_head(state_dict: Mapping[str, Tensor]) -> bool:
    """Whether an MLP file is a regressor's. A classifier's last layer was task-based like the others."""
    return any(key.endswith(".weight") for key in state_dict)


def import_mlp(
    state_dict: Mapping[str, Tensor], expression: str, activation: Activation | Sequence[Activation] = "relu"
) -> TNMLP:
    """The network in an MLP file of tnlearn 0.2, which records neither `expression` nor `activation`.

    It draws no random numbers.
    """
    state = _tensors(state_dict, wrapped=False)
    layers = [
        _mlp_layer(state, f"{i}.", expression) for i in takewhile(lambda i: f"{i}.bias" in state, count(0, 2))
    ]
    if state or not layers:
        raise ValueError(f"this is not an MLP of tnlearn 0.2 that can be imported; it holds {_some(state)}")
    if any(weight.dim() != 2 for blocks, _, _ in layers for _, weight in blocks):
        raise ValueError("this is not an MLP of tnlearn 0.2: its weights are not matrices")
    shapes = [blocks[0][1].shape for blocks, _, _ in layers]
    sizes, expressions = [shapes[0][1], *(shape[0] for shape in shapes)], [text for *_, text in layers]
    network = TNMLP(sizes, activation, expressions, device="meta", dtype=torch.float32)
    for i, (blocks, bias, _) in enumerate(layers):
        layer: Any = network.layers[i]
        state |= {
            f"layers.{i}.weight": _folded(layer.neuron, blocks).float(),
            f"layers.{i}.bias": bias.float(),
        }
    _check_fit(state, network.state_dict())
    network.load_state_dict({key: tensor.to("cpu", copy=True) for key, tensor in state.items()}, assign=True)
    return network


def _mlp_layer(state: State, prefix: str, expression: str) -> tuple[Blocks, Tensor, str]:
    """Take one layer out of `state`: its weights, its bias and its expression."""
    bias = state.pop(prefix + "bias")
    if prefix + "weight" in state:
        return [(X, state.pop(prefix + "weight"))], bias, "x"
    if weights := _numbered(state, prefix + "w_weights.", 0):
        if len(weights) > 1:
            raise ValueError(
                "in base mode, the MLP of tnlearn 0.2 ordered its weights by Python's hash seed, so the file "
                "does not say which belongs to which term; train it again"
            )
        return _paired(base_functions(expression), weights, expression), bias, expression
    weights = _numbered(state, prefix + "weights.", 0)
    return _paired(legacy_functions(expression), weights, expression), bias, expression


def _tensors(source: Any, wrapped: bool) -> State:
    """A state dict to take apart. Unless the model is `wrapped`, DataParallel's prefix goes."""
    if isinstance(source, str | os.PathLike):
        source = torch.load(os.path.expanduser(source), map_location="cpu", weights_only=True)
    if not isinstance(source, Mapping) or not all(isinstance(value, Tensor) for value in source.values()):
        raise TypeError("a state dict maps names to tensors; pass the result of state_dict(), or its file")
    if any("terms" in record for record in getattr(source, "_metadata", {}).values()):
        raise ValueError("this version of tnlearn wrote this state dict; load it with load_state_dict")
    strip = not wrapped and all(key.startswith("module.") for key in source)
    return {key.removeprefix("module." * strip): tensor.detach() for key, tensor in source.items()}


def _expression_of(name: str, expression: str | Mapping[str, str]) -> str:
    if isinstance(expression, Mapping):
        above = [key for key in expression if not key or f"{name}.".startswith(f"{key}.")]
        if not above:
            raise ValueError("no expression is given for it")
        expression = expression[max(above, key=len)]
    if not isinstance(expression, str):  # a compiled neuron has lost the factors
        raise TypeError(
            f"the expression is the string that tnlearn 0.2 was given, not {type(expression).__name__}"
        )
    return expression


def _check_computes_the_same(layer: Any) -> None:
    """Refuse the settings that tnlearn 0.2 took, and did not honour."""
    if hasattr(layer, "term_weights") and getattr(layer, "padding", None) == "same":
        spans = [dilation * (size - 1) for size, dilation in zip(layer.kernel_size, layer.dilation)]
        if layer.padding_mode == "zeros" and any(spans):
            raise ValueError(
                "with padding='same' and zeros, tnlearn 0.2 did not pad; build it with padding=0"
            )
        if any(span % 2 for span in spans):
            raise ValueError(
                "with padding='same', tnlearn 0.2 put the odd element before the input, not after"
            )
        if any(span and stride > 1 for span, stride in zip(spans, layer.stride)):
            raise ValueError(
                "with padding='same', tnlearn 0.2 padded as for a stride of 1; "
                f"build it with padding={tuple(span // 2 for span in spans)}"
            )
    if isinstance(layer, nn.TransformerDecoder):
        for one in layer.layers:
            activation = one.activation if isinstance(one, TNTransformerDecoderLayer) else None
            if isinstance(activation, nn.Module) and type(activation) is not nn.ReLU:
                raise ValueError(
                    f"a decoder of tnlearn 0.2 ran ReLU in place of {activation}; build it with 'relu'"
                )


def _translate(layer: Any, old: State, expression: str) -> State:
    """Our tensors for one layer. Those that they are made from are taken out of `old`."""
    if isinstance(layer, nn.RNNBase) and any(key.startswith("rnn.") for key in old):
        return _native_stack(layer, old, expression)
    if not isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        dim = 0 if getattr(layer, "transposed", False) else 1
        return {"weight": _folded(layer.neuron, _blocks(old, "", expression, layer), dim)}
    return dict(_cells(layer, old, expression))


def _native_stack(layer: Any, old: State, expression: str) -> State:
    """In legacy mode a recurrent layer was torch's own, on the expanded input."""
    if layer.mode == "RNN_RELU":
        raise ValueError("in legacy mode, tnlearn 0.2 ran tanh for nonlinearity='relu'; build it with 'tanh'")
    new = {key.removeprefix("rnn."): old.pop(key) for key in list(old)}
    for key, tensor in new.items():
        if key.startswith("weight_ih_l0"):
            new[key] = _folded(layer.neuron, _side_by_side(tensor, layer.input_size, expression))
        elif key.startswith("weight") and layer.basis_on != "input":
            try:
                new[key] = _folded(layer.neuron, [(X, tensor)])
            except ValueError as error:
                raise ValueError(
                    "tnlearn 0.2 expanded only the input; build it with basis_on='input'"
                ) from error
    return new


def _cells(layer: Any, old: State, expression: str) -> Iterator[tuple[str, Tensor]]:
    """A cell was two linear layers, `ih` and `hh`; in base mode a recurrent layer was a list of cells."""
    if layer.mode == "GRU" and old:
        raise ValueError(_RESET_GATE)
    if getattr(layer, "basis_on", None) == "input" and layer.neuron.terms != ("x",):
        raise ValueError(
            "in base mode, tnlearn 0.2 expanded the state too; build it without basis_on='input'"
        )
    cells = [("", "")]
    if isinstance(layer, nn.RNNBase):
        directions = ("", "_reverse")[: 1 + layer.bidirectional]
        suffixes = [f"_l{depth}{direction}" for depth in range(layer.num_layers) for direction in directions]
        cells = [(f"cells.{i}.", suffix) for i, suffix in enumerate(suffixes)]
    for prefix, suffix in cells:
        for part in ("ih", "hh"):
            name = f"weight_{part}{suffix}"
            yield name, _folded(layer.neuron, _blocks(old, f"{prefix}{part}.", expression, layer, name))
            if (bias := old.pop(f"{prefix}{part}.bias", None)) is not None:
                yield f"bias_{part}{suffix}", bias


def _blocks(old: State, prefix: str, expression: str, layer: Any, name: str = "weight") -> Blocks:
    """Take the weights of a linear or convolution layer out of `old`. They become `layer`'s weight `name`."""
    if prefix + "weight" in old:
        width = getattr(layer, name).shape[1] // layer.neuron.blocks
        return _side_by_side(old.pop(prefix + "weight"), width, expression)
    if weights := _numbered(old, prefix + "weights.", 0):
        return _paired(legacy_functions(expression), weights, expression)
    for stem in ("param_dict.w", "weights.w"):
        if weights := _numbered(old, prefix + stem, 1):
            return _paired(base_functions(expression), weights, expression)
    raise ValueError(f"the file has no weights of tnlearn 0.2 for it, only {_some(old)}")


def _numbered(state: State, stem: str, first: int) -> list[Tensor]:
    """Take the tensors whose keys are `stem` and a running number out of `state`."""
    return [state.pop(key) for key in takewhile(state.__contains__, (f"{stem}{i}" for i in count(first)))]


def _side_by_side(weight: Tensor, width: int, expression: str) -> Blocks:
    if weight.dim() != 2 or not width or weight.shape[1] % width:
        raise ValueError(f"the file's weight of {tuple(weight.shape)} is not for {width} input features")
    return _paired(legacy_functions(expression), weight.split(width, 1), expression)


def _paired(functions: Sequence[Node], weights: Sequence[Tensor], expression: str) -> Blocks:
    if len(functions) != len(weights) or not weights:
        raise ValueError(
            f"the file has weights for {len(weights)} terms, but tnlearn 0.2 read {len(functions)} in "
            f"{expression!r}; pass the expression that it was given"
        )
    if any(weight.shape != weights[0].shape for weight in weights):
        raise ValueError("the weights of its terms differ in shape")
    return list(zip(functions, weights))


def _folded(neuron: CompiledNeuron, blocks: Blocks, dim: int = 1) -> Tensor:
    """One weight for `neuron`, with factors multiplied in and equal terms added up."""
    if neuron.has_products:
        raise ValueError("the layer has products of projections, and only plain terms can be imported")
    terms, first = neuron.basis.nodes, blocks[0][1]
    zeros = torch.zeros_like(first, dtype=torch.float64, device="cpu")
    sums: dict[Node, Tensor] = {}
    for function, weight in blocks:
        for term, factor in shares(function, terms):
            sums[term] = sums.get(term, zeros) + factor * weight.cpu().double()
    for term in terms:
        if term not in sums and where_not_finite(term) is not None:
            raise ValueError(
                f"the file has no weights for {show(term)}, and zeros would not cancel its infinities"
            )
    return torch.cat([sums.get(term, zeros) for term in terms], dim)


def _check_fit(state: State, own: Mapping[str, Tensor]) -> None:
    """`load_state_dict` would find these faults too, but only after it had changed the other tensors."""
    faults = [f"the file lacks {_some(own.keys() - state.keys())}"] if own.keys() - state.keys() else []
    faults += [f"the model lacks {_some(state.keys() - own.keys())}"] if state.keys() - own.keys() else []
    for key, tensor in state.items():
        if key in own and not nn.parameter.is_lazy(own[key]) and tensor.shape != own[key].shape:
            faults.append(f"{key} would be {tuple(tensor.shape)}, but the model's is {tuple(own[key].shape)}")
    if faults:
        raise ValueError(f"the file is of another model: {'; '.join(faults[:5])}")


def _some(keys: Any) -> str:
    return ", ".join(sorted(keys)[:5]) + (", ..." if len(keys) > 5 else "") or "nothing"
