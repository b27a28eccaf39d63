"""When a launcher may reuse a compiled kernel. A stand-in takes the place of the GPU."""

from types import SimpleNamespace

import pytest
import torch

from tests.support import DEVICE, assert_near
from tnlearn import TNLinear
from tnlearn.runtime.launcher import Launcher


def test_a_kernel_is_reused_only_for_the_same_types_alignments_and_device(monkeypatch):
    compiles, runs = [], []

    def launch(kernel, grid, *args, **options):
        compiles.append((kernel, grid, args[3:], options))
        return SimpleNamespace(run=lambda *args: runs.append(args), function="code", packed_metadata="packed")

    monkeypatch.setattr("tnlearn.runtime.launcher.current_device", lambda: -1)
    monkeypatch.setattr("tnlearn.runtime.launcher.current_stream", lambda _: "stream")
    launcher = Launcher(SimpleNamespace(launch=launch), "kernel", (5, 2), 7, True, warps=8)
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
