"""Pickles each searcher, fitted and not, with the release of tnlearn that is on the path.

From this checkout:  PYTHONPATH=<the release> python tests/data/searchers/write.py
It writes <version>.pkl beside this script. The language model is the tests' scripted server, on loopback.
"""

import pickle
import runpy
from pathlib import Path

import numpy as np
from sklearn.base import clone

import tnlearn

Server = runpy.run_path(str(Path(__file__).parents[2] / "search" / "server.py"))["Server"]
REPLIES = ("return params[0]*x**2 + params[1]", "return params[0]*sin(params[1]*x) + params[2]/x + params[3]")
OPERATIONS = [
    {"arg_count": 2, "format_str": "({} * {})"},
    {"arg_count": 2, "format_str": "({} / {})"},
    {"arg_count": 1, "format_str": "sin({})"},
]

X = np.random.default_rng(0).uniform(0.3, 3, (120, 3))
y = (2 * np.sin(2.3 * X) + 1 / X).sum(1) + 0.01 * np.random.default_rng(1).normal(size=120)

with Server(*REPLIES) as server:
    config = {"model": "local/m", "base_url": server.url, "api_key": "sk-never-stored", "max_tokens": 99}
    searchers = [
        tnlearn.VecSymRegressor(pop_size=300, max_generations=4, operations=OPERATIONS, verbose=False),
        tnlearn.RLRegressor("all", max_episodes=6, verbose=False),
        tnlearn.LLMSymRegressor(config, 2, 1, verbose=False, random_state=0),
        tnlearn.PolyTensorRegressor(1, 3, num_epochs=4, verbose=False),
    ]
    records = {}
    for searcher in searchers:
        unfitted = pickle.dumps(clone(searcher))
        searcher.fit(X, y + X[:, 0] * X[:, 1] * isinstance(searcher, tnlearn.PolyTensorRegressor))
        records[type(searcher).__name__] = {
            "unfitted": unfitted,
            "fitted": pickle.dumps(searcher),
            "formula": pickle.dumps(searcher.formula_),
            "repr": repr(pickle.loads(unfitted)),  # with no key
            "neuron": searcher.neuron,
            "latex": searcher.to_latex(),
            "front": {size: repr(formula) for size, formula in searcher.front_.items()},
            "attributes": sorted(vars(searcher)),
            "X": X[:5].tolist(),
            "predictions": searcher.predict(X[:5]).tolist(),
        }
        print(searcher.neuron)
Path(__file__).with_name(f"{tnlearn.__version__}.pkl").write_bytes(pickle.dumps(records))
print(tnlearn.__file__)
