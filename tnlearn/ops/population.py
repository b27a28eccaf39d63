"""The row sums of a whole population of programs: one Triton launch, one native call, or batched torch."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import (
    COMMON,
    Operation,
    Programs,
    native_interpreter,
    torch_interpreter,
    triton_interpreter,
)
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.loader import load
from tnlearn.runtime.native import library, threads
from tnlearn.runtime.native.program import tiling_of
from tnlearn.runtime.native.tuning import suits
from tnlearn.runtime.router import choose, forced_route
from tnlearn.runtime.tiles import cdiv

_BLOCK_ROWS, _WARPS = 256, 2
_FEW, _MANY = 12, 200  # programs that are worth the common native library, and one of their own
_SHARED_WORK = 1 << 17  # instructions times values, from which threads share them
_COSTLY = frozenset(("sin", "cos", "tan", "exp", "log", "tanh", "sigmoid", "erf", "sinh", "cosh", "atan"))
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
    Launcher(kernels, "row_sums", grid, len(programs), rows, features, _BLOCK_ROWS, warps=_WARPS)(*tensors)
    return sums


@lru_cache(maxsize=64)
def _native(operations: tuple[Operation, ...]) -> tuple[Any, library.Library]:
    """The entry, and the library that must outlive it."""
    (loaded,) = library.load(native_interpreter(operations, tiling_of(torch.float64)))
    return threads.Entry(loaded.address("row_sums")), loaded


def native_row_sums(programs: Programs, x: Tensor) -> Tensor:
    if _is_common(programs.operations):  # most searches share one library
        programs = programs.recoded(COMMON)
    tiling, (features, rows) = tiling_of(torch.float64), x.shape
    width = cdiv(rows, tiling.wide) * tiling.wide
    padded, sums = np.zeros((features, width)), np.empty((len(programs), width))
    padded[:, :rows] = x.numpy()
    count = torch.get_num_threads() if len(programs.codes) * x.numel() > _SHARED_WORK else 1
    depth = int(np.diff(programs.offsets).max(initial=1))  # no stack is deeper than its program is long
    stacks = np.empty(count * depth * tiling.rows)
    codes, offsets = programs.codes.astype(np.int64), programs.offsets.astype(np.int64)
    arrays = (codes, offsets, programs.constants.astype(np.float64), padded, sums, stacks)
    sizes = (len(programs), features, width, depth, 1 + len(programs) // (16 * count))
    job = np.array([0, 0, *sizes, *(array.ctypes.data for array in arrays)], dtype=np.int64)  # its `Job`
    entry, _loaded = _native(programs.operations)
    threads.run(entry, job.tobytes(), count)
    return torch.from_numpy(sums)[:, :rows].to(x.dtype).contiguous()


@lru_cache(maxsize=64)
def _is_common(operations: tuple[Operation, ...]) -> bool:
    return set(operations) <= set(COMMON)


def _native_pays(programs: Programs) -> bool:
    """Loading takes 0.05 s, and compiling some seconds once. Plain arithmetic never earns that back."""
    if len(programs) < (_FEW if _is_common(programs.operations) else _MANY):
        return False
    return bool(programs.call_any(_COSTLY).any()) and suits((), torch.float64)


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
    codes, offsets = programs.codes.tolist(), programs.offsets.tolist()
    for out, start, stop in zip(sums, offsets, offsets[1:]):
        stack: list[Tensor] = []
        for code in codes[start:stop]:
            if code in leaves:
                stack.append(leaves[code])
            else:
                function, arity = functions[code]
                stack[-arity:] = [function(x, *stack[-arity:])]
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
    route = _route(programs, x, triton=lambda: "fused")
    if route == "torch":
        return torch_row_sums(programs, x)
    if route == "native":
        return native_row_sums(programs, x)
    return launch(interpreter_for(programs), programs, x)


def values_at(programs: Programs, x: Tensor) -> Tensor:
    """(programs, *x.shape): each program at each value of x."""
    return row_sums(programs, x.reshape(1, -1)).view(-1, *x.shape)


def host_row_sums(programs: Programs, x: Tensor) -> Tensor:
    """`row_sums` for the search's own checks, which run on the CPU even if a Triton route is forced."""
    return (native_row_sums if _route(programs, x) == "native" else torch_row_sums)(programs, x)


def _route(programs: Programs, x: Tensor, **others: Callable[[], str | None]) -> str:
    forced, nodes = forced_route(), tuple(operation.node for operation in programs.operations)
    if forced == "native" or _native_pays(programs):  # asking the router costs more than this test
        others["native"] = lambda: "native"
    return choose(forced, x.device, nodes, **others)
