"""PolyTensorRegressor finds the orders of planted formulas, and prunes the rest."""

import numpy as np
import pytest
import torch

from tnlearn import PolyTensorRegressor, TNLinear
from tnlearn.search.engine.data import Data
from tnlearn.search.polytensor.gates import GatedModel
from tnlearn.search.polytensor.lowrank import Problem


def planted(powers, products, seed, rows=600, features=6):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, features))
    parts = [X**order @ rng.normal(size=features) for order in powers]
    parts += [(X @ rng.normal(size=(features, order))).prod(1) for order in products]
    y = sum(part / part.std() * rng.uniform(0.5, 1.5) for part in parts)
    return X, y + 0.05 * y.std() * rng.normal(size=rows)


@pytest.mark.parametrize("orders", [((1, 3), ()), ((2,), (2, 3))])
def test_planted_orders_in_nine_of_ten_seeds(orders):
    searchers = (
        PolyTensorRegressor(2, 4, num_epochs=40, device="cpu", random_state=seed, verbose=False)
        for seed in range(10)
    )
    found = [searcher.fit(*planted(*orders, seed)) for seed, searcher in enumerate(searchers)]
    assert sum((searcher.power_orders_, searcher.product_orders_) == orders for searcher in found) >= 9


def test_a_wide_table_keeps_the_orders_that_its_rows_can_pay_for():
    for seed in range(3):
        X, y = planted((1, 2), (), seed, rows=200, features=60)
        assert PolyTensorRegressor(1, 3, num_epochs=10, verbose=False).fit(X, y).power_orders_ == (1, 2)


def test_the_gates_alone_close_on_unused_orders():
    problem = Problem(Data.of(*planted((1,), (3,), 0), torch.device("cpu")), 4)
    model = GatedModel(problem, 1, 0.03, np.random.default_rng(0))
    assert model.structure().powers == (1, 2, 3, 4) and model.structure().orders == (2, 3, 4)
    for step in range(500):
        model.step(256, 1.0 if step > 150 else None)
    assert model.structure().powers == (1,) and model.structure().orders == (3,)


def test_its_weights_make_a_layer_compute_the_model():
    X, _ = planted((), (2,), 0)
    X *= np.geomspace(1e-3, 1e3, 6)
    unit = X / X.std(0)
    y = unit**2 @ np.arange(1, 7) + 4 * unit[:, :3].sum(1) * unit[:, 3:].sum(1) - 7
    found = PolyTensorRegressor(2, 3, verbose=False).fit(X, y)
    assert found.formula_.terms == ("<w1, x**2>", "<w2, x>*<w3, x>")
    layer = TNLinear(6, 1, found.neuron, dtype=torch.float64)
    weight = torch.tensor(np.concatenate(list(found.weights_.values())))[None]
    layer.load_state_dict(
        {"weight": weight, "bias": torch.tensor([found.formula_.intercept], dtype=torch.float64)}
    )
    np.testing.assert_allclose(layer(torch.tensor(X)).detach()[:, 0], found.predict(X), rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(found.predict(X), y, atol=1e-2)
