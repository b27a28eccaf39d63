"""The source of one kind of layer, as a person would take it away."""

import os
import subprocess
import sys

import pytest

import tnlearn
from tests.support import DEVICE
from tnlearn.__main__ import main

SCRIPT = """
import sys, torch
sys.modules["tnlearn"] = None  # importing it now fails
import plain, learning

def check(module, by_hand, dtype, tolerance, **shapes):
    tensors = {name: torch.randn(shape).to(sys.argv[1], dtype).requires_grad_() for name, shape in shapes.items()}
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in tensors.items()}
    got, want = module.linear(**tensors), by_hand(**exact)
    dy = torch.randn_like(got)
    pairs = zip(torch.autograd.grad(got, list(tensors.values()), dy), torch.autograd.grad(want, list(exact.values()), dy.double()))
    for ours, theirs in [(got, want), *pairs]:
        assert (ours - theirs).norm() < tolerance * theirs.norm(), (ours, theirs)

for dtype, tolerance in [(torch.float32, 3e-6), (torch.bfloat16, 2e-2)]:
    check(plain, lambda x, weight, bias: torch.cat([x, x**2, x.sin()], -1) @ weight.T + bias,
          dtype, tolerance, x=(2, 35, 18), weight=(17, 54), bias=(17,))
check(learning, lambda x, weight, inner: ((inner * x).erfc() @ weight[:, :3].T) ** 2 + x.tanh() @ weight[:, 3:].T,
      torch.float64, 1e-12, x=(70, 3), weight=(2, 6), inner=(1, 3))

# A tensor that is still to be negated, and a gradient of zeros that has no memory.
x, weight = torch.tensor([[1 + 2j]], device=sys.argv[1]).conj().imag, torch.eye(1, 3).to(sys.argv[1]).requires_grad_()
(y := plain.linear(x, weight)).sgn().sum().backward()
assert y.tolist() == [[-2]] and weight.grad.tolist() == [[0, 0, 0]], (y, weight.grad)
"""


def test_the_linear_source_runs_without_tnlearn(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tnlearn", "--only", "linear", "x + x**2 + sin(x)"])
    main()
    (tmp_path / "plain.py").write_text(capsys.readouterr().out)
    learning = tnlearn.compile("<w, erfc(a*x)>**2 + legendre(tanh(x), 1); a=1")
    (tmp_path / "learning.py").write_text(learning.source_of("linear"))
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    child = subprocess.run([sys.executable, "-c", SCRIPT, DEVICE], capture_output=True, text=True, env=env)
    assert child.returncode == 0, child.stderr[-3000:]


@pytest.mark.parametrize("kind", ["linear", "conv", "recurrent", "expand"])
def test_a_kind_has_only_its_own_kernels_and_helpers(kind):
    source = tnlearn.compile("x + sin(x)").source_of(kind)
    others = {"linear", "conv", "recurrent", "expand"} - {kind}
    assert f"def {kind}_forward" in source and not any(f"def {other}_forward" in source for other in others)
    assert "def sin(" in source and "def wrap(" in source and "def nan_to_num" not in source


def test_an_unknown_kind():
    with pytest.raises(ValueError, match="choose from linear"):
        tnlearn.compile("x").source_of("dense")
