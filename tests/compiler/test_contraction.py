"""A GPU computes a*b + c with one rounding, which Triton's interpreter does not. Here the lowered IR runs that way."""

import numpy as np
import pytest
import torch

from tests.ops.test_functions import case, results
from tnlearn.compiler.canonical import read_terms
from tnlearn.compiler.functions import FUNCTIONS, TABLE
from tnlearn.compiler.ir import ONE, transform
from tnlearn.compiler.lower import gradient, lower, missing
from tnlearn.compiler.reading.parser import ufunc

# Three times a third of a whole number rounds to that number, though the exact product is beside it.
POINTS = torch.cat([torch.linspace(-2.93, 3.11, 41), torch.arange(-7, 8) / 3, torch.tensor([3e19, -3e38])])
ARGUMENTS = {
    "x**2": lambda x: x * x,
    "3*x": lambda x: 3 * x,
    "-3*x": lambda x: -3 * x,
    "0.3*x*abs(x)": lambda x: 0.3 * x * x.abs(),
    "x**2 + x**3": lambda x: x * x + x * x * x,
}
ROWS = [row for row in TABLE if row.name not in ("mul", "div", "neg") and not row.name.endswith("_like")]


def contracted(root, x):
    """`root` in float32, where a sum takes the first product among its operands unrounded."""

    def visit(node, args):
        if not args:
            return (np.float32(node.value) if node.is_const else x), None
        values = [value for value, _ in args]
        if node.op == "mul":
            return values[0] * values[1], np.float64(values[0]) * values[1]
        if node.op == "number":
            return np.float32(values[0]), None
        if node.op == "sub" or node.op == "add":
            fused = next((i for i in (0, 1) if args[i][1] is not None), None)
            left, right = (args[i][1] if i == fused else values[i] for i in (0, 1))
            return np.float32(left + right if node.op == "add" else left - right), None
        if node.op == "rsqrt":
            return 1 / np.sqrt(values[0]), None
        return ufunc(FUNCTIONS[node.op].ufunc or node.op)(*values), None

    with np.errstate(all="ignore"):
        return torch.tensor(transform(lower([root], "triton"), visit)[0][0]).expand(len(x))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_row_on_compound_arguments(row):
    x = POINTS[:41]
    for operand in ARGUMENTS.items():
        others = [("sin(x)", torch.sin), ("0.7*x*cos(x)", lambda x: 0.7 * x * x.cos())]
        expression, reference = case(row, [operand, *others])
        (term,) = read_terms(f"1@(atan({expression}))")
        if missing((term,), "triton"):
            continue
        expected = results(lambda x: reference(x).atan(), x)  # noqa: B023
        for root, want in zip((term, gradient(term, ONE)), expected):
            known = want.isfinite() & expected[0].isfinite()
            got = contracted(root, x.numpy())
            torch.testing.assert_close(got[known], want[known], rtol=2e-3, atol=2e-4, msg=expression)


@pytest.mark.parametrize("argument", ARGUMENTS)
@pytest.mark.parametrize(
    ("form", "reference"),
    [
        ("isfinite(V)", torch.isfinite),
        ("isinf(V)", torch.isinf),
        ("V - V == 0", torch.isfinite),
        ("nan_to_num(V, 0, 9, -9) == 9", lambda v: v.nan_to_num(0, 9, -9) == 9),
        ("sign(frac(V))", lambda v: v.frac().sign()),
        ("sign(softshrink(V))", lambda v: torch.nn.functional.softshrink(v).sign()),
        ("sign(floor(V) - V)", lambda v: (v.floor() - v).sign()),
        ("sign(V + abs(V))", lambda v: (v + v.abs()).sign()),
        ("sign(relu(V) - V)", lambda v: (v.relu() - v).sign()),
    ],
)
def test_what_cancels_in_torch_cancels_exactly(form, reference, argument):
    x = POINTS[:41] if "+" in argument else POINTS  # at the rest, a sum that is rounded once is truly another
    (term,) = read_terms(f"1@({form.replace('V', f'({argument})')})")
    assert torch.equal(contracted(term, x.numpy()), reference(ARGUMENTS[argument](x)).float())
