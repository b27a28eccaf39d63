"""Writes `layers-VERSION.pt.xz`: pickles and state dicts of every kind of layer, with inputs and outputs.

Run it once for each release, with that release on the path: `PYTHONPATH=RELEASE python write_layers.py`.
"""

import io
import lzma
import warnings
from pathlib import Path

import torch
from torch import nn

import tnlearn as tn

PLAIN, PRODUCT = "2@x + x**2 + torch.sin(x)", "x + <a, x>*<b, tanh(x)> + <x, x>"


def converted(expression):
    model = nn.Sequential(
        nn.Conv1d(4, 2, 2),
        nn.ConvTranspose1d(2, 3, 2),
        nn.TransformerEncoderLayer(4, 2, 3, 0.0, batch_first=True),
        nn.Linear(4, 2),
    )
    with warnings.catch_warnings(action="ignore"):
        return tn.convert(model, expression)


def recurrent(kind, **options):
    return lambda e: kind(3, 2, symbolic_expression=e, **options), [(4, 2, 3)]


def convolution(kind, rank, **options):
    return lambda e: kind(2, 2, 2, symbolic_expression=e, **options), [(1, 2, *[3] * rank)]


# For each kind: what builds it from an expression, and its inputs or their shapes.
KINDS = {
    "linear": (lambda e: tn.TNLinear(3, 2, e), [(4, 3)]),
    "mlp": (lambda e: tn.TNMLP((3, 2, 2, 1), ["tanh", torch.sin], e), [(4, 3)]),
    "conv1d": convolution(tn.TNConv1d, 1, padding="same", padding_mode="reflect"),
    "conv2d": convolution(tn.TNConv2d, 2, padding=1, stride=2, groups=2),
    "conv3d": convolution(tn.TNConv3d, 3, bias=False),
    "transposed1d": convolution(tn.TNConvTranspose1d, 1, stride=2, output_padding=1),
    "transposed2d": convolution(tn.TNConvTranspose2d, 2, groups=2),
    "transposed3d": convolution(tn.TNConvTranspose3d, 3, padding=1),
    "rnn": recurrent(tn.TNRNN, nonlinearity="relu"),
    "lstm": recurrent(tn.TNLSTM, bidirectional=True),
    "gru": recurrent(tn.TNGRU, num_layers=2, batch_first=True),
    "gru on the input": recurrent(tn.TNGRU, basis_on="input"),
    "rnn cell": (recurrent(tn.TNRNNCell)[0], [(2, 3), (2, 2)]),
    "lstm cell": (recurrent(tn.TNLSTMCell)[0], [(2, 3)]),
    "gru cell": (recurrent(tn.TNGRUCell)[0], [(2, 3), (2, 2)]),
    "attention": (lambda e: tn.TNMultiheadAttention(4, 2, symbolic_expression=e), [(3, 2, 4)] * 3),
    "cross attention": (
        lambda e: tn.TNMultiheadAttention(4, 2, add_bias_kv=True, kdim=3, vdim=2, symbolic_expression=e),
        [(3, 2, 4), (2, 2, 3), (2, 2, 2)],
    ),
    "transformer": (lambda e: tn.TNTransformer(4, 2, 1, 1, 3, symbolic_expression=e), [(3, 2, 4)] * 2),
    "gmlp": (lambda e: tn.TNGMLP(2, 3, 2, 2, 2, 1, symbolic_expression=e), [(2, 2, 3)]),
    "messages": (
        lambda e: tn.TNMessagePassing(2, 2, 2, "tanh", "attention", e),
        [(3, 2), torch.tensor([[0, 1, 2, 2], [1, 0, 0, 1]])],
    ),
    "converted": (converted, [(2, 4, 4)]),
}
CASES = [
    *[(kind, PLAIN) for kind in KINDS],
    *[(kind, PRODUCT) for kind in ("linear", "conv2d", "transposed1d", "lstm", "gru cell", "attention")],
    *[(kind, "x") for kind in ("linear", "conv2d", "lstm")],
    ("linear", "sin(3*x)"),
    ("converted", "x + <a, x>*<b, x>"),
]


def output_of(layer, inputs):
    output = layer.eval()(*inputs)
    return output[0] if isinstance(output, tuple) else output


if __name__ == "__main__":
    torch.manual_seed(0)
    stored = []
    for kind, expression in CASES:
        build, shapes = KINDS[kind]
        layer = build(expression)
        inputs = [torch.randn(shape) if isinstance(shape, tuple) else shape for shape in shapes]
        for parameter in layer.parameters():  # a block of zeros would hide its term
            nn.init.uniform_(parameter, -0.5, 0.5)
        output = output_of(layer, inputs).detach()
        stored.append((kind, expression, layer, layer.state_dict(), inputs, output))
    torch.save(stored, file := io.BytesIO())
    Path(__file__).with_name(f"layers-{tn.__version__}.pt.xz").write_bytes(lzma.compress(file.getvalue()))
