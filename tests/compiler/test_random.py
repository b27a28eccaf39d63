"""Seeded random input: well-formed expressions against torch, and garbage against our own errors."""

import operator
import random
from pathlib import Path

import pytest
import torch

import tnlearn
from tests.support import DEVICE, value_and_grads
from tnlearn.compiler.canonical import read_terms
from tnlearn.compiler.reading.printer import show_term

BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
UNARY = ["sin", "tanh", "abs", "sigmoid", "relu", "erf", "atan", "neg", "square"]
SIGNS = "x x x 2 0 0.5 1e308 pi + - * / @ ** ^ ² ( ( ) ) , . < > <w, <w,x> == & | ~ % // min= 'tanh' None torch. [ ]"
CALLS = "sin( log( where( clamp( max( pow( polygamma( round( sign( lerp( (x>0)"
PIECES = [*SIGNS.split(), " ", "\n", *CALLS.split(), "\0"]


def random_function(rng, depth):
    """An expression, and the torch function that it spells."""
    kind = rng.choice(["binary"] * 4 + ["unary", "unary", "power", "scaled"]) if depth else "x"
    if kind == "x":
        return "x", lambda x: x
    text, f = random_function(rng, depth - 1)
    if kind == "unary":
        name = rng.choice(UNARY)
        return f"{name}({text})", lambda x: getattr(torch, name)(f(x))
    if kind == "power":
        n = rng.choice([-2, -1, 1, 2, 3])
        return f"({text})**{n}", lambda x: f(x) ** n
    sign = rng.choice(list(BINARY))
    c = rng.choice([-3, -1, 0.5, 1, 2.5])
    other, g = (str(c), lambda x: c) if kind == "scaled" else random_function(rng, rng.randrange(depth))
    if rng.random() < 0.5:
        text, f, other, g = other, g, text, f
    return f"({text}) {sign} ({other})", lambda x: BINARY[sign](f(x), g(x))


@pytest.mark.parametrize("seed", range(12))
def test_canonical_form_keeps_the_function(seed, monkeypatch):
    monkeypatch.setattr("tnlearn.ops.op.SMALL", 0)
    rng, x = random.Random(seed), torch.linspace(-1.9, 2.3, 12, dtype=torch.float64)
    compared = 0
    for case in range(25):
        text, function = random_function(rng, 4)
        want = value_and_grads(lambda x, f=function: f(x) + x.exp(), [x])
        usable = (want[0].abs() < 1e6) & (want[1].abs() < 1e6)
        if not usable.any():  # such as x/(x - x)
            continue
        neuron = tnlearn.compile(f"1@(({text}) + exp(x))")
        assert tnlearn.compile(neuron.expression) is neuron, text
        with tnlearn.backend("torch" if case else "expand"):
            got = value_and_grads(neuron.expand, [x.to(DEVICE)])
        for ours, theirs in zip(got, want):
            torch.testing.assert_close(ours.cpu()[usable], theirs[usable], rtol=1e-7, atol=1e-7, msg=text)
        compared += 1
    assert compared > 15


@pytest.mark.parametrize("seed", range(4))
def test_garbage_is_compiled_or_refused_by_name(seed):
    rng, compiled = random.Random(seed), 0
    for _ in range(3000):
        text = "".join(rng.choices(PIECES, k=rng.randint(1, 7)))
        text += ")" * (text.count("(") - text.count(")"))
        try:
            neuron = tnlearn.compile(text)
        except tnlearn.ExpressionError as error:
            assert error.cause in str(error)
            continue
        assert tnlearn.compile(neuron.expression) is neuron, text
        x, weight = torch.ones(2, 3).double(), torch.ones(1, 3 * neuron.blocks).double()
        assert neuron.linear(x, weight).shape == (2, 1)
        compiled += 1
    assert compiled > 20


def test_terms_and_their_order_are_those_that_stored_weights_were_trained_with():
    """The file holds seeded random expressions, each with the terms that version 1.1.0 found in it."""
    rows = (Path(__file__).parent / "terms-1.1.0.tsv").read_text().splitlines()
    assert len(rows) == 400
    for text, released in (row.split("\t") for row in rows):
        assert " + ".join(map(show_term, read_terms(text))) == released, text
