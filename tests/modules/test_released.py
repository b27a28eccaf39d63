"""Layers that a release pickled, and their state dicts, compute what they did then."""

import copy
import io
import lzma
from pathlib import Path

import pytest
import torch

from tests.data.released import write_layers
from tests.data.released.write_layers import KINDS, output_of
from tests.support import assert_near


@pytest.fixture(params=["1.0.0", "1.1.0"])
def stored(request):
    packed = Path(write_layers.__file__).with_name(f"layers-{request.param}.pt.xz").read_bytes()
    cases = torch.load(io.BytesIO(lzma.decompress(packed)), weights_only=False)
    assert {case[0] for case in cases} == set(KINDS)
    return cases


def test_a_pickled_layer_computes_as_it_did_and_is_whole(stored):
    for kind, _, layer, state, inputs, output in stored:
        assert_near(output_of(layer, inputs), output)
        assert_near(output_of(copy.deepcopy(layer), inputs), output)
        assert list(layer.state_dict()) == list(state) and "symbolic_expression" in repr(layer)
        output_of(layer, inputs).sum().backward()
        assert all(parameter.grad is not None for parameter in layer.parameters()), kind
        for module in layer.modules():
            getattr(module, "reset_parameters", lambda: None)()
        assert not torch.equal(output_of(layer, inputs), output), kind


def test_a_state_dict_loads_into_a_new_layer(stored):
    for kind, expression, _, state, inputs, output in stored:
        layer = KINDS[kind][0](expression)
        layer.load_state_dict(state)
        assert_near(output_of(layer, inputs), output)
