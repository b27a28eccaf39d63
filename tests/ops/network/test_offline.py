"""Real compiles of a network's kernels, at the widest sizes that their tiles take."""

import pytest
import torch

from tests.ops.network.test_triton import Normalised
from tests.support import DEVICE
from tnlearn import TNMLP
from tnlearn.modules.whole import as_network
from tnlearn.ops.network import fused_route
from tnlearn.runtime.ahead import dry_run
from tnlearn.runtime.gpus import GPUS
from tnlearn.runtime.offline.child import Launch
from tnlearn.runtime.offline.resources import compile_launches

pytestmark = pytest.mark.offline
E, NORM = "x + x**2 + sin(x)", Normalised("layer", "relu(x)", 1e-5)


def more(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.optin)


@pytest.mark.parametrize(
    ("name", "width", "layers", "between", "expression", "dtype"),
    [
        ("sm_80", 32, 4, "relu", E, torch.bfloat16),
        ("sm_90", 32, 4, "relu", E, torch.bfloat16),
        more("sm_90", 50, 2, NORM, E, torch.bfloat16),
        more("sm_90", 64, 3, "gelu", E, torch.bfloat16),
        more("sm_90", 50, 2, NORM, E, torch.float32),
        more("sm_80", 32, 2, NORM, E, torch.float32),
        *(
            more(name, width, 2, NORM, expression, dtype)
            for name in ("sm_80", "sm_90")
            for width, expression, dtype in [
                (16, E, torch.float64),
                (32, "silu(x) + bspline(x)", torch.bfloat16),
                (32, "<a, x**2> + <b, x>*<c, x>", torch.bfloat16),
            ]
        ),
    ],
)
def test_nothing_spills(name, width, layers, between, expression, dtype, monkeypatch):
    model = TNMLP((width,) * (layers + 1), between, expression, device=DEVICE, dtype=dtype)
    network, parameters = as_network(model.layers, model.activations)
    monkeypatch.setattr(fused_route, "gpu_of", lambda device: GPUS[name])
    x = torch.empty(1 << 20, width, dtype=dtype, device=DEVICE)
    passes = fused_route.triton_passes(network, "fused", [x, *parameters])
    tensors, kept = [tensor for tensor in (x, *parameters) if tensor is not None], []
    with dry_run() as deferred:
        passes.backward([True] * len(tensors), passes.forward(tensors, kept), tensors, *kept)
    launches = [
        Launch(d.kernels.source, GPUS[name].capability, d.kernel, d.grid, d.args, d.warps, d.stages)
        for d in dict.fromkeys(deferred)
    ]
    new = [launch for launch in launches if "prologue(" in launch.source]
    assert new[0].kernel == "network_forward" and new[1].kernel.endswith("grad_weight")
    for found in compile_launches(new):
        assert found.shared <= GPUS[name].shared and found.tensor_cores, found
        assert not found.spills and not found.serialised, found
