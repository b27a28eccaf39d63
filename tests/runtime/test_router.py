"""The choice of route and tile, which needs no GPU."""

import os
import threading

import pytest
import torch

import tnlearn
from tests.support import DEVICE, guarded_launches
from tnlearn.ops.linear import tuning
from tnlearn.ops.linear.recording import record_launches
from tnlearn.runtime import gpus, router
from tnlearn.runtime.gpus import GPUS

NEURON = tnlearn.compile("x + x**2 + sin(x)")


def kernels_run():
    with guarded_launches() as launched:
        NEURON.linear(torch.ones(2, 3, device=DEVICE), torch.ones(4, 9, device=DEVICE))
    return launched


def test_the_environment_chooses_and_a_block_overrides(monkeypatch):
    monkeypatch.setenv("TNLEARN_BACKEND", " Expand ")
    assert kernels_run() == ["expand_forward"]
    with tnlearn.backend("fused"):
        with pytest.raises(KeyError), tnlearn.backend("torch"):
            assert kernels_run() == []
            raise KeyError
        assert kernels_run() == ["linear_forward"]
    assert kernels_run() == ["expand_forward"]


def test_a_program_may_put_a_dict_in_place_of_the_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "TNLEARN_BACKEND": "expand"})
    assert router.forced_route() == "expand"


def test_an_unknown_backend(monkeypatch):
    with pytest.raises(ValueError, match="unknown backend 'cuda'; choose from auto"), tnlearn.backend("cuda"):
        pass
    monkeypatch.setenv("TNLEARN_BACKEND", "triton")
    with pytest.raises(ValueError, match="TNLEARN_BACKEND"):
        kernels_run()


def test_a_forced_route_belongs_to_its_thread():
    seen = []
    with tnlearn.backend("fused"):
        thread = threading.Thread(target=lambda: seen.append(router.forced_route()))
        thread.start()
        thread.join()
    assert seen == ["auto"]


def test_a_forced_route_that_cannot_run_raises(monkeypatch):
    monkeypatch.setattr(gpus, "interpreting", lambda: False)
    monkeypatch.setattr(router, "triton_obstacle", router.triton_obstacle.__wrapped__)
    with tnlearn.backend("fused"), pytest.raises(tnlearn.BackendError, match="TRITON_INTERPRET=1"):
        tnlearn.TNLinear(2, 2)(torch.ones(2))


def test_auto_leaves_to_torch_what_triton_lacks():
    for device, text in [("cuda", "x + lgamma(x)"), ("mps", "x + x**2")]:
        terms = tnlearn.compile(text).basis.nodes
        assert router.choose("auto", torch.device(device), terms, triton=lambda: "fused") == "torch"
    assert "Triton has no lgamma" in tnlearn.compile("x + lgamma(x)").source


@pytest.mark.parametrize(
    ("dtype", "fast", "n_in", "n_out", "route"),
    [
        (torch.bfloat16, True, 32, 32, "fused"),
        (torch.float32, False, 32, 32, "fused"),
        (torch.bfloat16, True, 4096, 4096, "expand"),
        (torch.float32, False, 4096, 4096, "expand"),
    ],
)
def test_narrow_layers_fuse_and_wide_ones_expand(dtype, fast, n_in, n_out, route):
    assert (
        tuning.route(
            NEURON.description,
            tuning.LinearShape(GPUS["sm_90"], dtype.itemsize, dtype.itemsize, fast, 3, n_in, n_out),
            1 << 20,
        )
        == route
    )


@pytest.mark.parametrize(
    ("itemsize", "rows", "width", "uses", "route"),
    [
        (4, 128, 256, 3, "fused"),
        (4, 65536, 128, 3, "fused"),
        (4, 32768, 256, 3, "expand"),
        (2, 128, 16, 9, "expand"),
    ],
)
def test_products_fuse_when_narrow_or_small(itemsize, rows, width, uses, route):
    shape = tuning.LinearShape(GPUS["sm_90"], itemsize, itemsize, itemsize == 2, uses, width, width)
    assert tuning.route(tnlearn.compile("*".join(["<1, x>"] * uses)).description, shape, rows) == route


def test_convolutions_follow_cudnns_setting():
    for allowed in (True, False):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            assert router.is_fast(torch.float32, conv=True) == allowed


def test_float32_follows_both_of_torchs_settings(tf32):
    assert router.is_fast(torch.float32) and not router.is_fast(torch.float64)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    assert not router.is_fast(torch.float32) and router.is_fast(torch.float16)


def launches(route, rows, n_in=50, n_out=30):
    return record_launches(NEURON.basis, GPUS["sm_90"], route, True, torch.bfloat16, rows, n_in, n_out)


@pytest.mark.parametrize("route", ["fused", "expand"])
def test_batch_sizes_share_their_compiles(route):
    variants = set()
    for rows in range(1, 301):
        for launch in launches(route, rows):
            kernel = getattr(NEURON.basis.triton, launch.kernel).fn
            names = kernel.__code__.co_varnames[: kernel.__code__.co_argcount]
            constants = [arg for name, arg in zip(names, launch.args) if name.isupper() or arg is None]
            variants.add((launch.kernel, launch.warps, *constants))
    assert len(variants) <= 5


@pytest.mark.parametrize("route", ["fused", "expand"])
@pytest.mark.parametrize("sizes", [(2**32, 32, 32), (70_000, 3, 5_000_000), (70_000, 5_000_000, 3)])
def test_grids_are_within_cuda_limits(route, sizes):
    for launch in launches(route, *sizes):
        assert 0 < launch.grid[0] < 2**31 and all(0 < size < 2**16 for size in launch.grid[1:])


@pytest.mark.parametrize(
    ("expression", "width", "route"),
    [
        (" + ".join(f"sin({k}*x) + cos({k}*x)" for k in range(1, 5)), 32, "fused"),
        (" + ".join(f"sin({k}*x) + cos({k}*x)" for k in range(1, 5)), 64, "expand"),  # fused, 600 bytes spill
        ([f"relu(2 - abs(x - {k}))**3 - 4*relu(1 - abs(x - {k}))**3" for k in range(4)], 32, "expand"),
        ([f"x**{k}" for k in range(1, 17)], 32, "expand"),
        ("bspline(x)", 32, None),
        ("sin(a*x); a=1", 32, None),
    ],
)
def test_auto_avoids_kernels_that_spill_or_have_not_run_on_a_gpu(expression, width, route):
    neuron = tnlearn.compile(expression)
    shape = tuning.LinearShape(GPUS["sm_90"], 2, 2, True, neuron.blocks, width, width)
    assert tuning.route(neuron.description, shape, 1 << 18) == route
