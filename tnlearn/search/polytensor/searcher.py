"""`PolyTensorRegressor`: the search for a neuron of powers and products of projections."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from tnlearn.inputs.parameters import count, number
from tnlearn.search.base import Found, History, Limits, Searcher
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.least_squares import one_blas_thread
from tnlearn.search.formula import best_of_each_size
from tnlearn.search.polytensor.gates import GatedModel, random_factors
from tnlearn.search.polytensor.lowrank import Problem, Structure, Trial, multiply

_STEPS = 5  # in an epoch
_WARM_UP = 0.3  # the share of the epochs in which the gates are held open
_TRIAL, _FINAL = 60, 300  # iterations of L-BFGS


class PolyTensorRegressor(Searcher, kind="PolyTensorRegressor"):
    """Finds which orders of a polynomial a task needs, as in NeuronSeek (Pei et al., arXiv 2506.15715).

    Each order k has a power term `<w, x**k>`, and from the second on up to `rank` products of k projections
    `<u, x>*<v, x>*...`. All train together behind sparsity gates. The open terms are then refitted, and gates
    are flipped one at a time for as long as that lowers the BIC.

    Args:
        rank: the most products of each order.
        poly_order: the highest order.
        sparsity: the price of an open gate while they train, where 1 is the BIC's.
        num_epochs: the length of that training, in epochs of five batches.
        learning_rate: Adam's.
        batch_size: rows in a batch.
        max_samples: the most rows that the search sees.
        random_state: the seed.
        task: "regression", "classification", or "auto", which takes text and categories for class labels.
        device: None is CUDA if there is one, and otherwise the CPU.
        verbose: whether to show a progress bar. None shows it in a terminal.

    Attributes:
        power_orders_: the orders that have a power term.
        product_orders_: the order of each product.
        weights_: the vector for each name in `neuron`.

    >>> X = np.random.default_rng(0).normal(size=(500, 4))
    >>> y = X**2 @ [1, 2, -1, 1] + (X[:, 0] + X[:, 1]) * (X[:, 2] - X[:, 3])
    >>> PolyTensorRegressor(rank=2, poly_order=3, verbose=False).fit(X, y).formula_.terms
    ('<w1, x**2>', '<w2, x>*<w3, x>')
    """

    _limits: ClassVar[Limits] = {
        "rank": partial(count, most=64),
        "poly_order": partial(count, most=10),
        "sparsity": number,
        "num_epochs": count,
        "learning_rate": partial(number, positive=True),
        **dict.fromkeys(("batch_size", "max_samples"), partial(count, least=2)),
    }

    def __init__(
        self,
        rank: int = 3,
        poly_order: int = 5,
        *,
        sparsity: float = 1.0,
        num_epochs: int = 100,
        learning_rate: float = 0.03,
        batch_size: int = 256,
        max_samples: int = 10_000,
        random_state: Any = 0,
        task: str = "auto",
        device: str | torch.device | None = None,
        verbose: bool | None = None,
    ) -> None:
        self.rank = rank
        self.poly_order = poly_order
        self.sparsity = sparsity
        self.num_epochs = num_epochs
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_samples = max_samples
        self.random_state = random_state
        self.task = task
        self.device = device
        self.verbose = verbose

    def _search(self, data: Data, rng: np.random.Generator) -> Found:
        if data.outputs > 1:
            raise ValueError(
                f"PolyTensorRegressor takes numbers or two classes, but y has {data.outputs} classes"
            )
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            History("epoch", self.num_epochs, self.verbose) as history,
        ):
            problem = Problem(data.sample(self.max_samples, rng), self.poly_order)
            model = GatedModel(problem, self.rank, self.learning_rate, rng)
            for epoch in range(self.num_epochs):
                sparsity = self.sparsity if epoch >= _WARM_UP * self.num_epochs else None
                r2 = np.mean([model.step(self.batch_size, sparsity) for _ in range(_STEPS)])
                history.add(float(r2), open_gates=model.structure().size)
            with one_blas_thread():
                fits = self._flip_gates(problem, model.structure(), rng)
        x = problem.data.inputs()
        # In the units of the data, a high power or its weight may be past the range of float64.
        formulas = best_of_each_size(it for it in map(problem.polynomial, fits) if it(x).isfinite().all())
        best = formulas[0]
        attributes = {
            "power_orders_": tuple(term[0] for term in best.degrees if len(term) == 1),
            "product_orders_": tuple(len(term) for term in best.degrees if len(term) > 1),
        }
        return Found(formulas, history, attributes)

    def _neurons(self, data: Data, rng: np.random.Generator) -> list[str]:
        if data.outputs > 1:  # the commonest class, against the rest
            commonest = data.y == np.bincount(data.y.astype(np.intp)).argmax()
            data = replace(data, y=1.0 * commonest, outputs=1)
        neurons = []
        for formula in self._search(data, rng).proposed:
            others = (term for term, degrees in zip(formula.terms, formula.degrees) if degrees != (1,))
            neurons.append(" + ".join(["x", *others]))
        return neurons

    def _flip_gates(self, problem: Problem, start: Structure, rng: np.random.Generator) -> list[Trial]:
        """The best fit that a local search meets at each size, the best of all first."""
        met = [problem.fit(structure, _TRIAL) for structure in (Structure((1,), ()), start) if any(structure)]
        current: Trial | None = met[-1]
        while current:
            before, current = current, None
            for structure in filter(any, self._neighbours(problem, before.structure, rng)):
                met.append(problem.fit(structure, _TRIAL))
                if met[-1].criterion < before.criterion - 1 / problem.rows:
                    current = met[-1]
                    break
        met.append(problem.fit(min(met, key=lambda fit: fit.criterion).structure, _FINAL))
        return best_of_each_size(sorted(met, key=lambda fit: fit.criterion), lambda fit: fit.structure.size)

    def _neighbours(
        self, problem: Problem, structure: Structure, rng: np.random.Generator
    ) -> Iterator[Structure]:
        """The structures that are one flip away, the likeliest gains first; then those that trade one term."""
        powers, orders = structure.powers, range(1, self.poly_order + 1)
        products = sorted(structure.products, key=lambda factors: multiply(factors, problem.x).var().item())
        fewer = [(*products[:i], *products[i + 1 :]) for i in range(len(products))]

        def opened(order: int) -> tuple[int, ...]:
            return tuple(sorted({*powers, order}))

        yield from (Structure(powers, rest) for rest in fewer)
        yield from (Structure(opened(order), structure.products) for order in orders if order not in powers)
        for closed in reversed(powers):
            yield Structure(tuple(order for order in powers if order != closed), structure.products)
        for order in orders[1:]:
            if structure.orders.count(order) < self.rank:
                yield Structure(powers, (*products, random_factors(problem, 1, order, rng)[0]))
        for product, rest in zip(products, fewer):
            if len(product) not in powers:  # it may stand in for the power of its order
                yield Structure(opened(len(product)), rest)
