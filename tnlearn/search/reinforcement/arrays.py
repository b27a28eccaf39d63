"""The arrays of the agent's loop: tensors on a GPU, and NumPy's on the CPU, where small ones cost far less."""

from typing import Any, NamedTuple

import numpy as np
import torch


class Arrays(NamedTuple):
    """`xp` is NumPy or torch. The loop uses only what they spell alike."""

    xp: Any
    device: Any

    @classmethod
    def on(cls, device: torch.device) -> "Arrays":
        return cls(np, "cpu") if device.type == "cpu" else cls(torch, device)

    def __call__(self, values: np.ndarray) -> Any:
        return self.xp.asarray(values, device=self.device)

    def zeros(self, *shape: int) -> Any:
        return self.xp.zeros(shape, dtype=self.xp.float64, device=self.device)
