"""An unfitted searcher in `neurons`: it searches inside `fit`, and its neurons race plain x."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from tests.estimators.tables import classification
from tnlearn import TNMLP, MLPClassifier, MLPRegressor, VecSymRegressor

X = np.random.default_rng(0).normal(size=(800, 4))
Y = X[:, 0] + np.sin(4 * X[:, 1]) + (X[:, 2] > 0.33)


class Fixed(VecSymRegressor):
    """It proposes the same neurons for any rows, and records those."""

    def _propose(self, X, y, *others):
        self.seen = X
        return ["x + sin(a*x); a=4", "x + x**2"]


def test_the_winner_beats_plain_x_and_the_searcher_stays_unfitted():
    searcher = VecSymRegressor()
    model = MLPRegressor(searcher, max_iter=40).fit(X[:400], Y[:400])
    expressions, weights, scores = zip(*model.neurons_)
    assert expressions[0] == "x" and sorted(weights) == [0] * (len(weights) - 1) + [1]
    assert scores[np.argmax(weights)] == max(scores) == model.best_validation_score_
    assert isinstance(model.network_, TNMLP) and model.network_.layers[0].neuron.learned
    plain = MLPRegressor(max_iter=40).fit(X[:400], Y[:400])
    assert model.score(X[400:], Y[400:]) > plain.score(X[400:], Y[400:]) + 0.05
    assert not hasattr(searcher, "formula_")


def test_the_search_sees_only_training_rows_and_no_indicator():
    searcher, marked = Fixed(), np.c_[X[:100], X[:100, 0] > 0]
    model = MLPRegressor(searcher, max_iter=1).fit(marked[:70], Y[:70], X_val=marked[70:], y_val=Y[70:100])
    expected = model.scaling_(marked[:70])[:, :4]
    np.testing.assert_allclose(np.sort(searcher.seen, 0), np.sort(expected, 0), atol=1e-6)
    model.fit(marked, Y[:100])
    assert searcher.seen.shape == (80, 4)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("valid_size", [0, 0.2])
def test_labels(classes, valid_size):
    X, y = classification(classes)
    model = MLPClassifier(VecSymRegressor(pop_size=30, max_generations=2), max_iter=15, valid_size=valid_size)
    assert model.fit(X, y).score(X, y) > 0.7 and sum(member.weight == 1 for member in model.neurons_) == 1


def test_a_grid_sets_the_searcher_of_each_clone_alone():
    model = MLPRegressor(Fixed(max_terms=3), max_iter=1)
    grid = GridSearchCV(model, {"neurons__max_terms": [1, 2]}, cv=2, error_score="raise").fit(X, Y)
    assert grid.best_estimator_.neurons.max_terms in (1, 2) and model.get_params()["neurons__max_terms"] == 3


def test_a_race_is_saved_and_goes_on_without_a_new_search(tmp_path):
    model = MLPRegressor(Fixed(), max_iter=2, warm_start=True).fit(X, Y)
    model.save(tmp_path / "race.pth")
    del model.neurons.seen
    for own in (clone(model).load(tmp_path / "race.pth"), pickle.loads(pickle.dumps(model))):
        assert own.neurons_ == model.neurons_ and (own.predict(X) == model.predict(X)).all()
        assert own.fit(X, Y).n_iter_ == 4 and not hasattr(own.neurons, "seen")
        assert max(member.weight for member in own.neurons_) == 1
