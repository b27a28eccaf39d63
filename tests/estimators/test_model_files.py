"""Saving, loading, and being interrupted."""

import contextlib
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

from tests.estimators.tables import classification, regression
from tnlearn import MLPClassifier, MLPRegressor
from tnlearn.estimators.model import file
from tnlearn.estimators.training.step import Step

FORMAT_1 = Path(__file__).with_name("format-1.pth")
X, Y = regression()


@pytest.fixture(scope="module")
def trained():
    return MLPRegressor("x + x**2", [8], max_iter=20).fit(X, Y)


@pytest.fixture
def saved(trained, tmp_path):
    trained.save(tmp_path / "model.pth")
    return tmp_path / "model.pth"


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (MLPRegressor("x**2", [9, 3], ["tanh", "relu"], "l1"), np.c_[Y, -Y]),
        (MLPRegressor("x", [], standardize=False, stabilize=False, valid_size=0), Y),
        (MLPRegressor("auto"), Y),
        (MLPRegressor("x + <w, x>*<w, x**2>"), Y),
        (MLPClassifier(["x", "sin(x)"]), np.array(["née", "b", "c"], dtype=object)[classification()[1]]),
        (MLPClassifier(loss_function="bce"), classification()[1].astype(np.int8)),
        (MLPClassifier(), Y > 450),
        (MLPClassifier(), (Y > 450).astype(np.longdouble)),
        (MLPRegressor("silu(x) + bspline(x, 5)", [8, 8]), Y),
        (MLPClassifier(), np.c_[Y > 450, Y > 400].astype(int)),
    ],
)
def test_a_fresh_object_loads_and_goes_on(model, y, tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model.set_params(max_iter=2).fit(frame, y).save(tmp_path / "new" / "folder", "m.pth")
    loaded = type(model)(max_iter=1).load(tmp_path / "new" / "folder", "m.pth")
    assert loaded.predict(frame).dtype == model.predict(frame).dtype
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))
    np.testing.assert_equal(loaded.neurons_, model.neurons_)
    assert loaded.feature_names_in_.tolist() == list("abcd") and loaded.loss_curve_ == model.loss_curve_
    assert repr(clone(loaded).fit(frame, y).network_).count("TNLinear") == repr(model.network_).count(
        "TNLinear"
    )
    assert loaded.fit(frame, y).n_iter_ == 3


def test_only_the_first_fit_after_load_goes_on(saved):
    model = MLPRegressor(max_iter=1).load(saved.parent, saved.name, input_dim=4, output_dim=1)
    before = model.best_validation_score_
    assert model.fit(X, Y).best_validation_score_ >= before > 0.5
    assert model.fit(X, Y).best_validation_score_ < before - 0.1 and model.n_iter_ == 1


def test_a_binary_classifier_has_one_output_or_two(tmp_path):
    model = MLPClassifier(max_iter=1).fit(X, Y > 450)
    model.save(path=tmp_path, filename="m.pth")
    for output_dim in (1, 2):
        model.load(path=tmp_path, filename="m.pth", input_dim=4, output_dim=output_dim)
    assert model.loss_function is None
    with pytest.raises(ValueError, match="has input_dim=4 and output_dim=1, not 5"):
        model.load(tmp_path, "m.pth", input_dim=5)


def test_a_file_of_format_1_opens():
    model = MLPClassifier().load(FORMAT_1)
    assert model.neurons == "x**2 + x" and model.classes_.tolist() == ["inside", "outside"]
    points = pd.DataFrame({"east": [0.0, 0.9, 9.0], "north": [100.0, 104.0, 100.0]})
    np.testing.assert_allclose(
        model.predict_proba(points)[:, 1], [0.4436624, 0.6919002, 0.9845429], rtol=1e-5
    )


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def rewrite(path, change, signed=True):
    contents = torch.load(path, weights_only=True)
    change(contents)
    torch.save({**contents, "digest": file.digest(contents) if signed else contents["digest"]}, path)


def flip_a_weight(path):
    data = path.read_bytes()
    at = data.index(torch.load(path, weights_only=True)["weights"][0]["layers.0.weight"].numpy().tobytes())
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (flip_a_weight, "damaged"),
        (lambda path: rewrite(path, lambda c: c["scaling"]["mean"].add_(1e-9), signed=False), "digest"),
        (lambda path: path.write_text("a,b\n1,2\n"), "not a tnlearn model file"),
        (lambda path: torch.save([1, 2], path), "not a tnlearn model file"),
        (lambda path: torch.save(Trap(path.with_name("ran")), path), "not a tnlearn model file"),
        (
            lambda path: path.write_bytes(pickle.dumps(Trap(path.with_name("ran")), 2)),
            "not a tnlearn model file",
        ),
        (lambda path: rewrite(path, lambda c: c.update(version=4)), "format version 4.*upgrade"),
        (lambda path: rewrite(path, lambda c: c.update(version=2)), "development build.*fit the model again"),
        (lambda path: rewrite(path, lambda c: c.pop("scaling")), "damaged"),
        (lambda path: rewrite(path, lambda c: c["architecture"].update(sizes=(4, 10**12, 1))), "damaged"),
        (
            lambda path: rewrite(path, lambda c: c["architecture"].update(expressions=("open('f')",))),
            "damaged",
        ),
        (lambda path: path.write_bytes(FORMAT_1.read_bytes()), "holds a classifier"),
    ],
)
def test_a_bad_file_leaves_the_estimator_as_it_was(saved, spoil, cause):
    model = MLPRegressor(max_iter=1).fit(X, Y)
    before = dict(vars(model))
    spoil(saved)
    with pytest.raises(ValueError, match=cause):
        model.load(saved)
    assert vars(model).keys() == before.keys() and all(vars(model)[name] is before[name] for name in before)
    assert not saved.with_name("ran").exists()


def test_a_folder_needs_a_filename(tmp_path):
    for folder in (tmp_path, f"{tmp_path}/new/"):
        with pytest.raises(IsADirectoryError, match="give a filename too"):
            MLPRegressor(max_iter=1).fit(X, Y).save(folder)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("version", [1, 3])
def test_a_flipped_bit_in_a_header_changes_nothing_or_is_refused(version, saved):
    cls, data = (MLPClassifier, FORMAT_1.read_bytes()) if version == 1 else (MLPRegressor, saved.read_bytes())
    saved.write_bytes(data)
    expected = file.digest(cls().load(saved)._plain())
    header = data.index(b"PK\x01\x02", data.index(b"/data/0", data.index(b"PK\x01\x02")))  # a tensor's entry
    for at in range(header, header + 56):
        saved.write_bytes(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        with contextlib.suppress(ValueError):
            assert file.digest(cls().load(saved)._plain()) == expected


def test_a_full_disk_is_an_os_error_and_leaves_the_old_file(saved):
    resource = pytest.importorskip("resource")
    model, before = MLPRegressor(max_iter=1).fit(X, Y), saved.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_a_newer_pickle_is_refused():
    with pytest.raises(ValueError, match=r"format version 4.*upgrade"):
        MLPRegressor().__setstate__({"version": 4})


def test_pickles_of_the_unreleased_format_are_refused():
    model = MLPRegressor(max_iter=1).fit(X, Y)
    vars(model.scaling_.scaling)["warped"] = None  # as that format had them
    del model.network_.trend.low
    for part in (model.scaling_, model.network_):
        with pytest.raises(ValueError, match="development build"):
            pickle.loads(pickle.dumps(part))
    with pytest.raises(ValueError, match="development build"):
        MLPRegressor().__setstate__({"version": 2})


@pytest.mark.parametrize("neurons", ["x + x**2", ["x", "x + x**2"]], ids=str)
def test_ctrl_c_keeps_the_best_weights_so_far(neurons, monkeypatch):
    expected = MLPRegressor(neurons, max_iter=4).fit(X, Y).predict(X)
    update, steps = Step.update, iter(range(4 * 3 + 1))

    def interrupted(step):
        update(step)
        if next(steps, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr(Step, "update", interrupted)
    with pytest.warns(UserWarning, match="interrupted") as caught:
        model = MLPRegressor(neurons).fit(X, Y)
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(model.predict(X), expected)
    with pytest.raises(KeyboardInterrupt):  # before the end of the first epoch, there is nothing to keep
        model.fit(X, -Y)
    np.testing.assert_array_equal(model.predict(X), expected)
