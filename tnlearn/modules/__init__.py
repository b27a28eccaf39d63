"""Layers with task-based neurons."""

from tnlearn.modules.linear import TNLinear as TNLinear
from tnlearn.modules.mlp import TNMLP as TNMLP
from tnlearn.modules.transformer import TNTransformer as TNTransformer
from tnlearn.modules.transformer import TNTransformerDecoder as TNTransformerDecoder
from tnlearn.modules.transformer import TNTransformerDecoderLayer as TNTransformerDecoderLayer
from tnlearn.modules.transformer import TNTransformerEncoder as TNTransformerEncoder
from tnlearn.modules.transformer import TNTransformerEncoderLayer as TNTransformerEncoderLayer
from tnlearn.modules.attention import TNMultiheadAttention as TNMultiheadAttention
from tnlearn.modules.gmlp import TNGMLP as TNGMLP
from tnlearn.modules.graph import TNMessagePassing as TNMessagePassing
from tnlearn.modules.cells import TNGRUCell as TNGRUCell
from tnlearn.modules.cells import TNLSTMCell as TNLSTMCell
from tnlearn.modules.cells import TNRNNCell as TNRNNCell
from tnlearn.modules.recurrent import TNGRU as TNGRU
from tnlearn.modules.recurrent import TNLSTM as TNLSTM
from tnlearn.modules.recurrent import TNRNN as TNRNN
from tnlearn.modules.conv import TNConv1d as TNConv1d
from tnlearn.modules.conv import TNConv2d as TNConv2d
from tnlearn.modules.conv import TNConv3d as TNConv3d
from tnlearn.modules.conv import TNConvTranspose1d as TNConvTranspose1d
from tnlearn.modules.conv import TNConvTranspose2d as TNConvTranspose2d
from tnlearn.modules.conv import TNConvTranspose3d as TNConvTranspose3d
from tnlearn.modules.conversion import convert as convert
from tnlearn.modules.importer import import_state_dict as import_state_dict
