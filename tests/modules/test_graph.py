"""TNMessagePassing against a loop over each node's incoming edges."""

import math

import networkx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tnlearn
from tests.modules import eager
from tests.support import DEVICE, ROUTES, assert_near
from tnlearn import InputError, TNMessagePassing

AGGREGATIONS = ("sum", "mean", "max", "attention")
# A loop, a double edge, and nodes 4 and 5, which receive nothing.
EDGES = torch.tensor([[0, 1, 2, 2, 4, 3, 3, 1], [1, 0, 2, 1, 1, 0, 0, 3]], device=DEVICE)


@pytest.fixture(autouse=True)
def _no_graph_is_small(monkeypatch):
    monkeypatch.setattr("tnlearn.modules.graph._FEW_VALUES", -math.inf)


def reference(layer, h, edges, activation):
    def mlp(network, *parts):
        return eager.apply(network.layers[1], activation(eager.apply(network.layers[0], torch.cat(parts))))

    states = []
    for node in range(len(h)):
        senders = [sender for sender, receiver in edges.T.tolist() if receiver == node]
        received = h.new_zeros(layer.dim_hidden)
        if senders:
            messages = torch.stack([mlp(layer.message_mlp, h[sender], h[node]) for sender in senders])
            if layer.aggregation == "attention":
                received = (
                    torch.cat([mlp(layer.score_mlp, h[s], h[node]) for s in senders]).softmax(0) @ messages
                )
            else:
                received = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[layer.aggregation](
                    messages, 0
                )
        states.append(mlp(layer.update_mlp, h[node], received))
    return torch.stack(states)


def assert_follows_the_formula(layer, edges, activation, tolerance=1e-4):
    exact, h = eager.in_float64(layer), torch.randn(6, 3, device=DEVICE, requires_grad=True)
    h64 = h.detach().cpu().double().requires_grad_()
    results = []
    for module, x, y in ((layer, h, layer(h, edges)), (exact, h64, reference(exact, h64, edges, activation))):
        dx, *grads = torch.autograd.grad(y.square().sum(), [x, *module.parameters()], materialize_grads=True)
        results.append([y, dx, torch.cat([grad.flatten() for grad in grads])])
    for got, want in zip(*results):
        assert_near(got, want, tolerance)


@pytest.mark.parametrize(("expression", "route"), [("x", "auto"), *((eager.EXPRESSION, r) for r in ROUTES)])
@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_it_follows_the_formula(aggregation, expression, route):
    layer = TNMessagePassing(3, 5, 2, "relu", aggregation, expression, device=DEVICE)
    with tnlearn.backend(route):
        assert_follows_the_formula(layer, EDGES, F.relu)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_other_activations_and_a_graph_without_edges(aggregation):
    for activation, function in [
        ("softmax", lambda x: x.softmax(-1)),
        (nn.ELU(inplace=True), F.elu),
        (F.silu,) * 2,
    ]:
        layer = TNMessagePassing(3, 5, 2, activation, aggregation, eager.EXPRESSION, device=DEVICE)
        assert_follows_the_formula(layer, EDGES, function)
    assert_follows_the_formula(layer, EDGES[:, :0], F.silu)


@pytest.mark.parametrize("count", [8, 0])
def test_a_small_graph_follows_the_formula_too(count, monkeypatch):
    monkeypatch.setattr("tnlearn.modules.graph._FEW_VALUES", math.inf)
    layer = TNMessagePassing(3, 5, 2, "relu", "attention", eager.EXPRESSION, device=DEVICE)
    assert_follows_the_formula(layer, EDGES[:, :count], F.relu)


def test_a_product_of_projections_sees_both_ends_of_an_edge():
    layer = TNMessagePassing(3, 5, 2, symbolic_expression="x + <w1, x>*<w2, x>", device=DEVICE)
    h = torch.randn(6, 3, device=DEVICE)
    messages = layer.message_mlp(h[EDGES.T].flatten(1))
    received = F.one_hot(EDGES[1], 6).T.float() @ messages
    assert_near(layer(h, EDGES), layer.update_mlp(torch.cat([h, received], 1)))


def test_a_maximum_of_zero_keeps_its_whole_gradient():
    layer = TNMessagePassing(3, 5, 2, "tanh", "max", device=DEVICE)
    for parameter in layer.message_mlp.layers[1].parameters():
        nn.init.zeros_(parameter)
    assert_follows_the_formula(layer, EDGES, torch.tanh)


def test_attention_takes_huge_scores():
    layer = TNMessagePassing(3, 5, 2, aggregation="attention", device=DEVICE)
    nn.init.constant_(layer.score_mlp.layers[1].bias, 200.0)
    assert_follows_the_formula(layer, EDGES, F.relu, 1e-3)


@pytest.mark.parametrize("expression", [eager.EXPRESSION, "x + <a, x>*<b, x>"])
@pytest.mark.parametrize("aggregation", ["mean", "attention"])
def test_bfloat16_sums_thousands_of_messages(aggregation, expression):
    layer = TNMessagePassing(3, 5, 2, "tanh", aggregation, expression, DEVICE, torch.bfloat16)
    h = torch.randn(2, 3, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    once = torch.tensor([[0], [1]], device=DEVICE)
    few, many = layer(h, once), layer(h, once.repeat(1, 4096))
    assert_near(many, few)
    assert_near(*(torch.autograd.grad(y.sum(), h)[0] for y in (many, few)), 5e-2)


def test_each_node_is_expanded_once(monkeypatch):
    rows, linear = [], tnlearn.CompiledNeuron.linear
    monkeypatch.setattr(
        tnlearn.CompiledNeuron, "linear", lambda n, x, *w: rows.append(x.shape) or linear(n, x, *w)
    )
    TNMessagePassing(3, 5, 2, symbolic_expression=eager.EXPRESSION)(torch.randn(6, 3), EDGES.cpu())
    assert [shape for shape in rows if shape[1] in (3, 6)] == [(6, 3)]


def test_any_integer_index_and_any_strides():
    layer, h = TNMessagePassing(3, 5, 2, aggregation="max", device=DEVICE), torch.randn(6, 3, device=DEVICE)
    for edges in (EDGES.int(), EDGES.to(torch.uint8), EDGES.T.contiguous().T):
        assert torch.equal(layer(h, edges), layer(h, EDGES))


@pytest.mark.parametrize(
    ("edges", "cause"),
    [
        ([[0, 6], [1, 2]], "holds 6, which is out of range for 6 nodes"),
        ([[0, 1], [1, 6]], "holds 6"),
        ([[0, -1], [1, 2]], "holds -1"),
        ([[0, 1], [1, 2], [2, 3]], r"\(2, edges\)"),
        ([0, 1], r"\(2, edges\)"),
        ([[0.0], [1.0]], "integers"),
        ([[True], [False]], "integers"),
    ],
)
def test_bad_edges_are_named(edges, cause):
    with pytest.raises(InputError, match=cause):
        TNMessagePassing(3, 5, 2, device=DEVICE)(
            torch.randn(6, 3, device=DEVICE), torch.tensor(edges, device=DEVICE)
        )


def test_other_bad_arguments_are_named():
    layer = TNMessagePassing(3, 5, 2)
    with pytest.raises(ValueError, match="sum, mean, max, attention"):
        TNMessagePassing(3, 5, 2, aggregation="median")
    with pytest.raises(InputError, match=r"\(nodes, 3\)"):
        layer(torch.randn(6, 4), EDGES.cpu())
    with pytest.raises(TypeError, match="must be a tensor"):
        layer(torch.randn(6, 3), [[0], [1]])
    with pytest.raises(
        RuntimeError, match="out of range"
    ):  # compiled code would count a negative index from the end
        torch.compile(layer, fullgraph=True, backend="aot_eager")(torch.randn(6, 3), -EDGES.cpu())


def test_it_splits_the_karate_club_from_two_labels_of_each_side():
    """Zachary (1977). A member starts with nothing but a known side, or zero, so all else comes by messages."""
    graph = networkx.karate_club_graph()
    edges = torch.tensor(list(graph.to_directed().edges)).T
    labels = torch.tensor([graph.nodes[node]["club"] == "Officer" for node in graph]).long()
    known, h = [0, 1, 32, 33], torch.zeros(34, 2)
    h[known] = F.one_hot(labels[known]).float()
    first, second = (TNMessagePassing(n, 16, m, "tanh", "mean", "x + sin(x)") for n, m in ((2, 16), (16, 2)))
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], 0.01)
    for step in range(80):
        shown, hidden = h.clone(), known[step % 2 :: 2]  # it must tell these from their neighbours
        shown[hidden] = 0
        optimizer.zero_grad()
        F.cross_entropy(second(first(shown, edges), edges)[hidden], labels[hidden]).backward()
        optimizer.step()
    assert (second(first(h, edges), edges).argmax(1) == labels).float().mean() >= 0.9


class TestContract(eager.ArchitectureContract):
    """Each node hears from the two before it. Sums of two do not depend on the order of a GPU's atomics."""

    def make(self, expression, **factory):
        return TNMessagePassing(3, 5, 2, "tanh", "attention", expression, **factory)

    def shape(self, batch):
        return (batch, 3)

    def output(self, layer, x):
        nodes = torch.arange(x.shape[0], device=x.device)
        return layer(x, torch.stack([torch.cat([nodes.roll(1), nodes.roll(2)]), nodes.repeat(2)]))
