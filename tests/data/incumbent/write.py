"""Writes the files beside it. Run it where `tnlearn` is tnlearn 0.2.0 from PyPI:

pip install --target old tnlearn==0.2.0 && PYTHONPATH=old python -P tests/data/incumbent/write.py
"""

from pathlib import Path

import numpy as np
import torch

import tnlearn

assert hasattr(tnlearn, "GPSymRegressor"), "this is not tnlearn 0.2"
HERE = Path(__file__).parent
LEGACY = "2@x - 0.5*torch.cos(x) + x*x + 3*x**2 + 1"  # factors that stay and that go, and a term twice
BASE = "x + 3*x**2 + 2*x**3 + cos(x) - 1"  # SymPy stores these in another order
STACK = {"num_layers": 2, "bidirectional": True}
TRANSFORMER = {"dim_feedforward": 5, "dropout": 0.0}

# name: class, arguments, options, shapes of the inputs
LAYERS = {
    "linear": ("TNLinear", (3, 2), {}, [(4, 3)]),
    "linear without bias": ("TNLinear", (3, 2), {"bias": False}, [(4, 3)]),
    "conv1d": ("TNConv1d", (4, 2, 3), {"groups": 2, "padding": 2, "dilation": 2}, [(1, 4, 5)]),
    "conv2d": ("TNConv2d", (2, 2, 3), {"padding": "same", "padding_mode": "reflect"}, [(1, 2, 3, 4)]),
    "conv3d": ("TNConv3d", (1, 2, 2), {"stride": 2, "padding": 1}, [(1, 1, 2, 3, 3)]),
    "transposed1d": ("TNConvTranspose1d", (4, 6, 2), {"groups": 2, "stride": 2}, [(1, 4, 3)]),
    "transposed2d": ("TNConvTranspose2d", (2, 1, 3, 2, 1, 1), {}, [(1, 2, 2, 3)]),
    "transposed3d": ("TNConvTranspose3d", (2, 1, 2), {"dilation": 2}, [(1, 2, 2, 2, 2)]),
    "rnn": ("TNRNN", (3, 2), STACK, [(4, 2, 3)]),
    "rnn with relu": ("TNRNN", (3, 4), {"nonlinearity": "relu"}, [(4, 2, 3)]),
    "lstm": ("TNLSTM", (3, 2), {**STACK, "batch_first": True}, [(2, 4, 3)]),
    "gru": ("TNGRU", (3, 2), {"num_layers": 2, "bias": False}, [(4, 2, 3)]),
    "rnn cell": ("TNRNNCell", (3, 2), {"nonlinearity": "relu"}, [(4, 3), (4, 2)]),
    "lstm cell": ("TNLSTMCell", (3, 2), {}, [(4, 3)]),
    "gru cell": ("TNGRUCell", (3, 2), {}, [(4, 3), (4, 2)]),
    "encoder layer": ("TNTransformerEncoderLayer", (4, 2), {**TRANSFORMER, "norm_first": True}, [(3, 2, 4)]),
    "transformer": ("TNTransformer", (4, 2, 1, 2), TRANSFORMER, [(3, 2, 4), (2, 2, 4)]),
    "same zeros": ("TNConv1d", (1, 1, 3), {"padding": "same"}, [(1, 1, 5)]),
    "same even": ("TNConv1d", (1, 1, 2), {"padding": "same", "padding_mode": "circular"}, [(1, 1, 5)]),
    "same strided": ("TNConv1d", (1, 1, 3, 2), {"padding": "same", "padding_mode": "reflect"}, [(1, 1, 6)]),
}
EXPRESSIONS = {
    "legacy": [
        "x",
        "6@x**2 + 1.46@x - 0.1316",
        "-x - x/4 + x",
        "0@x + 0*x**3 + x**2",
        "1e-3@x + 1e-3*x**2",
        "2@(x + x**2) + x",
        "2*(x - 3*torch.sin(2*x + 1))",
        "(2*x)**2 + x*torch.sigmoid(x)/3",
        "x + 3*x**(-1) + F.relu(x)",
        "x + x**-1",
        "x + x**0",
    ],
    "base": [
        "x",
        "x**3 + x + x**2",
        "0.5*sin(x) + 2*x - x**2/3 + 1.5*exp(x)",
        "x + x*sin(x) + x",
        "x + sin(2*x)",
    ],
}


def case(kind, arguments, options, shapes, expression, mode):
    layer = getattr(tnlearn, kind)(*arguments, **options, symbolic_expression=expression, mode=mode)
    inputs = [torch.randn(shape) for shape in shapes]
    output = layer(*inputs)
    return {
        "layer": (kind, arguments, options),
        "expression": expression,
        "state": layer.state_dict(),
        "inputs": inputs,
        "output": (output[0] if isinstance(output, tuple) else output).detach(),
    }


torch.manual_seed(0)
cases = {}
for mode, expression in (("legacy", LEGACY), ("base", BASE)):
    cases |= {f"{mode} {name}": case(*layer, expression, mode) for name, layer in LAYERS.items()}
    cases |= {f"{mode} {text}": case(*LAYERS["linear"], text, mode) for text in EXPRESSIONS[mode]}
torch.save(cases, HERE / "layers.pt")

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
y = X.sum(1) + X[:, 0] ** 2
ESTIMATORS = {
    "regressor": ("MLPRegressor", y, "2@x - 0.5*torch.sin(x) + x*x + 3*x**2 + 1", "tanh", "legacy"),
    "binary": ("MLPClassifier", (y > 1).astype(int), "6@x**2 + 1.46@x - 0.1316", "relu", "legacy"),
    "classifier": ("MLPClassifier", np.digitize(y, [0, 2]), "x + 0.5*torch.sin(x)", "leakyrelu", "legacy"),
    "default": ("MLPRegressor", y, "x", "relu", "base"),
    "unordered": ("MLPRegressor", y, "x + sin(x)", "relu", "base"),
}
predictions = {}
for name, (kind, target, neurons, activation, mode) in ESTIMATORS.items():
    options = {"neurons": neurons, "layers_list": [5, 4], "activation_funcs": activation}
    estimator = getattr(tnlearn, kind)(**options, max_iter=60, lr=0.02, mode=mode)
    estimator.fit(X, target)
    estimator.save(str(HERE), f"mlp_{name}.pth")
    predictions[name] = {
        "estimator": (kind, options),
        "X": torch.tensor(X),
        "y": torch.tensor(target),
        "outputs": estimator.net(torch.tensor(X)).detach(),
        "predictions": torch.tensor(estimator.predict(X)),
    }
torch.save(predictions, HERE / "predictions.pt")
