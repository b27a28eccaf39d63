"""The convolutions against the same layer in eager torch, its torch.compile, and a twin of the same width."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tnlearn
from bench.measure import training_step

EXPRESSION = "x + x**2 + sin(x)"


def terms(x):
    return [x, x**2, x.sin()]


class Shape(NamedTuple):
    batches: tuple[int, int]  # on a CPU, on a GPU
    n_in: int
    n_out: int
    size: tuple[int, ...]
    kernel: int
    stride: int = 1
    groups: int = 1
    transposed: bool = False

    def make(self, layers, prefix, widen=1, **options):
        name = f"{prefix}Conv{'Transpose' * self.transposed}{len(self.size)}d"
        sizes = (widen * self.n_in, self.n_out, self.kernel, self.stride, (self.kernel - 1) // 2)
        return getattr(layers, name)(*sizes, groups=self.groups, **options)


SHAPES = {
    "digits": Shape((64, 64), 1, 16, (8, 8), 3),
    "few channels": Shape((32, 128), 3, 16, (128, 128), 3),
    "few channels, ten times": Shape((320, 1280), 3, 16, (128, 128), 3),
    "ResNet stem": Shape((8, 64), 3, 64, (224, 224), 7, 2),
    "ResNet early": Shape((8, 128), 64, 64, (56, 56), 3),
    "ResNet middle": Shape((16, 128), 128, 128, (28, 28), 3),
    "ResNet late": Shape((16, 128), 512, 512, (7, 7), 3),
    "1x1": Shape((16, 256), 64, 64, (56, 56), 1),
    "depthwise": Shape((16, 128), 96, 96, (56, 56), 3, groups=96),
    "depthwise 7x7": Shape((8, 64), 96, 96, (56, 56), 7, groups=96),
    "groups of 4": Shape((8, 64), 128, 128, (56, 56), 3, groups=32),
    "long signal": Shape((16, 64), 4, 16, (32768,), 9),
    "small volume": Shape((8, 32), 4, 8, (32, 32, 32), 3),
    "transposed": Shape((16, 128), 64, 32, (32, 32), 4, 2, transposed=True),
}
CPU, GPU, QUICK = pytest.mark.cpu, pytest.mark.gpu, pytest.mark.quick


def case(shape, dtype, *marks, channels_last=False, compiled=True):
    name = f"{shape}, {dtype}" + ", channels-last" * channels_last
    return pytest.param(
        name, SHAPES[shape], getattr(torch, dtype), channels_last, compiled, marks=marks, id=name
    )


# On a CPU only these race torch.compile, which takes seconds for each.
_COMPILED = ("digits", "ResNet early", "1x1", "depthwise", "long signal")
CASES = [
    case("few channels", "float32", CPU, QUICK, compiled=False),
    case("few channels, ten times", "float32", CPU, compiled=False),
    *(
        case(name, "float32", CPU, compiled=name in _COMPILED)
        for name in SHAPES
        if "few channels" not in name
    ),
    *(
        case(name, "float32", CPU, channels_last=True, compiled=False)
        for name in ("few channels", "ResNet early", "1x1", "depthwise")
    ),
    case("1x1", "bfloat16", GPU, QUICK),
    *(case(name, "bfloat16", GPU) for name in SHAPES if name != "1x1"),
    *(case(name, "bfloat16", GPU, channels_last=True) for name in ("ResNet early", "depthwise")),
    case("few channels", "float32", GPU),
    case("few channels", "float64", GPU, compiled=False),
]


def contenders(shape, dtype, channels_last, device, compiled=True):
    """Each way to run the layer, as a training step; and the least arithmetic and traffic of one."""
    factory = {"device": device, "dtype": dtype}
    layout = torch.channels_last if channels_last else torch.contiguous_format
    layer = shape.make(tnlearn, "TN", symbolic_expression=EXPRESSION, **factory)
    wide = shape.make(nn, "", widen=3, **factory)
    apart = nn.ModuleList(shape.make(nn, "", bias=k == 0, **factory) for k in range(3))
    with torch.no_grad():
        for conv, weight in zip([wide, *apart], [layer.weight, *layer.term_weights()]):
            conv.weight.copy_(weight)
        wide.bias.copy_(apart[0].bias.copy_(layer.bias))
    if channels_last:
        nn.ModuleList([layer, wide, apart]).to(memory_format=layout)

    def each(x):
        first, second, third = (conv(term) for conv, term in zip(apart, terms(x)))
        return first + second + third

    def joined(x):
        if shape.groups == 1:
            return wide(torch.cat(terms(x), 1))
        if channels_last:
            grouped = [term.movedim(1, -1).unflatten(-1, (shape.groups, -1)) for term in terms(x)]
            return wide(torch.cat(grouped, -1).flatten(-2).movedim(-1, 1))
        return wide(torch.cat([term.unflatten(1, (shape.groups, -1)) for term in terms(x)], 2).flatten(1, 2))

    def step(forward, module, x):
        return training_step(forward, [x], list(module.parameters()))

    x, x_wide = (
        torch.randn(shape.batches[device != "cpu"], widen * shape.n_in, *shape.size, **factory)
        .contiguous(memory_format=layout)
        .requires_grad_()
        for widen in (1, 3)
    )
    steps = {
        "tnlearn": step(layer, layer, x),
        "one for each term": step(each, apart, x),
        "cat": step(joined, wide, x),
    }
    if compiled:  # of the form that suits the layer
        form, module = (joined, wide) if shape.groups == 1 else (each, apart)
        steps["torch.compile"] = step(torch.compile(form, dynamic=False), module, x)
    steps["twin, 3x the channels"] = step(wide, wide, x_wide)
    y = layer(x)
    pixels = (x if shape.transposed else y)[:, 0].numel()
    return steps, {"flops": 6 * pixels * layer.weight.numel(), "traffic": 3 * x.nbytes + 2 * y.nbytes}


@pytest.mark.parametrize(("name", "shape", "dtype", "channels_last", "compiled"), CASES)
def test_conv(race, device, name, shape, dtype, channels_last, compiled):
    torch.compiler.reset()
    steps, work = contenders(shape, dtype, channels_last, device, compiled)
    # cuDNN uses TF32 by default.
    tolerance = 0.02 if dtype.itemsize == 2 else 1e-4 if device == "cpu" else 5e-3
    rounds = 3 if "ten times" in name or device != "cpu" else 5
    race(
        "Convolutions",
        name,
        steps,
        rounds,
        agree=["one for each term", "cat"],
        tolerance=tolerance,
        dtype=dtype,
        graphs=True,
        **work,
    )


def chebyshev(x, layer):
    members = [x, 2 * x * x - 1]
    while len(members) < 6:
        members.append(2 * x * members[-1] - members[-2])
    return members


BASES = {
    "chebyshev(x, 6)": chebyshev,
    "x + sin(a*x); a=1": lambda x, layer: [x, (layer.inner["a"][:, None, None] * x).sin()],
}


@CPU
@pytest.mark.parametrize("expression", BASES)
@pytest.mark.parametrize(("name", "kernel", "groups"), [("3x3", 3, 1), ("1x1", 1, 1), ("depthwise", 3, 32)])
def test_families_and_learned_parameters(race, expression, name, kernel, groups):
    layer = tnlearn.TNConv2d(32, 32, kernel, 1, kernel // 2, expression, groups)
    x = (torch.rand(16, 32, 32, 32) * 2 - 1).requires_grad_()

    def convolve(e, weight, bias=None):
        return F.conv2d(e, weight, bias, padding=kernel // 2, groups=groups)

    def eager(x):
        members = BASES[expression](x, layer)
        if groups == 1:
            return convolve(torch.cat(members, 1), layer.weight, layer.bias)
        first, *rest = layer.term_weights()
        return sum(map(convolve, members[1:], rest), convolve(members[0], first, layer.bias))

    forms = {"tnlearn": layer, "eager": eager}
    steps = {key: training_step(form, [x], list(layer.parameters())) for key, form in forms.items()}
    race("Convolutions with other bases, 16x32x32x32", f"{name}, {expression}", steps, 5, agree=["eager"])
