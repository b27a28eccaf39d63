"""Small seeded tables, on scales as uneven as real ones."""

import numpy as np


def regression(rows=400, seed=0):
    z = np.random.default_rng(seed).normal(size=(rows, 4))
    y = z[:, 0] + z[:, 1] ** 2 + np.sin(2 * z[:, 2]) + 0.5 * z[:, 3]
    return z * [1, 1e3, 1e-3, 6] + [0, 5e3, 0, 1013], 50 * y + 400


def classification(classes=3, rows=400, seed=0):
    X, y = regression(rows, seed)
    return X, np.digitize(y, np.quantile(y, np.linspace(0, 1, classes + 1)[1:-1]))
