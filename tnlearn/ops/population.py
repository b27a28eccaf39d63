"""The row sums of a whole population of programs: one Triton launch, or batched torch."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Operation, Programs, torch_interpreter, triton_interpreter
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.loader import load
from tnlearn.runtime.router import choose, forced_route
from tnlearn.runtime.tiles import cdiv

_BLOCK_ROWS, _WARPS = 256, 2
_SMALL = {"cpu": 1 << 10, "cuda": 1 << 16}  # the most values of x for which torch merges programs


class Interpreter(Kernels):
    """The kernel for one set of operations and one depth of stack."""

    def __init__(self, operations: tuple[Operation, ...], depth: int) -> None:
        self.source = triton_interpreter(operations, depth)


_interpreter = lru_cache(maxsize=64)(Interpreter)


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


@lru_cache(maxsize=64)
def _functions(operations: tuple[Operation, ...]) -> dict[int, tuple[Callable[..., Tensor], int]]:
    module = load(torch_interpreter(operations))
    return {code: (getattr(module, f"operation_{code}"), op.arity) for code, op in enumerate(operations, 1)}


def torch_row_sums(programs: Programs, x: Tensor) -> Tensor:
    sums = x.new_empty((len(programs), x.shape[1]))
    if x.numel() > _SMALL[x.device.type] or len(programs) < 32:
        _run_each(programs, x, sums)
    else:
        step = _SMALL[x.device.type] * 128 // max(x.numel(), 32)
        for start in range(0, len(programs), step):
            part = programs.take(np.arange(len(programs))[start : start + step])
            _run_merged(part, x, sums[start : start + step])
    return sums


def _run_each(programs: Programs, x: Tensor, sums: Tensor) -> None:
    """One program after another: on a large x, its few values stay in the cache and nothing is copied."""
    functions, ones = _functions(programs.operations), x.new_ones(len(x))
    constants = torch.from_numpy(programs.constants).to(x)
    leaves = {0: x, **dict(enumerate(constants, len(functions) + 1))}
    of_x: dict[int, Tensor] = {}  # x*x, sin(x) and the like, which most programs start from
    codes, offsets = programs.codes.tolist(), programs.offsets.tolist()
    for out, start, stop in zip(sums, offsets, offsets[1:]):
        stack: list[Tensor] = []
        for code in codes[start:stop]:
            if code in leaves:
                stack.append(leaves[code])
            else:
                function, arity = functions[code]
                operands = stack[-arity:]
                if operands[0] is not x or operands[-1] is not x or arity > 2:
                    stack[-arity:] = [function(x, *operands)]
                else:
                    if code not in of_x:
                        of_x[code] = function(x, *operands)
                    stack[-arity:] = [of_x[code]]
        if stack[0].dim():
            torch.mv(stack[0].T, ones, out=out)  # twice as fast as sum(0)
        else:
            out.copy_(stack[0] * len(x))


def _run_merged(programs: Programs, x: Tensor, sums: Tensor) -> None:
    """On a small x the calls are the cost, so each computes all nodes of one operation and level."""
    (constants, steps, operands, roots), functions = programs.schedule(), _functions(programs.operations)
    counts = [count for _, count in steps]
    table = x.new_empty((1 + len(constants) + sum(counts), x.numel()))
    values, leaves, *results = table.split([1, len(constants), *counts])
    values[0], leaves[:] = x.flatten(), torch.from_numpy(constants[:, None])
    sources = (row.split(counts) for row in torch.from_numpy(operands).to(x.device))
    for (code, _), out, *rows in zip(steps, results, *sources):
        function, arity = functions[code]
        out.copy_(function(values, *(table.index_select(0, row) for row in rows[:arity])))
    torch.sum(table.index_select(0, torch.from_numpy(roots).to(x.device)).view(-1, *x.shape), 1, out=sums)


def row_sums(programs: Programs, x: Tensor) -> Tensor:
    """(features, rows) to (programs, rows): the values of each program, summed over the features."""
    nodes = tuple(operation.node for operation in programs.operations)
    if choose(forced_route(), x.device, nodes, triton=lambda: "fused") == "torch":
        return torch_row_sums(programs, x)
    return launch(interpreter_for(programs), programs, x)
