"""The importer, on files that tnlearn 0.2.0 wrote. tests/data/incumbent/write.py makes them."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tnlearn
from tests.support import DEVICE, assert_near
from tnlearn import TNLinear, import_state_dict
from tnlearn.modules.importer import old_base_terms
from tnlearn.modules.importer.mlp import import_mlp, is_mlp_state

FILES = Path(__file__).parents[1] / "data" / "incumbent"
CASES = torch.load(FILES / "layers.pt", weights_only=True)
PREDICTIONS = torch.load(FILES / "predictions.pt", weights_only=True)
REFUSED = {
    "legacy gru cell": "reset gate",
    "base gru cell": "reset gate",
    "base gru": "reset gate",
    "legacy rnn with relu": "ran tanh",
    "legacy same zeros": "did not pad",
    "base same zeros": "did not pad",
    "legacy same even": "odd element",
    "base same even": "odd element",
    "legacy same strided": r"stride of 1; build it with padding=\(1,\)",
    "base same strided": "stride of 1",
    "legacy x + x**-1": r"could not read 'x\*\*'",
    "legacy x + x**0": "a weight for a constant",
    "base x + sin(2*x)": "cannot be retraced",
}


@pytest.fixture(autouse=True)
def _strict_float32():
    """The weights are under test, and a GPU would compile kernels for each of many expressions."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), tnlearn.backend("torch"):
        yield


def build(case, **changes):
    kind, arguments, options = case["layer"]
    options = {**options, "symbolic_expression": case["expression"], **changes}
    return getattr(tnlearn, kind)(*arguments, **options, device=DEVICE)


def assert_same_outputs(layer, case):
    output = layer(*(x.to(DEVICE) for x in case["inputs"]))
    assert_near(output[0] if isinstance(output, tuple) else output, case["output"], 2e-5)


@pytest.mark.parametrize("name", [name for name in CASES if name not in REFUSED])
def test_outputs_are_the_old_ones(name):
    case = CASES[name]
    before = copy.deepcopy(case["state"])
    assert_same_outputs(import_state_dict(build(case), case["state"], case["expression"]), case)
    torch.testing.assert_close(case["state"], before, rtol=0, atol=0)


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_differ_is_refused_and_nothing_changes(name):
    case = CASES[name]
    layer = build(case)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=REFUSED[name]):
        import_state_dict(layer, case["state"], case["expression"])
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "changes", "expression"),
    [
        ("legacy rnn with relu", {"nonlinearity": "tanh"}, None),
        ("legacy same zeros", {"padding": 0}, None),
        ("legacy same strided", {"padding": (1,)}, None),
        ("base same strided", {"padding": (1,)}, None),
        ("legacy x + x**-1", {"symbolic_expression": "x"}, "x + x"),
        ("legacy rnn", {"basis_on": "input"}, None),
        ("legacy lstm", {"basis_on": "input"}, None),
        ("legacy gru", {"basis_on": "input"}, None),
        ("legacy transposed1d", {"symbolic_expression": "tanh(x) + x**2 + cos(x) + x"}, None),
        ("legacy 2@(x + x**2) + x", {"symbolic_expression": "x**2 + x"}, None),
    ],
)
def test_the_advice_works_and_the_layer_may_have_more_terms(name, changes, expression):
    case = CASES[name]
    layer = import_state_dict(build(case, **changes), case["state"], expression or case["expression"])
    assert_same_outputs(layer, case)


@pytest.mark.parametrize(
    ("name", "changes", "expression", "cause"),
    [
        ("legacy linear", {}, "x + x**2", "weights for 4 terms, but tnlearn 0.2 read 2"),
        ("legacy linear", {"symbolic_expression": "x + x**2"}, None, r"term cos\(x\), which the layer lacks"),
        ("legacy linear", {"bias": False}, None, "the model lacks bias"),
        ("legacy linear without bias", {"bias": True}, None, "the file lacks bias"),
        ("legacy x", {"symbolic_expression": "x + log(x)"}, None, r"no weights for log\(x\)"),
        ("legacy conv1d", {"groups": 1}, None, "would be"),
        ("legacy rnn", {"num_layers": 1}, None, "the model lacks"),
        ("base lstm", {"basis_on": "input"}, None, "without basis_on"),
        ("base linear", {}, "x*(x + 1) + x**3 + cos(x)", "multiplied-out"),
        ("base x", {}, "x**0.5", "whole power"),
        ("base x", {}, "x + 1e-999999999*x**2", "too long"),
        ("base x", {}, "1e300*x + 1e-300*sin(x)", "too many digits"),
        ("base linear", {}, "<w1, x> + <w2, x**2>", "projections"),
        ("legacy transformer", {"activation": nn.Tanh()}, None, "ran ReLU in place of Tanh"),
    ],
)
def test_another_model_is_refused(name, changes, expression, cause):
    case = CASES[name]
    with pytest.raises(ValueError, match=cause):
        import_state_dict(build(case, **changes), case["state"], expression or case["expression"])


def test_simplifying_is_bounded(monkeypatch):
    monkeypatch.setattr(old_base_terms.sympy, "simplify", lambda _: pytest.fail("it would take minutes"))
    functions, case = ["sin", "cos", "exp", "tanh"] * 4, CASES["base linear"]
    slow = " + ".join(f"x**{k + 1}*{name}(x)/{10**15 + 7 * k}" for k, name in enumerate(functions))
    assert len(old_base_terms.base_functions(slow)) == 16
    with pytest.raises(ValueError, match="more than 6 terms that have a function"):
        import_state_dict(build(case), case["state"], f"0.5*{slow}")


def test_terms_that_were_merged_are_missed():
    case = CASES["base x"]  # one weight, as for sqrt(2)*sin(x + pi/4)
    with pytest.raises(ValueError, match="weight"):
        import_state_dict(build({**case, "expression": "sin(x) + cos(x)"}), case["state"], "sin(x) + cos(x)")


def test_a_state_without_the_term_x_needs_the_basis_on_the_input_alone():
    state = {f"rnn.{key}": value for key, value in nn.LSTM(3, 2).state_dict().items()}
    with pytest.raises(ValueError, match="basis_on='input'"):
        import_state_dict(tnlearn.TNLSTM(3, 2, symbolic_expression="x**2"), state, "x**2")


def test_a_model_of_several_layers_from_a_file(tmp_path):
    first, second, norm = CASES["legacy conv1d"], CASES["base linear"], nn.BatchNorm1d(2)
    nn.init.normal_(norm.running_mean)
    parts = {"0": first["state"], "1": norm.state_dict(), "10": second["state"]}
    state = {f"module.{name}.{key}": value for name, part in parts.items() for key, value in part.items()}
    torch.save(state, tmp_path / "old.pt")
    model = nn.ModuleDict({"0": build(first), "1": nn.BatchNorm1d(2), "10": build(second)})
    with pytest.raises(ValueError, match="cannot import 10: no expression"):
        import_state_dict(model, tmp_path / "old.pt", {"0": first["expression"], "1": "x"})
    import_state_dict(model, tmp_path / "old.pt", {"": first["expression"], "10": second["expression"]})
    assert_same_outputs(model["0"], first)
    assert_same_outputs(model["10"], second)
    assert torch.equal(model["1"].running_mean, norm.running_mean)


def test_other_arguments_are_refused():
    layer = TNLinear(3, 2, "x + 0.5*x**2")
    with pytest.raises(ValueError, match="load_state_dict"):  # its factors must not be folded in again
        import_state_dict(layer, layer.state_dict(), "x + 0.5*x**2")
    with pytest.raises(TypeError, match="maps names to tensors"):
        import_state_dict(layer, {"epoch": 3}, "x")
    with pytest.raises(TypeError, match="is the string"):
        import_state_dict(layer, CASES["legacy x"]["state"], layer.neuron)
    with pytest.raises(ValueError, match="no weights of tnlearn"):
        import_state_dict(layer, {}, "x")


MLPS = [name for name in PREDICTIONS if name != "unordered"]


@pytest.mark.parametrize("name", MLPS)
def test_an_mlp_file_gives_the_old_outputs(name):
    known, state = PREDICTIONS[name], torch.load(FILES / f"mlp_{name}.pth", weights_only=True)
    options, seed = known["estimator"][1], torch.get_rng_state()
    assert is_mlp_state(state) and not is_mlp_state(CASES["legacy x"]["state"])
    network = import_mlp(state, options["neurons"], options["activation_funcs"])
    assert torch.equal(torch.get_rng_state(), seed)
    assert_near(network(known["X"]), known["outputs"], 1e-5)


def load(name, **changes):
    known = PREDICTIONS[name]
    kind, options = known["estimator"]
    estimator = getattr(tnlearn, kind)(**{**options, **changes})
    return estimator.load(FILES, f"mlp_{name}.pth", input_dim=3, output_dim=known["outputs"].shape[1])


@pytest.mark.parametrize("name", MLPS)
def test_an_estimator_loads_an_mlp_file_saves_it_and_goes_on(name, tmp_path):
    known, estimator = PREDICTIONS[name], load(name, max_iter=2, lr=1e-5)
    X, y = known["X"].numpy(), known["y"].numpy()
    estimator.load(FILES / f"mlp_{name}.pth")  # a second time, and without the sizes
    estimator.save(tmp_path / "new.pth")
    for loaded in (estimator, type(estimator)().load(tmp_path / "new.pth")):
        np.testing.assert_allclose(loaded.predict(X), known["predictions"], rtol=1e-4, atol=1e-5)
    before = estimator.score(X, y)
    assert before > 0.7 and estimator.fit(X, y).score(X, y) == pytest.approx(before, abs=0.03)


def test_an_estimator_refuses_what_it_cannot_reproduce():
    with pytest.raises(ValueError, match="hash seed"):
        load("unordered")
    with pytest.raises(ValueError, match="weights for 4 terms"):
        load("regressor", neurons="x")
    with pytest.raises(ValueError, match="its one expression"):
        load("regressor", neurons="auto")
    with pytest.raises(ValueError, match="holds a regressor"):
        tnlearn.MLPClassifier().load(FILES, "mlp_default.pth")
    with pytest.raises(ValueError, match="input_dim=3"):
        tnlearn.MLPRegressor().load(FILES, "mlp_default.pth", 4, 1)


@pytest.mark.parametrize("expression", ["x + chebyshev(x, 1)", "x + sin(a*x); a=1"])
def test_families_and_learned_parameters_are_refused(expression):
    with pytest.raises(ValueError, match="a family or a learned parameter"):
        tnlearn.import_state_dict(
            tnlearn.TNLinear(1, 1, expression, False), {"weight": torch.ones(1, 1)}, "x"
        )
