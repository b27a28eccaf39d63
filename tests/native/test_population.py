"""The search's native interpreter, against NumPy and against the torch one."""

import numpy as np
import pytest
import torch

import tnlearn
from tests.ops.test_population import CASES
from tests.search.test_genetic import operations
from tnlearn.compiler.backends.bytecode import encode
from tnlearn.compiler.reading.parser import parse
from tnlearn.ops import population


@pytest.mark.parametrize(("shape", "count"), [((1, 1), 1), ((5, 17), 1), ((3, 601), 2)])
def test_row_sums_match_numpy(shape, count, threads):
    threads(count)
    x = np.random.default_rng(0).uniform(-1, 1, shape[::-1]).T
    programs = encode([parse("log(x - 5)"), *[parse(text) for text in CASES] * 9])
    with tnlearn.backend("native"):
        bad, *sums = population.row_sums(programs, torch.from_numpy(x))
    assert bad.isnan().all()
    np.testing.assert_allclose(
        np.array(sums), [function(x).sum(0) for function in CASES.values()] * 9, atol=1e-13
    )


def test_a_search_takes_one_library_and_only_for_costly_functions(monkeypatch):
    loaded, load = set(), population._native
    monkeypatch.setattr(population, "_native", lambda given: loaded.add(given) or load(given))
    X = np.random.default_rng(0).uniform(-3, 3, (300, 4))
    search = tnlearn.VecSymRegressor(pop_size=600, max_generations=4, device="cpu")
    assert search.fit(X, (X**2).sum(1)).neuron == "1@x**2" and not loaded
    search.set_params(operations=operations("sin({})", "exp({})"))
    assert search.fit(X, (2 * np.sin(2.37 * X) + X).sum(1)).neuron == "1@x + 2@sin(2.37*x)"
    assert len(loaded) == 1
