"""Constants inside terms, such as the 2.3 of sin(2.3*x), fitted for many formulas and starts in one batch.

The method is Levenberg-Marquardt with exact derivatives. The coefficients are projected out at every step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Floats, Integers, encode
from tnlearn.compiler.ir import ONE, ZERO, Node, const, var, walk
from tnlearn.compiler.lower import gradient
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.least_squares import RESOLUTION, centre, rounded, standardise

_TRIALS = 16  # random points that are scored for each start
_PATIENCE = 3  # steps that every start gets
_VALUES = 1 << 21  # of the columns that are held at once
_ROUNDING = 1e-18  # a loss that is all rounding
_LEAST_GAIN = 4e-24


class Template(NamedTuple):
    """`terms` in x and `params[i]`, a first `guess` for each i, and the target of the design that they are to fit."""

    terms: Sequence[Node]
    guess: Sequence[float]
    target: int = 0


def parameter(index: int) -> Node:
    return var(f"params[{index}]")


class ConstantsLoss:
    """1 - R² of each template, as a function of its parameters. All are padded to the same number."""

    def __init__(self, templates: Sequence[Template], design: Design) -> None:
        self.design, self.targets = design, np.array([template.target for template in templates])
        self.guesses = _padded([template.guess for template in templates]).astype(np.float64)
        parameters = list(map(parameter, range(self.guesses.shape[1])))
        nodes, terms, slopes = {ZERO: 0}, [], []
        for template in templates:
            terms.append([nodes.setdefault(term, len(nodes)) for term in template.terms])
            inside = [set(walk([term])) for term in template.terms]
            slopes.append(
                [
                    (nodes.setdefault(gradient(term, ONE, of=name), len(nodes)), k, i)
                    for k, term in enumerate(template.terms)
                    for i, name in enumerate(parameters)
                    if name in inside[k]
                ]
            )
        self.programs, self.terms = encode(list(nodes), parameters), _padded(terms)
        # For each derivative: its program, its term and its parameter.
        self.slopes, self.slope_terms, self.slope_parameters = (
            _padded([[slope[part] for slope in each] for each in slopes]) for part in range(3)
        )

    def __call__(self, which: Integers, points: Floats, slopes: bool = False) -> Floats:
        """For the templates `which` at `points`, a (1, 1) matrix each, which holds the loss: infinite if a term is.

        With `slopes` it is the Gram matrix of the residuals and then their derivatives.
        """
        programs = self.terms.shape[1] + (self.slopes.shape[1] if slopes else 0)
        step = max(1, _VALUES // self.design.width // programs)
        batches = (slice(start, start + step) for start in range(0, len(which), step))
        parts = [self._gram(which[batch], points[batch], slopes) for batch in batches]
        gram = torch.cat(parts).cpu().numpy()
        losses = np.nan_to_num(gram[:, 0, 0] + self.design.floor, nan=np.inf, posinf=np.inf)
        gram = np.nan_to_num(gram, posinf=0, neginf=0)
        gram[:, 0, 0] = losses
        return gram

    def _gram(self, which: Integers, points: Floats, slopes: bool) -> Tensor:
        design, count, size = self.design, len(which), self.terms.shape[1]
        numbers = np.hstack([self.terms[which], self.slopes[which]]) if slopes else self.terms[which]
        owners = np.repeat(np.arange(count), numbers.shape[1])
        programs = self.programs.take(numbers.ravel()).bind(points, owners)
        # (count, groups, programs, columns of a term, points)
        values = design.evaluate(programs).unflatten(0, numbers.shape).transpose(1, 2)
        targets = torch.from_numpy(self.targets[which]).to(values.device)
        roots = design.roots[targets, :, None]
        columns = values[:, :, :size].flatten(2, 3).contiguous()
        failed = 0 * columns.sum((1, 2, 3))  # NaN if a term is not finite
        scales = standardise(columns, roots)
        gram = columns @ columns.mT
        gram.diagonal(0, 2, 3).add_(RESOLUTION)
        factor = torch.linalg.cholesky_ex(gram).L

        def fit(y: Tensor) -> tuple[Tensor, Tensor]:
            weights = torch.cholesky_solve(columns @ y.mT, factor)
            return weights, weights.mT @ columns - y

        weights, residuals = fit(design.y[targets, :, None])
        if slopes:
            term_of = torch.from_numpy(self.slope_terms[which]).to(values.device)
            parameter_of = torch.from_numpy(self.slope_parameters[which]).to(values.device)
            coefficients = (weights * scales).unflatten(2, (size, -1))
            own = coefficients.take_along_dim(term_of[:, None, :, None, None], 2)
            changes = (values[:, :, size:].nan_to_num_(0, 0, 0) * own).sum(3)
            sums = torch.nn.functional.one_hot(parameter_of, points.shape[1]).to(values).mT[:, None] @ changes
            residuals = torch.cat([residuals, -fit(centre(sums, roots))[1]], 2)
        return (residuals @ residuals.mT).sum(1) + failed[:, None, None]


def fit_constants(
    templates: Sequence[Template], design: Design, starts: int, iterations: int, rng: np.random.Generator
) -> list[dict[str, Node]]:
    """The best value of each parameter, from its guess and from the most promising of many random points."""
    if not all(template.guess for template in templates):
        found = iter(fit_constants([it for it in templates if it.guess], design, starts, iterations, rng))
        return [next(found) if template.guess else {} for template in templates]
    if not templates:
        return []
    objective, count = ConstantsLoss(templates, design), len(templates)
    each, points = np.arange(count), objective.guesses[:, None]
    with np.errstate(all="ignore"):
        if starts > 1:
            shape, spread = (count, _TRIALS * (starts - 1), points.shape[2]), float(design.x.std()) or 1.0
            # A constant is a pure number, a frequency or a position.
            units = rng.choice([1, 1 / spread, spread], shape) * rng.choice([1, 1, -1], shape)
            trials = units * rng.lognormal(size=shape)
            order = _losses(objective, trials).argsort(1)[:, : starts - 1, None]
            points = np.hstack([points, np.take_along_axis(trials, order, 1)])
        ends, grams = descend(objective, each.repeat(starts), points.reshape(count * starts, -1), iterations)
        losses = grams[:, 0, 0].reshape(count, starts)
        enough = losses.min(1) * (1 + min(1e-3, 1 / design.rows)) + _ROUNDING
        best = each * starts + (losses <= enough[:, None]).argmax(1)
        points = _shortened(objective, ends[best], grams[best], enough)
    return [
        {parameter(i).name: const(point[i]) for i in range(len(template.guess))}
        for template, point in zip(templates, points)
    ]


def descend(
    objective: ConstantsLoss, which: Integers, points: Floats, iterations: int
) -> tuple[Floats, Floats]:
    """Where the descent from each point ends, and the objective's Gram matrix there."""
    points, grams = points.copy(), objective(which, points, slopes=True)
    damping, live = np.full(len(points), 1e-3), np.arange(len(points))
    tolerance = min(1e-5, 0.01 / objective.design.rows)
    for iteration in range(iterations):
        losses, slopes, curvatures = grams[live, 0, 0], grams[live, 0, 1:], grams[live, 1:, 1:]
        units = 1 / np.sqrt(curvatures.diagonal(0, 1, 2) + 1e-300)
        ridge = damping[live, None, None] * np.eye(units.shape[1])
        system = curvatures * units[:, None] * units[..., None] + ridge
        steps = -units * np.linalg.solve(system, (units * slopes)[..., None])[..., 0]
        # A descent ends when its next step promises next to nothing.
        gains, least = -(steps * slopes).sum(1), np.full(len(objective.guesses), np.inf)
        gaining = gains > tolerance * losses + _LEAST_GAIN
        if iteration >= _PATIENCE:  # or when it would not soon catch up with another start
            np.minimum.at(least, which, grams[:, 0, 0])
            gaining &= losses - 10 * gains <= least[which[live]]
        if not len(live := live[gaining]):
            break
        trials = points[live] + steps[gaining]
        tried = objective(which[live], trials, slopes=True)
        better = tried[:, 0, 0] < losses[gaining]
        points[live[better]], grams[live[better]] = trials[better], tried[better]
        less, more = np.maximum(damping[live] / 10, 1e-10), np.maximum(damping[live] * 8, 0.3)
        damping[live] = np.where(better, less, more)
    return points, grams


def _shortened(objective: ConstantsLoss, points: Floats, grams: Floats, enough: Floats) -> Floats:
    """Each template's point with the fewest digits, and no needless signs, whose loss is still `enough`."""
    short = np.array(list(map(_fewest_digits, points, grams, enough)))
    # The curvature that chose the digits holds only nearby, so longer forms stand behind the shortest.
    forms = (short, rounded(points, 3), rounded(points, 6), points)
    # Each is tried without its signs first: sin(2*x), not sin(-2*x).
    trials = np.stack([signed for form in forms for signed in (np.abs(form), form)], 1)
    will_do = _losses(objective, trials) <= enough[:, None]
    will_do[:, -1] = True
    return trials[np.arange(len(trials)), will_do.argmax(1)]


def _fewest_digits(point: Floats, gram: Floats, enough: float) -> Floats:
    """For all entries together, and then for each alone."""
    short = point
    for entries in (range(len(point)), *([i] for i in range(len(point)))):
        for digits in range(1, 17):
            trial = short.copy()
            trial[entries] = rounded(short[entries], digits)
            change = np.concatenate([[1], trial - point])
            if change @ gram @ change <= enough:
                short = trial
                break
    return short


def _losses(objective: ConstantsLoss, points: Floats) -> Floats:
    """At (templates, points, parameters)."""
    which = np.arange(len(points)).repeat(points.shape[1])
    return objective(which, points.reshape(len(which), -1)).reshape(points.shape[:2])


def _padded(rows: Sequence[Sequence[float]]) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([[*row, *[0] * (width - len(row))] for row in rows])
