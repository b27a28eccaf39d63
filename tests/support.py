"""What the tests of every kernel and layer share."""

import contextlib
import itertools
import math

import torch

from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.launcher import Launcher

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUTES = ("fused", "expand", "torch")
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_GUARD = 4096
_NEEDS = [needs for needs in itertools.product([False, True], repeat=3) if any(needs)]


def assert_near(actual, expected, tolerance=None):
    """The error's norm is within `tolerance` (by default, that of actual's dtype) of the expected norm."""
    assert actual.shape == expected.shape
    tolerance = tolerance or TOLERANCE[actual.dtype]
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error, size = (actual - expected).norm().item(), expected.norm().item()
    assert error <= tolerance * size, f"relative error {error / (size or math.nan):.2g} is over {tolerance}"


def value_and_grads(function, inputs, grad=None):
    """The output of `function` and the gradient of each input, for a seeded output gradient."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    if grad is None:  # multiples of 1/8 are the same in every dtype
        grad = torch.randint(-16, 17, output.shape, generator=torch.Generator().manual_seed(1)) / 8
    return [output, *torch.autograd.grad(output, inputs, grad.to(output), materialize_grads=True)]


def assert_same_function(function, reference, inputs, tolerance=None):
    """`function` has the output and gradients that `reference` has in float64 on the CPU."""
    expected = value_and_grads(reference, [tensor.cpu().double() for tensor in inputs])
    for got, want in zip(value_and_grads(function, inputs), expected, strict=True):
        assert_near(got, want, tolerance)


def check_each_set_of_gradients(ours, expected, tensors):
    """`ours` has the output and gradients of `expected`, whichever of the three tensors need one."""
    exact = [tensor.double().detach().requires_grad_() for tensor in tensors]
    y = expected(*exact)
    dy = torch.randn_like(y).to(tensors[0].dtype)
    grads = torch.autograd.grad(y, exact, dy.double())
    for needs in _NEEDS:
        inputs = [tensor.detach().requires_grad_(need) for tensor, need in zip(tensors, needs)]
        got = ours(*inputs)
        assert_near(got, y)
        got.backward(dy)
        for tensor, grad in itertools.compress(zip(inputs, grads), needs):
            assert_near(tensor.grad, grad)


@contextlib.contextmanager
def guarded_launches():
    """Run each kernel on copies of its buffers that have NaN on both sides, and list the kernels that ran.

    A stray read spoils the result, and a stray write fails here. New tensors start as NaN, so an output
    that was not written shows too.
    """
    launch, call, launched = Kernels.launch, Launcher.__call__, []

    def guarded(self, kernel, grid, *args, **options):
        launched.append(kernel)
        buffers = {}
        for tensor in args:
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel():
                whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(
                    tensor.untyped_storage()
                )
                padded = torch.nn.functional.pad(whole, (_GUARD, _GUARD), value=math.nan)
                buffers.setdefault(whole.data_ptr(), (whole, padded))

        def moved(arg):
            if not isinstance(arg, torch.Tensor) or arg.untyped_storage().data_ptr() not in buffers:
                return arg
            padded = buffers[arg.untyped_storage().data_ptr()][1]
            return padded.as_strided(arg.shape, arg.stride(), arg.storage_offset() + _GUARD)

        launch(self, kernel, grid, *map(moved, args), **options)
        for whole, padded in buffers.values():
            assert padded[:_GUARD].isnan().all() and padded[-_GUARD:].isnan().all(), f"{kernel} wrote outside"
            whole.copy_(padded[_GUARD:-_GUARD])

    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)  # this fills torch.empty with NaN
    Kernels.launch = guarded
    Launcher.__call__ = lambda self, *tensors: self._compiled.clear() or call(self, *tensors)
    try:
        yield launched
    finally:
        Kernels.launch, Launcher.__call__ = launch, call
        torch.use_deterministic_algorithms(before)


@contextlib.contextmanager
def kept_for_backward():
    """List the tensors that autograd saves."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda t: t):
        yield kept
