"""Fits a polynomial of a given structure: its power terms by least squares, its products by L-BFGS."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Floats
from tnlearn.search.engine.data import Data
from tnlearn.search.polytensor.polynomial import Polynomial

_EXACT = 1e-9  # the share of the variance below which a fit counts as exact


class Structure(NamedTuple):
    """The orders that have a power term, and the (order, features) factors of each product of rank one."""

    powers: tuple[int, ...]
    products: tuple[Tensor, ...]

    @property
    def orders(self) -> tuple[int, ...]:
        return tuple(map(len, self.products))

    @property
    def size(self) -> int:
        return len(self.powers) + len(self.products)


class Trial(NamedTuple):
    """A structure with its best factors. A lower `criterion` is better."""

    structure: Structure
    unexplained: float
    criterion: float


def price(weights: int, rows: int) -> float:
    """What BIC charges for so many weights, for each row, and AICc's correction as they near the rows."""
    correction = 2 * (weights + 1) / max(rows - weights - 1, 1e-6)
    return weights * (math.log(rows + 1) + correction) / rows


def multiply(factors: Tensor, x: Tensor) -> Tensor:
    """(..., order, features) and (features, rows) to (..., rows): the product of the projections."""
    return reduce(torch.mul, (factors @ x).unbind(-2))


class Problem:
    """The rows of `data`, all of which it holds, in units that suit an optimiser.

    Features are scaled but not centred: a shift would turn each term into one of every lower order as well.

    Attributes:
        powers: (order, features, rows), the powers of x with mean 0 and variance 1.
        y: with mean 0 and variance 1.
        roots: the square roots of the rows' weights, whose mean is 1.
    """

    def __init__(self, data: Data, order: int) -> None:
        x, (y,) = data.inputs(), data.targets()
        self.masses = data.unit_roots().square()
        self.roots = (self.masses * len(y)).sqrt()
        self.data, (self.features, self.rows) = data, x.shape
        largest = _or_one(x.abs().amax(1, keepdim=True))
        self.units = largest * _or_one((x / largest).square().mean(1, keepdim=True).sqrt())
        self.x = x / self.units
        powers = self.x.expand(order, *x.shape).cumprod(0)
        self.means, spreads = self._mean(powers)[..., None], powers.std(2, keepdim=True)
        self.spreads = torch.where(spreads > 1e-12, spreads, math.inf)  # a constant power drops out
        self.powers = (powers - self.means) / self.spreads
        self.y_mean, self.y_spread = self._mean(y).item(), ((y - self._mean(y)) * self.roots).norm().item()
        self.y_spread = self.y_spread / math.sqrt(self.rows - 1) or 1.0
        self.y = (y - self.y_mean) / self.y_spread
        self._spans: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def fit(self, structure: Structure, iterations: int) -> Trial:
        """The best factors near those of `structure`."""
        basis, (powers, products) = self._span(structure.powers)[0], structure

        def split(flat: Tensor) -> tuple[Tensor, ...]:
            return flat.view(-1, self.features).split(list(structure.orders)) if products else ()

        def residuals(rest: Tensor) -> Tensor:
            """Weighted, once the constant and the power terms have explained what they can of `rest`."""
            rest = (rest - self._mean(rest)) * self.roots
            return rest - (basis @ rest) @ basis

        def objective(point: Floats) -> tuple[float, Floats]:
            flat = torch.tensor(point, device=self.x.device, requires_grad=True)
            rest = self._rest(split(flat))
            # Those are at their optimum, so their own change adds nothing to the gradient.
            errors = residuals(rest.detach())
            squares = (errors @ errors).item() + _EXACT * (self.rows - 1)
            (gradient,) = torch.autograd.grad(rest, flat, errors * self.roots * (2 / squares))
            return math.log(squares / (self.rows - 1)), gradient.cpu().numpy()

        flat = torch.cat([self.x.new_empty(0), *(_balanced(factors).flatten() for factors in products)])
        if products:
            # It stops at gains far below the price of one weight.
            options = {"maxiter": iterations, "ftol": 1e-3 / self.rows, "maxcor": 20}
            with np.errstate(all="ignore"):
                best = minimize(objective, flat.cpu().numpy(), jac=True, method="L-BFGS-B", options=options).x
            flat = torch.from_numpy(best).to(flat)
        left = residuals(self._rest(split(flat))).square().sum().nan_to_num(math.inf).item() / (self.rows - 1)
        # The factors of a product share one scale. Its 1 keeps <w, x>*<v, x> dearer than <w, x**2> for one feature.
        in_products = sum(order * (self.features - 1) + 2 for order in structure.orders)
        weights = self.features * len(powers) + in_products
        return Trial(
            Structure(powers, split(flat)), left, math.log(left + _EXACT) + price(weights, self.rows)
        )

    def polynomial(self, fit: Trial) -> Polynomial:
        """`fit` in the units of the data."""
        powers, products = fit.structure.powers, sorted(fit.structure.products, key=len)
        (basis, inverse), scale = self._span(powers), self.y_spread * self.data.scale
        rest, chosen = self._rest(products), [order - 1 for order in powers]
        linear = (inverse @ (basis @ (rest * self.roots))).view(len(powers), self.features)
        linear /= self.spreads[chosen, :, 0]
        level = (self._mean(rest) - (linear * self.means[chosen, :, 0]).sum()).item()
        vectors = [scale * weight[None] / self.units.T**order for order, weight in zip(powers, linear)]
        vectors += [scale ** (1 / len(factors)) * factors / self.units.T for factors in products]
        intercept = self.data.centre + self.data.scale * self.y_mean + scale * level
        degrees = (*((order,) for order in powers), *((1,) * len(factors) for factors in products))
        return Polynomial(degrees, torch.cat(vectors).cpu().numpy(), intercept, 1 - fit.unexplained)

    def _rest(self, products: Sequence[Tensor]) -> Tensor:
        """What these leave of y."""
        return self.y - sum(multiply(factors, self.x) for factors in products)

    def _mean(self, values: Tensor) -> Tensor:
        return values @ self.masses

    def _span(self, powers: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Orthonormal rows that span these power terms, and the map from their coordinates to weights."""
        if powers not in self._spans:
            if len(self._spans) > 2 * len(self.powers):
                del self._spans[next(iter(self._spans))]
            columns = self.powers[[order - 1 for order in powers]].flatten(0, 1) * self.roots
            basis, sizes, directions = torch.linalg.svd(columns.T, full_matrices=False)
            kept = sizes > 1e-11 * math.sqrt(self.rows)
            self._spans[powers] = basis.T[kept].contiguous(), directions[kept].T / sizes[kept]
        return self._spans[powers]


def _or_one(values: Tensor) -> Tensor:
    return torch.where(values > 0, values, 1)


def _balanced(factors: Tensor) -> Tensor:
    """The same product from factors of equal norm."""
    norms = _or_one(factors.norm(dim=1, keepdim=True))
    return factors / norms * norms.log().mean().exp()
