"""Adam on one flat vector, for NumPy arrays and tensors alike: these models are too small for `torch.optim`."""

from typing import Any


class Adam:
    """Moves `parameters` in place."""

    def __init__(self, parameters: Any, rate: float) -> None:
        self.parameters, self.rate, self.steps = parameters, rate, 0
        self.mean, self.square = 0 * parameters, 0 * parameters

    def descend(self, gradient: Any) -> None:
        self.steps += 1
        self.mean += 0.1 * (gradient - self.mean)
        self.square += 0.001 * (gradient * gradient - self.square)
        size = (self.square / (1 - 0.999**self.steps)) ** 0.5 + 1e-8
        self.parameters -= self.rate / (1 - 0.9**self.steps) * self.mean / size
