"""Which devices the `gpu` parameter means."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from tnlearn.inputs.devices import read_device
from tnlearn.inputs.parameters import count

_CPU = torch.device("cpu")


def under_torchrun() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


def read_devices(gpu: Any) -> list[torch.device]:
    """The devices that this process trains on, or starts a process for. It predicts on the first."""
    if isinstance(gpu, str | torch.device):
        gpu = [gpu]
    if isinstance(gpu, list | tuple):
        return _named(gpu)
    wanted = int(bool(gpu)) if gpu is None or isinstance(gpu, bool) else count("gpu", gpu, least=0)
    if not wanted:
        return [_CPU]
    if under_torchrun():
        return [read_device("gpu", int(os.environ["LOCAL_RANK"]))]
    if wanted > torch.cuda.device_count():
        raise ValueError(
            f"gpu={gpu!r} asks for more GPUs than the {torch.cuda.device_count()} here; None is the CPU"
        )
    return [read_device("gpu", name) for name in (["cuda"] if wanted == 1 else range(wanted))]


def _named(gpu: Sequence[Any]) -> list[torch.device]:
    devices = [read_device("gpu", name) for name in gpu]
    cards = [device for device in devices if device.type == "cuda"]
    if not devices or (cards and len(set(cards)) < len(devices)):
        raise ValueError(f"gpu={gpu!r} must name different GPUs, or only 'cpu'")
    if not under_torchrun() or len(devices) == 1:  # under torchrun, each process has then named its own
        return devices
    if len(devices) < int(os.environ["LOCAL_WORLD_SIZE"]):
        raise ValueError(f"gpu={gpu!r} names fewer devices than torchrun has processes on this machine")
    return [devices[int(os.environ["LOCAL_RANK"])]]
