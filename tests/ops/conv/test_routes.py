"""The convolutions' routes, and real compiles of their kernels from the launchers' own arguments."""

import pytest
import torch

import tnlearn
from tests.ops.conv.test_op import case
from tnlearn.ops.conv import op as conv_op
from tnlearn.ops.conv import routes
from tnlearn.ops.conv.shape import ConvShape
from tnlearn.runtime.gpus import GPUS
from tnlearn.runtime.offline.resources import Recorder, compile_launches

THREE = "x + x**2 + sin(x)"


def described(basis, layer, dtype=torch.bfloat16, fast=True, gpu=GPUS["sm_90"]):
    geometry, (_, n_in, *size) = layer.geometry, layer.x
    sizes = (layer.kernel, tuple(size), n_in // geometry.groups, layer.n_out // geometry.groups, basis.size)
    return ConvShape(gpu, geometry, *sizes, layer.channels_last, dtype.itemsize, dtype.itemsize, fast)


def launches(layer, gpu=GPUS["sm_90"], route="fused", expression=THREE, dtype=torch.bfloat16, fast=True):
    recorder = Recorder(tnlearn.compile(expression).basis, gpu)
    x = torch.empty(layer.x, dtype=dtype, device="meta")
    weight = x.new_empty(layer.weight_shape(recorder.size))
    both = chosen_routes(layer) if route == "auto" else (route, route)
    passes = conv_op.passes(recorder, *both, described(recorder, layer, dtype, fast, gpu), len(x))
    passes.backward((True, True, True), passes.forward(x, weight, x.new_empty(layer.n_out)), x, weight)
    return [launch for launch in recorder.launches if launch.kernel != "sum_parts"]


def chosen_routes(layer, expression=THREE, **precision):
    basis = tnlearn.compile(expression).basis
    description = described(basis, layer, **precision)
    return tuple(routes.route(description, basis.nodes, backward) for backward in (False, True))


@pytest.mark.parametrize(
    ("layer", "forward", "backward"),  # the faster of each, on an H100
    [
        (case((128, 3, 128, 128), 16, 3, padding=1), "fused", "fused"),
        (case((64, 3, 224, 224), 64, 7, 2, 3), "fused", "fused"),
        (case((512, 16, 32, 32), 16, 3, padding=1), "fused", "fused"),
        (case((128, 32, 56, 56), 32, 3, padding=1), "fused", "expand"),
        (case((128, 32, 56, 56), 32, 3, padding=1, channels_last=True), "fused", "fused"),
        (case((128, 64, 56, 56), 64, 3, padding=1, channels_last=True), "fused", "expand"),
        (case((128, 512, 7, 7), 512, 3, padding=1), "expand", "expand"),
        (case((128, 512, 28, 28), 128, 1), "fused", "fused"),
        (case((128, 384, 14, 14), 384, 7, padding=3, groups=384), "fused", "fused"),
        (case((64, 64, 4096), 64, 5, padding=2), "fused", "expand"),
        (case((128, 64, 32, 32), 32, 4, 2, 1, transposed=True, channels_last=True), "fused", "fused"),
    ],
)
def test_routes(layer, forward, backward):
    assert chosen_routes(layer) == (forward, backward)


def test_auto_may_take_one_route_forward_and_another_back():
    found = launches(case((128, 32, 56, 56), 32, 3, padding=1), route="auto")
    assert [launch.kernel for launch in found] == ["conv_forward", "conv_copy", "conv_expand"]


def test_dear_terms_fuse_less():
    layer, waves = (
        case((128, 32, 56, 56), 32, 3, channels_last=True),
        " + ".join(f"sin({k}*x)" for k in range(1, 9)),
    )
    assert chosen_routes(layer) == ("fused", "fused")
    assert chosen_routes(layer, waves) == ("expand", "expand")


@pytest.mark.parametrize(
    ("layer", "dtype", "forward", "backward"),  # the faster of each, on an H200
    [
        (case((32, 4, 32, 32, 32), 8, 3, padding=1), torch.float32, "fused", "fused"),
        (case((128, 32, 56, 56), 32, 3, padding=1), torch.float32, "fused", "fused"),
        (case((128, 512, 28, 28), 128, 1), torch.float32, "expand", "fused"),
        (case((512, 16, 32, 32), 16, 3, padding=1), torch.float64, "fused", "fused"),
        (case((128, 16, 56, 56), 96, 1), torch.float64, "fused", "expand"),
    ],
)
def test_routes_at_full_precision(layer, dtype, forward, backward):
    assert chosen_routes(layer, dtype=dtype, fast=False) == (forward, backward)


@pytest.mark.parametrize("groups", [1, 4])
def test_batch_and_image_sizes_share_their_constants(groups):
    found = set()
    for n in range(1, 301, 7):
        for launch in launches(case((n, 4, 128 + n, 130), 4, 3, 2, 1, groups)):
            if launch.kernel != "conv_copy":
                first = next(i for i, arg in enumerate(launch.args) if hasattr(arg, "columns"))
                found.add((launch.kernel, launch.args[first:]))
    assert len(found) == 3


def test_only_a_huge_image_takes_64_bit_offsets():
    for shape, huge in [((2**20, 8, 2**12), False), ((1, 8, 2**28), True)]:
        sides = [arg for launch in launches(case(shape, 8, 3)) for arg in launch.args if hasattr(arg, "huge")]
        assert {window.huge for window in sides} == {huge}


def test_the_kernels_are_in_the_source():
    source = tnlearn.compile(THREE).source
    for kind in ("conv", "depthwise"):
        assert all(f"def {kind}_{job}(" in source for job in ("forward", "grad_input", "grad_weight"))


@pytest.mark.offline
@pytest.mark.parametrize("name", ["sm_80", "sm_90"])
def test_offline_compiles(name):
    gpu = GPUS[name]
    if name == "sm_90":
        found = launches(case((64, 32, 32, 32), 32, 4, 2, 1, transposed=True, channels_last=True), gpu)
        found += launches(case((64, 64, 56, 56), 64, 3, 2, 1, 64), gpu)
    else:
        found = launches(case((8, 2, 32, 32, 32), 16, 2), gpu, dtype=torch.float32)
        found += launches(case((64, 64, 4096), 64, 3, groups=64), gpu, dtype=torch.float16)
        found += launches(case((64, 64, 56, 56), 64, 3), gpu, "expand")
    for kernel in compile_launches(found):
        assert not kernel.spills and not kernel.serialised and kernel.shared <= gpu.shared, kernel
        assert bool(kernel.tensor_cores) == kernel.kernel.startswith(("conv_forward", "conv_grad")), kernel


@pytest.mark.offline
def test_sixteen_terms_of_strict_float32_in_64_kilobytes():
    small, polynomial = GPUS["sm_86"]._replace(shared=64 * 1024), " + ".join(f"x**{k}" for k in range(1, 17))
    layer = case((8, 32, 256), 64, 2)
    for kernel in compile_launches(
        launches(layer, small, expression=polynomial, dtype=torch.float32, fast=False)[:1]
    ):
        assert kernel.shared <= small.shared and "tf32" not in kernel.ptx, kernel
