"""Searchers that a release pickled open whole. `tests/data/searchers/write.py` wrote them."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

FOLDER = Path(__file__).parents[1] / "data" / "searchers"
KINDS = ["VecSymRegressor", "RLRegressor", "LLMSymRegressor", "PolyTensorRegressor"]

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.fixture(params=[(release, kind) for release in ("1.0.0", "1.1.0") for kind in KINDS], ids="-".join)
def record(request):
    release, kind = request.param
    return pickle.loads((FOLDER / f"{release}.pkl").read_bytes())[kind]


def assert_as_recorded(searcher, record):
    assert (repr(searcher), searcher.neuron) == (record["repr"], record["neuron"])
    assert searcher.to_latex() == record["latex"]
    assert {size: repr(formula) for size, formula in searcher.front_.items()} == record["front"]
    assert all(hasattr(searcher, name) for name in record["attributes"])
    np.testing.assert_allclose(searcher.predict(record["X"]), record["predictions"], rtol=1e-12)


def test_a_fitted_searcher_predicts_and_prints_as_it_did(record):
    assert_as_recorded(pickle.loads(record["fitted"]), record)
    assert str(pickle.loads(record["formula"])) == record["neuron"]


def test_an_unfitted_searcher_keeps_its_parameters(record):
    searcher = pickle.loads(record["unfitted"])
    assert repr(searcher) == record["repr"]
    with pytest.raises(NotFittedError):
        searcher.get_neuron()
