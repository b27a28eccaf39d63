"""The airfoil row of Fan et al., "No One-Size-Fits-All Neurons" (arXiv 2405.02369), with its settings.

The paper reports a test MSE of 0.0134 for the neuron x**2 + x, and 0.0327 for linear neurons.
"""

import numpy as np
import pytest
from joblib import Parallel, delayed
from sklearn.preprocessing import MinMaxScaler

from bench import datasets
from tnlearn import MLPRegressor

NEURONS = ("x**2 + x", "x")
TRAINING = {
    "the paper's plain network": {"standardize": False, "stabilize": False, "valid_size": 0},
    "with our stabilisers and validation": {},
}


def squared_error(folder, training, neuron, split):
    X_train, X_test, y_train, y_test = datasets.load(folder, "airfoil", split)
    inputs, targets = (MinMaxScaler((-1, 1)).fit(part) for part in (X_train, y_train[:, None]))
    model = MLPRegressor(
        neuron, [10, 20, 10, 10], "sigmoid", batch_size=10, random_state=split, **TRAINING[training]
    )
    model.fit(inputs.transform(X_train), targets.transform(y_train[:, None]).ravel())
    return np.mean(
        (model.predict(inputs.transform(X_test)) - targets.transform(y_test[:, None]).ravel()) ** 2
    )


@pytest.mark.cpu
@pytest.mark.optin
def test_airfoil(record, data):
    def measure():
        jobs = [
            (training, neuron, split) for training in TRAINING for neuron in NEURONS for split in range(10)
        ]
        errors = np.reshape(
            Parallel(n_jobs=-1)(delayed(squared_error)(data, *job) for job in jobs), (2, 2, 10)
        )
        return {
            training: {
                neuron: f"{found.mean():.4f} ± {found.std():.4f}" for neuron, found in zip(NEURONS, row)
            }
            for training, row in zip(TRAINING, errors)
        }

    record("Airfoil: test MSE over ten splits, on targets scaled to [-1, 1]", measure)
