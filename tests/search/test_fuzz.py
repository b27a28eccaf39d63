"""Seeded hostile replies, read and fitted under a cap on time and memory: only our own errors, never a hang."""

import os
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import tnlearn
from tnlearn.compiler.functions import FUNCTIONS
from tnlearn.search.engine.data import Data
from tnlearn.search.llm.fitting import Fitter
from tnlearn.search.llm.replies import read_reply
from tnlearn.search.llm.skeleton import Skeleton

LEAVES = [*"xxxxxx", "params[0]", "params[1]", "params[2]", "0", "2", "-1", "0.5", "1e300", "-1e-300"]
SCRAPS = [
    *"()[]<>*+-.,:;=`#\\\n\r\0 xy²٣\ud800",
    "```",
    "<think>",
    "</think>",
    "return ",
    "params[",
    "\ny = ",
]
CRAFTED = [
    "return x*polygamma(2, -1e12 + 0.5)",
    "return x + zeta(2, params[0] - 1e12)*x",
    "y = x\n" + "y = y*y\n" * 900 + "return y",
    "y = " + "x*" * 1000 + "x\nreturn " + "y*" * 2000 + "y",
    *("return " + f"{name}(" * 60 + "x" + ")" * 60 for name in ("elu", "softplus", "isinf", "log", "1/")),
    "return sin(x*" + "elu(" * 60 + "params[0]" + ")" * 61,
    "return " + "maximum(x, " * 60 + "1" + ")" * 60,
    *(scrap * 20_000 for scrap in (" ", ". ", "return:", "params[0]*x +\n", "<think>", "a = a\n", "x" * 50)),
]


def formula(rng, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice(LEAVES)
    if rng.random() < 0.55:
        sign = rng.choice(["+", "-", "*", "*", "/", "**", ">", "%"])
        return f"({formula(rng, depth - 1)} {sign} {formula(rng, depth - 1)})"
    row = rng.choice(list(FUNCTIONS.values()))
    return f"{row.name}({', '.join('2' if fixed else formula(rng, depth - 1) for fixed in row.settings)})"


def mangled(rng):
    text = rng.choice(["return {}", "y = {}\nreturn y", "Try `{}`."]).format(formula(rng, 2))
    for _ in range(rng.randint(1, 4)):
        place = rng.randrange(len(text) + 1)
        text = (
            text[:place] + rng.choice(SCRAPS) * rng.choice([1, 1, 1, 50]) + text[place + rng.randrange(3) :]
        )
    return text


def fuzz(count):
    rng, X, usable = random.Random(0), np.random.default_rng(0).normal(size=(30, 2)), 0
    whole = [f"return {formula(rng, 3)}" for _ in range(count)]
    for reply in [*CRAFTED, *whole, *(mangled(rng) for _ in range(5 * count))]:
        print(ascii(reply[:200]), flush=True)
        data = Data.of(X * rng.choice([1, 1, 1, 1e-9, 1e9, 0, 1e200]), (X**2).sum(1), torch.device("cpu"))
        try:
            skeleton = Skeleton(read_reply(reply, 10), 10)
        except tnlearn.ExpressionError:
            continue
        form = rng.choice(["shared", "perfeature"])
        fit = Fitter(data, form, 1, 3, np.random.default_rng(0)).fit([skeleton])[skeleton]
        if not isinstance(fit, str):
            usable += 1
            assert fit.formula(data.inputs()).isfinite().all() and tnlearn.compile(str(fit.formula)).terms
    assert usable > count / 3


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_no_reply_hangs_or_crashes_the_search():
    run = subprocess.run(
        [sys.executable, __file__, "150"],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, f"on {run.stdout.splitlines()[-1:]}\n{run.stderr}"


if __name__ == "__main__":
    import resource

    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + (1 << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
    warnings.simplefilter("error", RuntimeWarning)
    fuzz(int(sys.argv[1]))
