"""Which devices the `gpu` parameter means."""

import os
from typing import Any

import torch
import torch.distributed as dist

from tnlearn.inputs.devices import read_device
from tnlearn.inputs.parameters import count


def under_torchrun() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


def read_devices(gpu: Any) -> list[torch.device]:
    """The devices that this process trains on, or starts a process for. It predicts on the first."""
    if isinstance(gpu, str | torch.device):
        gpu = [gpu]
    if isinstance(gpu, list | tuple):
        devices = [read_device("gpu", name) for name in gpu]
        cards = [device for device in devices if device.type == "cuda"]
        if not devices or (cards and len(set(cards)) < len(devices)):
            raise ValueError(f"gpu={gpu!r} must name different GPUs, or only 'cpu'")
    elif wanted := int(gpu) if isinstance(gpu, bool) else count("gpu", 0 if gpu is None else gpu, least=0):
        if under_torchrun():
            return [read_device("gpu", int(os.environ["LOCAL_RANK"]))]
        if wanted > torch.cuda.device_count():
            raise ValueError(
                f"gpu={gpu!r} asks for more GPUs than the {torch.cuda.device_count()} here; None is the CPU"
            )
        return (
            [read_device("gpu", "cuda")]
            if wanted == 1
            else [read_device("gpu", index) for index in range(wanted)]
        )
    else:
        return [torch.device("cpu")]
    if not under_torchrun():
        return devices
    if len(devices) < int(os.environ["LOCAL_WORLD_SIZE"]):
        if len(devices) > 1:
            raise ValueError(f"gpu={gpu!r} names fewer devices than torchrun has processes on this machine")
        return devices  # each process named its own
    return [devices[int(os.environ["LOCAL_RANK"])]]
