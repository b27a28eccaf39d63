"""Families, learned parameters and lists in the language."""

import pickle

import pytest
import torch

import tnlearn


@pytest.mark.parametrize(
    ("text", "expression", "blocks"),
    [
        ("silu(x) + 2*bspline(x, 20)", "silu(x) + bspline(x, 20)", 24),
        ("BSpline(x, grid=5, order=3) + bspline(x)", "bspline(x)", 8),
        ("bspline(x*2, hi=3, order=1)", "bspline(2*x, 5, 1, -1, 3)", 6),
        ("chebyshev(tanh(x), n=8) - 3@legendre(x, 2)", "chebyshev(tanh(x), 8) + legendre(x, 2)", 10),
        (
            "fourier(pi*x, 4, learn=False) + fourier(x, 1, True)",
            "fourier(pi*x, 4) + fourier(x, 1, learn=True)",
            10,
        ),
        ("rbf(x, 8, lo=-1, learn=True)", "rbf(x, 8, -1, learn=True)", 8),
        ("x + sin(a*x + b); a=2, b=0", "x + sin(a*x + b); a=2, b=0", 2),
        ("x + sin(a + x*b); b = -pi/2; a = 1e-3,", "x + sin(b*x + a); a=0.001, b=-1.5707963267948966", 2),
        ("x + 3*sin(a*x)**2/a; a=1", "x + sin(a*x)**2/a; a=1", 2),
        ("A*sin(a*x) + x; A=1, a=2", "A*sin(a*x) + x; A=1, a=2", 2),
        ("f*(x + F.relu(x)); f=1", "f*(relu(x) + x); f=1", 1),
        ("<w, a*x>*<v, x> + rbf(x, 2); a=1", "<w, a*x>*<v, x> + rbf(x, 2); a=1", 4),
        ("<1, x>*<1, x> + sin(w1*x); w1=30", "<w2, x>*<w3, x> + sin(w1*x); w1=30", 3),
        (["1", "x", "2*x**2 - 1", "4*x**3 - 3*x"], "x + 1@(2*x**2 - 1) + 1@(4*x**3 - 3*x)", 3),
        (("sin(a*x); a=2", "cos(a*x); a=2", "<1, x>*<1, x>", "<1, x>**2"), None, 5),
    ],
)
def test_the_canonical_text(text, expression, blocks):
    neuron = tnlearn.compile(text)
    assert neuron.blocks == blocks and neuron.expression == (expression or neuron.expression)
    assert tnlearn.compile(neuron.expression) is neuron is pickle.loads(pickle.dumps(neuron))
    assert sum(part.blocks for part in neuron.parts) == blocks


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sin(a*x)", "unknown name 'a'.*declared"),
        ("sin(a*x), a=1", "unexpected ','"),
        ("sin(a*x); a=1, a=2", "declared twice"),
        ("x; a=1", "no term uses it"),
        ("x + a; a=1", "no x in it"),
        ("a*x; a=x", "must be a number"),
        ("e*x; e=1", "cannot name"),
        ("sin*x; sin=1", "cannot name"),
        ("<w, x>*<v, x>; w=1", "cannot also be declared"),
        ("leaky_relu(x, a); a=0.1", "must be a number"),
        (["a*x; a=1", "sin(a*x); a=2"], "two meanings"),
        (["a*x; a=1", "<a, x>**2"], "two meanings"),
        ([], "no term"),
        (["x", "sine(x)"], "did you mean 'sin'"),
        ("x*chebyshev(x, 3)", "a whole term"),
        ("sin(fourier(x, 3))", "a whole term"),
        ("<w, rbf(x, 3)>**2", "a whole term"),
        (["x + rbf(x, 3)"], "a whole term"),
        ("chebyshev(2, 3)", "no x in it"),
        ("chebyshev(x)", r"chebyshev\(u, n\)"),
        ("chebychev(x, 2)", "did you mean 'chebyshev'"),
        ("chebyshev(x, 2.5)", "requires"),
        ("chebyshev(x, x)", "must be a number"),
        ("bspline(x, 5, 3, 1, 1)", "lo < hi"),
        ("rbf(x, 1)", "n >= 2"),
        ("bspline(x, lo=0, hi=1e-320)", "/grid >= 1e-9"),
        ("rbf(x, 4, 0, 1e-10, learn=True)", "/n >= 1e-9"),
        ("rbf(x, 4, -1e308, 1e308)", "lo >= -1e15"),
        ("steps(x, 3, 0, 1e50)", "hi <= 1e15"),
        ("steps(x, 3, sharpness=1e300)", "sharpness"),
        ("fourier(x, 2, learn=2)", "True or False"),
        ("fourier(x, 1e300, learn=True)", "past the limit of 4096"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(tnlearn.ExpressionError, match=cause):
        tnlearn.compile(text)


@pytest.mark.parametrize("family", ["bspline", "chebyshev", "legendre", "fourier", "rbf", "waves", "steps"])
def test_the_source_does_not_grow_with_a_family(family):
    small, large = (tnlearn.compile(f"{family}(x, {n})") for n in (8, 1000))
    for name in ("source", "torch_source"):
        assert getattr(small, name).count("\n") == getattr(large, name).count("\n")


@pytest.mark.parametrize("ends", ["lo=0, hi=4.1e-9", "lo=-1e15, hi=1e15", "lo=1e15 - 1, hi=1e15"])
@pytest.mark.parametrize(
    "family",
    ["bspline(x, 4, {})", "rbf(x, 4, {})", "rbf(x, 4, {}, learn=True)", "steps(x, 4, {}, sharpness=1e15)"],
)
def test_the_widest_and_narrowest_ranges_are_finite_in_float32(family, ends):
    layer = tnlearn.TNLinear(1, 2, family.format(ends))
    x = torch.tensor([[-1e3], [0], [1e-9], [1], [1e15]], requires_grad=True)
    y = layer(x)
    assert all(t.isfinite().all() for t in (y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()])))


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("sin(a*x); a=1e300", None),
        ("rbf(x, 4, 0, 1e6, learn=True)", torch.float16),
        ("rbf(x, 4, 0, 1e-8, learn=True)", torch.float16),
    ],
)
def test_a_starting_value_must_fit_the_dtype(text, dtype):
    with pytest.raises(tnlearn.ExpressionError, match=r"starts at .* float(32|16) cannot hold"):
        tnlearn.TNLinear(2, 2, text, dtype=dtype)
    tnlearn.TNLinear(2, 2, text, dtype=torch.float64)


def test_no_name_that_a_user_chose_reaches_the_code():
    neuron = tnlearn.compile("<mine, sin(yours*x)>**2 + rbf(yours*x, 3); yours=1")
    for source in (neuron.source, neuron.torch_source, neuron.source_of("linear")):
        assert "yours" not in source and "mine" not in source


def test_starting_values():
    text = "fourier(x, 2, learn=True) + rbf(a*x, 3, 0, 1, True) + fourier(2*x, 1, learn=True); a=-2"
    starts = {name: value.tolist() for name, value in tnlearn.compile(text).starting_values(2).items()}
    assert starts == {
        "a": [-2, -2],
        "frequencies": [[1, 1], [2, 2]],
        "centres": [[0, 0], [0.5, 0.5], [1, 1]],
        "widths": [[0.5, 0.5]] * 3,
        "frequencies_2": [[1, 1]],
    }


def test_learned_parameters_are_checked():
    neuron, x = tnlearn.compile("sin(a*x); a=2"), torch.ones(4, 3)
    torch.testing.assert_close(neuron.expand(x), torch.sin(2 * x))
    for inner in ({}, {"a": torch.ones(2)}, {"a": torch.ones(3, dtype=torch.int64)}):
        with pytest.raises(tnlearn.InputError, match="'a'"):
            neuron.expand(x, inner)
