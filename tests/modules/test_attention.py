"""TNMultiheadAttention against nn.MultiheadAttention, and against attention written out head by head."""

import math

import pytest
import torch
from torch import nn

from tests.modules import eager
from tests.support import DEVICE, assert_near, value_and_grads
from tnlearn import InputError, TNMultiheadAttention
from tnlearn.modules.attention import PlainAttention

BATCH, HEADS, L, S = 3, 2, 4, 5
OPTIONS = [
    {},
    {"batch_first": True, "bias": False},
    {"kdim": 3, "vdim": 6},
    {"add_bias_kv": True, "add_zero_attn": True, "batch_first": True},
]


def sequence(layer, length, width, batched=True):
    shape = (BATCH, length) if layer.batch_first else (length, BATCH)
    return torch.randn(*(shape if batched else (length,)), width, device=DEVICE)


def masks_of(kind, batched=True):
    def hidden(*shape):  # the first key stays visible
        return (torch.rand(shape, device=DEVICE) < 0.4).index_fill(-1, torch.tensor(0, device=DEVICE), False)

    batch = BATCH if batched else 1
    padding = hidden(BATCH, S) if batched else hidden(S)
    causal = torch.ones(L, S, dtype=torch.bool, device=DEVICE).triu(1)
    return {
        "none": {},
        "padding": {"key_padding_mask": padding},
        "both": {"key_padding_mask": padding, "attn_mask": hidden(L, S)},
        "each head": {"attn_mask": hidden(batch * HEADS, L, S)},
        "float": {"attn_mask": torch.randn(L, S, device=DEVICE), "key_padding_mask": padding * -2.0},
        "causal": {"attn_mask": causal, "is_causal": True, "key_padding_mask": padding},
    }[kind]


@pytest.mark.parametrize("kind", ["none", "padding", "both", "each head", "float", "causal"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("attention", [TNMultiheadAttention, PlainAttention])
def test_plain_x_is_the_twin(attention, options, kind):
    twin = eager.randomised(nn.MultiheadAttention(8, HEADS, device=DEVICE, **options))
    layer = attention(8, HEADS, device=DEVICE, **options)
    layer.load_state_dict(twin.state_dict())
    assert list(layer.state_dict()) == list(twin.state_dict())
    for batched in (True, False):
        inputs = [sequence(layer, *size, batched) for size in ((L, 8), (S, layer.kdim), (S, layer.vdim))]
        masks = masks_of(kind, batched)
        for call in ({"need_weights": False}, {}, {"average_attn_weights": False}):
            results = []
            for module in (layer, twin):
                output, weights = module(*inputs, **masks, **call)
                grads = torch.autograd.grad(output.sin().sum(), list(module.parameters()))
                results.append([output, weights, torch.cat([grad.flatten() for grad in grads])])
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def reference(layer, query, key, value, visible):
    """One sequence at a time and one head at a time, batch first. It gives the output and the maps."""
    weights = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight)
    weights = weights if layer.in_proj_weight is None else layer.in_proj_weight.chunk(3)
    projected = [
        eager.linear(*args) for args in zip((query, key, value), weights, layer.in_proj_bias.chunk(3))
    ]
    outputs, maps = [], []
    for q, k, v in zip(*projected):
        heads = list(zip(*(x.chunk(HEADS, 1) for x in (q, k, v))))
        powers = [(q @ k.T / math.sqrt(q.shape[1])).exp() * visible for q, k, _ in heads]
        maps.append(torch.stack([p / p.sum(1, keepdim=True) for p in powers]))
        outputs.append(
            eager.apply(layer.out_proj, torch.cat([m @ v for m, (*_, v) in zip(maps[-1], heads)], 1))
        )
    return torch.stack(outputs), torch.stack(maps)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("expression", ["x", eager.EXPRESSION])
@pytest.mark.parametrize("sources", ["aaa", "abb", "aac", "abd", "widths"])
def test_self_cross_and_causal_attention_follow_the_formula(sources, expression, causal):
    widths = {"kdim": 3, "vdim": 6} if sources == "widths" else {}
    layer = TNMultiheadAttention(
        8, HEADS, batch_first=True, symbolic_expression=expression, device=DEVICE, **widths
    )
    exact = eager.in_float64(eager.randomised(layer))
    sizes = {"a": (L, 8), "b": (S, layer.kdim), "c": (L, 8), "d": (S, layer.vdim)}
    names = "abd" if widths else sources
    inputs = [sequence(layer, *size) / 2 for size in sizes.values()]
    visible = torch.ones(L, sizes[names[1]][0])
    visible = visible.tril() if causal else visible

    def pick(tensors):
        return [tensors["abcd".index(name)] for name in names]

    doubles = [x.cpu().double() for x in inputs]
    want = value_and_grads(lambda *xs: reference(exact, *pick(xs), visible)[0], doubles)
    for need_weights in (True, False):
        call = {"need_weights": need_weights, "is_causal": causal}
        got = value_and_grads(lambda *xs, call=call: layer(*pick(xs), **call)[0], inputs)
        for ours, theirs in zip(got, want):
            assert_near(ours, theirs, 2e-5)
    maps = reference(exact, *pick(doubles), visible)[1]
    query, key, _ = pick(inputs)
    assert_near(layer.attention_maps(query, key, is_causal=causal), maps, 1e-5)
    assert_near(
        layer.attention_maps(query[0], None if key is query else key[0], is_causal=causal), maps[0], 1e-5
    )
    assert_near(layer(*pick(inputs), is_causal=causal, average_attn_weights=False)[1], maps, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)  # a GPU has a kernel for each
@pytest.mark.parametrize("need_weights", [True, False])
def test_a_query_that_sees_no_key_attends_to_nothing(need_weights, dtype):
    layer = TNMultiheadAttention(64, HEADS, symbolic_expression=eager.EXPRESSION, device=DEVICE, dtype=dtype)
    x = sequence(eager.randomised(layer), 16, 64).to(dtype).requires_grad_()
    padding = torch.tensor([False, True, False], device=DEVICE)[:, None].expand(BATCH, 16)
    output, _ = layer(x, x, x, padding, need_weights)
    assert_near(output[:, 1], eager.apply(layer.out_proj, x.new_zeros(16, 64)))
    assert torch.autograd.grad(output.sum(), x)[0].isfinite().all()


def test_dropout_acts_on_the_weights_in_training_but_never_on_the_maps():
    layer = TNMultiheadAttention(8, HEADS, dropout=0.5, symbolic_expression=eager.EXPRESSION, device=DEVICE)
    x = sequence(layer, L, 8)
    maps, weights = layer.attention_maps(x), layer(x, x, x, average_attn_weights=False)[1]
    assert 0.3 < (weights == 0).float().mean() < 0.7
    assert_near(weights, 2 * maps * (weights != 0))
    for causal in (False, True):
        first, second = (layer.train()(x, x, x, need_weights=False, is_causal=causal)[0] for _ in range(2))
        assert not torch.equal(first, second)
        assert_near(
            layer.eval()(x, x, x, need_weights=False, is_causal=causal)[0],
            layer(x, x, x, is_causal=causal)[0],
        )


def test_it_stands_in_torchs_encoder_layer_in_every_mode():
    block = nn.TransformerEncoderLayer(8, HEADS, 12, 0.0, batch_first=True, device=DEVICE)
    block.self_attn = TNMultiheadAttention(
        8, HEADS, batch_first=True, symbolic_expression="sin(x)", device=DEVICE
    )
    x = torch.randn(BATCH, L, 8, device=DEVICE)
    want = block(x)
    with torch.no_grad():
        assert_near(block.eval()(x), want)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="multiple of num_heads"):
        TNMultiheadAttention(8, 3)
    with pytest.raises(ValueError, match="dropout"):
        TNMultiheadAttention(8, 2, 1.5)
    layer, q, k = TNMultiheadAttention(8, 2), torch.randn(L, BATCH, 8), torch.randn(S, BATCH, 8)
    for arguments, keywords, cause in [
        ((q, k[..., :7], k), {}, "the key must have 8 features"),
        ((q, k[:, 0], k[:, 0]), {}, "axes like the others"),
        ((q, k[:, :1], k[:, :1]), {}, "one batch size"),
        ((q, k, k[1:]), {}, "one length"),
        ((q, k, k), {"attn_mask": torch.zeros(S, L)}, r"attn_mask must be \(4, 5\)"),
        ((q, k, k), {"key_padding_mask": torch.zeros(S, BATCH)}, r"key_padding_mask must be \(3, 5\)"),
        ((q, k, k), {"key_padding_mask": torch.ones(BATCH, S, dtype=torch.long)}, "True hides a key"),
    ]:
        with pytest.raises(InputError, match=cause):
            layer(*arguments, **keywords)


class TestContract(eager.ArchitectureContract):
    def make(self, expression, **factory):
        return TNMultiheadAttention(8, HEADS, batch_first=True, symbolic_expression=expression, **factory)

    def twin(self):
        return nn.MultiheadAttention(8, HEADS, batch_first=True)

    def shape(self, batch):
        return (batch, L, 8)

    def output(self, layer, x):
        return layer(x, x, x, is_causal=True, attn_mask=x.new_ones((L, L), dtype=torch.bool).triu(1))[0]
