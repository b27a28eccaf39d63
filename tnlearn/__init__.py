"""Task-based neurons for PyTorch, compiled to fused Triton kernels.

Names load on first use, so `import tnlearn` imports neither torch nor scikit-learn.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tnlearn.errors import BackendError, ExpressionError, InputError

if TYPE_CHECKING:
    from tnlearn import init  # noqa: F401
    from tnlearn.estimators import *  # noqa: F403
    from tnlearn.modules import *  # noqa: F403
    from tnlearn.modules.curves.plotting import plot  # noqa: F401
    from tnlearn.modules.curves.refitting import refit  # noqa: F401
    from tnlearn.neuron import CompiledNeuron, compile  # noqa: F401
    from tnlearn.runtime.router import backend  # noqa: F401
    from tnlearn.search import *  # noqa: F403
    from tnlearn.search.edges import formula  # noqa: F401

__version__ = "1.2.0"

_EXPORTS = {
    "neuron": "compile CompiledNeuron",
    "runtime.router": "backend",
    "modules": "TNLinear TNMLP TNConv1d TNConv2d TNConv3d TNConvTranspose1d TNConvTranspose2d TNConvTranspose3d "
    "TNRNN TNLSTM TNGRU TNRNNCell TNLSTMCell TNGRUCell TNTransformer TNTransformerEncoder TNTransformerDecoder "
    "TNTransformerEncoderLayer TNTransformerDecoderLayer TNGMLP TNMultiheadAttention TNMessagePassing "
    "convert import_state_dict",
    "modules.curves.plotting": "plot",
    "modules.curves.refitting": "refit",
    "estimators": "MLPRegressor MLPClassifier DataPreprocessor",
    "search.edges": "formula",
    "search": "VecSymRegressor Regressor RLRegressor LLMSymRegressor PolyTensorRegressor",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

# `compile` and `plot` are left out, so that `from tnlearn import *` hides neither Python's nor matplotlib's.
__all__ = ["BackendError", "ExpressionError", "InputError"]
__all__ += [name for name in _HOMES if name not in ("compile", "plot")]


def __getattr__(name: str) -> Any:
    if name in ("init", "modules", "estimators", "search"):
        return importlib.import_module(f"tnlearn.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tnlearn' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"tnlearn.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, "init"})
