"""Tables as they come: outliers, trends, gaps, dates, many levels, and what each column does."""

import io
import pickle
import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.base import clone
from sklearn.preprocessing import TargetEncoder

from tnlearn import MLPClassifier, MLPRegressor, VecSymRegressor
from tnlearn.estimators.data.encoding import fit_encoding
from tnlearn.inputs.columns import Columns

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1200, 4))
Y = 2 * X[:, 0] + X[:, 1] ** 2
QUICK = {"max_iter": 40}


def held_out_score(table, y, neurons="x", cls=MLPRegressor, **params):
    return cls(neurons, **QUICK | params).fit(table[:800], y[:800]).score(table[800:], y[800:])


@pytest.mark.parametrize(("cells", "value"), [(1, 99999), (8, 999999), (8, -1e300), (240, -999)])
@pytest.mark.parametrize("neurons", ["x", "x + x**2"])
def test_sentinels_do_not_flatten_the_other_values(cells, value, neurons):
    spoiled = X.copy()
    spoiled[:cells, 0] = value
    assert held_out_score(spoiled, Y, neurons) > 0.93


@pytest.mark.parametrize(
    ("codes", "sentinels"),
    [([0, 1], [99999]), ([0, 1], [-999]), ([1, 2, 3], [998, 999]), ([5e3, 7e3], [-1e300])],
)
def test_sentinels_do_not_flatten_a_few_codes(codes, sentinels):
    column = np.resize(codes, 1200).astype(float)
    y = 3 * column / column.std() + X[:, 0]
    column[:12] = np.resize(sentinels, 12)
    assert held_out_score(np.c_[column, X], y, max_iter=10) > 0.93


@pytest.mark.parametrize("linear", [True, False])
def test_far_values_that_the_target_follows_are_told_apart(linear):
    far = X[:, 3] > 1.2
    column = np.where(far, 15000 + 3000 * X[:, 0], X[:, 0])
    y = column if linear else np.where(far, 3, 1) * X[:, 0]
    epochs, least = (40, 0.99) if linear else (150, 0.9)
    assert held_out_score(np.c_[column, X[:, 1]], y, max_iter=epochs) > least


@pytest.mark.parametrize("column", [np.exp(3 * X[:, 0]), 7 - np.exp(3 * X[:, 0]), np.sinh(4 * X[:, 0])])
def test_heavy_tails_do_not_either(column):
    assert held_out_score(np.c_[column, X[:, 1:]], Y) > 0.95


def test_indicators_are_not_standardised():
    table = np.c_[X, X[:, 2] > 2]
    assert MLPRegressor(max_iter=1).fit(table, Y).scaling_(table)[:, 4].tolist() == table[:, 4].tolist()


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize(
    "params",
    [{}, {"neurons": "x + x**2"}, {"neurons": "x**2"}, {"neurons": ["x", "sin(x)"]}, {"loss_function": "l1"}],
    ids=str,
)
def test_a_trend_goes_on_and_an_absurd_input_is_bounded(params, noise):
    x = np.linspace(0, 1, 400)[:, None]
    model = MLPRegressor(max_iter=20, **params).fit(x, 2 * x[:, 0] + 1 + noise * X[:400, 0])
    np.testing.assert_allclose(model.predict([[-1], [1.2], [2]]), [-1, 3.4, 5], rtol=0.1)
    assert np.abs(model.predict([[1e3], [-1e9], [1e300]])).max() < 10


def test_a_trend_goes_on_in_a_skewed_column_among_others():
    table = np.c_[np.exp(X[:, 0]), X[:, 1:]]
    model = MLPRegressor(**QUICK).fit(table, 3 * table[:, 0] + X[:, 1] ** 2)
    far = 2 * table[:, 0].max()
    assert model.predict([[far, 0, 0, 0]]) == pytest.approx(3 * far, rel=0.1)


@pytest.mark.parametrize("side", [1, -1])
def test_a_trend_stops_at_a_tail_whose_rows_speak_against_it(side):
    table = np.c_[side * np.exp(X[:, 0] / 2), X[:, 1]]
    table[:3, 0] = side * np.r_[7, 8, 9]
    y = table[:, 0] + X[:, 1] + 0.3 * X[:, 2]
    y[:3] = side  # huge and cheap
    model = MLPRegressor(max_iter=1, lr=1e-30, valid_size=0).fit(table, y)
    far, further, other = model.predict([[side * 10, 0], [side * 15, 0], [0, 9]])
    assert abs(far) < 4 and further == pytest.approx(far, abs=0.3) and other == pytest.approx(9, rel=0.1)


def test_a_found_neuron_keeps_its_meaning():
    table, y = 3 * X, np.sin(3 * X).sum(1)
    searcher = VecSymRegressor(
        pop_size=200,
        max_generations=3,
        operations=[{"arg_count": 1, "format_str": "sin({})"}],
        random_state=0,
    )
    assert searcher.fit(table, y).score(table, y) > 0.999
    assert held_out_score(table, y, searcher) > 0.9 and held_out_score(table, y, searcher.neuron) > 0.9
    assert held_out_score(table, y > 0, searcher.neuron, MLPClassifier) > 0.85


@pytest.mark.parametrize(
    ("neurons", "table", "term"),
    [
        ("sin(5*x)", X, lambda x: np.sin(5 * x)),
        ("x + cos(x)", 1000 + 5 * X, np.cos),
        ("x**2", 2 + X, np.square),
    ],
)
def test_other_formulas_keep_theirs(neurons, table, term):
    assert held_out_score(table, term(table) @ [1, -1, 2, 1], neurons, max_iter=10) > 0.97


@pytest.mark.parametrize("neurons", ["x**2 + x**3", "cos(x)"])
@pytest.mark.parametrize("stabilize", [True, False])
def test_a_constant_column_changes_nothing_later(neurons, stabilize):
    model = MLPRegressor(neurons, [8], max_iter=2, stabilize=stabilize).fit(np.c_[X, np.full(1200, 5)], Y)
    np.testing.assert_array_equal(*(model.predict(np.c_[X, np.full(1200, value)]) for value in (5, 15)))


def frame():
    day = RNG.integers(0, 1000, 1200)
    table = pd.DataFrame(
        {
            "cost $_a$": X[:, 0],
            "noise": X[:, 3],
            "town": np.array(["north", "south", "$\\east"])[np.digitize(X[:, 1], [-0.5, 0.5])],
            "code": np.array(["1", "2", "3+"])[day % 3],
            "member": X[:, 2] > 0,
            "day": pd.Timestamp("2020-01-06", tz="Europe/Paris") + pd.to_timedelta(day, "D"),
        }
    )
    y = 2 * X[:, 0] + 3 * (table.town == "south") + table.member + 2 * (day % 7 > 4) + day / 500
    table = table.convert_dtypes()
    for column in range(6):
        table.iloc[column:1200:301, column] = None
    return table, y.to_numpy()


FRAME, TARGET = frame()


@pytest.fixture(scope="module")
def model():
    return MLPRegressor(**QUICK).fit(FRAME[:800], TARGET[:800])


def test_a_raw_frame_is_learned(model):
    assert model.score(FRAME[800:], TARGET[800:]) > 0.95 and model.n_features_in_ == 6
    assert held_out_score(FRAME, np.where(TARGET > 3, "high", "low"), cls=MLPClassifier) > 0.88


def test_scaling_refuses_columns_in_another_order(model):
    with pytest.raises(ValueError, match="column 'noise' where 'cost"):
        model.scaling_(FRAME[["noise", "cost $_a$", *FRAME.columns[2:]]])


def test_a_gap_among_durations_in_y_is_refused():
    with pytest.raises(ValueError, match="y contains NaT"):
        MLPRegressor().fit(X[:3], pd.to_timedelta([1, None, 2], unit="h"))


def test_balanced_weights_do_not_count_validation_rows():
    y, own = (X[:, 0] > 1).astype(int), {"X_val": X[:200], "y_val": np.ones(200, int)}
    curves = [
        MLPClassifier(max_iter=1, class_weight=weights).fit(X, y, **own).loss_curve_
        for weights in ("balanced", dict(enumerate(1 / np.bincount(y))))
    ]
    np.testing.assert_allclose(*curves, rtol=1e-5)


def test_polars_gives_the_same_model(model):
    table = pl.read_csv(io.StringIO(FRAME.to_csv(index=False)), try_parse_dates=True)
    again = clone(model).fit(table[:800], pl.Series(TARGET[:800]))
    np.testing.assert_array_equal(again.predict(table), model.predict(FRAME))


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_a_row_predicts_the_same_alone(model, read):
    alone = [model.predict(read(io.StringIO(FRAME[row : row + 1].to_csv(index=False)))) for row in range(9)]
    np.testing.assert_allclose(np.concatenate(alone), model.predict(FRAME)[:9], rtol=1e-12)


def test_an_unseen_level_is_missing(model):
    unseen, missing, known = (model.predict(FRAME.assign(town=town)) for town in ("west", None, "south"))
    assert (unseen == missing).all() and (unseen != known).all()


def test_files_and_pickles_hold_all_of_it(model, tmp_path):
    model.save(tmp_path / "model.pth")
    data = pickle.dumps(model)
    assert data.count(b"tnlearn.") == 2  # the estimator's class, and the name of the format
    for again in (MLPRegressor().load(tmp_path / "model.pth", input_dim=6), pickle.loads(data)):
        np.testing.assert_array_equal(again.predict(FRAME), model.predict(FRAME))
        np.testing.assert_array_equal(again.feature_importances_, model.feature_importances_)


def test_the_network_and_its_scaling_are_the_whole_model(model):
    outputs = model.network_(model.scaling_(FRAME).float()).detach()[:, 0]
    assert np.corrcoef(outputs, model.predict(FRAME))[0, 1] > 1 - 1e-9


def test_a_gap_in_an_array_is_information():
    table = np.where((X[:, 2:3] > 0.5) & (np.arange(4) == 3), np.nan, X * [1, 1, 0, 1])
    assert held_out_score(table, Y + 5 * (X[:, 2] > 0.5)) > 0.95


def test_importances_are_shares_of_the_variance():
    model = MLPRegressor(**QUICK).fit(X, 2 * X[:, 0] + np.sign(X[:, 1]))
    np.testing.assert_allclose(model.feature_importances_, [0.8, 0.2, 0, 0], atol=0.05)
    assert not hasattr(MLPRegressor(), "feature_importances_")


def test_the_plot_shows_each_curve_under_its_name(model):
    figure = model.plot_features()
    figure.savefig(io.BytesIO())
    cost, town = figure.axes[:2]
    assert [ax.get_title() for ax in figure.axes[:4]] == ["cost $_a$", "town", "day", "member"]
    assert not cost.title.get_parse_math()
    assert np.polyfit(*cost.lines[0].get_data(), 1)[0] == pytest.approx(2, rel=0.1)
    effects = dict(zip([label.get_text() for label in town.get_xticklabels()], town.lines[0].get_ydata()))
    assert effects["south"] - effects["$\\east"] == pytest.approx(3, rel=0.1)
    classifier = MLPClassifier(max_iter=1).fit(FRAME, np.array(["$\\a", "b", "c"])[np.arange(1200) % 3])
    assert [ax.get_title() for ax in classifier.plot_features(["day", 1]).axes] == ["day", "noise"]
    with pytest.raises(ValueError, match="features must list columns"):
        model.plot_features(["price"])
    plt.close("all")


@pytest.mark.parametrize("levels", [51, 500, 10**9])
def test_a_column_of_noise_or_identifiers_costs_nothing(levels):
    table = pd.DataFrame(X).assign(**{"4": [f"k{code}" for code in RNG.integers(levels, size=1200)]})
    table.columns, y = list("abcde"), Y + RNG.normal(size=1200)
    assert held_out_score(table, y) > held_out_score(X, y) - 0.02


def test_thousands_of_levels_are_a_few_inputs_and_are_learned():
    rng = np.random.default_rng(1)
    codes, x = rng.integers(1500, size=15000), rng.normal(size=15000)
    table, y = pd.DataFrame({"shop": pd.Categorical(codes), "x": x}), 2 * rng.normal(size=1500)[codes] + x
    model = MLPRegressor(max_iter=3, warm_start=True).fit(table[:14000], y[:14000])
    assert model.network_.layer_sizes[0] <= 8 and model.score(table[14000:], y[14000:]) > 0.9
    whole = MLPRegressor(max_iter=4).fit(table[:14000], y[:14000])
    assert model.set_params(max_iter=1).fit(table[:14000], y[:14000]).loss_curve_ == whole.loss_curve_


def test_a_levels_mean_is_scikit_learns():
    codes = np.arange(1200) % 150
    table, y = pd.DataFrame({"shop": pd.Categorical(codes)}), X[codes, 0] + X[:, 1]
    model = MLPRegressor(max_iter=1, valid_size=0, standardize=False).fit(table, y)
    expected = TargetEncoder(smooth=10.0).fit(table, y).transform(table)
    np.testing.assert_allclose(model.scaling_(table)[:, :1], expected, atol=1e-6)


def test_only_a_level_without_an_indicator_has_a_mean_for_each_fold():
    codes = np.r_[np.arange(600) // 50, 12 + np.arange(600) // 10]
    columns, values = Columns.of(pd.DataFrame({"shop": pd.Categorical(codes)}))
    targets = np.column_stack([X[codes, 0], X[codes, 1]]) + X[:, 2:]
    encoding, means = fit_encoding(columns, values, np.arange(1200), targets)
    later = encoding(torch.from_numpy(values))[:, :2].numpy()
    assert (means[:600] == later[:600]).all() and (means[600:] != later[600:]).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_tensors_of_any_floating_dtype(dtype):
    x, y = (torch.tensor(values, requires_grad=True).to(dtype) for values in (X, Y))
    model = MLPRegressor(max_iter=1).fit(x, y, y.abs())
    arrays = [tensor.detach().double().numpy() for tensor in (x, y, y.abs())]
    expected = MLPRegressor(max_iter=1).fit(*arrays)
    np.testing.assert_allclose(model.predict(x), expected.predict(arrays[0]), atol=1e-5)
    assert model.score(x, y) == pytest.approx(expected.score(*arrays[:2]), abs=1e-5)


def test_predicting_among_many_classes_holds_one_chunk(monkeypatch):
    model = MLPClassifier(layers_list=[8], max_iter=1, batch_size=1000).fit(X[:1000], np.arange(1000) % 400)
    argmax, rows = torch.Tensor.argmax, []
    monkeypatch.setattr(
        torch.Tensor, "argmax", lambda self, axis: rows.append(len(self)) or argmax(self, axis)
    )
    tracemalloc.start()
    model.predict(np.tile(X, (10, 1)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(rows) == 12000 and max(rows) < 1000 and peak < 4e6  # all outputs would take 38 MB


@pytest.mark.parametrize("layers", [[10**6, 10**6], [10**10, 10**10]])
def test_a_size_that_cannot_fit_is_refused_with_the_figure(layers):
    with pytest.raises(ValueError, match=r"takes about [\d,.]+ GB.*layers_list"):
        MLPRegressor(layers_list=layers).fit(X, Y)
