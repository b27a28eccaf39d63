"""Where the grammar and the kernel templates are."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
# Inside the package when it is installed, beside it in a checkout.
_ROOT = _PACKAGE if (_PACKAGE / "grammar").is_dir() else _PACKAGE.parent

GRAMMAR = _ROOT / "grammar" / "neuron.lark"
KERNELS = _ROOT / "kernels"
