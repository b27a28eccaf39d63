"""An exported model runs in onnxruntime, without tnlearn."""

import pytest
import torch
from torch import nn

import tnlearn
from tests.support import assert_near

onnxruntime = pytest.importorskip("onnxruntime")


def test_onnxruntime_gives_the_same_outputs_at_any_batch_size(tmp_path):
    model = nn.Sequential(
        tnlearn.TNConv2d(2, 4, 3, padding=1, symbolic_expression="x + cos(x)", groups=2),
        nn.Flatten(),
        tnlearn.TNLinear(4 * 5 * 5, 8, "x + x**2 + gelu(x) + log(abs(x) + 1e-8) + maximum(x, 0.1)*(x < 1)"),
        tnlearn.TNLinear(8, 3, "x + <w1, x>*<w2, tanh(x)>"),
    ).eval()
    file = tmp_path / "model.onnx"
    torch.onnx.export(
        model, (torch.randn(3, 2, 5, 5),), file, input_names=["x"], dynamic_shapes=({0: "batch"},)
    )
    session = onnxruntime.InferenceSession(file)
    for batch in (1, 3000):
        x = torch.randn(batch, 2, 5, 5)
        assert_near(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x), 1e-3)
