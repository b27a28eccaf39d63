"""The importer of the state dicts that the layers of tnlearn 0.2 saved."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from tnlearn.compiler.ir import X
from tnlearn.modules.importer.old_base_terms import base_functions
from tnlearn.modules.importer.old_terms import legacy_functions
from tnlearn.modules.importer.old_weights import (
    Blocks,
    State,
    check_fit,
    folded,
    listed,
    numbered,
    paired,
    tensors_of,
)
from tnlearn.modules.transformer import TNTransformerDecoderLayer

Model = TypeVar("Model", bound=nn.Module)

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
        model: the new model. It is changed in place.
        state_dict: the state dict, or the file that holds it.
        expression: exactly as it was written for 0.2, since the file does not record it. A factor such as the
            0.5 of `0.5*torch.sin(x)` was part of the term there, and is multiplied into the weights here. If
            layers differ, give a dict from the names of modules to their expressions, with "" for all others.

    >>> from tnlearn import TNLinear
    >>> old = {"weight": torch.tensor([[1.0, 1.0, 1.0]])}
    >>> import_state_dict(TNLinear(1, 1, "x + x**2", bias=False), old, "x + 0.5*x**2 + x*x").weight.data
    tensor([[1.0000, 1.5000]])
    """
    own = model.state_dict()
    state = tensors_of(state_dict, wrapped=any(key.startswith("module.") for key in own))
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
    check_fit(state, own)
    model.load_state_dict(state)
    return model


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
        return {"weight": folded(layer.neuron, _blocks(old, "", expression, layer), dim)}
    return dict(_cells(layer, old, expression))


def _native_stack(layer: Any, old: State, expression: str) -> State:
    """In legacy mode a recurrent layer was torch's own, on the expanded input."""
    if layer.mode == "RNN_RELU":
        raise ValueError("in legacy mode, tnlearn 0.2 ran tanh for nonlinearity='relu'; build it with 'tanh'")
    new = {key.removeprefix("rnn."): old.pop(key) for key in list(old)}
    for key, tensor in new.items():
        if key.startswith("weight_ih_l0"):
            new[key] = folded(layer.neuron, _side_by_side(tensor, layer.input_size, expression))
        elif key.startswith("weight") and layer.basis_on != "input":
            try:
                new[key] = folded(layer.neuron, [(X, tensor)])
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
        directions = ("", "_reverse") if layer.bidirectional else ("",)
        suffixes = [f"_l{depth}{direction}" for depth in range(layer.num_layers) for direction in directions]
        cells = [(f"cells.{i}.", suffix) for i, suffix in enumerate(suffixes)]
    for prefix, suffix in cells:
        for part in ("ih", "hh"):
            name = f"weight_{part}{suffix}"
            yield name, folded(layer.neuron, _blocks(old, f"{prefix}{part}.", expression, layer, name))
            if (bias := old.pop(f"{prefix}{part}.bias", None)) is not None:
                yield f"bias_{part}{suffix}", bias


def _blocks(old: State, prefix: str, expression: str, layer: Any, name: str = "weight") -> Blocks:
    """Take the weights of a linear or convolution layer out of `old`. They become `layer`'s weight `name`."""
    if prefix + "weight" in old:
        width = getattr(layer, name).shape[1] // layer.neuron.blocks
        return _side_by_side(old.pop(prefix + "weight"), width, expression)
    if weights := numbered(old, prefix + "weights.", 0):
        return paired(legacy_functions(expression), weights, expression)
    for stem in ("param_dict.w", "weights.w"):
        if weights := numbered(old, prefix + stem, 1):
            return paired(base_functions(expression), weights, expression)
    raise ValueError(f"the file has no weights of tnlearn 0.2 for it, only {listed(old)}")


def _side_by_side(weight: Tensor, width: int, expression: str) -> Blocks:
    if weight.dim() != 2 or not width or weight.shape[1] % width:
        raise ValueError(f"the file's weight of {tuple(weight.shape)} is not for {width} input features")
    return paired(legacy_functions(expression), weight.split(width, 1), expression)
