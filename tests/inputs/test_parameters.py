"""Numbers, seeds, devices and tensors, as people give them."""

import numpy as np
import pytest
import torch

from tnlearn.inputs.arrays import from_torch
from tnlearn.inputs.devices import read_device
from tnlearn.inputs.parameters import count, number, read_generator


def test_numbers_within_their_limits():
    assert [count("n", value, most=1000) for value in (1, 1e3, np.int8(4))] == [1, 1000, 4]
    assert number("share", 1, most=1) == 1 and number("share", 0) == 0


@pytest.mark.parametrize("value", [True, "1", None, np.nan, np.inf, -1, 0, 3])
def test_a_bad_number_is_named(value):
    with pytest.raises(ValueError, match="size must be a whole number, from 1 to 2"):
        count("size", value, most=2)
    with pytest.raises(ValueError, match=r"size must be a number in \(0, 2\]"):
        number("size", value, positive=True, most=2)


def test_seeds_repeat_and_none_does_not():
    first, same, other, *fresh = (read_generator(seed).random() for seed in (3, 3.0, 4, None, None))
    assert first == same != other and fresh[0] != fresh[1]


@pytest.mark.parametrize("value", ["tpu", "meta", "cuda:99", 99, -1, 1.5])
def test_a_bad_device_is_named(value):
    with pytest.raises(ValueError, match="where"):
        read_device("where", value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.float8_e5m2])
def test_any_floating_tensor_is_an_array(dtype):
    assert from_torch(torch.tensor([1.5, -2], requires_grad=True).to(dtype)).tolist() == [1.5, -2]
