"""The tensors in a file of tnlearn 0.2: taking them out, and folding them into our weights."""

import os
from collections.abc import Collection, Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from tnlearn.compiler.ir import Node
from tnlearn.compiler.reading.printer import show
from tnlearn.modules.conversion.finite import where_not_finite
from tnlearn.modules.importer.old_terms import shares
from tnlearn.neuron import CompiledNeuron

State = dict[str, Tensor]
Blocks = list[tuple[Node, Tensor]]
"""The old weights of one layer, each with the function of x that it multiplied."""


def tensors_of(source: Any, wrapped: bool) -> State:
    """A state dict to take apart. Unless the model is `wrapped`, DataParallel's prefix goes."""
    if isinstance(source, str | os.PathLike):
        source = torch.load(os.path.expanduser(source), map_location="cpu", weights_only=True)
    if not isinstance(source, Mapping) or not all(isinstance(value, Tensor) for value in source.values()):
        raise TypeError("a state dict maps names to tensors; pass the result of state_dict(), or its file")
    if any("terms" in record for record in getattr(source, "_metadata", {}).values()):
        raise ValueError("this version of tnlearn wrote this state dict; load it with load_state_dict")
    prefix = "module." if not wrapped and all(key.startswith("module.") for key in source) else ""
    return {key.removeprefix(prefix): tensor.detach() for key, tensor in source.items()}


def numbered(state: State, stem: str, first: int) -> list[Tensor]:
    """Take the tensors whose keys are `stem` and a running number out of `state`."""
    return [state.pop(key) for key in takewhile(state.__contains__, (f"{stem}{i}" for i in count(first)))]


def paired(functions: Sequence[Node], weights: Sequence[Tensor], expression: str) -> Blocks:
    if len(functions) != len(weights) or not weights:
        raise ValueError(
            f"the file has weights for {len(weights)} terms, but tnlearn 0.2 read {len(functions)} in "
            f"{expression!r}; pass the expression that it was given"
        )
    if any(weight.shape != weights[0].shape for weight in weights):
        raise ValueError("the weights of its terms differ in shape")
    return list(zip(functions, weights))


def folded(neuron: CompiledNeuron, blocks: Blocks, dim: int = 1) -> Tensor:
    """One weight for `neuron`, with factors multiplied in and equal terms added up."""
    if neuron.has_products:
        raise ValueError("the layer has products of projections, and only plain terms can be imported")
    if not neuron.description.is_elementary:
        raise ValueError(
            "the layer has a family or a learned parameter, which tnlearn 0.2 lacked; import into a layer with "
            "the old terms, and then use tnlearn.refit"
        )
    terms, first = neuron.basis.nodes, blocks[0][1]
    zeros = torch.zeros_like(first, dtype=torch.float64, device="cpu")
    sums: dict[Node, Tensor] = {}
    for function, weight in blocks:
        for term, factor in shares(function, terms):
            sums[term] = sums.get(term, zeros) + factor * weight.cpu().double()
    for term, part in zip(terms, neuron.parts):
        if term not in sums and where_not_finite(part) is not None:
            raise ValueError(
                f"the file has no weights for {show(term)}, and zeros would not cancel its infinities"
            )
    return torch.cat([sums.get(term, zeros) for term in terms], dim)


def check_fit(state: State, own: Mapping[str, Tensor]) -> None:
    """`load_state_dict` would find these faults too, but only after it had changed the other tensors."""
    faults = []
    if missing := own.keys() - state.keys():
        faults.append(f"the file lacks {listed(missing)}")
    if extra := state.keys() - own.keys():
        faults.append(f"the model lacks {listed(extra)}")
    for key, tensor in state.items():
        if key in own and not nn.parameter.is_lazy(own[key]) and tensor.shape != own[key].shape:
            faults.append(f"{key} would be {tuple(tensor.shape)}, but the model's is {tuple(own[key].shape)}")
    if faults:
        raise ValueError(f"the file is of another model: {'; '.join(faults[:5])}")


def listed(keys: Collection[str]) -> str:
    """The first few, for a message."""
    return ", ".join(sorted(keys)[:5]) + (", ..." if len(keys) > 5 else "") or "nothing"
