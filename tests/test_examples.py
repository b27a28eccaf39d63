"""A first use of each public class, at its default settings and at the sizes that people start with."""

import operator

import numpy as np
import pytest
import torch
from sklearn.datasets import make_classification, make_regression
from sklearn.metrics import r2_score
from sklearn.model_selection import train_test_split

import tnlearn
from tests.search.server import Server
from tests.support import DEVICE
from tnlearn.search.llm.providers import PROVIDERS


def random(*shape):
    return torch.randn(shape, device=DEVICE)


def run(layer, *inputs):
    return layer.to(DEVICE)(*inputs)


def assert_shaped(tensor, *shape):
    assert tensor.shape == shape and tensor.isfinite().all() and tensor.std() > 0


@pytest.mark.filterwarnings("ignore:A column-vector y")
def test_the_genetic_search_under_its_short_name():
    X = np.random.default_rng(0).uniform(-2, 2, (600, 10))
    y = (6 * X**2 + 1.46 * X).sum(1, keepdims=True) - 0.1316
    search = tnlearn.Regressor()
    search.fit(X, y)
    assert set(tnlearn.compile(search.neuron).terms) == {"x", "x**2"} and "6@x**2" in search.neuron


def test_the_genetic_search_with_operations_of_ones_own():
    signs = {operator.add: "+", operator.sub: "-", operator.mul: "*"}
    operations = [
        {"func": f, "arg_count": 2, "format_str": f"({{}} {sign} {{}})"} for f, sign in signs.items()
    ]
    operations.append({"func": operator.neg, "arg_count": 1, "format_str": "-({})"})
    X = np.random.default_rng(0).uniform(-2, 2, (200, 3))
    search = tnlearn.VecSymRegressor(pop_size=300, operations=tuple(operations)).fit(X, (X**3).sum(1))
    assert tnlearn.compile(search.neuron).terms == ("x**3",)


@pytest.mark.parametrize(("kind", "least"), [("MLPClassifier", 0.7), ("MLPRegressor", 0.3)])
def test_search_fit_save_load_and_go_on(kind, least, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = make_classification(200, random_state=1)
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=1)
    search = tnlearn.VecSymRegressor()
    search.fit(X, y)
    assert tnlearn.compile(search.neuron).terms

    estimator = getattr(tnlearn, kind)()
    estimator.fit(X, y)
    score = estimator.score(X_test, y_test)
    estimator.save(path="models", filename="mlp.pth")
    estimator.load(path="models", filename="mlp.pth", input_dim=X.shape[1], output_dim=1)
    assert estimator.score(X_test, y_test) == score > least
    estimator.fit(X, y)
    assert estimator.score(X_test, y_test) > least


def test_a_language_model_proposes_the_neuron(monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("DEEPSEEK_API_KEY", "sk-example")
    X, X_test, y, y_test = train_test_split(*make_regression(200, random_state=1), random_state=1)
    with Server("return params[0]*x**2 + params[1]", "return params[0]*x + params[1]") as server:
        monkeypatch.setitem(PROVIDERS, "deepseek", server.url)
        search = tnlearn.LLMSymRegressor(llm_config={"model": "deepseek/deepseek-chat"}, max_iterations=5)
        search.fit(X, y)
    assert {request["model"] for request in server.requests} == {"deepseek-chat"}
    assert "Bearer sk-example" in server.requests[0]["headers"].values()
    assert search.best_equation_.startswith("return ") and search.best_score_ < 0
    assert tnlearn.compile(search.get_neuron_formula()).terms == ("x",)

    network = tnlearn.MLPRegressor(neurons=search.get_neuron_formula(), layers_list=[50, 30, 10])
    network.fit(X, y)
    assert r2_score(y_test, network.predict(X_test)) > 0


def test_reinforcement_learning_proposes_the_neuron():
    generator = np.random.default_rng(42)
    X = generator.uniform(-2, 2, (500, 3))
    y = (2 * X**2 + 3 * X + 0.5 * np.sin(X)).sum(1) + generator.normal(0, 0.1, 500)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, random_state=0)
    search = tnlearn.RLRegressor(basis_mode="trigonometric", max_terms=4, max_episodes=150, verbose=True)
    search.fit(X, y)
    assert search.get_neuron() == search.neuron == search.best_expr and search.best_score > 0.99

    network = tnlearn.MLPRegressor(neurons=search.get_neuron(), layers_list=[30, 20])
    network.fit(X, y)
    assert r2_score(y_test, network.predict(X_test)) > 0.95


@pytest.mark.parametrize(
    ("expression", "functions"),
    [
        ("x + torch.sin(x)", [torch.clone, torch.sin]),
        ("3@x + 4@x**3 + torch.sin(x)", [torch.clone, lambda x: x**3, torch.sin]),
    ],
)
def test_a_linear_layer_has_a_weight_for_each_function_and_no_coefficients(expression, functions):
    layer, x = tnlearn.TNLinear(20, 30, symbolic_expression=expression), random(128, 20)
    y = run(layer, x)
    parts = [function(x) @ weight.T for function, weight in zip(functions, layer.term_weights(), strict=True)]
    torch.testing.assert_close(y, sum(parts) + layer.bias, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "expression", "size", "result"),
    [
        ("TNConv1d", "x + torch.sin(x)", (50,), (24,)),
        ("TNConv2d", "x + 0.5@x**2", (50, 100), (24, 49)),
        ("TNConv3d", "x + torch.cos(x)", (10, 50, 100), (4, 24, 49)),
        ("TNConvTranspose1d", "x**2", (50,), (101,)),
        ("TNConvTranspose2d", "x + torch.sin(x)", (50, 100), (101, 201)),
        ("TNConvTranspose3d", "x**2 + torch.cos(x)", (10, 50, 100), (21, 101, 201)),
    ],
)
def test_convolutions(kind, expression, size, result):
    layer = getattr(tnlearn, kind)(16, 33, 3, stride=2, symbolic_expression=expression)
    assert_shaped(run(layer, random(2, 16, *size)), 2, 33, *result)


@pytest.mark.parametrize(
    ("kind", "expression"),
    [("TNRNN", "x + torch.sin(x)"), ("TNLSTM", "x + 0.5@x**2"), ("TNGRU", "x + torch.sin(x)")],
)
def test_recurrent_layers(kind, expression):
    layer, paired = getattr(tnlearn, kind)(10, 20, 2, symbolic_expression=expression), kind == "TNLSTM"
    output, final = run(
        layer, random(5, 3, 10), (random(2, 3, 20), random(2, 3, 20)) if paired else random(2, 3, 20)
    )
    assert_shaped(output, 5, 3, 20)
    for state in final if paired else [final]:
        assert_shaped(state, 2, 3, 20)
    assert torch.equal((final[0] if paired else final)[-1], output[-1])


@pytest.mark.parametrize(
    ("kind", "expression"),
    [("TNRNNCell", "x + torch.sin(x)"), ("TNLSTMCell", "x + 0.1@x**2"), ("TNGRUCell", "x + torch.cos(x)")],
)
def test_cells_step_through_a_sequence(kind, expression):
    cell, paired = getattr(tnlearn, kind)(10, 20, symbolic_expression=expression), kind == "TNLSTMCell"
    state, outputs = (random(3, 20), random(3, 20)) if paired else random(3, 20), []
    for step in random(6, 3, 10):
        state = run(cell, step, state)
        outputs.append(state[0] if paired else state)
    assert_shaped(torch.stack(outputs), 6, 3, 20)


def test_a_transformer():
    depths = {"num_encoder_layers": 2, "num_decoder_layers": 2}
    model = tnlearn.TNTransformer(d_model=512, nhead=8, **depths, symbolic_expression="x + torch.tanh(x)")
    assert_shaped(run(model, random(10, 32, 512), random(20, 32, 512)), 20, 32, 512)


@pytest.mark.parametrize(("expression", "depth"), [("x + 0.5 * torch.sin(x)", 2), ("x + torch.sin(x)", None)])
def test_an_encoder_and_its_layer(expression, depth):
    layer = tnlearn.TNTransformerEncoderLayer(d_model=512, nhead=8, symbolic_expression=expression)
    model = tnlearn.TNTransformerEncoder(layer, num_layers=depth) if depth else layer
    assert_shaped(run(model, random(10, 32, 512)), 10, 32, 512)


@pytest.mark.parametrize(
    ("expression", "depth"), [("x * torch.sigmoid(x)", 2), ("x**2 + torch.cos(x)", None)]
)
def test_a_decoder_and_its_layer(expression, depth):
    layer = tnlearn.TNTransformerDecoderLayer(d_model=512, nhead=8, symbolic_expression=expression)
    model = tnlearn.TNTransformerDecoder(layer, num_layers=depth) if depth else layer
    assert_shaped(run(model, random(20, 32, 512), random(10, 32, 512)), 20, 32, 512)
