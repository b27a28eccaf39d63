"""`convert` keeps a model's outputs, lets the new terms learn, and leaves alone what it would break."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tnlearn
from tests.modules.eager import EXPRESSION, count_task_based
from tests.support import DEVICE, assert_near
from tnlearn import ExpressionError, TNLinear, convert
from tnlearn.modules.conversion.swap import left_alone

LAYERS = {
    "Linear": (lambda: nn.Linear(4, 3), (2, 5, 4)),
    "Linear without bias": (lambda: nn.Linear(4, 3, bias=False, dtype=torch.float64), (4,)),
    "Conv1d": (lambda: nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2), (2, 4, 9)),
    "Conv2d": (
        lambda: nn.Conv2d(4, 4, (2, 3), padding="same", padding_mode="reflect", groups=4),
        (2, 4, 5, 6),
    ),
    "Conv3d": (lambda: nn.Conv3d(2, 3, 2, padding=1, bias=False), (2, 3, 4, 4)),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 5)),
    "ConvTranspose2d": (
        lambda: nn.ConvTranspose2d(2, 3, 3, 3, dilation=2, output_padding=(1, 2)),
        (1, 2, 3, 3),
    ),
    "ConvTranspose3d": (lambda: nn.ConvTranspose3d(2, 2, 2, bias=False), (1, 2, 2, 3, 3)),
}


@pytest.fixture(autouse=True)
def _strict():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), warnings.catch_warnings():
        warnings.filterwarnings("error", "convert")
        yield


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_stay_and_the_new_terms_have_gradients(name):
    make, shape = LAYERS[name]
    old = make().to(DEVICE).eval()
    x, seed = torch.randn(shape, device=DEVICE, dtype=old.weight.dtype), torch.get_rng_state()
    new = convert(copy.deepcopy(old), "cos(x) + x + x**2")
    assert type(new) is getattr(tnlearn, f"TN{type(old).__name__}") and not new.training
    assert torch.equal(torch.get_rng_state(), seed)
    cos, linear, square = new.term_weights()
    assert torch.equal(linear, old.weight) and not cos.any() and not square.any()
    assert_near(new(x), old(x))
    with tnlearn.backend("torch"):  # the layers' own tests have the backward kernels
        new(x).square().sum().backward()
    assert all(block.any() for block in new.weight.grad.chunk(3, int("Transpose" not in name)))


@pytest.mark.parametrize("name", ["Linear", "Conv1d", "ConvTranspose1d"])
def test_a_product_starts_at_zero_and_learns(name):
    make, shape = LAYERS[name]
    old, x = make().to(DEVICE), torch.randn(shape, device=DEVICE)
    new = convert(copy.deepcopy(old), "<w1, x>*<w2, sin(x)> + x + x**2")
    assert_near(new(x), old(x))
    new(x).square().sum().backward()
    assert [bool(g.any()) for g in new.weight.grad.chunk(4, int("Transpose" not in name))] == [
        False,
        *[True] * 3,
    ]


@pytest.mark.parametrize(
    "terms", ["<w1, x>**2", "<x, x>", "<w1, x>*<w1, x**2>", "<a, x>*<b, x> + <a, sin(x)>"]
)
def test_a_product_that_could_not_is_an_error(terms):
    with pytest.raises(ExpressionError, match="a weight of its own"):
        convert(nn.Linear(2, 2), f"x + {terms}")


@pytest.mark.parametrize("name", ["Linear", "Conv2d", "ConvTranspose1d"])
def test_families_and_learned_parameters_start_at_zero_and_learn(name):
    make, shape = LAYERS[name]
    old, x = make().to(DEVICE), torch.randn(shape, device=DEVICE)
    new = convert(copy.deepcopy(old), "bspline(x, 2) + x + sin(a*x) + <u, x>*<v, cos(x)>; a=2", example=x)
    assert_near(new(x), old(x))
    assert new.term_weights()[5].equal(old.weight) and new.inner["a"].tolist() == [2] * 4
    optimizer = torch.optim.SGD(new.parameters(), 1e-3)
    for _ in range(2):
        new(x).square().sum().backward()
        optimizer.step()
    assert all(block.any() for block in new.term_weights()) and (new.inner["a"] != 2).all()


@pytest.mark.parametrize(
    "terms",
    [
        "chebyshev(x, 9)",
        "fourier(1/x, 2)",
        "legendre(tan(x), 2)",
        "fourier(sqrt(abs(x**2 - 2)), 2)",
        "1/(x - a); a=0.3",
        "abs(x)**a; a=0.5",
    ],
)
def test_families_and_starting_values_are_checked_too(terms):
    with pytest.raises(ExpressionError, match="is not finite at x ="):
        convert(nn.Linear(2, 2), f"x + {terms}")


def network():
    return nn.ModuleDict(
        {
            "body": nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ModuleDict({"fc": nn.Linear(4, 4)})),
            "body2": nn.ModuleDict({"fc": nn.Linear(4, 4)}),
            "head": nn.Linear(4, 1),
        }
    )


@pytest.mark.parametrize(
    ("filters", "swapped"),
    [
        ({}, ["body.0", "body.2.fc", "body2.fc", "head"]),
        ({"include": "body"}, ["body.0", "body.2.fc"]),
        ({"include": "*.fc"}, ["body.2.fc", "body2.fc"]),
        ({"include": ["head", "body*"], "exclude": "body.2"}, ["body.0", "body2.fc", "head"]),
        ({"exclude": lambda name: "." in name}, ["head"]),
    ],
)
def test_filters_by_name(filters, swapped):
    model = network()
    assert convert(model, EXPRESSION, **filters) is model
    assert [name for name, layer in model.named_modules() if isinstance(layer, TNLinear)] == swapped


def test_a_pattern_that_fits_nothing_is_an_error():
    model = network()
    with pytest.raises(ValueError, match=r"'haed' fits no .* 'body.0'"):
        convert(model, EXPRESSION, exclude="haed")
    assert count_task_based(model) == 0
    with pytest.warns(UserWarning, match="swapped 0"):
        convert(nn.ReLU(), EXPRESSION)


def test_a_layer_in_two_places_stays_one_and_frozen_weights_stay_frozen():
    shared = nn.Linear(4, 4)
    shared.weight.requires_grad_(False)
    model = convert(nn.Sequential(shared, nn.Tanh(), shared), EXPRESSION)
    assert model[0] is model[2] and isinstance(model[0], TNLinear)
    assert not model[0].weight.requires_grad and model[0].bias.requires_grad


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.fc.gain, self.fc.weight.decays = 2.0, False
        self.fc.register_buffer("shift", torch.ones(4), persistent=False)
        self.steps = [self.fc]  # torch does not see this reference

    def forward(self, x):
        return self.steps[0](x) * self.fc.gain + self.fc.shift


def test_references_to_a_layer_and_what_was_set_on_it_stay():
    model, x, saves = Listed(), torch.randn(3, 4), []
    want, bias = model(x), model.fc.bias
    model.fc.register_state_dict_pre_hook(lambda module, *_: saves.append(type(module)))
    assert_near(convert(model, EXPRESSION)(x), want)
    model(x).sum().backward()
    assert model.fc.weight.grad.all() and model.fc.bias is bias and model.fc.weight.decays is False
    assert list(model.state_dict()) == ["fc.weight", "fc.bias"] and saves[-1] is TNLinear


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_weight_with_hooks_is_left_alone(register):
    layer = nn.Linear(4, 4)
    getattr(layer.weight, register)(lambda tensor: None)
    with pytest.warns(UserWarning, match="the model itself: its weight has hooks"):
        assert type(convert(layer, EXPRESSION)) is nn.Linear


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_channels_last_stays(kind):
    old, x = kind(3, 4, 2).to(memory_format=torch.channels_last), torch.randn(2, 3, 5, 5)
    new = convert(copy.deepcopy(old), EXPRESSION)
    assert new.weight.is_contiguous(memory_format=torch.channels_last) and new(x).stride() == old(x).stride()
    assert_near(new(x), old(x))


def test_a_model_on_the_meta_device_is_ready_for_a_converted_state_dict():
    with torch.device("meta"):
        empty = convert(network(), EXPRESSION)
    full = convert(network(), EXPRESSION)
    empty.load_state_dict(full.state_dict(), assign=True)
    assert torch.equal(empty["head"].weight, full["head"].weight)


def transposed(layer, x):
    return x @ layer.weight


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.looped, self.called = nn.ModuleList([nn.Linear(4, 4)]), nn.Linear(4, 4)

    def forward(self, x):
        return self.called(sum(F.linear(x, layer.weight) for layer in self.looped))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        names = "plain typed read handed hooked pruned normed twin_a twin_b"
        for name in names.split():
            setattr(self, name, nn.Linear(4, 4))
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight, self.twin_b.weight.data = self.embedding.weight, self.twin_a.weight.data
        self.deep, self.indirect, self.doubled = (
            nn.ModuleDict({"fc": nn.Linear(4, 4)}),
            Indirect(),
            Doubled(4, 4),
        )
        self.attention = nn.MultiheadAttention(4, 2)
        self.hooked.register_forward_hook(lambda module, inputs, output: -output)
        nn.utils.parametrizations.weight_norm(self.normed)
        nn.utils.spectral_norm(self.pruned)
        nn.init.eye_(self.plain.weight)  # setting up is no read

    @torch.enable_grad()
    def forward(self, tokens):
        x = self.plain(self.embedding(tokens))
        x = self.typed(x.to(self.typed.weight.dtype))
        x = F.linear(x, self.read.weight) + x @ self.deep.fc.weight.T
        x = self.doubled(self.indirect(self.hooked(self.pruned(self.normed(self.twin_a(self.twin_b(x)))))))
        return self.head(self.attention(*[self.decode(x)] * 3)[0])

    def decode(self, x):
        return transposed(self.handed, x)


def test_what_would_break_is_left_alone_and_reported():
    model, tokens = Awkward().eval(), torch.arange(7)
    want, reasons = model(tokens), left_alone(model)
    with pytest.warns(UserWarning, match="swapped 3 .* left 12 alone") as caught:
        convert(model, EXPRESSION)
    assert_near(model(tokens), want)
    assert model.head.weight is model.embedding.weight
    assert reasons == {
        "read": "its weight is read directly by Awkward",
        "handed": "its weight is read directly by Awkward",
        "deep.fc": "its weight is read directly by Awkward",
        "indirect.looped.0": "its weight is read directly by Indirect",
        "attention.out_proj": "its weight is read directly by MultiheadAttention",
        "head": "its weight is tied to embedding.weight",
        "twin_a": "its weight is tied to twin_b.weight",
        "twin_b": "its weight is tied to twin_a.weight",
        "hooked": "it has hooks",
        "pruned": "it has hooks",
        "normed": "it is a ParametrizedLinear, which may compute something else",
        "doubled": "it is a Doubled, which may compute something else",
    }
    assert all(name in str(caught[0].message) for name in reasons)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_weights_are_tied_where_their_memory_overlaps(device):
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("left", "right", "head", "mirrored")}).to(
        device
    )
    model["embedding"] = nn.Embedding(6, 4, device=device)
    for name, part in zip(("left", "right"), torch.zeros(2, 4, 4, device=device)):
        model[name].weight = nn.Parameter(part)
    model["head"].weight = nn.Parameter(model["embedding"].weight.data[2:])
    model.last_column = model["mirrored"].weight.data.T[3]
    assert left_alone(model) == {
        "head": "its weight is tied to embedding.weight",
        "mirrored": "its weight is tied to last_column",
    }


def test_a_weight_that_was_cut_down_by_hand_is_left_alone():
    layer, x = nn.Linear(4, 3, bias=False), torch.randn(2, 4)
    layer.weight = nn.Parameter(layer.weight[:1].clone())
    with pytest.warns(UserWarning, match=r"its weight is \(1, 4\), but its settings say \(3, 4\)"):
        assert convert(layer, EXPRESSION)(x).shape == (2, 1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_torchs_transformer_keeps_its_outputs_and_then_uses_the_terms_in_every_mode():
    old = nn.Transformer(8, 2, 2, 1, 12, 0.0, batch_first=True, device=DEVICE).eval()
    with pytest.warns(UserWarning, match="swapped 6 .* left 4 alone"):
        model = pickle.loads(pickle.dumps(convert(copy.deepcopy(old), EXPRESSION)))
    x = torch.randn(2, 5, 8, device=DEVICE)
    padding = torch.arange(5, device=DEVICE) >= torch.tensor([[5], [3]], device=DEVICE)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    assert_near(model(x, x, **masks), old(x, x, **masks))
    with torch.no_grad():
        assert_near(
            model.encoder(x, src_key_padding_mask=padding), old.encoder(x, src_key_padding_mask=padding)
        )
        model.encoder.layers[0].linear2.term_weights()[1].normal_()
        inferred = model(x, x, **masks)
    assert_near(inferred, model.train()(x, x, **masks), 1e-5)
    assert not torch.allclose(inferred, old(x, x, **masks), atol=1e-2)


@pytest.mark.parametrize(
    "term",
    [
        *["log(x)", "1/x", "sqrt(x)", "x**1.5", "sin(x)/x", "asin(x)", "log(abs(x))", "log(x + 20000)"],
        *[
            "tan(x)",
            "1/(x - 0.3)",
            "1/(x**2 - 2)",
            "log(abs(3*x - 1))",
            "1/(x + 1234.5)",
            "sin(x - 0.3)/(x - 0.3)",
        ],
        *["1/(sin(x) + 0.5)", "lgamma(x)", "exp(x)", "cosh(x)"],
    ],
)
def test_a_term_that_is_not_finite_is_an_error(term):
    model = network()
    with pytest.raises(ExpressionError, match="is not finite at x ="):
        convert(model, f"x + {term}")
    assert count_task_based(model) == 0


@pytest.mark.parametrize(
    "terms",
    [
        "x**2 + x**3 + x**8",
        "sin(x) + cos(32*x) + x*sin(x) + sin(x**3) + sinc(x) + tanh(x) + atan(x)",
        "exp(-x**2) + sigmoid(x) + softplus(x) + gelu(x) + silu(x) + relu(x - 1) + elu(x)",
        "log(abs(x) + 1e-8) + log(abs(x - 0.3) + 1e-8) + log1p(x**2) + 1/(1 + x**2) + sqrt(x**2 + 1)",
        "sign(x) + floor(x) + frac(x) + (x > 0.3) + where(x > 1, sin(x), 0)",
    ],
)
def test_finite_terms_are_taken(terms):
    old, x = nn.Linear(4, 3), torch.tensor([[0.0, -1.0, 0.3, 500.0]])
    assert_near(convert(copy.deepcopy(old), f"x + {terms}")(x), old(x))


def test_other_bad_arguments_are_named():
    with pytest.raises(ExpressionError, match="the term x, which 'x\\*\\*2' lacks"):
        convert(network(), "x**2")
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        convert(network().state_dict(), EXPRESSION)


@pytest.mark.parametrize(
    ("term", "dtype", "cause"),
    [
        ("x**2", torch.float16, "in torch.float16, .* at x = -?2[56]"),
        ("1/(abs(x) + 1e-8)", torch.float16, "in torch.float16, .* at x = -?0, .* bfloat16"),
        ("1/((x - 0.3)**2 + 1e-8)", torch.float16, "in torch.float16, .* at x = 0.29"),
        ("x**12", torch.float32, "in torch.float32, .* float64"),
        ("log(abs(x) + 1e-60)", torch.bfloat16, "in torch.bfloat16, .* at x = 0,"),
        *[
            (term, torch.float32, "the slope of .* use a smooth term")
            for term in (
                "sqrt(abs(x))",
                "abs(x - 0.3)**0.7",
                "sqrt(abs(x**2 - 2))",
                "where(x > 1, log(x), 0)",
            )
        ],
    ],
)
def test_terms_and_slopes_are_checked_in_each_layers_dtype(term, dtype, cause):
    model = nn.Sequential(nn.Linear(2, 2, dtype=torch.float64), nn.Conv1d(2, 2, 1, dtype=dtype))
    with pytest.raises(ExpressionError, match=cause):
        convert(model, f"x + {term}")
    assert count_task_based(model) == 0


@pytest.mark.parametrize(
    ("term", "dtype"),
    [("tanh(x)**2 + sin(x) + silu(x)", torch.float16), ("x**2 + sqrt(abs(x) + 1e-3)", torch.bfloat16)],
)
def test_the_remedies_work(term, dtype):
    old, x = nn.Linear(3, 2, dtype=dtype), torch.tensor([0.0, 300, -60000], dtype=dtype, requires_grad=True)
    y = convert(copy.deepcopy(old), f"x + {term}")(x)
    assert_near(y, old(x))
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


class Iterating(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.typed, self.frozen = (nn.Linear(4, 4) for _ in range(3))
        self.block = nn.Sequential(nn.Sequential(nn.Linear(4, 4)))

    def forward(self, x):
        x = self.frozen(self.typed(x.to(next(self.typed.parameters()).dtype)))
        return self.fc(x) * next(self.fc.parameters()).mean() + self.penalty()

    def penalty(self):
        return sum(p.abs().mean() for p in self.block.parameters())

    def freeze(self):
        for parameter in self.frozen.parameters():
            parameter.requires_grad = False


def test_a_weight_that_is_reached_through_parameters_is_left_alone():
    model, x = Iterating(), torch.randn(3, 4)
    want = model(x)
    assert list(left_alone(model)) == ["fc", "block.0.0"]
    with pytest.warns(UserWarning, match="fc, block.0.0: its weight is read directly by Iterating"):
        assert_near(convert(model, EXPRESSION, example=x)(x), want)


class Hiding(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(4, 2, 4)
        self.fc, self.norm, self.last, self.use = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), use

    def forward(self, x, shift=0):
        return {"y": [self.last(self.use(self.fc, self.norm(self.encoder(x)))) + shift]}


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda fc, x: x * fc.weight.abs().mean(), "an output on the example changes by"),
        (lambda fc, x: F.linear(x, fc.weight), "the model fails on the example"),
    ],
)
def test_an_example_names_the_layer_that_would_change_the_outputs(use, cause):
    model, x = Hiding(use), torch.randn(3, 4)
    before, kinds = copy.deepcopy(model.state_dict()), [type(module) for module in model.modules()]
    seed = torch.get_rng_state()
    for example in (x, (x, 1), {"x": x}):
        with pytest.raises(ValueError, match=f"once fc is swapped, {cause}"):
            convert(model, EXPRESSION, example=example)
    torch.testing.assert_close(model.state_dict(), before)
    assert [type(module) for module in model.modules()] == kinds and not hasattr(model.fc, "neuron")
    assert torch.equal(torch.get_rng_state(), seed) and all(module.training for module in model.modules())
    assert count_task_based(convert(model, EXPRESSION, exclude=["fc", "*attn"], example=x)) == 3


def test_a_converted_model_can_be_converted_further():
    model = convert(network(), EXPRESSION, include="head")
    assert convert(model, "x + sin(x)")["head"].symbolic_expression == EXPRESSION and not left_alone(model)


@pytest.mark.optin
def test_distilbert_keeps_its_outputs_and_fine_tunes():
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilbert-base-uncased"
    model = transformers.AutoModelForMaskedLM.from_pretrained(name).to(DEVICE).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["Paris is the capital of [MASK].", "The kernel ran on a [MASK] with many cores."]
    batch = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False).to(DEVICE)
    masked = batch["input_ids"] == tokenizer.mask_token_id
    with torch.no_grad():
        want = model(**batch).logits
        with pytest.warns(
            UserWarning, match=r"swapped 37 .* left 1 alone\n  vocab_projector: .* tied to .*embed"
        ):
            convert(model, "x + x**2 + sin(x)")
        got = model(**batch).logits
    assert_near(got, want, 1e-5)
    assert tokenizer.decode(got[masked][0].argmax()) == "france"

    last = model.distilbert.transformer.layer[-1].ffn.lin2
    model.requires_grad_(False)
    last.weight.requires_grad_()
    optimizer, losses = torch.optim.Adam([last.weight], 2e-5), []
    target = torch.tensor(tokenizer.convert_tokens_to_ids(["france", "card"]), device=DEVICE)
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(**batch).logits[masked], target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0] and all(block.any() for block in last.term_weights())
