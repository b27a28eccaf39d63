"""TNGMLP against the network written out."""

import pytest
import torch
import torch.nn.functional as F

import tnlearn
from tests.modules import eager
from tests.support import DEVICE, ROUTES, assert_near, assert_same_function
from tnlearn import TNGMLP, InputError


def normalised(norm, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * norm.weight + norm.bias


def reference(model, series):
    """One series of (vars, length)."""
    x = eager.apply(model.input_proj, series.T)
    for block in model.blocks:
        z = eager.apply(block.proj_in, normalised(block.norm, x))
        z = z * (1 + torch.erf(z / 2**0.5)) / 2
        u, v = z[:, : z.shape[1] // 2], normalised(block.sgu.norm, z[:, z.shape[1] // 2 :])
        x = x + eager.apply(block.proj_out, u * eager.apply(block.sgu.proj, v.T).T)
    return eager.apply(model.head, normalised(model.final_norm, x).mean(0))


@pytest.mark.parametrize(("expression", "route"), [("x", "auto"), *((eager.EXPRESSION, r) for r in ROUTES)])
def test_it_follows_the_formula(expression, route):
    model = eager.randomised(TNGMLP(3, 7, 4, 16, 3, 2, symbolic_expression=expression, device=DEVICE)).eval()
    exact, x = eager.in_float64(model), torch.randn(2, 3, 7, device=DEVICE)
    with tnlearn.backend(route):
        assert_same_function(model, lambda x: torch.stack([reference(exact, one) for one in x]), [x], 1e-4)


def test_probabilities_and_one_series():
    model, x = TNGMLP(3, 7, 4, 6, symbolic_expression=eager.EXPRESSION).eval(), torch.randn(2, 3, 7)
    powers = model(x).exp()
    assert_near(model.forward_probs(x), powers / powers.sum(1, keepdim=True))
    assert_near(model.forward_probs(x[1]), model.forward_probs(x)[1], 1e-5)


def test_the_defaults():
    model = TNGMLP(3, 100, 5, device="meta")
    block = 2 * 128 + 129 * 512 + 2 * 256 + 101 * 100 + 257 * 128
    assert sum(p.numel() for p in model.parameters()) == 4 * 128 + 4 * block + 2 * 128 + 129 * 5
    assert eager.count_task_based(model) == 14 and model.blocks[0].dropout.p == 0.1


def test_dropout_takes_out_the_branch_and_not_the_residual():
    model, x = TNGMLP(3, 7, 4, 6, dropout=1.0), torch.randn(2, 3, 7)
    assert_near(model(x), model.head(model.final_norm(model.input_proj(x.mT)).mean(1)))


def test_it_learns_when_a_pulse_came():
    """The mean over time is the same for both classes, so only the gating unit can tell them apart."""
    labels = torch.arange(64) % 2
    x = F.one_hot(labels * 4 + torch.randint(4, (64,)), 8)[:, None].float()
    model = TNGMLP(1, 8, 2, 8, 2, 1, 0.0, "x + sin(x)")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    assert torch.equal(model(x).argmax(1), labels)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="must be even"):
        TNGMLP(3, 7, 4, d_model=5, ff_mult=3)
    with pytest.raises(ValueError, match="positive"):
        TNGMLP(3, 0, 4)
    with pytest.raises(InputError, match=r"\(batch, 3, 7\)"):
        TNGMLP(3, 7, 4, 6)(torch.randn(2, 7, 3))


class TestContract(eager.ArchitectureContract):
    def make(self, expression, **factory):
        model = TNGMLP(3, 7, 4, 16, 3, 1, 0.0, expression, **factory)
        for layer in (model.blocks[0].proj_in, model.blocks[0].sgu.proj):
            layer.weight.data /= 3  # squares of gated squares would magnify bfloat16's rounding
        return model

    def shape(self, batch):
        return (batch, 3, 7)
