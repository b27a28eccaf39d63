"""Stores estimators as a release pickles and saves them, with what they predict.

Run it with that release first on the path: `PYTHONPATH=<its checkout> python write.py`. It writes the folder
that is named after the release's version.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.pipeline import make_pipeline

import tnlearn
from tnlearn import DataPreprocessor, MLPClassifier, MLPRegressor, VecSymRegressor


def frame(rows, seed):
    """Two numbers and a constant, then a number with gaps and three kinds of category."""
    z = np.random.RandomState(seed).normal(size=(rows, 3))
    return pd.DataFrame(
        {
            "a": z[:, 0],
            "b": 100 + 7 * z[:, 1],
            "year": 2024.0,
            "gappy": np.where(z[:, 2] > 1, np.nan, z[:, 2]),
            "town": np.resize(np.array(["north", "south", "None", np.nan], dtype=object), rows),
            "code": np.resize([10, 2, 7], rows),
            "grade": np.resize([1.0, 2.5], rows),
        }
    )


TRAIN = frame(60, 0)
TEST = frame(8, 1).assign(a=[0, 1, -1, 4, -30, 1e9, 0.5, 2], year=[2024.0] * 7 + [2026.0])
NUMBERS = ["a", "b", "year"]
Y = (TRAIN.a**2 + TRAIN.b / 7).to_numpy()


def inputs(name, table):
    if name in ("pipeline", "preprocessor", "minmax"):
        return table
    return table[NUMBERS] if name == "classifier" else table[NUMBERS].to_numpy()


def outputs(name, model):
    method = next(m for m in ("predict_proba", "predict", "transform") if hasattr(model, m))
    return getattr(model, method)(inputs(name, TEST))


def main():
    small = {"layers_list": [8, 3], "max_iter": 3}
    searcher = VecSymRegressor(pop_size=50, max_generations=2, random_state=0)
    searcher.fit(inputs("searcher", TRAIN)[:, :1], Y)
    columns = ["gappy", "b"], ["town", "code", "grade"]
    fits = {
        "regressor": (MLPRegressor("x + x**2", warm_start=True, **small), Y),
        "lifted": (MLPRegressor("x**2", activation_funcs="tanh", loss_function="l1", **small), np.c_[Y, -Y]),
        "classifier": (MLPClassifier(**small), np.array(["low", "mid", "high"])[np.digitize(Y, [14.5, 16])]),
        "blend": (MLPClassifier(["x", "x + sin(x)"], **small), Y > 15),
        "auto": (MLPRegressor("auto", [3], max_iter=3, warm_start=True), Y),
        "searcher": (MLPRegressor(searcher, **small), Y),
        "preprocessor": (DataPreprocessor(*columns), None),
        "minmax": (DataPreprocessor([3, 2], [5], "minmax", (-1, 1)), None),
        "pipeline": (make_pipeline(DataPreprocessor(*columns), MLPRegressor(**small)), Y),
    }
    folder = Path(__file__).with_name(tnlearn.__version__)
    folder.mkdir(exist_ok=True)
    expected = {}
    for name, (model, y) in fits.items():
        expected[name] = outputs(name, model.fit(inputs(name, TRAIN), y)).tolist()
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(model))
        if hasattr(model, "save"):
            model.save(folder / f"{name}.pth")
    expected["names"] = fits["preprocessor"][0].get_feature_names_out().tolist()
    days = pd.DataFrame({"day": pd.to_datetime(["2020-01-01", "2020-01-03"])})
    (folder / "dates.pkl").write_bytes(pickle.dumps(DataPreprocessor(["day"]).fit(days)))
    unfitted = MLPRegressor("x + x**2", save="curves.png", lr=0.02), MLPClassifier(), DataPreprocessor(["a"])
    (folder / "unfitted.pkl").write_bytes(pickle.dumps(unfitted))
    torch.save((fits["blend"][0].network_, fits["blend"][0].scaling_), folder / "network.pt")
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
