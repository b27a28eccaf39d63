"""Searchers that a release pickled open whole. `tests/data/searchers/write.py` wrote them."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from tnlearn import RLRegressor
from tnlearn.search import pickles

FOLDER = Path(__file__).parents[1] / "data" / "searchers"
KINDS = ["VecSymRegressor", "RLRegressor", "LLMSymRegressor", "PolyTensorRegressor"]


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


def test_a_pickle_of_today_names_only_one_function_of_ours(record):
    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("tnlearn") or (module, name) == ("tnlearn.search.pickles", "blank")
            return super().find_class(module, name)

    searcher = pickle.loads(record["fitted"])
    for again in (Watching(io.BytesIO(pickle.dumps(searcher))).load(), copy.deepcopy(searcher)):
        assert_as_recorded(again, record)
        assert again.front_[len(again.formula_.terms)] is again.formula_


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickles, "VERSION", pickles.VERSION + 1)
        stored = pickle.dumps(RLRegressor())
    with pytest.raises(ValueError, match="later tnlearn"):
        pickle.loads(stored)


def test_a_subclass_stays_itself():
    class Mine(RLRegressor):
        pass

    assert type(copy.deepcopy(Mine(max_terms=2))) is Mine
