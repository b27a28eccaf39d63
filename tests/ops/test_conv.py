"""The convolution on each route, against a float64 sum of torch's convolutions over the terms."""

import math
import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import tnlearn
from tests.support import DEVICE, ROUTES, assert_near, assert_same_function, guarded_launches
from tnlearn.ops import conv_native, op
from tnlearn.ops.conv import conv
from tnlearn.runtime.conv_geometry import Geometry

BASES = {
    "x + x**2 + cos(x)": lambda x: [x, x**2, x.cos()],
    "1/x + x": lambda x: [1 / x, x],
    "log(abs(x))": lambda x: [x.abs().log()],
    "x + x**2 + x**3 + sin(x) + exp(x) + tanh(x)": lambda x: [x, x**2, x**3, x.sin(), x.exp(), x.tanh()],
}


class Case(NamedTuple):
    x: tuple
    n_out: int
    kernel: tuple
    geometry: Geometry
    expression: str = "x + x**2 + cos(x)"
    last: bool = False
    bias: bool = True

    def tensors(self, dtype=torch.float32):
        """x, which stays clear of the poles at 0, the weight and any bias."""
        wide, groups = len(tnlearn.compile(self.expression).terms) * self.x[1], self.geometry.groups
        rows, cols = (wide, self.n_out) if self.geometry.transposed else (self.n_out, wide)
        x = (torch.rand(self.x) + 0.25) * (torch.randint(2, self.x) * 2 - 1)
        made = [
            conv_native.dense(x, self.last),
            torch.randn(rows, cols // groups, *self.kernel),
            torch.randn(self.n_out),
        ]
        return [tensor.to(DEVICE, dtype) for tensor in made[: 2 + self.bias]]

    def ours(self, x, weight, bias=None):
        return conv(tnlearn.compile(self.expression).basis, x, weight, bias, self.geometry)

    def expected(self, x, weight, bias=None):
        stride, dilation, padding, extra, groups, transposed = self.geometry
        terms, rank = BASES[self.expression](x), len(stride)
        y = 0 if bias is None else bias.view(-1, *[1] * rank)
        for term, w in zip(terms, weight.chunk(len(terms), 0 if transposed else 1)):
            term = term.contiguous()
            if transposed:
                function = getattr(F, f"conv_transpose{rank}d")
                y = y + function(term, w, None, stride, padding, extra, groups, dilation)
            else:
                ends = [n for near, more in zip(padding[::-1], extra[::-1]) for n in (near, near + more)]
                y = y + getattr(F, f"conv{rank}d")(F.pad(term, ends), w, None, stride, 0, dilation, groups)
        return y


def case(x, n_out, kernel, stride=1, padding=0, groups=1, transposed=False, dilation=1, extra=0, **rest):
    kernel, *axes = ((n,) * (len(x) - 2) for n in (kernel, stride, dilation, padding, extra))
    return Case(x, n_out, kernel, Geometry(*axes, groups, transposed), **rest)


def random_case(seed):
    pick = random.Random(seed).choice
    rank, transposed = 1 + seed % 3, seed % 2 == 1
    while True:
        groups, n_in, n_out = pick(
            [(1, 3, 5), (1, 8, 2), (2, 2, 3), (3, 1, 1), (2, 1, 2), (1, 1, 6), (2, 1, 1)]
        )
        choices = (
            [1, 2, 3, 4][: 5 - rank],
            [1, 1, 2, 3],
            [1, 1, 2],
            [0, 1, 2, 3][: 5 - rank],
            range(1, 3 + 16 // rank**2),
        )
        kernel, stride, dilation, padding, size = (tuple(pick(some) for _ in range(rank)) for some in choices)
        extra = tuple(pick(range(max(s, d) if transposed else 2)) for s, d in zip(stride, dilation))
        geometry = Geometry(stride, dilation, padding, extra, groups, transposed)
        if min(geometry.output_size(size, kernel)) > 0:
            x = (pick([1, 2]), groups * n_in, *size)
            return Case(
                x,
                groups * n_out,
                kernel,
                geometry,
                pick(list(BASES)),
                pick([False, True]),
                pick([False, True]),
            )


@pytest.fixture(autouse=True)
def _strict_and_never_small(monkeypatch):
    monkeypatch.setattr(op, "SMALL", 0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
        yield


def check(case, route, dtype=torch.float32, tolerance=None):
    with tnlearn.backend(route), guarded_launches() as launched:
        assert_same_function(case.ours, case.expected, case.tensors(dtype), tolerance)
    return launched


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", range(36))
def test_random_configurations(route, seed):
    launched = check(random_case(seed), route)
    assert bool(launched) == (route != "torch")
