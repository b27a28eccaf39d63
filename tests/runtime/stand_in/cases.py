"""Every family of kernels, through its public layer, down to the driver. test_launcher.py runs this as a script."""

import gc
import os
import sys
import threading
import warnings
from collections import Counter
from unittest import mock

import driver
import torch
import triton
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

driver.install(*sys.argv[1:3])

import tnlearn as tn  # noqa: E402
from tnlearn.runtime import ahead, gpus  # noqa: E402
from tnlearn.runtime.launcher import Launcher  # noqa: E402

E = {"symbolic_expression": "x + x**2"}
HALF = {**E, "dtype": torch.float16}


def x(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype, requires_grad=True)


def learning(expression, width):
    neuron = tn.compile(expression)
    inner = {name: x(*start.shape) for name, start in neuron.starting_values(width).items()}
    return lambda input: neuron.linear(input, x(width, neuron.blocks * width), x(width), inner)


# fmt: off
CASES = [  # the route, a kernel that must run, and a layer with its inputs. A new kernel adds a line.
    ("fused", "linear_grad_weight", lambda: (tn.TNLinear(16, 16, **HALF), x(5, 16))),
    ("fused", "linear_grad_input", lambda: (tn.TNLinear(4, 3, bias=False, **E).double(), x(5, 4).double())),
    ("expand", "expand_backward", lambda: (tn.TNLinear(16, 16, **HALF), x(5, 16))),
    ("fused", "products_forward", lambda: (tn.TNLinear(16, 16, "<a, x>*<b, x>").half(), x(5, 16))),
    ("fused", "linear_grad_input", lambda: (learning("fourier(a*x, 3, learn=True); a=1", 16), x(5, 16))),
    ("expand", "expand_backward", lambda: (learning("bspline(x + b); b=0", 16), x(5, 16))),
    ("fused", "network_forward", lambda: (tn.TNMLP((16, 16, 16), **HALF), x(5, 16))),
    ("fused", "sum_all_parts", lambda: (tn.TNMLP((16, 16, 16), **HALF), x(5, 16))),
    ("expand", "expand_backward", lambda: (tn.TNMLP((16, 16, 16), **HALF), x(5, 16))),
    ("fused", "conv_grad_weight", lambda: (tn.TNConv1d(16, 16, 2, **HALF), x(2, 16, 9))),
    ("fused", "depthwise_grad_weight", lambda: (tn.TNConv1d(4, 4, 2, groups=4, **HALF), x(2, 4, 9))),
    ("expand", "conv_expand", lambda: (tn.TNConv1d(1, 1, 2, **E), x(1, 1, 1 << 21).float())),
    ("fused", "recurrent_backward", lambda: (tn.TNGRU(16, 16, **HALF), pack_sequence([x(3, 16), x(2, 16)]))),
    ("fused", "recurrent_forward", lambda: (tn.TNRNN(16, 512, **HALF), x(3, 32, 16))),
    ("fused", "gather_ends", lambda: (tn.TNMessagePassing(16, 16, 16, **HALF), x(5, 16), torch.arange(4).view(2, 2))),
]
# fmt: on

GRADIENTS = [
    torch.ones_like,
    lambda y: torch._efficientzerotensor(y.shape, dtype=y.dtype),
    lambda y: AsyncCollectiveTensor(torch.ones_like(y)),
]


compiles = []  # each kernel's name, and whether it was compiled in a thread of its own


def on_compile(fn, **details):
    compiles.append((fn.name.split(".")[-1], threading.current_thread() is not threading.main_thread()))


def check_without_a_compiler():
    with mock.patch.dict(os.environ, PATH=""), warnings.catch_warnings(record=True) as said:
        os.environ.pop("CC", None)
        warnings.simplefilter("always")
        obstacles = [gpus.triton_obstacle(torch.device("cuda", index)) for index in (0, 1)]
    assert all("C compiler" in obstacle for obstacle in obstacles), obstacles
    messages = [str(warning.message) for warning in said]  # a CUDA build of torch has one of its own
    assert sum("torch route" in message for message in messages) == 1, messages
    gpus._build_obstacle.cache_clear()
    assert gpus.triton_obstacle(torch.device("cuda", 2)) == ""


def checked_call(self, *tensors, call=Launcher.__call__):
    """Launch three times: as the layer would, by Triton's own way, and from the launcher's memory alone."""
    if ahead.this_thread.deferred is not None:
        return call(self, *tensors)
    start = len(driver.launches)
    call(self, *tensors)
    self.kernels.launch(self.kernel, self.grid, *tensors, *self.numbers, **self.options)
    with mock.patch.object(JITFunction, "run", side_effect=AssertionError("the launch was not remembered")):
        call(self, *tensors)
    first, own, remembered = driver.launches[start:]
    assert first == own == remembered, (first, own, remembered)
    assert own.pointers == [tensor.data_ptr() for tensor in tensors if tensor is not None], own


def check_case(route, kernel, make):
    driver.launches.clear()
    compiles.clear()
    layer, *inputs = make()
    with tn.backend(route):
        y = tree_leaves(layer(*inputs))[0]
        for gradient in GRADIENTS:
            y.backward(gradient(y), retain_graph=True)
    # The kernel of the edges is its operation's only one. Every other was compiled ahead, and was then needed.
    assert all(is_ahead or name == "gather_ends" for name, is_ahead in compiles), compiles
    ran = {launch.code: launch.kernel for launch in driver.launches}
    assert not Counter(name for name, _ in compiles) - Counter(ran.values()), (compiles, ran)
    assert kernel in {launch.kernel for launch in driver.launches}, (kernel, driver.launches)
    for launch in driver.launches:
        assert launch.pointers and all(launch.pointers) and launch.stream == driver.STREAM, launch
    return driver.launches[:]


def check_that_a_new_row_count_takes_the_quick_launch(route, kernel, make):
    """`check_case` has compiled this layer, for one row more. The launches must still be Triton's own."""
    layer, x, *rest = make()
    if isinstance(x, PackedSequence):
        x = pack_sequence([x.data[:2], x.data[2:4]])
    else:  # one step less for a recurrent layer, whose batch decides its tile; one image more if there is only one
        x = torch.cat([x, x]) if len(x) == 1 else x[:-1]

    def step():
        with tn.backend(route):
            y = tree_leaves(layer(x, *rest))[0]
        y.backward(torch.ones_like(y), retain_graph=True)

    with mock.patch.object(JITFunction, "run", side_effect=AssertionError(f"{kernel}: a slow launch")):
        step()
    with mock.patch.object(Launcher, "__call__", checked_call):
        step()


def check_that_a_kernel_outlives_its_place_in_tritons_cache():
    """Two threads may compile one kernel, and the later then takes the place of the earlier."""
    layer = tn.TNLinear(16, 16, **HALF)
    with tn.backend("fused"):
        layer(x(5, 16))
        for function in gc.get_objects():
            if type(function) is JITFunction:
                function.device_caches.clear()
        gc.collect()
        driver.launches.clear()
        layer(x(5, 16))
    assert len(driver.launches) == 1


warnings.filterwarnings("error", module="triton")
check_without_a_compiler()
# CPU tensors now pass for an H100's. The kernels ask Triton itself whether it interprets.
gpus.interpreting, gpus._INTERPRETED = lambda: True, gpus.GPUS["sm_90"]
triton.knobs.runtime.jit_post_compile_hook = on_compile
with mock.patch.object(Launcher, "__call__", checked_call):
    launches = [launch for case in CASES for launch in check_case(*case)]
assert any(launch.together for launch in launches)
for case in CASES:
    check_that_a_new_row_count_takes_the_quick_launch(*case)
check_that_a_kernel_outlives_its_place_in_tritons_cache()
print("launched:", *sorted({launch.kernel for launch in launches}))
