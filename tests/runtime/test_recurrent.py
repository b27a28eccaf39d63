"""The recurrent tiles and routes, and a real compile of the kernels with the launchers' own arguments."""

import itertools

import pytest
import torch

import tnlearn
from tnlearn.compiler.cells import CELLS, MODES
from tnlearn.ops.recurrent.fused_route import FusedRecurrence
from tnlearn.ops.recurrent.scan import Scan
from tnlearn.ops.recurrent.tuning import RecurrentShape, route, tile
from tnlearn.runtime.gpus import GPUS
from tnlearn.runtime.offline.resources import Recorder, compile_launches
from tnlearn.runtime.tiles import cdiv

PRECISIONS = {"bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32, "fp64": torch.float64}


def lstm(width, batch, precision="fp32", terms=2, directions=1, gpu="sm_90"):
    fast = precision in ("bf16", "tf32")
    return RecurrentShape(GPUS[gpu], PRECISIONS[precision].itemsize, fast, terms, 4, width, directions, batch)


def launches(gpu, mode, width, batch, precision, expression="x + sin(x)", packed=False, steps=10):
    """Those of a training step, in both directions if `packed`."""
    recorder, cell = Recorder(tnlearn.compile(expression).basis, GPUS[gpu]), CELLS[MODES.index(mode)]
    sides, sizes, rows = 1 + packed, torch.tensor([batch] * steps) if packed else None, steps * batch
    shape = lstm(width, batch, precision, recorder.size, sides, gpu)._replace(gates=cell.gates)
    scan = Scan(recorder, shape.fast, cell, sides, width, steps, batch, rows)
    fused = FusedRecurrence(scan, tile(shape), shape.gpu.processors)
    y = torch.empty(rows, sides * width, dtype=PRECISIONS[precision], device="meta")
    gates = y.new_empty((rows, sides * cell.gates * width))
    weight, states = y.new_empty((gates.shape[1], recorder.size * width)), [y, y if cell.has_memory else None]
    kept = y.to(torch.promote_types(y.dtype, torch.float32))
    fused.forward(sizes, gates, weight, weight[0], states, y, states, kept)
    dq = gates if packed or cell.splits_last else None
    fused.backward(sizes, gates, weight, kept, y, states, gates, dq, *states)
    return recorder.launches


def test_the_weight_is_held_in_registers_where_it_fits():
    assert [tile(lstm(64, 32, terms=terms)).rows == 1 for terms in (2, 3, 4)] == [True, True, False]
    assert tile(lstm(65, 32)).rows > 1 and tile(lstm(64, 32, "fp64")).rows > 1
    assert tile(lstm(64, 4096)).rows > 1


def test_only_very_large_steps_go_to_cublas():
    assert {route(lstm(width, 32)) for width in (1, 32, 100, 512, 1024)} == {"fused"}
    assert route(lstm(512, 2048)) == "expand" and route(lstm(512, 2048, "bf16")) == "fused"
    assert route(lstm(4096, 1)) == "expand" and tile(lstm(20000, 1)) is None


@pytest.mark.parametrize("width", [20, 64, 200, 512])
def test_a_handful_of_tiles_serve_all_batch_sizes(width):
    assert len({tile(lstm(width, batch, "bf16", directions=2)) for batch in range(1, 3000)}) <= 5


@pytest.mark.parametrize("gpu", GPUS)
def test_programs_that_wait_for_each_other_fit_on_the_chip_and_cover_the_batch(gpu):
    for width, batch in itertools.product((100, 700, 2500), (1, 33, 5000)):
        forward = [
            x for x in launches(gpu, "LSTM", width, batch, "bf16", packed=True) if "forward" in x.kernel
        ]
        rows, units = forward[0].args[-3:-1]
        assert all(x.grid[0] * x.grid[1] * 2 <= GPUS[gpu].processors for x in forward)
        assert sum(x.grid[0] for x in forward) == cdiv(batch, rows) and forward[0].grid[1] == cdiv(
            width, units
        )


def test_the_length_changes_no_launch():
    short, long = (launches("sm_90", "GRU", 64, 32, "fp32", steps=steps) for steps in (2, 100000))
    assert [(x.grid, x.args[-8:]) for x in short] == [(x.grid, x.args[-8:]) for x in long] and len(long) == 2


def compiled(gpu, layers):
    found = []
    for layer in layers:
        found += {launch.kernel: launch for launch in launches(gpu, *layer)}.values()
    return zip(found, compile_launches(found))


@pytest.mark.offline
@pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])
def test_both_kinds_of_tile_compile_without_spills(gpu):
    shared = {
        "sm_80": ("GRU", 150, 32, "bf16", "x + log(abs(x)) + x**3", True),
        "sm_90": ("LSTM", 512, 32, "fp32"),
    }
    layers = [("LSTM", 64, 32, "fp32"), shared[gpu]]
    for launch, found in compiled(gpu, layers):
        held = launch.args[-3] == 1
        assert found.spills == 0 and found.shared <= GPUS[gpu].shared and bool(found.tensor_cores) != held
        # A held step is quick only while its tensors keep their layouts: each change of one is a barrier.
        assert not held or (found.ptx.count("bar.sync") <= 8 and "shfl" not in found.ptx)


@pytest.mark.offline
@pytest.mark.optin
@pytest.mark.parametrize("gpu", ["sm_86", "sm_90", "sm_100"])
def test_every_tile_compiles_and_fits(gpu):
    layers = {}
    for precision, width, batch in itertools.product(
        PRECISIONS, (16, 32, 64, 512, 2560, 5120), (8, 70, 5000)
    ):
        layers[precision, tile(lstm(width, batch, precision, gpu=gpu))] = ("LSTM", width, batch, precision)
    for launch, found in compiled(gpu, layers.values()):
        assert found.shared <= GPUS[gpu].shared, launch.args[-8:]
