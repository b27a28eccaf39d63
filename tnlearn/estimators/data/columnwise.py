"""Functions of one number with settings for each column. They are written once, for torch and for native code."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tnlearn.compiler.ir import X, learned, walk
from tnlearn.compiler.reading.parser import rule, substitute
from tnlearn.runtime.basis import basis_of


class Columnwise:
    """A formula in x. Each of `parts` names a formula in x and the earlier parts; any other name is a setting."""

    def __init__(self, formula: str, **parts: str) -> None:
        node = rule(formula)
        for name, text in reversed(parts.items()):
            node = substitute(node, {name: rule(text)})
        self.settings = sorted(leaf.name for leaf in walk([node]) if leaf.op == "var" and leaf is not X)
        self.term = substitute(node, {name: learned(name, 0) for name in self.settings})
        self.basis = basis_of((self.term,))

    def __call__(self, x: Tensor, settings: Mapping[str, Tensor]) -> Tensor:
        """Its value at x, of (..., columns), for settings of (columns,)."""
        return self.basis.torch.terms(x, *[settings[name].to(x) for name in self.settings])[0]

    def matrix(self, settings: Mapping[str, Tensor]) -> Tensor:
        """The settings as a kernel takes them."""
        return torch.stack([settings[name] for name in self.settings])
