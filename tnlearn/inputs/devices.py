"""Devices as people name them."""

from typing import Any

import torch

from tnlearn.inputs.parameters import count


def read_device(name: str, value: Any) -> torch.device:
    """The CPU, or a GPU that exists, with its index. `value` is a device, its text, or a GPU's index."""
    try:
        if isinstance(value, str | torch.device):
            device = torch.device(value)
        else:
            device = torch.device("cuda", count(f"a GPU's index in {name}", value, least=0))
    except RuntimeError as error:
        raise ValueError(
            f"{name} names {value!r}, which is not a device such as 0, 'cuda:1' or 'cpu'"
        ) from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"{name} names {value!r}, but the devices here are the CPU and {torch.cuda.device_count()} GPUs"
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
