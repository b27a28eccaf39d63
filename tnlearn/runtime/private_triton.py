"""Every use of Triton's internals, each with its reason. Check this file against each new release.

Triton is imported only inside the functions: it is optional, and slow to import.
"""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from tnlearn.locks import COMPILING


class DirectLaunch(NamedTuple):
    """`run(x, y, z, stream, *handles, *arguments)` launches a compiled kernel, as Inductor does.

    Triton's public way takes longer to find the kernel than a small layer takes to run.
    """

    run: Callable[..., None]
    handles: tuple[Any, ...]
    kernel: Any  # from Triton 3.8, the handles are void once this is collected


def direct_launch(kernel: Any) -> DirectLaunch:
    """The Nones stand for a profiler's description of the launch, and its two hooks."""
    return DirectLaunch(kernel.run, (kernel.function, kernel.packed_metadata, None, None, None), kernel)


def specialiser(function: Any) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """From the numbers that are a kernel's last arguments, to all of them that Triton compiles it anew for.

    No public call gives a kernel's parameters. Triton specialises inside a tuple, whatever it is told.
    """
    params = function.params
    varying = [(p.num - len(params), not p.do_not_specialize) for p in params if not p.is_constexpr]

    def specialise(numbers: tuple[Any, ...]) -> tuple[Any, ...]:
        key = list(numbers)
        for position, is_specialised in varying:
            if position >= -len(key):
                key[position] = _kind(key[position], is_specialised)
        return tuple(key)

    return specialise


def _kind(number: Any, is_specialised: bool) -> Any:
    if isinstance(number, tuple):
        return tuple(_kind(each, True) for each in number)
    if type(number) is not int or not 0 <= number < 1 << 63:
        return number
    return number < 1 << 31, is_specialised and number == 1, is_specialised and number % 16 == 0


def avoid_mma_v5(function: Any) -> None:
    """Compile `function` without Blackwell's tcgen05, where a chain of four products can exhaust tensor memory.

    The only switch is in the environment, which other threads and other kernels read too. Triton has no
    public hook that surrounds a compile and not a launch.
    """
    function._do_compile = _without_mma_v5()(partial(type(function)._do_compile, function))


_MMA_V5_USERS: list[bool] = []  # for each compile that is running: whether the switch is ours to remove


@contextlib.contextmanager
def _without_mma_v5() -> Iterator[None]:
    """The first compile to start sets the switch, and the last to end removes it, so they may run side by side."""
    with COMPILING:
        _MMA_V5_USERS.append(_MMA_V5_USERS[0] if _MMA_V5_USERS else "DISABLE_MMA_V5" not in os.environ)
        os.environ.setdefault("DISABLE_MMA_V5", "1")
    try:
        yield
    finally:
        with COMPILING:
            if _MMA_V5_USERS.pop() and not _MMA_V5_USERS:
                del os.environ["DISABLE_MMA_V5"]


def unregister(module: ModuleType) -> None:
    """Let the kernels of `module` be collected. Triton lists every function for good, to serve `preload`."""
    from triton.runtime import jit

    registry = getattr(jit, "_triton_jit_function_registry", {})  # older releases have none
    for name in vars(module):
        registry.pop(f"{module.__name__}:{name}", None)


def start_driver() -> None:
    """Have Triton build the C module that it launches with, as a first launch would. No public call only does that."""
    from triton.runtime import driver

    driver.active.get_current_device()


def hide_torch() -> None:
    """For a process that only compiles. Before 3.9, Triton imports torch to find its Tensor, which takes 2 s."""
    sys.modules["torch"] = torch = ModuleType("torch")
    vars(torch)["Tensor"] = type("Tensor", (), {})


@dataclasses.dataclass
class AbsentGpu:
    """A driver with which `warmup` compiles for a GPU that is not there. Triton's own needs the real one.

    The capability doubles as the device's number, which keys Triton's caches.
    """

    capability: int

    def activate(self) -> None:
        from triton.runtime import driver

        driver.set_active(self)

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


def interpreted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A NumPy function as one of the interpreter's tensors, which has no libdevice and no way to add to it."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def apply(*args: Any) -> Any:
        like = next(arg for arg in args if isinstance(arg, tl.tensor))
        data = function(*(arg.handle.data if isinstance(arg, tl.tensor) else arg for arg in args))
        return tl.tensor(TensorHandle(data.astype(like.handle.data.dtype), like.handle.dtype), like.type)

    return apply
