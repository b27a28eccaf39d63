"""The measurements behind the recurrent tiles and routes: python -m bench.tune_recurrent, on a GPU."""

import functools
import itertools

import torch

import tnlearn
from bench.sweep import sweep
from bench.test_linear import BASES
from tnlearn.compiler.cells import CELLS, MODES
from tnlearn.ops.recurrent import tuning as recurrent
from tnlearn.ops.recurrent.fused_route import FusedRecurrence
from tnlearn.ops.recurrent.scan import Scan
from tnlearn.ops.recurrent.steps import SteppedRecurrence
from tnlearn.ops.recurrent.tuning import RecurrentTile

PRECISIONS = {"bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32, "fp64": torch.float64}
STEPS = 128


@functools.lru_cache(1)
def arguments(mode, precision, terms, width, batch, steps):
    """The scan, and the tensors of its forward and of its backward pass."""
    cell, dtype, rows = CELLS[MODES.index(mode)], PRECISIONS[precision], steps * batch
    basis = tnlearn.compile("x + sin(x)" if terms == 2 else BASES[terms][0]).basis
    scan = Scan(basis, precision in ("bf16", "tf32"), cell, 1, width, steps, batch, rows)

    def new(*shape, dtype=dtype):
        return torch.rand(shape, device="cuda" if torch.cuda.is_available() else "cpu", dtype=dtype)

    gates, y, bias = new(rows, cell.gates * width), new(rows, width), new(cell.gates * width)
    weight, dp = (new(cell.gates * width, terms * width) - 0.5) / width**0.5, torch.empty_like(gates)
    kept = new(1, len(cell.updates), rows, width, dtype=torch.promote_types(dtype, torch.float32))
    finals = [new(1, batch, width)] * cell.states
    dq = new(1, *dp.shape) if cell.splits_last else None
    return scan, {
        "forward": (gates, weight, bias, (None, None), y, finals, kept),
        "backward": (gates, weight, kept, y, (*finals, None)[:2], dp, dq, None, None),
    }


def prepare(layer, batch, what, tile=None, steps=STEPS):
    """One pass over a sequence: fused with `tile`, or without one, step by step."""
    scan, tensors = arguments(*layer, batch, steps)
    torch.set_float32_matmul_precision("high" if scan.fast else "highest")
    processors = scan.basis.gpu(tensors[what][0].device).processors
    passes = FusedRecurrence(scan, tile, processors) if tile else SteppedRecurrence(scan, "expand")
    return functools.partial(getattr(passes, what), None, *tensors[what])


def variants():
    held = [("LSTM", 2, 64, (8, 16)), ("LSTM", 2, 32, (2, 4, 8)), ("RNN_TANH", 2, 64, (2, 4, 8))]
    held += [("GRU", 2, 64, (4, 8)), ("RNN_TANH", 2, 128, (8, 16)), ("LSTM", 3, 64, (8,))]
    for mode, terms, width, choices in held:
        yield from (((mode, "fp32", terms, width), recurrent.held(width, warps)) for warps in choices)
    ladder = [(16, 16, 128, 4, 3), (32, 16, 128, 4, 3), (64, 16, 64, 4, 3), (64, 32, 64, 8, 3)]
    strict = [(16, 16, 64, 4, 3), (16, 16, 32, 4, 3), (32, 16, 32, 4, 3), (64, 16, 32, 4, 3)]
    for width in (128, 512):
        yield from ((("LSTM", "bf16", 2, width), RecurrentTile(*tile)) for tile in ladder)
        yield from ((("LSTM", "fp32", 2, width), RecurrentTile(*tile)) for tile in strict)
    yield from ((("LSTM", "bf16", 2, 150), RecurrentTile(16, 16, split, 4, 3)) for split in (32, 64, 128))
    yield from ((("LSTM", "fp32", 2, 150), RecurrentTile(16, 16, split, 4, 3)) for split in (32, 64))
    yield from (
        (("LSTM", "tf32", 2, 512), RecurrentTile(*tile)) for tile in [(16, 16, 64, 4, 3), (64, 32, 32, 8, 3)]
    )
    # Width 128 is where the weight leaves the registers. Fewer programs wait less, and each reads more of it.
    for precision, units in itertools.product(("tf32", "fp32"), (16, 32, 64, 128)):
        yield ("GRU", precision, 2, 128), RecurrentTile(16, units, 32, 4 if units < 64 else 8, 2)
    yield ("LSTM", "fp64", 2, 256), RecurrentTile(16, 16, 32, 4, 3)
    for precision, width in itertools.product(("bf16", "fp32"), (1024, 2048)):  # where the routes cross
        tile = RecurrentTile(*(ladder if precision == "bf16" else strict)[-1])
        yield from ((("LSTM", precision, 2, width), choice) for choice in (tile, None))


if __name__ == "__main__":
    combinations = itertools.product(variants(), (32, 128, 1024), ("forward", "backward"))
    jobs = [(layer, batch, what, tile) for (layer, tile), batch, what in combinations]
    for (layer, batch, what, tile), result in sweep(prepare, jobs):
        shown = f"{result / STEPS:.2f} us a step" if isinstance(result, float) else result
        print(*layer, batch, what, tile, shown)
