"""The row sums of a whole population of programs: one Triton launch, or batched torch."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.bytecode import Operation, Programs, torch_interpreter, triton_interpreter
from tnlearn.compiler.lower import missing_in_triton
from tnlearn.runtime.basis import Kernels
from tnlearn.runtime.dispatch import forced_route, resolve
from tnlearn.runtime.loader import load
from tnlearn.runtime.tiles import cdiv

_BLOCK_ROWS, _WARPS = 256, 2
_MERGED = 2048  # programs that share their subexpressions in torch
_TABLE = {"cpu": 1 << 19, "cuda": 1 << 25}  # values held at once in torch; on the CPU they stay in the cache


class Interpreter(Kernels):
    """The kernel for one set of operations and one depth of stack."""

    def __init__(self, operations: tuple[Operation, ...], depth: int) -> None:
        self.source = triton_interpreter(operations, depth)


_interpreter = cache(Interpreter)


def interpreter_for(programs: Programs) -> Interpreter:
    return _interpreter(programs.operations, 4 * cdiv(programs.depth, 4))


def launch(kernels: Kernels, programs: Programs, x: Tensor) -> Tensor:
    features, rows = x.shape
    sums = x.new_empty((len(programs), rows))
    # Padded so that every code indexes it, and the kernel's load needs no mask.
    constants = np.concatenate([np.zeros(len(programs.operations) + 1), programs.constants])
    arrays = (programs.codes.astype(np.int32), programs.offsets.astype(np.int32), constants)
    codes, offsets, values = (torch.from_numpy(array).to(x.device) for array in arrays)
    grid = (len(programs) * cdiv(rows, _BLOCK_ROWS),)
    tensors = (x.contiguous(), sums, codes, offsets, values.to(x.dtype))
    kernels.launch("row_sums", grid, *tensors, len(programs), rows, features, _BLOCK_ROWS, warps=_WARPS)
    return sums


@cache
def _functions(operations: tuple[Operation, ...]) -> dict:
    module = load(torch_interpreter(operations))
    return {code: getattr(module, f"operation_{code}") for code in range(1, len(operations) + 1)}


def torch_row_sums(programs: Programs, x: Tensor) -> Tensor:
    """Each distinct subexpression is computed once, together with all others of its operation and level."""
    sums = x.new_zeros((len(programs), x.shape[1]))
    for start in range(0, len(programs), _MERGED):
        _add_row_sums(programs.part(start, start + _MERGED), x, sums[start : start + _MERGED])
    return sums


def _add_row_sums(programs: Programs, x: Tensor, sums: Tensor) -> None:
    graph, functions = programs.graph, _functions(programs.operations)
    constants = torch.from_numpy(programs.constants[graph.constants]).to(x)[:, None]
    roots = torch.from_numpy(graph.roots).to(x.device)
    steps = [
        (functions[code], slice(start, start + operands.shape[1]), torch.from_numpy(operands).to(x.device).unbind())
        for code, start, operands in graph.steps
    ]
    room = max(128, _TABLE[x.device.type] // graph.size)
    rows = cdiv(x.shape[1], cdiv(x.shape[1], room))
    features = min(len(x), room // rows)
    memory = x.new_empty(graph.size * features * rows)
    for x_rows, sums_rows in zip(x.split(rows, 1), sums.split(rows, 1)):
        for tile in x_rows.split(features):
            table = memory[: graph.size * tile.numel()].view(graph.size, -1)
            values = table[0]
            values.view_as(tile).copy_(tile)
            table[1 : 1 + len(constants)] = constants
            for function, results, operands in steps:
                table[results] = function(values, *[table.index_select(0, nodes) for nodes in operands])
            found = table.index_select(0, roots)
            sums_rows += found.view(-1, *tile.shape).sum(1) if len(tile) > 1 else found


def row_sums(programs: Programs, x: Tensor) -> Tensor:
    """(features, rows) to (programs, rows): the values of each program, summed over the features."""
    if resolve(forced_route(), x.device, _missing(programs.operations)) == "torch":
        return torch_row_sums(programs, x)
    return launch(interpreter_for(programs), programs, x)


@cache
def _missing(operations: tuple[Operation, ...]) -> list[str]:
    return missing_in_triton(operation.node for operation in operations)
