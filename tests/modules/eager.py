"""What the tests of the architectures share: above all, a task-based layer written out in plain torch."""

import copy

import pytest
import torch
from torch import nn

import tnlearn
from tests.modules.contract import EXPRESSION, LayerContract
from tests.support import DEVICE
from tnlearn import TNLinear

assert EXPRESSION == "x + x**2 + cos(x)"  # `linear` spells it out


def linear(x, weight, bias):
    """The layer of EXPRESSION, or of x alone if the weight has one block."""
    terms = [x] if weight.shape[1] == x.shape[-1] else [x, x**2, x.cos()]
    y = sum(term @ block.T for term, block in zip(terms, weight.chunk(len(terms), 1)))
    return y if bias is None else y + bias


def apply(layer, x):
    return linear(x, layer.weight, layer.bias)


def in_float64(module):
    """A copy on the CPU, whose weights a reference reads."""
    return copy.deepcopy(module).to("cpu", torch.float64)


def randomised(module):
    """Norms and zero biases start where a mistake would not show."""
    for parameter in module.parameters():
        if parameter.dim() == 1:
            nn.init.uniform_(parameter, 0.2, 1.0)
    return module


def count_task_based(module):
    return sum(isinstance(layer, TNLinear) for layer in module.modules())


class ArchitectureContract(LayerContract):
    """An architecture reaches the kernels only through the linear op, whose own tests take every route."""

    @pytest.fixture
    def route(self):
        with tnlearn.backend(route := "fused" if DEVICE == "cuda" else "torch"):
            yield route
