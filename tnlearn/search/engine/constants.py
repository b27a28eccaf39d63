"""Constants inside terms, such as the 2.3 of sin(2.3*x), fitted by multi-start BFGS with exact gradients."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from tnlearn.compiler.backends.bytecode import Floats, encode
from tnlearn.compiler.ir import ONE, Node, const, walk
from tnlearn.compiler.lower import gradient
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.least_squares import standardise

_TRIALS = 16  # random points that are scored for each start
_FAILED = 2.0  # worse than any fit
_LEVEL = 1e-7  # a relative change of the loss that is no gain


class Objective:
    """1 - R² as a function of the variables `parameters` in `terms`, given the best linear coefficients."""

    def __init__(self, terms: Sequence[Node], parameters: Sequence[Node], data: Data) -> None:
        self.row_sums, y = data.row_sums, data.tensors()[1]
        self.y, self.parameters = standardise(y[None])[0].cpu().numpy(), parameters
        inside = [set(walk([term])) for term in terms]
        pairs = [
            (k, i) for k, nodes in enumerate(inside) for i, name in enumerate(parameters) if name in nodes
        ]
        self.term_of, self.parameter_of = np.array(pairs).T
        self.values = encode(terms, parameters)
        self.slopes = encode([gradient(terms[k], ONE, of=parameters[i]) for k, i in pairs], parameters)

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        """The value and its gradient. The coefficients are at their optimum, so their own change adds nothing."""
        loss, coefficients, residuals = self.fit(point)
        if loss == _FAILED:
            return loss, np.zeros_like(point)
        parts = 2 * coefficients[self.term_of] * (self._sums(point, slopes=True) @ residuals)
        slope = np.zeros_like(point)
        np.add.at(slope, self.parameter_of, np.nan_to_num(parts, posinf=0, neginf=0))
        return loss, slope

    def fit(self, point: Floats) -> tuple[float, Floats, Floats]:
        """The value, the coefficients and the residuals."""
        sums = self._sums(point)
        sizes = np.abs(sums).max(1, keepdims=True) + 1e-300
        if not np.isfinite(sizes).all():
            return _FAILED, point, point
        columns = sums / sizes
        columns -= columns.mean(1, keepdims=True)
        weights = np.linalg.lstsq(columns.T, self.y)[0]
        residuals = weights @ columns - self.y
        return float(residuals @ residuals), weights / sizes[:, 0], residuals

    def _sums(self, point: Floats, slopes: bool = False) -> Floats:
        programs = self.slopes if slopes else self.values
        constants = np.concatenate([point, programs.constants[len(point) :]])
        return self.row_sums(replace(programs, constants=constants)).cpu().numpy()


def fit_constants(
    objective: Objective, guess: Floats, starts: int, iterations: int, rng: np.random.Generator
) -> dict[str, Node]:
    """The best value of each parameter, from `guess` and from the most promising of many random points."""
    with np.errstate(all="ignore"):
        shape, spread = (_TRIALS * (starts - 1), len(guess)), float(objective.row_sums.x.std()) or 1.0
        # A constant is a pure number, a frequency or a position.
        units = rng.choice([1, 1 / spread, spread], shape) * rng.choice([1, 1, -1], shape)
        trials = sorted(units * rng.lognormal(size=shape), key=lambda point: objective.fit(point)[0])
        ends = [_descend(objective, start, iterations) for start in (guess, *trials[: starts - 1])]
        least = min(loss for loss, _ in ends)
        enough = least * (1 + min(1e-3, 1 / len(objective.y))) + 1e-18
        best = next(point for loss, point in ends if loss <= enough)
        if objective.fit(np.abs(best))[0] <= enough:  # sin(2*x), not sin(-2*x)
            best = np.abs(best)
        best = _shortened(best, lambda point: objective.fit(point)[0] <= enough)
    return {parameter.name: const(value) for parameter, value in zip(objective.parameters, best)}


def _shortened(point: Floats, will_do: Callable[[Floats], bool]) -> Floats:
    """`point` with the fewest digits that will do: for all entries together, then for each alone."""
    for entries in (range(len(point)), *([i] for i in range(len(point)))):
        for digits in range(1, 17):
            trial = point.copy()
            trial[entries] = [float(f"{value:.{digits}g}") for value in point[entries]]
            if will_do(trial):
                point = trial
                break
    return point


def _descend(objective: Objective, start: Floats, iterations: int) -> tuple[float, Floats]:
    units = np.where(start == 0, 1, np.abs(start))  # BFGS works best on numbers near 1
    best, level = (_FAILED, start), 0

    def scaled(point: Floats) -> tuple[float, Floats]:
        nonlocal best, level
        loss, slope = objective(point * units)
        level = level + 1 if abs(loss - best[0]) <= _LEVEL * best[0] else 0
        if loss < best[0]:
            best = loss, point * units
        if level == 3:  # a line search that has met rounding would go on for a hundred steps
            raise _Level
        return loss, slope * units

    with suppress(_Level):
        minimize(
            scaled, start / units, jac=True, method="BFGS", options={"maxiter": iterations, "gtol": 1e-10}
        )
    return best


class _Level(Exception):
    """A descent has stopped gaining."""
