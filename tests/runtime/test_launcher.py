"""The path from a layer to the CUDA driver. Stand-ins take the place of the GPU."""

import itertools
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction, create_function_from_signature

from tests.support import DEVICE, assert_near
from tnlearn import TNLinear
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.options import configure
from tnlearn.runtime.private_triton import specialiser

COMPILER = shutil.which("gcc") or shutil.which("clang")


@pytest.mark.offline
@pytest.mark.skipif(not COMPILER, reason="needs a C compiler")
def test_every_family_reaches_the_driver_as_triton_would(tmp_path):
    script = Path(__file__).parent / "stand_in" / "cases.py"
    settings = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(
        [sys.executable, script, tmp_path, COMPILER],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0 and "launched:" in child.stdout, child.stderr[-4000:]


@pytest.mark.parametrize(("capability", "switch"), [(90, None), (100, "1")])
def test_blackwells_switch_is_set_only_during_a_compile(capability, switch, monkeypatch):
    class Function:
        def _do_compile(self):
            return os.environ.get("DISABLE_MMA_V5")

    monkeypatch.delenv("DISABLE_MMA_V5", raising=False)
    function = Function()
    for _ in range(2):
        assert configure(function, capability, 4, 1)["enable_fp_fusion"]
        assert function._do_compile() == switch and "DISABLE_MMA_V5" not in os.environ


def test_blackwells_switch_stays_until_the_last_of_several_compiles_ends(monkeypatch):
    monkeypatch.delenv("DISABLE_MMA_V5", raising=False)
    both, first_is_done = threading.Barrier(2, timeout=60), threading.Event()

    class Function:
        def _do_compile(self, waits):
            both.wait()
            return waits and first_is_done.wait(60) and os.environ.get("DISABLE_MMA_V5")

    configure(function := Function(), 100, 4, 1)
    with ThreadPoolExecutor(2) as pool:
        first, second = (pool.submit(function._do_compile, waits) for waits in (False, True))
        first.result()
        first_is_done.set()
    assert second.result() == "1" and "DISABLE_MMA_V5" not in os.environ


def test_numbers_share_a_kernel_exactly_where_triton_would_use_one():
    def kernel(x_ptr, rows, stride, sizes, WIDTH: tl.constexpr): ...

    function = JITFunction(kernel, do_not_specialize=["rows"])
    binder = create_function_from_signature(
        function.signature, function.params, CUDABackend(GPUTarget("cuda", 90, 32))
    )
    values = (0, 1, 2, 16, 17, 48, (1 << 31) - 1, 1 << 31, (1 << 31) + 1)
    every = list(itertools.product(values, values, [(n,) for n in values], (16, 32)))
    ours, theirs = list(map(specialiser(function), every)), [repr(binder(None, *n)[1]) for n in every]
    assert len(set(zip(ours, theirs))) == len(set(ours)) == len(set(theirs))


def test_a_kernel_is_reused_only_for_the_same_types_alignments_and_device(monkeypatch):
    compiles, runs = [], []

    def launch(kernel, grid, *args, **options):
        compiles.append((kernel, grid, args[3:], options))
        return SimpleNamespace(run=lambda *args: runs.append(args), function="code", packed_metadata="packed")

    monkeypatch.setattr("tnlearn.runtime.launcher.current_device", lambda: -1)
    monkeypatch.setattr("tnlearn.runtime.launcher.current_stream", lambda _: "stream")
    launcher = Launcher(
        SimpleNamespace(launch=launch, ready=lambda *_: {}), "kernel", (5, 2), 7, True, warps=8
    )
    a, b = torch.zeros(8), torch.zeros(8)
    for tensors in [(a, b, None), (a, b, b), (a[1:], b, None), (a, b[1:], None), (a, b.half(), None)]:
        launcher(*tensors)
    assert compiles == [("kernel", (5, 2), (7, True), {"warps": 8})] * 5 and not runs
    launcher(b, a[4:], None)
    handles = ("stream", "code", "packed", None, None, None)
    assert runs == [(5, 2, 1, *handles, b.data_ptr(), a.data_ptr() + 16, None, 7, True)]
    monkeypatch.setattr("tnlearn.runtime.launcher.current_device", lambda: 1)
    launcher(a, b, None)
    assert len(compiles) == 6 and len(runs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 300])
def test_repeated_calls_with_moving_tensors(width):
    layer = TNLinear(16, width, "x + sin(x)", device=DEVICE)
    for offset in (0, 0, 1, 1, 0, 4):
        x = torch.randn(offset + 64 * 16, device=DEVICE)[offset:].view(64, 16)
        with torch.cuda.stream(torch.cuda.Stream()) if offset == 4 else torch.no_grad():
            torch.cuda.synchronize()
            y = layer(x)
            torch.cuda.synchronize()
        assert_near(y, torch.cat([x, x.sin()], 1).double() @ layer.weight.double().T + layer.bias)
