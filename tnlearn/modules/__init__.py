"""Layers with task-based neurons."""

from tnlearn.modules.attention import TNMultiheadAttention
from tnlearn.modules.cells import TNGRUCell, TNLSTMCell, TNRNNCell
from tnlearn.modules.conv import (
    TNConv1d,
    TNConv2d,
    TNConv3d,
    TNConvTranspose1d,
    TNConvTranspose2d,
    TNConvTranspose3d,
)
from tnlearn.modules.conversion.swap import convert
from tnlearn.modules.gmlp import TNGMLP
from tnlearn.modules.graph import TNMessagePassing
from tnlearn.modules.importer.layers import import_state_dict
from tnlearn.modules.linear import TNLinear
from tnlearn.modules.mlp import TNMLP
from tnlearn.modules.recurrent import TNGRU, TNLSTM, TNRNN
from tnlearn.modules.transformer import (
    TNTransformer,
    TNTransformerDecoder,
    TNTransformerDecoderLayer,
    TNTransformerEncoder,
    TNTransformerEncoderLayer,
)

__all__ = [
    "TNGMLP",
    "TNGRU",
    "TNLSTM",
    "TNMLP",
    "TNRNN",
    "TNConv1d",
    "TNConv2d",
    "TNConv3d",
    "TNConvTranspose1d",
    "TNConvTranspose2d",
    "TNConvTranspose3d",
    "TNGRUCell",
    "TNLSTMCell",
    "TNLinear",
    "TNMessagePassing",
    "TNMultiheadAttention",
    "TNRNNCell",
    "TNTransformer",
    "TNTransformerDecoder",
    "TNTransformerDecoderLayer",
    "TNTransformerEncoder",
    "TNTransformerEncoderLayer",
    "convert",
    "import_state_dict",
]
