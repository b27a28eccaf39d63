"""The transformer layer, attention and gMLP against the same layers with eager terms, and against their twins."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench.measure import training_step
from tests.support import kept_for_backward
from tnlearn import TNGMLP, TNLinear, TNMultiheadAttention, TNTransformerEncoderLayer

EXPRESSION = "x + x**2 + sin(x)"
CPU, GPU, QUICK = pytest.mark.cpu, pytest.mark.gpu, pytest.mark.quick


def eager_linear(x, weight, bias):
    return F.linear(torch.cat([x, x**2, x.sin()], -1), weight, bias)


class EagerLinear(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x):
        return eager_linear(x, self.weight, self.bias)


def case(batch, length, width, dtype, *marks):
    name = f"{batch}x{length}x{width} {dtype}"
    return pytest.param(name, (batch, length, width), getattr(torch, dtype), marks=marks, id=name)


CASES = [
    case(8, 32, 64, "float32", CPU),
    case(32, 64, 64, "float32", CPU, QUICK),
    case(320, 64, 64, "float32", CPU),
    case(8, 100, 256, "float32", CPU),
    case(64, 128, 64, "bfloat16", GPU),
    case(64, 512, 512, "bfloat16", GPU, QUICK),
    case(640, 512, 512, "bfloat16", GPU),
    case(32, 200, 256, "float32", GPU),
]


def steps(x, modules):
    return {name: training_step(module, [x], list(module.parameters())) for name, module in modules.items()}


def options(shape, dtype):
    # A CUDA graph holds on to its memory, and the largest case's host time is negligible.
    return {"tolerance": 0.05 if dtype.itemsize == 2 else 1e-4, "graphs": shape[0] < 640}


def encoder_layers(shape, dtype, device):
    factory, width = {"device": device, "dtype": dtype}, shape[-1]
    sizes = (width, max(2, width // 64), 4 * width, 0.0, "gelu")
    layer = TNTransformerEncoderLayer(*sizes, batch_first=True, symbolic_expression=EXPRESSION, **factory)
    eager = copy.deepcopy(layer)
    eager.linear1, eager.linear2 = EagerLinear(eager.linear1), EagerLinear(eager.linear2)
    alike = copy.deepcopy(eager)
    eager.self_attn.__class__ = nn.MultiheadAttention
    plain = nn.TransformerEncoderLayer(*sizes, batch_first=True, **factory)
    x = torch.randn(shape, **factory, requires_grad=True)
    return x, {
        "tnlearn": layer,
        "eager feed-forward": eager,
        "the same, with our attention": alike,
        "torch's plain layer": plain,
    }


@pytest.mark.parametrize(("name", "shape", "dtype"), CASES)
def test_memory_kept(record, device, name, shape, dtype):
    x, modules = encoder_layers(shape, dtype, device)

    def megabytes(module):
        with kept_for_backward() as kept:
            module(x)
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in kept}
        kept.clear()
        return sum(storages.values()) / 1e6

    table = "Transformer encoder layer: MB kept for the backward pass"
    record(table, lambda: {name: {key: megabytes(module) for key, module in modules.items()}})


@pytest.mark.parametrize(("name", "shape", "dtype"), CASES)
def test_encoder_layer(race, device, name, shape, dtype):
    contenders = steps(*encoder_layers(shape, dtype, device))
    race(
        "Transformer encoder layer",
        name,
        contenders,
        9,
        agree=["eager feed-forward", "the same, with our attention"],
        **options(shape, dtype),
    )


@pytest.mark.parametrize("train", [True, False], ids=["training", "inference"])
def test_plain_x(race, device, train):
    sizes = {"d_model": 128, "nhead": 4, "dim_feedforward": 512, "dropout": 0.0, "batch_first": True}
    layer, twin = (
        kind(**sizes, device=device) for kind in (TNTransformerEncoderLayer, nn.TransformerEncoderLayer)
    )
    twin.load_state_dict(layer.state_dict())
    x, modules = (
        torch.randn(8, 64, 128, device=device),
        {"tnlearn": layer.train(train), "twin": twin.train(train)},
    )
    inference = {name: torch.no_grad()(lambda module=module: [module(x)]) for name, module in modules.items()}
    contenders = steps(x.requires_grad_(), modules) if train else inference
    race(
        "Transformer encoder layer with x alone",
        "training" if train else "inference",
        contenders,
        21,
        agree=["twin"],
    )


@pytest.mark.parametrize(("name", "shape", "dtype"), CASES)
def test_causal_self_attention(race, device, name, shape, dtype):
    factory, width = {"device": device, "dtype": dtype}, shape[-1]
    heads = max(2, width // 64)
    layer = TNMultiheadAttention(width, heads, batch_first=True, symbolic_expression=EXPRESSION, **factory)
    plain = nn.MultiheadAttention(width, heads, batch_first=True, **factory)
    mask = nn.Transformer.generate_square_subsequent_mask(shape[1], **factory)

    def eager(x):
        projected = eager_linear(x, layer.in_proj_weight, layer.in_proj_bias).unflatten(-1, (3, heads, -1))
        context = F.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4), is_causal=True)
        return eager_linear(context.transpose(1, 2).flatten(2), layer.out_proj.weight, layer.out_proj.bias)

    def attend(module):
        return lambda x: module(x, x, x, need_weights=False, attn_mask=mask, is_causal=True)[0]

    x = torch.randn(shape, **factory, requires_grad=True)
    forwards = {
        "tnlearn": (attend(layer), layer),
        "eager": (eager, layer),
        "torch's plain layer": (attend(plain), plain),
    }
    contenders = {
        key: training_step(f, [x], list(module.parameters())) for key, (f, module) in forwards.items()
    }
    race("Causal self-attention", name, contenders, 9, agree=["eager"], **options(shape, dtype))


@CPU
@pytest.mark.parametrize(("batch", "length", "width"), [(32, 24, 16), (256, 50, 32), (16, 100, 128)])
def test_gmlp(race, batch, length, width):
    model = TNGMLP(3, length, 4, width, n_layers=2, dropout=0.0, symbolic_expression=EXPRESSION)
    eager = copy.deepcopy(model)
    for name, layer in list(eager.named_modules()):
        if isinstance(layer, TNLinear):
            eager.set_submodule(name, EagerLinear(layer))
    contenders = steps(torch.randn(batch, 3, length, requires_grad=True), {"tnlearn": model, "eager": eager})
    race("gMLP", f"{batch}x{length}x{width} float32", contenders, agree=["eager"], tolerance=1e-3)
