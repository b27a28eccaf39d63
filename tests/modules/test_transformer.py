"""The transformers: torch's with x, the written-out blocks with other terms, and alike in every mode."""

import contextlib
import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tnlearn
from tests.modules import eager
from tests.support import DEVICE, ROUTES, assert_near, guarded_launches, kept_for_backward
from tnlearn import (
    TNTransformer,
    TNTransformerDecoder,
    TNTransformerDecoderLayer,
    TNTransformerEncoder,
    TNTransformerEncoderLayer,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:enable_nested_tensor is True", "ignore:The PyTorch API of nested"
)

SIZES = {"d_model": 8, "nhead": 2, "dim_feedforward": 12, "dropout": 0.0}
MODES = ("train", "eval", "no_grad", "inference_mode", "frozen")
OPTIONS = [
    {},
    {"batch_first": True},
    {"batch_first": True, "norm_first": True, "activation": "gelu", "layer_norm_eps": 0.1},
    {"batch_first": True, "bias": False, "activation": torch.tanh},
]
MASKS = ("none", "padding", "causal", "all")


@contextlib.contextmanager
def in_mode(mode, *modules):
    for module in modules:
        module.train(mode == "train").requires_grad_(mode != "frozen")
    with {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}.get(
        mode, contextlib.nullcontext
    )():
        yield


def padding(length):
    return torch.arange(length, device=DEVICE) >= torch.tensor([length, 2, 3], device=DEVICE)[:, None]


def hidden_future(length):
    return torch.ones(length, length, dtype=torch.bool, device=DEVICE).triu(1)


def call_of(masks, batch_first):
    """A source of 5 steps, a target of 4, and the keywords of a transformer's call."""
    src, tgt = (torch.randn((3, n, 8) if batch_first else (n, 3, 8), device=DEVICE) for n in (5, 4))
    keywords = {}
    if masks in ("padding", "all"):
        keywords |= {"src_key_padding_mask": padding(5), "memory_key_padding_mask": padding(5)}
        keywords |= {"tgt_key_padding_mask": padding(4)}
    if masks in ("causal", "all"):
        keywords |= {"src_mask": hidden_future(5), "tgt_mask": hidden_future(4), "tgt_is_causal": True}
    if masks == "all":
        keywords |= {"src_is_causal": True, "memory_mask": hidden_future(5)[1:]}
    return src, tgt, keywords


def gradients(output, tensors):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(output.sin().sum(), list(tensors))])


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("options", OPTIONS, ids=["default", "batch_first", "norm_first", "no bias"])
def test_plain_x_is_the_twin_in_every_mode(options, masks):
    sizes = {**SIZES, **options, "num_encoder_layers": 2, "num_decoder_layers": 2, "device": DEVICE}
    twin, model = eager.randomised(nn.Transformer(**sizes)), TNTransformer(**sizes)
    model.load_state_dict(twin.state_dict())
    assert list(model.state_dict()) == list(twin.state_dict())
    src, tgt, keywords = call_of(masks, twin.batch_first)
    padded = {"src_key_padding_mask": keywords.get("src_key_padding_mask")}
    for mode in MODES:
        with in_mode(mode, model, twin):
            got, want = model(src, tgt, **keywords), twin(src, tgt, **keywords)
            assert_near(got, want)
            assert_near(model.encoder(src, **padded), twin.encoder(src, **padded))  # the padded positions too
        if got.requires_grad:
            assert_near(gradients(got, model.parameters()), gradients(want, twin.parameters()), 1e-5)


def written_out(layer, x, attentions):
    """A layer as residual blocks: one for each of `attentions`, and the feed-forward."""

    def feed_forward(x):
        return eager.apply(layer.linear2, layer.activation(eager.apply(layer.linear1, x)))

    for i, block in enumerate([*attentions, feed_forward]):
        norm = getattr(layer, f"norm{i + 1}")
        x = x + block(norm(x)) if layer.norm_first else norm(x + block(x))
    return x


def attending(attention, keywords, name, memory=None):
    masks = [keywords.get(f"{name}_{kind}") for kind in ("key_padding_mask", "mask")]
    padding, mask = (None if mask is None else mask.cpu() for mask in masks)

    def block(x):
        other = x if memory is None else memory
        return nn.MultiheadAttention.forward(attention, x, other, other, padding, attn_mask=mask)[0]

    return block


def reference_encoder(encoder, x, keywords):
    for layer in encoder.layers:
        x = written_out(layer, x, [attending(layer.self_attn, keywords, "src")])
    return encoder.norm(x) if encoder.norm else x


def reference(model, src, tgt, keywords):
    memory = reference_encoder(model.encoder, src, keywords)
    for layer in model.decoder.layers:
        own, cross = (
            attending(layer.self_attn, keywords, "tgt"),
            attending(layer.multihead_attn, keywords, "memory", memory),
        )
        tgt = written_out(layer, tgt, [own, cross])
    return model.decoder.norm(tgt)


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("options", OPTIONS, ids=["default", "batch_first", "norm_first", "no bias"])
def test_other_terms_follow_the_formula_in_every_mode(options, masks):
    depths = {"num_encoder_layers": 2, "num_decoder_layers": 2}
    model = TNTransformer(**SIZES, **options, **depths, symbolic_expression=eager.EXPRESSION, device=DEVICE)
    exact = eager.in_float64(eager.randomised(model))
    src, tgt, keywords = call_of(masks, model.batch_first)
    want = reference(exact, src.cpu().double(), tgt.cpu().double(), keywords)
    want_gradients = gradients(want, exact.parameters())
    for mode in MODES:
        with in_mode(mode, model):
            got = model(src, tgt, **keywords)
        assert_near(got, want, 2e-5)
        if got.requires_grad:
            assert_near(gradients(got, model.parameters()), want_gradients, 1e-4)


def encoder_layer(expression, **options):
    return TNTransformerEncoderLayer(
        **SIZES, batch_first=True, symbolic_expression=expression, device=DEVICE, **options
    )


# With one term the weights have the shapes of plain ones, so torch's kernel would run on them without a word.
@pytest.mark.parametrize("expression", [eager.EXPRESSION, "sin(x)"])
@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("stack", [TNTransformerEncoder, nn.TransformerEncoder])
def test_inference_does_not_skip_the_expression(stack, nested, expression):
    encoder = stack(encoder_layer(expression), 2, nn.LayerNorm(8, device=DEVICE), enable_nested_tensor=nested)
    x = torch.randn(3, 5, 8, device=DEVICE)
    for keywords in ({}, {"src_key_padding_mask": padding(5)}, {"mask": hidden_future(5), "is_causal": True}):
        with in_mode("train", encoder):
            want = encoder(x, **keywords)
        for mode in MODES[1:]:
            with in_mode(mode, encoder):
                assert_near(encoder(x, **keywords), want, 1e-5)


def test_a_layer_in_a_stack_of_plain_ones_takes_their_nested_tensor():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(**SIZES, batch_first=True, device=DEVICE), 3)
    encoder.layers[1] = encoder_layer(eager.EXPRESSION)
    x, mask = torch.randn(3, 5, 8, device=DEVICE), padding(5)
    want = reference_encoder(eager.in_float64(encoder), x.cpu().double(), {"src_key_padding_mask": mask})
    with in_mode("no_grad", encoder):
        assert_near(encoder(x, src_key_padding_mask=mask), want.masked_fill(mask.cpu()[..., None], 0), 1e-5)


@pytest.mark.parametrize(("route", "launches"), [("auto", False), ("fused", True), ("expand", True)])
def test_plain_x_keeps_the_inference_kernel_unless_a_route_is_forced(route, launches, monkeypatch):
    calls, kernel = [], torch._transformer_encoder_layer_fwd
    monkeypatch.setattr(
        torch, "_transformer_encoder_layer_fwd", lambda *args: calls.append(1) or kernel(*args)
    )
    layer = encoder_layer("x")
    with in_mode("no_grad", layer), tnlearn.backend(route), guarded_launches() as launched:
        layer(torch.randn(3, 5, 8, device=DEVICE))
    assert (bool(launched), bool(calls)) == (launches, not launches)


def test_custom_stacks_are_used_as_they_are():
    encoder = TNTransformerEncoder(encoder_layer(eager.EXPRESSION, norm_first=True), 1)
    decoder = nn.TransformerDecoder(
        TNTransformerDecoderLayer(
            **SIZES, batch_first=True, symbolic_expression=eager.EXPRESSION, device=DEVICE
        ),
        2,
        nn.LayerNorm(8, device=DEVICE),
    )
    model = TNTransformer(8, 2, custom_encoder=encoder, custom_decoder=decoder, batch_first=True)
    assert model.encoder is encoder and model.decoder is decoder
    src, tgt, keywords = call_of("all", batch_first=True)
    want = reference(eager.in_float64(model), src.cpu().double(), tgt.cpu().double(), keywords)
    with in_mode("no_grad", model):
        assert_near(model(src, tgt, **keywords), want, 2e-5)


def test_an_activation_that_is_a_module_survives_copies():
    layer = TNTransformerDecoderLayer(**SIZES, activation=nn.Tanh(), symbolic_expression=eager.EXPRESSION)
    x = torch.randn(4, 8)
    for other in (TNTransformerDecoder(layer, 1), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x, x), layer(x, x))


def test_a_stack_holds_copies_and_the_whole_model_starts_each_anew():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        stack = TNTransformerEncoder(encoder_layer(eager.EXPRESSION), 2).layers
        model = TNTransformer(8, 2, 2, 1, 12, symbolic_expression=eager.EXPRESSION, dtype=torch.float64)
    assert torch.equal(stack[0].linear1.weight, stack[1].linear1.weight)
    assert stack[0].linear1.weight is not stack[1].linear1.weight
    assert not torch.equal(*(layer.linear1.weight for layer in model.encoder.layers))
    assert eager.count_task_based(model) == 6 and {p.dtype for p in model.parameters()} == {torch.float64}


def test_dropout_acts_in_training_only():
    layer = TNTransformerEncoderLayer(8, 2, 12, 0.5, symbolic_expression=eager.EXPRESSION)
    x = torch.randn(5, 3, 8)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


def test_a_training_step_keeps_no_expansion():
    layer = TNTransformerEncoderLayer(96, 2, 384, 0.0, symbolic_expression=eager.EXPRESSION, device=DEVICE)
    with kept_for_backward() as kept:
        layer(torch.randn(32, 32, 96, device=DEVICE))
    wide = {tensor.data_ptr(): tensor.numel() for tensor in kept if tensor.numel() >= 32 * 32 * 384}
    assert list(wide.values()) == [32 * 32 * 384]


@pytest.mark.parametrize("route", ROUTES)
def test_unbatched_input_on_each_route(route):
    model = TNTransformer(8, 2, 1, 1, 12, 0.0, F.gelu, symbolic_expression=eager.EXPRESSION, device=DEVICE)
    src, tgt = torch.randn(5, 8, device=DEVICE), torch.randn(4, 8, device=DEVICE)
    want = reference(eager.in_float64(model), src.cpu().double(), tgt.cpu().double(), {})
    with tnlearn.backend(route):
        assert_near(copy.deepcopy(model)(src, tgt), want, 2e-5)


class TestContract(eager.ArchitectureContract):
    """The whole model, which holds both stacks and both layers."""

    def make(self, expression, **factory):
        return TNTransformer(
            8, 2, 1, 1, 12, 0.0, "gelu", batch_first=True, symbolic_expression=expression, **factory
        )

    def twin(self):
        return nn.Transformer(8, 2, 1, 1, 12, 0.0, "gelu", batch_first=True)

    def shape(self, batch):
        return (batch, 4, 8)

    def output(self, layer, x):
        # torch's fused attention has no second derivative, and on a GPU its gradient does not repeat.
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return layer(x, x[:, 1:])

    def autocast_dtype(self):
        with torch.autocast(DEVICE, torch.bfloat16):
            return self.output(self.twin().to(DEVICE), self.input()).dtype

    def test_torch_compile(self, route):
        """Of one layer, since torch's attention takes long to trace; in inference too, for torch's kernel."""
        torch.compiler.reset()
        layer, x = encoder_layer("sin(x)"), self.input().requires_grad_()
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert_near(gradients(compiled(x), [x]), gradients(want := layer(x), [x]), 1e-5)
        with in_mode("no_grad", layer), tnlearn.backend("auto"):
            assert_near(compiled(x), want, 1e-5)
