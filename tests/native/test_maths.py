"""The vectorised elementary functions against the C library's, in extended precision."""

import ctypes
import math

import numpy as np
import pytest
import scipy.special

from tnlearn.runtime.native import library

REFERENCES = {
    **{f"{name}(x)": getattr(np, name) for name in "sin cos tan exp exp2 expm1 tanh sinh cosh".split()},  # noqa: SIM905
    **{f"{name}(x)": getattr(np, name) for name in ("log", "log2", "log10", "log1p", "sqrt", "rint")},
    **{f"a{name}(x)": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "tanh")},
    "erf(x)": lambda x: scipy.special.erf(x.astype(np.float64)),
    "power(x, 1.75)": lambda x: x**1.75,
    "power(x, -3.0)": lambda x: x**-3,
    "power(abs(x), 3.5)": lambda x: abs(x) ** 3.5,
    "power(abs(x), x)": lambda x: abs(x) ** x,
    "power(1.5, x)": lambda x: 1.5**x,
    "nan_to_num(x, 0.0)": None,
}
SOURCE = """
from numba import types
from tnlearn.runtime.native.maths import *
from tnlearn.runtime.native.memory import entry, load, store

@entry(types.CPointer(types.{dtype}), types.CPointer(types.{dtype}), types.int64)
def run(inputs, outputs, count):
    for i in range(0, count, 8):
        x = load(inputs + i, 8)
"""


def points(dtype):
    rng, count = np.random.default_rng(0), 1 << 12
    edges = [0, math.inf, math.nan, 1, 0.5, 88.72, 89.4, 103.9, 709.7, 710.4, 745, np.finfo(dtype).max]
    near_zeros = rng.integers(0, 10 ** rng.integers(1, 10, count)) * np.longdouble(np.pi) / 2
    every_size = rng.integers(0, 256, count * np.dtype(dtype).itemsize, dtype=np.uint8).view(dtype)
    usual = [rng.normal(size=count) * scale for scale in (1e-3, 1, 30, 400)]
    return np.concatenate(
        [np.array(part, dtype) for part in (edges, -np.array(edges), near_zeros, every_size, *usual)]
    )


@pytest.fixture(scope="module", params=["float32", "float64"])
def evaluate(request):
    calls = [f"        store(outputs + ({k} * count + i), {call})\n" for k, call in enumerate(REFERENCES)]
    (loaded,) = library.load(SOURCE.format(dtype=request.param) + "".join(calls))

    def run(change=lambda x: x):
        x = np.ascontiguousarray(change(points(request.param)))
        y = np.empty((len(calls), len(x)), x.dtype)
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(loaded.address("run"))(
            x.ctypes.data, y.ctypes.data, len(x)
        )
        return x, y

    return run


def test_every_function_is_within_four_ulp_and_has_the_right_special_values(evaluate):
    x, results = evaluate()
    for (call, reference), got in zip(REFERENCES.items(), results):
        with np.errstate(all="ignore"):
            exact = reference(x.astype(np.longdouble)) if reference else np.nan_to_num(x)
            rounded = exact.astype(x.dtype)
            usual = np.isfinite(rounded)
            ulps = np.abs(got - exact)[usual] / np.spacing(np.abs(rounded[usual]))
        assert ulps.max() <= 4, f"{call} at {x[usual][ulps.argmax()]}"
        np.testing.assert_array_equal(got[~usual], rounded[~usual], call)
        np.testing.assert_array_equal(np.signbit(got[rounded == 0]), np.signbit(rounded[rounded == 0]), call)


def test_a_result_does_not_depend_on_its_neighbours(evaluate):
    x, results = evaluate()
    order = np.random.default_rng(1).permutation(len(x))
    np.testing.assert_array_equal(evaluate(lambda x: x[order])[1], results[:, order])
