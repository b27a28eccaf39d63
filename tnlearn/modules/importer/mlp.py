"""The importer of the MLP files that the estimators of tnlearn 0.2 saved."""

import re
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor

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
from tnlearn.modules.mlp import TNMLP, Activation

_MLP_KEY = re.compile(r"(?:module\.)?(\d+)\.(?:bias|weight|(?:[wcb]_)?weights\.\d+)")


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
    state = tensors_of(state_dict, wrapped=False)
    layers = [
        _mlp_layer(state, f"{i}.", expression) for i in takewhile(lambda i: f"{i}.bias" in state, count(0, 2))
    ]
    if state or not layers:
        raise ValueError(f"this is not an MLP of tnlearn 0.2 that can be imported; it holds {listed(state)}")
    if any(weight.dim() != 2 for blocks, _, _ in layers for _, weight in blocks):
        raise ValueError("this is not an MLP of tnlearn 0.2: its weights are not matrices")
    shapes = [blocks[0][1].shape for blocks, _, _ in layers]
    sizes, expressions = [shapes[0][1], *(shape[0] for shape in shapes)], [text for *_, text in layers]
    network = TNMLP(sizes, activation, expressions, device="meta", dtype=torch.float32)
    for i, (blocks, bias, _) in enumerate(layers):
        layer: Any = network.layers[i]
        state[f"layers.{i}.weight"] = folded(layer.neuron, blocks).float()
        state[f"layers.{i}.bias"] = bias.float()
    check_fit(state, network.state_dict())
    network.load_state_dict({key: tensor.to("cpu", copy=True) for key, tensor in state.items()}, assign=True)
    return network


def _mlp_layer(state: State, prefix: str, expression: str) -> tuple[Blocks, Tensor, str]:
    """Take one layer out of `state`: its weights, its bias and its expression."""
    bias = state.pop(prefix + "bias")
    if prefix + "weight" in state:
        return [(X, state.pop(prefix + "weight"))], bias, "x"
    if weights := numbered(state, prefix + "w_weights.", 0):
        if len(weights) > 1:
            raise ValueError(
                "in base mode, the MLP of tnlearn 0.2 ordered its weights by Python's hash seed, so the file "
                "does not say which belongs to which term; train it again"
            )
        return paired(base_functions(expression), weights, expression), bias, expression
    weights = numbered(state, prefix + "weights.", 0)
    return paired(legacy_functions(expression), weights, expression), bias, expression
