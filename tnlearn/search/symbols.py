"""Columns' names as SymPy symbols. A name is only ever the text of a symbol, and is never parsed."""

import re
from collections.abc import Sequence
from typing import Any

import sympy
from sympy.printing.numpy import SciPyPrinter


def symbol(name: str) -> Any:
    return sympy.Symbol(name, real=True)


class _WithoutSymbols(SciPyPrinter):
    """The code that `lambdify` writes for a form, with 0 in place of each symbol."""

    def _print_Symbol(self, _: Any) -> str:
        return "0"


def unambiguous(names: Sequence[str], forms: Sequence[Any]) -> list[str]:
    """`names`, with a ' after each that `forms` also need for a function or a constant, such as sin or pi.

    `lambdify` would let such a symbol hide the function. A name with a ' is no identifier, so it hides nothing.
    """
    printer = _WithoutSymbols({"fully_qualified_modules": False, "allow_unknown_functions": True})
    words = {word for form in forms for word in re.findall(r"\b[A-Za-z_]\w*", printer.doprint(form))}
    words |= {type(call).__name__ for form in forms for call in form.atoms(sympy.Function)}
    taken, result = words | set(names), []
    for name in names:
        if name in words:
            while name in taken:
                name += "'"
        result.append(name)
    return result
