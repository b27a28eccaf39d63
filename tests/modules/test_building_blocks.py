"""One model of every block in the map of docs/architectures.md."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import tnlearn
from tests.support import DEVICE

NEURON = {"symbolic_expression": "x + sin(x)"}
WIDTH, LENGTH = 8, 6


class Everything(nn.Module):
    """From tokens of (batch, LENGTH) to two logits."""

    def __init__(self):
        super().__init__()
        block = {"dim_feedforward": 16, "dropout": 0.0, "activation": "gelu", "batch_first": True, **NEURON}
        self.embedding = nn.Sequential(nn.Embedding(5, WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(0.05))
        self.convolutions = nn.Sequential(
            nn.Unflatten(2, (1, 2, 3)),
            tnlearn.TNConv3d(WIDTH, WIDTH, 1, padding="valid", **NEURON),
            nn.Flatten(2, 3),
            tnlearn.TNConv2d(WIDTH, WIDTH, 2, padding="same", **NEURON),
            nn.Flatten(2),
            tnlearn.TNConv1d(WIDTH, WIDTH, 3, padding="same", **NEURON),
            nn.PReLU(WIDTH),
        )
        self.gru, self.lstm = (
            kind(WIDTH, WIDTH, batch_first=True, **NEURON) for kind in (tnlearn.TNGRU, tnlearn.TNLSTM)
        )
        self.blocks = nn.Sequential(
            *(tnlearn.TNTransformerEncoderLayer(WIDTH, 2, norm_first=pre, **block) for pre in (True, False))
        )
        self.attention = tnlearn.TNMultiheadAttention(WIDTH, 2, batch_first=True, **NEURON)
        self.messages = tnlearn.TNMessagePassing(WIDTH, WIDTH, WIDTH, aggregation="mean", **NEURON)
        self.gmlp = tnlearn.TNGMLP(WIDTH, LENGTH, WIDTH, WIDTH, 2, 1, 0.0, **NEURON)
        self.gru_cell, self.lstm_cell = (
            tnlearn.TNGRUCell(WIDTH, WIDTH, **NEURON),
            tnlearn.TNLSTMCell(WIDTH, WIDTH, **NEURON),
        )
        self.head = nn.Sequential(
            tnlearn.TNMLP((WIDTH,) * 3, "tanh", **NEURON), tnlearn.TNLinear(WIDTH, 2, **NEURON)
        )

    def forward(self, tokens):
        embedded = self.embedding(tokens)
        x = embedded + self.convolutions(embedded.mT).mT
        x = self.blocks(x + self.lstm(self.gru(x)[0])[0])
        x = x + self.attention(x, embedded, embedded, need_weights=False)[0]
        nodes = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
        chains = torch.stack([nodes[:, :-1], nodes[:, 1:]]).flatten(1)
        summary = self.gmlp((x + self.messages(x.flatten(0, 1), chains).view(x.shape)).mT)
        state = self.gru_cell(x[:, -1], summary)
        return self.head(summary + self.lstm_cell(x[:, 0], (state, state))[0])


def test_the_model_has_every_class_that_the_map_names():
    page = (Path(__file__).parents[2] / "docs" / "architectures.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`(?:nn\.([A-Z]\w+)|(TN\w+))", page.partition("## Other building blocks")[2]))
    assert len(named) > 10
    assert {torchs or ours for torchs, ours in named} <= {type(m).__name__ for m in Everything().modules()}


def test_it_learns_and_every_parameter_moves():
    model, tokens = Everything().to(DEVICE), torch.randint(5, (24, LENGTH), device=DEVICE)
    labels = (tokens[:, 1] > tokens[:, 4]).long()
    start, optimizer = (
        [p.detach().clone() for p in model.parameters()],
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), labels).backward()
        optimizer.step()
    assert (model.eval()(tokens).argmax(1) == labels).float().mean() > 0.9
    assert not any(map(torch.equal, start, model.parameters()))
