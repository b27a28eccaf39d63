"""The population kernel and both torch interpreters, against NumPy and against each neuron's own torch code."""

import dataclasses

import numpy as np
import pytest
import torch

import tnlearn
from tests.support import DEVICE, assert_near, guarded_launches
from tnlearn.compiler.backends.bytecode import encode
from tnlearn.compiler.functions import FUNCTIONS
from tnlearn.compiler.ir import X, const, make, var
from tnlearn.compiler.lower import missing
from tnlearn.compiler.reading.parser import parse
from tnlearn.ops import population
from tnlearn.ops.population import row_sums
from tnlearn.runtime import gpus
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.offline.resources import Recorder, compile_launches
from tnlearn.search.genetic.operations import ARITHMETIC, read_operations
from tnlearn.search.genetic.trees import TreeMaker

ROUTES = ("fused", "torch")
CASES = {
    "x": lambda x: x,
    "0.1": lambda x: np.full_like(x, 0.1),
    "0.1*x**3 - x/0.7": lambda x: 0.1 * x**3 - x / 0.7,
    "cos(x)*log(abs(x) + 1e-8)": lambda x: np.cos(x) * np.log(np.abs(x) + 1e-8),
    "where(x > 0.3, sin(x), 2 - x)": lambda x: np.where(x > 0.3, np.sin(x), 2 - x),
    "clamp(x, -0.1, 0.7)**-2": lambda x: np.clip(x, -0.1, 0.7) ** -2,
    "2**x + x + x": lambda x: 2**x + 2 * x,
    "x - 1/(3 + x*(4 - x*(5 - x*x)))": lambda x: x - 1 / (3 + x * (4 - x * (5 - x * x))),
}
MIXED = [{"arg_count": form.count("{}"), "format_str": form} for form in ("sin({})", "{}*{} - {}*{}")]


def inputs(features, rows):
    return torch.rand(features, rows, dtype=torch.float64, device=DEVICE) * 2 - 1


def table_terms():
    """A term for each function of the table, on inputs in (0, 1)."""
    terms = []
    for row in FUNCTIONS.values():
        operands = iter([make("add", X, const(1)) if row.name == "acosh" else X, make("cos", X), const(0.3)])
        settings = iter((0.5, 0.8) if row.name not in ("polygamma", "zeta", "round_to") else (2,))
        terms.append(
            make(row.name, *(const(next(settings)) if fixed else next(operands) for fixed in row.settings))
        )
    return terms


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 600), (5, 17)])
def test_row_sums_match_numpy(route, shape):
    x, copies = inputs(*shape), 5 if route == "torch" else 1  # many programs on a small x are merged
    with tnlearn.backend(route), guarded_launches() as launched:
        sums = row_sums(encode([parse(text) for text in CASES] * copies), x)
    assert launched == ["row_sums"] * (route == "fused")
    for got, function in zip(sums, [*CASES.values()] * copies, strict=True):
        assert_near(got, torch.from_numpy(function(x.cpu().numpy()).sum(0)))


@pytest.mark.parametrize("route", ROUTES)
def test_every_function_of_the_table_is_an_instruction(route):
    terms = [term for term in table_terms() if route == "torch" or not missing((term,), "triton")]
    x = inputs(1, 40).cpu() * 0.45 + 0.5
    with tnlearn.backend(route):  # on CUDA, torch would compile each special function at run time
        sums = row_sums(encode(terms), x if route == "torch" else x.to(DEVICE))
    for term, got, expected in zip(terms, sums, Basis(tuple(terms)).torch.terms(x[0]), strict=True):
        torch.testing.assert_close(got.cpu(), expected, rtol=1e-11, atol=1e-13, msg=term.op)


@pytest.mark.parametrize(
    ("route", "count", "rows"), [("fused", 24, 9), ("torch", 400, 9), ("torch", 400, 500)]
)
def test_random_populations_match_a_recursive_interpreter(route, count, rows):
    maker = TreeMaker(
        read_operations([*ARITHMETIC, *MIXED]), np.array([0.1, -2.0]), 0.7, np.random.default_rng(0)
    )
    trees, x = maker.random(count, 7), inputs(2, rows)
    meanings = [np.add, np.subtract, np.multiply, np.negative, np.sin, lambda a, b, c, d: a * b - c * d]
    leaves = {0: x.cpu().numpy(), 7: np.full(x.shape, 0.1), 8: np.full(x.shape, -2.0)}

    def value(codes):
        if (code := codes.pop()) in leaves:
            return leaves[code]
        return meanings[code - 1](*reversed([value(codes) for _ in range((2, 2, 2, 1, 1, 4)[code - 1])]))

    with tnlearn.backend(route):
        sums = row_sums(maker.programs(trees), x)
    expected = [value([code for code in tree if code >= 0]).sum(0) for tree in trees.T]
    np.testing.assert_allclose(sums.cpu(), expected, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("route", ROUTES)
def test_parameters_are_data_and_a_bad_program_harms_no_other(route):
    x = inputs(40, 3).T  # not contiguous
    programs = encode([parse("log(x - 5)"), parse("sin(params[0]*x)", 1)], [var("params[0]")])
    with tnlearn.backend(route):
        sums = row_sums(dataclasses.replace(programs, constants=np.r_[2.3, programs.constants[1:]]), x)
    assert sums[0].isnan().all()
    assert_near(sums[1], torch.sin(2.3 * x).sum(0))


def test_usual_terms_share_one_kernel():
    first, second = (encode([parse(text)]) for text in ("x**5 + sin(2*x)", "exp(-x)/3"))
    assert population.interpreter_for(first) is population.interpreter_for(second)


def test_a_function_without_triton_takes_torch_unless_forced():
    programs, x = encode([parse("lgamma(x + 2)")]), inputs(2, 5)
    assert_near(row_sums(programs, x)[0], torch.lgamma(x + 2).sum(0))
    with tnlearn.backend("fused"), pytest.raises(tnlearn.BackendError, match="lgamma"):
        row_sums(programs, x)


@pytest.mark.offline
def test_the_kernel_compiles_and_keeps_its_stack_in_registers():
    maker = TreeMaker(read_operations(None), np.ones(2), 0.7, np.random.default_rng(0))
    evolved, usual = maker.programs(maker.random(99, 7)), encode([parse(text) for text in CASES])
    launches = []
    for programs, gpu in [(evolved, "sm_80"), (usual, "sm_80"), (usual, "sm_90")]:
        recorder = Recorder(population.interpreter_for(programs), gpus.named(gpu))
        population.launch(recorder, programs, torch.empty(10, 600, dtype=torch.float64, device="meta"))
        launches += recorder.launches
    assert [(found.spills, found.shared) for found in compile_launches(launches)] == [(0, 0)] * 3


@pytest.mark.gigabytes(24)
@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = inputs(1, 1 << 22)
    sums = row_sums(encode([X] * 512 + [parse("x**2")]), x)
    assert_near(sums[-1], x[0] ** 2)
