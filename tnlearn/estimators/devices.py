"""Which devices the `gpu` parameter means."""

import os
from typing import Any

import torch
import torch.distributed as dist

from tnlearn.estimators.options import count


def under_torchrun() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


def read_devices(gpu: Any) -> list[torch.device]:
    """The devices that this process trains on, or starts a process for. It predicts on the first."""
    if isinstance(gpu, str | torch.device):
        gpu = [gpu]
    if isinstance(gpu, list | tuple):
        devices = [_named(name) for name in gpu]
        cards = [device for device in devices if device.type == "cuda"]
        if not devices or (cards and len(set(cards)) < len(devices)):
            raise ValueError(f"gpu={gpu!r} must name different GPUs, or only 'cpu'")
    elif wanted := int(gpu) if isinstance(gpu, bool) else count("gpu", 0 if gpu is None else gpu, least=0):
        if under_torchrun():
            return [_named(int(os.environ["LOCAL_RANK"]))]
        if wanted > torch.cuda.device_count():
            raise ValueError(
                f"gpu={gpu!r} asks for more GPUs than the {torch.cuda.device_count()} here; None is the CPU"
            )
        return [_named("cuda")] if wanted == 1 else [_named(index) for index in range(wanted)]
    else:
        return [torch.device("cpu")]
    if not under_torchrun():
        return devices
    if len(devices) < int(os.environ["LOCAL_WORLD_SIZE"]):
        if len(devices) > 1:
            raise ValueError(f"gpu={gpu!r} names fewer devices than torchrun has processes on this machine")
        return devices  # each process named its own
    return [devices[int(os.environ["LOCAL_RANK"])]]


def _named(name: Any) -> torch.device:
    try:
        named = isinstance(name, str | torch.device)
        device = torch.device(name) if named else torch.device("cuda", count("a GPU's index", name, least=0))
    except RuntimeError as error:
        raise ValueError(f"gpu names {name!r}, which is not a device such as 0, 'cuda:1' or 'cpu'") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"gpu names {name!r}, but the devices here are the CPU and {torch.cuda.device_count()} GPUs"
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
