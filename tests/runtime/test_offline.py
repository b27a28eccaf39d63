"""Real compiles of the linear and expansion kernels, from their launchers' own arguments."""

import re

import pytest
import torch

import tnlearn
from tests.ops.test_functions import case
from tnlearn.compiler.functions import TABLE
from tnlearn.ops import expand
from tnlearn.ops.linear.recording import record_launches
from tnlearn.runtime.gpus import GPUS
from tnlearn.runtime.offline.resources import Recorder, compile_launches

pytestmark = pytest.mark.offline

THREE, FOUR = "x + x**2 + sin(x)", "x + x**3 + tanh(x) + exp(x)"
PRECISIONS = {
    "bfloat16": (torch.bfloat16, True),
    "tf32": (torch.float32, True),
    "float32": (torch.float32, False),
    "float64": (torch.float64, False),
}
WIDTHS = (16, 32, 50, 64, 128, 256)


def compiled(gpu, layers):
    """(launch, resources) for each distinct tile of the layers (expression, precision, in, out, route)."""
    launches = {}
    for expression, precision, n_in, n_out, route in layers:
        neuron, (dtype, fast) = tnlearn.compile(expression), PRECISIONS[precision]
        # The widest layer of each tile stands, since it has the longest loops.
        for launch in record_launches(neuron.basis, gpu, route, fast, dtype, 1 << 20, n_in, n_out):
            key = (launch.kernel, precision, launch.args[-3:], launch.warps, launch.args[3] is None)
            is_sum = launch.kernel == "sum_parts"
            launches[(precision, launch.args[0].dtype) if is_sum else (expression, *key)] = launch
    return zip(launches.values(), compile_launches(list(launches.values())))


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(
            name, precision, marks=[pytest.mark.optin] * (name == "sm_100" and precision != "bfloat16")
        )
        for name in ("sm_80", "sm_90", "sm_100")
        for precision in PRECISIONS
    ],
)
def test_every_tile(name, precision):
    layers = [(THREE, precision, n_in, n_out, "fused") for n_in in WIDTHS for n_out in WIDTHS]
    layers += [(THREE, precision, 50, 30, "expand")]
    layers += [
        (FOUR, precision, n, n, "fused")
        for n in {"bfloat16": (32, 256), "float32": (256,)}.get(precision, ())
    ]
    for launch, found in compiled(GPUS[name], layers):
        where = (found, launch.args[-6:])
        assert found.shared <= GPUS[name].shared, where
        if PRECISIONS[precision][1] and found.kernel.startswith("linear"):
            assert found.tensor_cores and not found.spills and not found.serialised, where
        elif precision == "float32":
            assert "tf32" not in found.ptx and (found.tensor_cores or "linear" not in found.kernel), where


@pytest.mark.parametrize("name", ["sm_80", "sm_90"])
def test_products(name):
    two, five = "<a, x**2> + <b, x>*<c, x>", "x + <a, x>*<b, sin(x)>*<c, x>*<x, x>"
    layers = [(two, precision, 256, 256, "fused") for precision in ("bfloat16", "float32")]
    layers += [(two, "bfloat16", 32, 32, "fused"), (five, "tf32", 64, 64, "fused")]
    for launch, found in compiled(GPUS[name], layers):
        assert found.shared <= GPUS[name].shared, found
        if found.kernel != "sum_parts":
            assert found.tensor_cores and not found.spills, (found, launch.args[-6:])


def test_a_product_of_twelve_factors_fits_a_small_card():
    twelve = "*".join(f"<w{k}, x>" for k in range(12))
    for _, found in compiled(GPUS["sm_86"], [(twelve, "tf32", 64, 64, "fused")]):
        assert found.shared <= GPUS["sm_86"].shared, found


def test_sixteen_terms_in_64_kilobytes():
    polynomial = " + ".join(f"x**{k}" for k in range(1, 17))
    small = GPUS["sm_86"]._replace(shared=64 * 1024)
    for _, found in compiled(small, [(polynomial, "tf32", 256, 128, "fused")]):
        assert found.shared <= small.shared, found


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_every_function(dtype):
    terms = [case(row)[0] for row in TABLE if row.triton or (row.torch and row.definition)]
    launches = []
    for start in range(0, len(terms), 20):
        for name in ("sm_80", "sm_90"):
            recorder = Recorder(tnlearn.compile(" + ".join(terms[start : start + 20])).basis, GPUS[name])
            x = torch.empty(4096, 1, dtype=dtype, device="meta")
            with pytest.MonkeyPatch.context() as patch:  # one element a thread compiles eight times sooner
                patch.setattr(
                    "tnlearn.runtime.tiles.expand", lambda *_: tnlearn.runtime.tiles.Tile(128, 1, 0, 4, 1)
                )
                expand.launchers(recorder, 4096, 1, dtype.itemsize == 2)[1](x, x, x, x)
            launches += recorder.launches
    assert len(terms) > 70 and all(found.registers for found in compile_launches(launches))


def test_resources_of_a_named_card():
    found = tnlearn.compile(THREE).resources("H100", 128, 128)
    assert list(found) == ["linear_forward", "linear_grad_input", "linear_grad_weight", "sum_parts"]
    forward = found["linear_forward"]
    assert (
        forward.tensor_cores == "wgmma" and 32 < forward.registers <= 255 and ".target sm_90" in forward.ptx
    )
    assert re.search(r"mul\.wide\.[su]32|(mul\.lo|shl)\.[sb]64", forward.ptx)  # offsets have 64 bits
    with pytest.raises(tnlearn.BackendError, match="unknown GPU 'V100'"):
        tnlearn.compile(THREE).resources("V100")


@pytest.mark.parametrize("name", ["sm_80", "sm_90"])
def test_families_and_learned_parameters_do_not_spill_at_width_32(name):
    texts = ["silu(x) + bspline(x, 20)", "chebyshev(tanh(x), 8) + fourier(x, 16)", "rbf(x, 8, learn=True)"]
    layers = [(text, "bfloat16", 32, 32, "fused") for text in [*texts, "x + sin(a*x + b); a=2, b=0"]]
    layers.append(("legendre(a*x, 4) + fourier(x, 4, learn=True); a=1", "float32", 50, 30, "expand"))
    for _, found in compiled(GPUS[name], layers):
        assert found.shared <= GPUS[name].shared and not found.spills and not found.serialised, found
        assert found.tensor_cores or not found.kernel.startswith("linear"), found
