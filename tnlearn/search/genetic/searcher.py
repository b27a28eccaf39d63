"""`VecSymRegressor`: the search for a neuron by genetic programming."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from tnlearn.compiler.backends.bytecode import Operation
from tnlearn.compiler.ir import Node, X
from tnlearn.compiler.reading.parser import substitute
from tnlearn.inputs.parameters import count, number
from tnlearn.search.additive import AdditiveSearcher
from tnlearn.search.base import Found, History, Limits
from tnlearn.search.engine.curves import FeatureCurves
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.finalists import Finalists
from tnlearn.search.engine.guards import MOST_NODES, cut_poles, trainable
from tnlearn.search.engine.per_feature import fit_projections, polishing_design, ranked, with_x
from tnlearn.search.engine.refine import tidy, tune
from tnlearn.search.engine.terms import degree_of, pieces, power, size_of
from tnlearn.search.genetic.evolution import Evolution
from tnlearn.search.genetic.operations import read_operations
from tnlearn.search.proposals import learning_neuron, with_bends

_LEADERS = 24  # candidates whose terms reach the final
_ROUNDS = 3
_TUNED = 4  # the most terms in a formula whose inner constants are tuned
_FINALISTS = 24  # terms in the final, besides the powers of x


Leaders = Callable[..., list[tuple[Node, ...]]]
"""From terms, and the `most` that a formula may have, to the best subset at each size."""


class VecSymRegressor(AdditiveSearcher, kind="VecSymRegressor"):
    """Evolves the terms f_k of `y = b + Σ_k Σ_j c_kj f_k(x_j)`; least squares gives b and the c_kj.

    Args:
        random_state: the seed.
        pop_size: candidates in a generation.
        max_generations: generations, the random first one included. All of them are run.
        tournament_size: candidates that compete to be a parent.
        x_pct: the chance that a new leaf is x, and not a constant.
        xover_pct: the chance that a child comes from crossover, and not from mutation.
        save: whether to write each generation's figures, and the result, to log.txt.
        operations: what terms are made of, as dicts with an "arg_count" and a "format_str" such as
            "sin({})". None is addition, subtraction, multiplication and negation.
        max_terms: the most terms in a formula.
        max_samples: the most rows that the evolution sees. The final fit and choice use all rows.
        coefficients: "shared" by all features, "per_feature", or "auto" for the latter where it pays.
        task: "regression", "classification", or "auto", which takes text and categories for class labels.
        device: where terms are evaluated. None is CUDA if there is one, and otherwise the CPU.
        verbose: whether to show a progress bar. None shows it in a terminal.

    >>> X = np.random.default_rng(0).normal(size=(600, 10))
    >>> y = (6 * X**2 + 1.46 * X).sum(1) - 0.1316
    >>> VecSymRegressor(verbose=False).fit(X, y).neuron
    '6@x**2 + 1.46@x - 0.1316'
    """

    _limits: ClassVar[Limits] = {
        **dict.fromkeys(("pop_size", "max_generations", "tournament_size"), count),
        "x_pct": partial(number, positive=True, most=1),
        "xover_pct": partial(number, most=1),
        "max_terms": partial(count, most=32),
        "max_samples": partial(count, least=2),
    }

    def __init__(
        self,
        random_state: Any = 100,
        pop_size: int = 5000,
        max_generations: int = 20,
        tournament_size: int = 10,
        x_pct: float = 0.7,
        xover_pct: float = 0.3,
        save: bool = False,
        operations: Sequence[Mapping[str, Any]] | None = None,
        *,
        max_terms: int = 5,
        max_samples: int = 2048,
        coefficients: str = "auto",
        task: str = "auto",
        device: str | torch.device | None = None,
        verbose: bool | None = None,
    ) -> None:
        self.random_state = random_state
        self.pop_size = pop_size
        self.max_generations = max_generations
        self.tournament_size = tournament_size
        self.x_pct = x_pct
        self.xover_pct = xover_pct
        self.save = save
        self.operations = operations
        self.max_terms = max_terms
        self.max_samples = max_samples
        self.coefficients = coefficients
        self.task = task
        self.device = device
        self.verbose = verbose

    def _search(self, data: Data, rng: np.random.Generator) -> Found:
        self._operations = read_operations(self.operations)
        self._log({"search": repr(self), "rows": len(data)})
        found = super()._search(data, rng)
        self._log({"neuron": str(found.best), "r2": found.best.r2})
        return found

    def _search_shared(self, data: Data, rng: np.random.Generator) -> Found:
        sample = data.sample(self.max_samples, rng)

        def leaders(terms: list[Node], most: int) -> list[tuple[Node, ...]]:
            finalists = Finalists(terms, sample)
            finalists.select(most, quick=True)
            return [formula.nodes for formula in finalists.ranked()]

        terms, history = self._evolve(Design.shared(sample), leaders, rng)
        finalists = Finalists(terms, data)
        finalists.select(self.max_terms)
        finalists.prefer_x_to_noise()
        return Found(finalists.ranked(), history, {})

    def _search_per_feature(self, data: Data, curves: FeatureCurves, rng: np.random.Generator) -> Found:
        terms, history = self._evolve(curves.design, curves.best_subsets, rng)
        subsets = with_x(curves.best_subsets(terms, self.max_terms), self.max_terms)
        formulas = ranked(fit_projections(subsets, data, curves, rng), data, curves)
        best = formulas[0]
        if (design := polishing_design([best], curves)) and (polished := tune([best.nodes], design, rng, 1)):
            x = curves.x[best.used.any(0).tolist()]
            subsets = with_x([[cut_poles(term, x, {}) for term in polished[0]]], self.max_terms)
            formulas = ranked([*fit_projections(subsets, data, curves, rng), *formulas], data, curves)
        return Found(formulas, history, {})

    def _neurons(self, data: Data, rng: np.random.Generator) -> list[str]:
        """Only the curves choose, since a network has the last word. The default effort is cut down to suit."""
        self._operations = read_operations(self.operations)
        if (self.pop_size, self.max_generations) == (5000, 20):
            self.pop_size, self.max_generations = 500, 4
        curves, most = FeatureCurves(data, rng), min(self.max_terms, _TUNED)
        terms = self._evolve(curves.design, curves.best_subsets, rng)[0]
        if self.operations is None:
            return list(map(learning_neuron, with_bends(terms, curves, most)))
        return list(map(learning_neuron, curves.best_subsets(terms, most)))

    def _evolve(
        self, design: Design, leaders: Leaders, rng: np.random.Generator
    ) -> tuple[list[Node], History]:
        """The terms of the final, and the figures of each generation."""
        operations = self._operations
        with History("generation", self.max_generations, self.verbose) as history:
            evolution = Evolution(design, operations, self.pop_size, self.max_terms, self.x_pct, rng)
            for generation in range(self.max_generations):
                if generation:
                    evolution.step(self.tournament_size, self.xover_pct)
                history.add(
                    1 - evolution.unexplained[0],
                    median_r2=1 - float(np.median(evolution.unexplained)),
                    candidates=(generation + 1) * self.pop_size,
                    distinct_candidates=evolution.seen.count - 1,
                    distinct_terms=len(evolution.library) - 1,
                )
                self._log(history[-1])
        terms = _finalists(evolution, operations)
        if not all(map(degree_of, terms)):
            terms = _refined(terms, design, partial(leaders, most=min(self.max_terms, _TUNED)), rng)
        return terms, history

    def _log(self, record: dict[str, Any]) -> None:
        if self.save:
            with Path("log.txt").open("a", encoding="utf-8") as log:
                print(json.dumps(record), file=log)


def _refined(
    terms: list[Node],
    design: Design,
    leaders: Callable[[list[Node]], list[tuple[Node, ...]]],
    rng: np.random.Generator,
) -> list[Node]:
    """`terms` with their poles cut off, and tuned copies of those in the best short formulas."""
    trend = [term for term in (X, power(2)) if term in terms]
    formulas = [(*trend, term) for term in terms if term.args == (X,)]  # such as sin(x), beside a trend
    settled: set[frozenset[Node]] = set()
    # A term whose constant is a little off draws in others to mend it. A later round tunes it without them.
    for step in range(1 + _ROUNDS):
        if step:
            formulas = [formula for formula in leaders(terms) if frozenset(formula) not in settled]
        tuned = tune(formulas, design, rng)
        settled.update(map(frozenset, [*formulas, *tuned]))
        new = [term for formula in tuned for term in formula if term not in terms]
        if step and not new:
            break
        terms = terms + new
    return [cut_poles(term, design.x, {}) for term in terms]


def _finalists(evolution: Evolution, operations: Sequence[Operation]) -> list[Node]:
    """The leaders' terms, multiplied out so that each piece gets a coefficient, and their simpler rivals."""
    alone = [substitute(op.node, dict.fromkeys(op.operands, X)) for op in operations]
    evolved = dict.fromkeys(
        term for leader in evolution.leaders(_LEADERS) for term in leader if size_of(term) <= MOST_NODES
    )
    simple, found = ([piece for node in nodes for piece in pieces(tidy(node))] for nodes in (alone, evolved))
    powers = [term for term in (X, *simple, *found) if degree_of(term)]
    if any(op.arity > 1 and power(2) in pieces(node) for op, node in zip(operations, alone)):
        # Far from zero, neighbouring powers look alike to the evolution's Gram matrices. QR can tell them apart.
        powers += map(power, range(2, min(int(max(map(degree_of, powers))) + 3, 13)))
    others = list(dict.fromkeys(term for term in found if not degree_of(term)))[:_FINALISTS]
    return trainable(list(dict.fromkeys([*powers, *simple, *others])))
