"""Accuracy of the architectures on real data. The series ship in the package aeon, and the graphs in networkx."""

import importlib.util
import statistics
from pathlib import Path

import networkx
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tnlearn import TNGMLP, TNMessagePassing

EXPRESSIONS = ("x", "x + x**2 + sin(x)")


def read_series(name, part):
    """(cases, variables, length) and the labels, from a .ts file. aeon is slow to import, so it is only located."""
    aeon = importlib.util.find_spec("aeon") or pytest.skip("needs aeon, for its data")
    lines = (
        (Path(aeon.origin).parent / "datasets" / "data" / name / f"{name}_{part}.ts").read_text().splitlines()
    )
    cases = [line.split(":") for line in lines if line and line[0] not in "#@%"]
    series = [torch.tensor([[float(v) for v in values.split(",")] for values in case[:-1]]) for case in cases]
    return series, [case[-1] for case in cases]


def read_task(name, device):
    """Training and test series, stretched to one length and standardised by the training set, with classes."""
    parts = [read_series(name, part) for part in ("TRAIN", "TEST")]
    length, classes = max(one.shape[1] for one in parts[0][0]), sorted(set(parts[0][1]))
    xs = [
        torch.cat([F.interpolate(one[None], length, mode="linear") for one in series]) for series, _ in parts
    ]
    std, mean = torch.std_mean(xs[0], (0, 2), keepdim=True)
    ys = [torch.tensor([classes.index(label) for label in labels], device=device) for _, labels in parts]
    return [((x - mean) / std).to(device) for x in xs], ys


def gmlp_accuracy(task, expression, epochs, seed):
    (x, x_test), (y, y_test) = task
    torch.manual_seed(seed)
    model = TNGMLP(*x.shape[1:], int(y.max()) + 1, symbolic_expression=expression, device=x.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, epochs * -(-len(x) // 16))
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(16):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        return (model.eval()(x_test).argmax(1) == y_test).float().mean().item()


@pytest.mark.parametrize(("name", "epochs"), [("BasicMotions", 10), ("JapaneseVowels", 8)])
def test_gmlp(record, device, name, epochs):
    """Sets of the UEA archive (Bagnall et al., 2018), with their own splits. The last epoch's model is scored."""
    task = read_task(name, device)
    record(
        "TNGMLP at its defaults: test accuracy",
        lambda: {
            name: {expression: gmlp_accuracy(task, expression, epochs, 0) for expression in EXPRESSIONS}
        },
    )


def karate_accuracy(aggregation, expression, seed, device):
    """Nine members of each side are known. Each step hides a third of them, and learns to tell their sides."""
    graph, generator = networkx.karate_club_graph(), np.random.default_rng(seed)
    edges = torch.tensor(list(graph.to_directed().edges), device=device).T
    sides = np.array([graph.nodes[node]["club"] == "Officer" for node in graph])
    known = np.stack([generator.choice(np.flatnonzero(sides == side), 9, replace=False) for side in (0, 1)])
    labels, h = torch.tensor(sides, device=device).long(), torch.zeros(len(sides), 2, device=device)
    h[known.ravel()] = F.one_hot(labels[known.ravel()]).float()
    torch.manual_seed(seed)
    first, second = (
        TNMessagePassing(n, 16, m, "tanh", aggregation, expression, device) for n, m in ((2, 16), (16, 2))
    )
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], 0.005, fused=True)
    for _ in range(100):
        shown, hidden = h.clone(), generator.permuted(known, axis=1)[:, :3].ravel()
        shown[hidden] = 0
        optimizer.zero_grad()
        F.cross_entropy(second(first(shown, edges), edges)[hidden], labels[hidden]).backward()
        optimizer.step()
    right = second(first(h, edges), edges).argmax(1) == labels
    return right[np.setdiff1d(np.arange(len(sides)), known)].float().mean().item()


@pytest.mark.cpu
def test_message_passing(record, device):
    """Zachary's karate club (1977)."""

    def mean(aggregation, expression):
        return statistics.mean(karate_accuracy(aggregation, expression, seed, device) for seed in range(3))

    record(
        "TNMessagePassing on the karate club: accuracy on the 16 unlabelled members, mean of three draws",
        lambda: {
            aggregation: {expression: mean(aggregation, expression) for expression in ("x", "x + sin(x)")}
            for aggregation in ("sum", "mean", "max", "attention")
        },
    )
