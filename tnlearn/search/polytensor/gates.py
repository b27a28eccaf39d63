"""Trains every power term and product at once, each behind a hard-concrete gate that has a price when open.

The gates are those of Louizos, Welling and Kingma, "Learning Sparse Neural Networks through L0 Regularization".
"""

import math

import numpy as np
import torch
from torch import Tensor

from tnlearn.search.engine.adam import Adam
from tnlearn.search.polytensor.lowrank import Problem, Structure, multiply, price

_TEMPERATURE, _STRETCH = 2 / 3, 0.1
# A gate's logit plus this is the logit of its chance of not being shut.
_OPEN_SHIFT = _TEMPERATURE * math.log((1 + _STRETCH) / _STRETCH)


def random_factors(problem: Problem, rank: int, order: int, rng: np.random.Generator) -> Tensor:
    """(rank, order, features), whose products are small beside y."""
    size = 0.05 ** (1 / order) / math.sqrt(problem.features)
    return torch.from_numpy(size * rng.normal(size=(rank, order, problem.features))).to(problem.x)


class GatedModel:
    """For each order, a power term; and from the second order on, `rank` products. Each has a gate."""

    def __init__(self, problem: Problem, rank: int, rate: float, rng: np.random.Generator) -> None:
        self.problem, self.rng = problem, rng
        order, features = problem.powers.shape[:2]
        self.by_row = [values.T.contiguous() for values in (problem.x, problem.powers.flatten(0, 1))]
        factors = [random_factors(problem, rank, k, rng) for k in range(2, order + 1)]
        lengths = [1] * order + [k for k in range(2, order + 1) for _ in range(rank)]
        self.prices = price(features, problem.rows) * problem.x.new_tensor(lengths)
        parts = [torch.ones_like(self.prices), problem.x.new_zeros((order, 1, features)), *factors]
        self.shapes = [part.shape for part in parts]
        self.optimizer = Adam(torch.cat([part.flatten() for part in parts]), rate)

    def _parts(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([shape.numel() for shape in self.shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes)]

    def step(self, batch_size: int, sparsity: float | None) -> float:
        """Train on one batch, and return its R². With no `sparsity`, the gates are held open."""
        problem, flat = self.problem, self.optimizer.parameters.detach().requires_grad_()
        logits, linear, *factors = self._parts(flat)
        rows = torch.from_numpy(self.rng.integers(problem.rows, size=batch_size)).to(flat.device)
        x, powers = (values.index_select(0, rows).T for values in self.by_row)
        power_terms = (linear @ powers.unflatten(0, (len(linear), -1)))[:, 0]
        terms = torch.cat([power_terms, *(multiply(part, x) for part in factors)])
        gates, penalty = torch.ones_like(logits), flat.new_zeros(())
        if sparsity is not None:
            noise = torch.from_numpy(self.rng.logistic(size=len(logits))).to(flat)
            opening = torch.sigmoid((logits + noise) / _TEMPERATURE)
            gates = (opening * (1 + 2 * _STRETCH) - _STRETCH).clamp(0, 1)
            penalty = sparsity * self.prices @ torch.sigmoid(logits + _OPEN_SHIFT)
        errors = gates @ terms - problem.y[rows]  # whose mean is free, as the constant
        error = errors.var() if problem.data.weights is None else errors.cov(aweights=problem.masses[rows])
        gradient = torch.autograd.grad((error + 1e-3).log() + penalty, flat)[0]
        self.optimizer.descend(gradient / gradient.norm().clamp(min=1))  # high orders have heavy tails
        return 1 - error.item()

    def structure(self) -> Structure:
        """The terms whose gates are open."""
        logits, linear, *factors = self._parts(self.optimizer.parameters)
        is_open, products = (logits > 0).tolist(), [product for part in factors for product in part]
        return Structure(
            tuple(order for order in range(1, len(linear) + 1) if is_open[order - 1]),
            tuple(product for product, kept in zip(products, is_open[len(linear) :]) if kept),
        )
