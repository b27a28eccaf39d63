"""Tools that look for the layers of torch.nn are right with ours, or fail with an error."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch.nn.utils import fusion, parametrizations, prune

import tnlearn
from tests.data.released.write_layers import KINDS, PLAIN, PRODUCT, output_of
from tests.modules.contract import LEARNED
from tests.support import assert_near
from tnlearn import TNConv2d, TNLinear, convert

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

EDGES = torch.tensor([[0, 1, 2, 2], [1, 0, 0, 1]])


def inputs_of(kind):
    return [torch.randn(shape) if isinstance(shape, tuple) else shape for shape in KINDS[kind][1]]


class Config(transformers.PretrainedConfig):
    expression = ""


class Pretrained(transformers.PreTrainedModel):
    """A body, and with an expression, every kind of layer as a head."""

    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.body = tnlearn.TNGRU(3, 2, symbolic_expression=PLAIN)
        if config.expression:
            kinds = [kind for kind in KINDS if kind not in ("converted", "gru on the input")]
            self.heads = nn.ModuleDict({kind: KINDS[kind][0](config.expression) for kind in kinds})
        self.post_init()


class ZeroHead(Pretrained):
    def _init_weights(self, module):
        if isinstance(module, TNLinear):
            module.weight.data.zero_()
        else:
            super()._init_weights(module)


@pytest.fixture
def empty_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("expression", [PLAIN, PRODUCT, "sin(x)", LEARNED])
def test_from_pretrained_starts_new_layers_and_keeps_loaded_ones(expression, tmp_path, empty_is_nan):
    (saved := Pretrained(Config())).save_pretrained(tmp_path)
    model = Pretrained.from_pretrained(tmp_path, config=Config(expression=expression))
    torch.testing.assert_close(model.body.state_dict(), saved.body.state_dict())
    for name, parameter in model.heads.named_parameters():
        assert parameter.abs().max() < 10 and (parameter.any() or "bias" in name), name
    if expression == LEARNED:
        assert model.heads["linear"].inner["a"].tolist() == [2, 2, 2]
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(Pretrained.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_from_pretrained_completes_a_layer_and_obeys_the_models_own_start(tmp_path, empty_is_nan):
    state = (saved := Pretrained(Config())).state_dict()
    del state["body.bias_hh_l0"]
    saved.save_pretrained(tmp_path, state_dict=state)
    model = ZeroHead.from_pretrained(tmp_path, config=Config(expression=PLAIN))
    assert model.body.bias_hh_l0.abs().max() < 1 and model.body.weight_hh_l0.equal(saved.body.weight_hh_l0)
    assert not model.heads["linear"].weight.any() and model.heads["linear"].bias.abs().max() < 1


@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, parametrizations.spectral_norm])
@pytest.mark.parametrize("expression", ["x", "sin(x)", PLAIN])
@pytest.mark.parametrize("name", ["ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "Conv2d"])
def test_spectral_norm_takes_the_axis_of_the_outputs(normalise, expression, name):
    layer = getattr(tnlearn, f"TN{name}")(16, 3, 4, symbolic_expression=expression)
    normalise(layer, n_power_iterations=300)(torch.randn(1, 16, *[4] * layer.rank))
    matrix = layer.weight.transpose(0, int(layer.transposed)).flatten(1)
    assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=1e-2)


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))


@pytest.mark.filterwarnings("ignore:convert")
def test_lora_trains_all_linear_layers_of_a_converted_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = convert(transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)), PLAIN)
    count = sum(isinstance(layer, TNLinear) for layer in model.modules())
    model = with_lora(model, target_modules="all-linear")
    model(input_ids=torch.arange(9)[None]).pooler_output.sum().backward()
    assert [p.grad.any() for p in model.parameters() if p.requires_grad] == [True] * 2 * count and count == 7


def test_lora_in_an_encoder_layer_runs_in_inference_too():
    layer = tnlearn.TNTransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True, symbolic_expression="x")
    model, x = with_lora(layer, target_modules=["linear1"]).eval(), torch.randn(2, 3, 8)
    assert_near(torch.no_grad()(model)(x), model(x))


ADAPTERS = [
    lambda: peft.LoraConfig(r=4, target_modules=["0"]),
    lambda: peft.LoraConfig(r=4, target_modules=["0"], use_dora=True),
    lambda: peft.LoraConfig(r=1, target_modules=["0"], init_lora_weights="pissa"),
    lambda: peft.IA3Config(target_modules=["0"], feedforward_modules=[]),
    lambda: peft.IA3Config(target_modules=["0"], feedforward_modules=["0"]),
    lambda: peft.LoHaConfig(r=1, target_modules=["0"]),
]


@pytest.mark.parametrize("expression", ["x", PLAIN, "sin(x)", PRODUCT])
@pytest.mark.parametrize("width", [1, 4])
def test_an_adapter_starts_and_merges_rightly_or_fails(expression, width):
    layer, x, merged = TNLinear(width, 4, expression), torch.randn(5, width), 0
    for config in ADAPTERS:
        try:
            model = peft.get_peft_model(nn.Sequential(copy.deepcopy(layer)), config())
            assert_near(model(x), layer(x), 1e-5)
            for parameter in model.parameters():
                parameter.data += parameter.requires_grad * torch.rand_like(parameter)
            want = model(x)
            assert_near(model.merge_and_unload()(x), want, 1e-5)
            merged += 1
        except (RuntimeError, ValueError, TypeError):
            continue
    assert expression != "x" or merged >= 5


@pytest.mark.parametrize("expression", [PLAIN, "sin(x)", PRODUCT])
def test_lora_on_the_weight_merges_for_any_neuron(expression):
    layer, x = TNLinear(4, 3, expression), torch.randn(5, 4)
    before, model = (
        layer(x),
        with_lora(nn.Sequential(layer), target_modules=[], target_parameters=["0.weight"]),
    )
    want = model(x)
    assert not torch.allclose(want, before)
    assert_near(model.merge_and_unload()(x), want)


@pytest.mark.parametrize(("expression", "is_twin"), [("x", True), (PLAIN, True), ("sin(x)", False)])
def test_a_layer_that_could_pass_for_a_plain_one_is_no_twin(expression, is_twin):
    layer, x = TNLinear(2, 2, expression), torch.randn(3, 2)
    normed = parametrizations.weight_norm(copy.deepcopy(layer))
    for other in (layer, pickle.loads(pickle.dumps(layer)), copy.deepcopy(normed)):
        assert isinstance(other, TNLinear) and isinstance(other, nn.Linear) == is_twin
        assert_near(other(x), layer(x))


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_leaves_our_layers_as_they_are():
    model, x = nn.Sequential(TNLinear(4, 4, PLAIN), TNLinear(4, 4, "sin(x)")), torch.randn(3, 4)
    assert torch.ao.quantization.quantize_dynamic(model, {nn.Linear})(x).equal(model(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("expression", [PLAIN, "sin(x)"])
def test_batch_norm_folds_into_a_sum_of_terms(expression):
    model, x = nn.Sequential(TNConv2d(2, 3, 2, 1, 1, expression), nn.BatchNorm2d(3)), torch.randn(4, 2, 3, 3)
    model(x)
    assert_near(fusion.fuse_conv_bn_eval(*model.eval())(x), model(x))
    with pytest.raises(AssertionError, match="did not find fuser"):
        torch.ao.quantization.fuse_modules(model, ["0", "1"])


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    ],
)
def test_a_reparametrised_layer_trains_wherever_it_stands(change):
    for kind in ("messages", "attention", "gmlp", "mlp"):
        model, inputs = KINDS[kind][0](PLAIN), inputs_of(kind)
        layers = [change(layer) for layer in list(model.modules()) if isinstance(layer, TNLinear)]
        for _ in range(2):
            model.zero_grad()
            output_of(model, inputs).square().sum().backward()
            assert all(p.grad is not None for layer in layers for p in layer.parameters()), kind


def test_lora_and_hooks_reach_the_message_network():
    layer, h = tnlearn.TNMessagePassing(2, 4, 2, "tanh", symbolic_expression=PLAIN), torch.randn(3, 2)
    want, seen = layer(h, EDGES), []
    with layer.message_mlp.register_forward_hook(lambda module, args, output: seen.append(output.shape)):
        assert_near(layer(h, EDGES), want)
    model = with_lora(layer, target_modules="all-linear")
    model(h, EDGES).sum().backward()
    assert seen == [(4, 4)] and all(p.grad.any() for p in model.parameters() if p.requires_grad)


def test_a_slice_of_the_weights_columns_is_refused():
    layer, x = TNLinear(4, 3, "x + sin(x)"), torch.randn(5, 4)
    with pytest.raises(tnlearn.InputError, match="2 blocks of 4 columns, not 4"):
        torch.func.functional_call(layer, {"weight": layer.weight[:, :4]}, x[:, :2])


class Caller(nn.Module):
    def __init__(self, layer, count):
        super().__init__()
        self.layer, self.count = layer, count

    def forward(self, inputs):
        return self.layer(*[inputs[i] for i in range(self.count)])


@pytest.mark.parametrize("kind", KINDS)
def test_symbolic_trace_and_the_refusal_of_torchscript(kind):
    layer, inputs = KINDS[kind][0](PLAIN), inputs_of(kind)
    want = output_of(layer, inputs)
    inside, alone = fx.symbolic_trace(Caller(layer, len(inputs))), fx.symbolic_trace(layer)
    assert output_of(inside, [inputs]).equal(want) and set(inside.parameters()) == set(layer.parameters())
    assert output_of(pickle.loads(pickle.dumps(alone)), inputs).equal(want)
    with pytest.raises(NotImplementedError, match=r"cannot compile TN.*torch\.export"):
        torch.jit.script(layer)


def test_symbolic_trace_of_the_parts_of_a_transformer_and_of_a_layer_with_hooks():
    model, x = KINDS["transformer"][0]("sin(x)").eval(), torch.randn(3, 2, 4)
    for part, count in [(model.encoder, 1), (model.decoder, 2), (model.decoder.layers[0], 2)]:
        assert fx.symbolic_trace(Caller(part, count))([x] * count).equal(part(*[x] * count))
    layer = model.encoder.layers[0].linear1
    assert fx.symbolic_trace(layer)(x).equal(layer(x))
    layer.register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.raises(fx.proxy.TraceError, match="hooks of 0 would run twice"):
        fx.symbolic_trace(nn.Sequential(layer))


class OnBuffer(nn.Module):
    """A layer whose input is no proxy when it is traced, as that of a table of positions is not."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.table = layer, nn.Buffer(torch.randn(5, 3))

    def forward(self, x):
        return x + self.layer(self.table)


@pytest.mark.parametrize("make", [lambda e: TNLinear(3, 2, e), lambda e: tnlearn.TNMLP((3, 4, 2), "tanh", e)])
def test_symbolic_trace_never_takes_a_weight_for_a_constant(make):
    model, x = OnBuffer(make("x")), torch.randn(5, 2)
    traced = fx.symbolic_trace(model)
    for parameter in model.parameters():
        parameter.data += 1
    assert_near(traced(x), model(x))
    with pytest.raises((fx.proxy.TraceError, RuntimeError)):
        fx.symbolic_trace(OnBuffer(make(PLAIN)))


def test_symbolic_trace_refuses_a_recurrent_layer_on_a_buffer():
    with pytest.raises(fx.proxy.TraceError):
        fx.symbolic_trace(OnBuffer(tnlearn.TNGRUCell(3, 2, symbolic_expression=PLAIN)))


@pytest.mark.filterwarnings("ignore")
def test_a_part_may_be_a_module_of_torchscript(monkeypatch):
    monkeypatch.setattr("tnlearn.modules.graph._FEW_VALUES", -100)
    mlp, x = tnlearn.TNMLP((3, 4, 2), "tanh", PLAIN), torch.randn(5, 3)
    graph = tnlearn.TNMessagePassing(3, 4, 2, symbolic_expression=PLAIN)
    before = mlp(x), graph(x, EDGES)
    mlp.activations[0] = torch.jit.script(nn.Tanh())
    graph.message_mlp.layers[0] = torch.jit.trace(graph.message_mlp.layers[0], torch.randn(4, 6))
    assert_near(mlp(x), before[0])
    assert_near(graph(x, EDGES), before[1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["mlp", "conv2d", "transposed1d", "attention", "gmlp", "messages"])
def test_jit_trace(kind):
    layer = KINDS[kind][0](PLAIN).eval()
    traced, other = torch.jit.trace(layer, tuple(inputs_of(kind)), check_trace=False), inputs_of(kind)
    assert_near(output_of(traced, other), output_of(layer, other))
