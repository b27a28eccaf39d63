"""TNMessagePassing against the literal form, which runs the whole message network on every edge."""

import math

import pytest
import torch
import torch.nn.functional as F

from bench.measure import seconds, training_step
from tnlearn import TNMessagePassing

CPU, GPU, QUICK = pytest.mark.cpu, pytest.mark.gpu, pytest.mark.quick


def eager_mlp(mlp, x):
    def linear(layer, x):
        return F.linear(torch.cat([x, x**2, x.sin()], -1), layer.weight, layer.bias)

    return linear(mlp.layers[1], mlp.activations[0](linear(mlp.layers[0], x)))


def compiled_mlp(mlp, x):
    return mlp(x)


def literal(layer, mlp, h, edges):
    senders, receivers = edges
    ends = torch.cat([h.index_select(0, senders), h.index_select(0, receivers)], 1)
    messages = mlp(layer.message_mlp, ends)

    def total(values):
        return values.new_zeros(len(h), values.shape[1]).index_add_(0, receivers, values)

    def largest(values):
        start = values.new_full((len(h), values.shape[1]), -math.inf)
        return start.scatter_reduce(0, receivers[:, None].expand_as(values), values, "amax").nan_to_num(
            neginf=0
        )

    if layer.aggregation == "attention":
        scores = mlp(layer.score_mlp, ends)
        powers = (scores - largest(scores.detach()).index_select(0, receivers)).exp()
        messages = messages * (powers / total(powers).index_select(0, receivers))
    received = largest(messages) if layer.aggregation == "max" else total(messages)
    if layer.aggregation == "mean":
        received = received / total(torch.ones_like(messages[:, :1])).clamp_min(1)
    return mlp(layer.update_mlp, torch.cat([h, received], 1))


def case(nodes, edges, width, aggregation, *marks):
    name = f"{nodes:,} nodes, {edges:,} edges, width {width}, {aggregation}"
    return pytest.param(name, nodes, edges, width, aggregation, marks=marks, id=name)


CASES = [
    case(34, 156, 16, "mean", CPU),
    case(300, 2_000, 16, "mean"),
    case(10_000, 100_000, 32, "sum", QUICK),
    case(100_000, 1_000_000, 32, "sum"),
    *(case(20_000, 150_000, 24, aggregation, CPU) for aggregation in ("max", "attention")),
    *(case(100_000, 1_000_000, 64, aggregation, GPU) for aggregation in ("mean", "max", "attention")),
    case(1_000_000, 10_000_000, 32, "sum", GPU),
]


@pytest.mark.parametrize(("name", "nodes", "count", "width", "aggregation"), CASES)
def test_message_passing(race, device, name, nodes, count, width, aggregation):
    layer = TNMessagePassing(width, width, width, "relu", aggregation, "x + x**2 + sin(x)", device=device)
    h, edges = (
        torch.randn(nodes, width, device=device, requires_grad=True),
        torch.randint(nodes, (2, count), device=device),
    )
    forwards = {
        "tnlearn": lambda h: layer(h, edges),
        "literal, on TNLinear": lambda h: literal(layer, compiled_mlp, h, edges),
        "literal, eager": lambda h: literal(layer, eager_mlp, h, edges),
    }
    contenders = {
        key: training_step(forward, [h], list(layer.parameters())) for key, forward in forwards.items()
    }
    rounds = 3 if device == "cpu" and count >= 10**6 else 5
    # Rounding flips a few ReLUs and maxima, which moves their gradients.
    race("Message passing", name, contenders, rounds, agree=list(forwards)[1:], tolerance=5e-3)


def test_time_is_linear_in_the_edges(record, device):
    layer = TNMessagePassing(16, 16, 16, symbolic_expression="x + x**2 + sin(x)", device=device)
    h = torch.randn(20_000, 16, device=device, requires_grad=True)

    def row(count):
        edges = torch.randint(len(h), (2, count), device=device)
        step = training_step(lambda h: layer(h, edges), [h], list(layer.parameters()))
        best = min(seconds(step, device) for _ in range(3))
        return {"ms": 1e3 * best, "ns for each edge": 1e9 * best / count}

    counts = (1_000_000, 2_000_000, 4_000_000)
    record("Message passing among 20,000 nodes", lambda: {f"{n:,} edges": row(n) for n in counts})
