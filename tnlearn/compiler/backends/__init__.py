"""The table of backends. Each has a column of spellings in the function table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backend:
    """One row. In its spellings `{0}` is a number, and `{like}` a variable of the wanted type and shape.

    Args:
        name: its column in the function table, and the module of its emitter in this folder.
        routes: the ways in which it runs a layer.
        devices: the kinds of device on which "auto" may take it; empty for all.
        constant: a number where a function wants a tensor.
        filled: a number in the shape of the input.
        number: a mask as 0 and 1.
        is_compiled: whether a compiler sees the code. Such a backend computes the functions that it lacks from
            their definitions, and may contract a product and a sum into one FMA.
        rounds_literals: whether a bare number in a function's arguments is rounded to float32.
    """

    name: str
    routes: tuple[str, ...]
    devices: tuple[str, ...]
    constant: str
    filled: str
    number: str = "{0}.to({like}.dtype)"
    is_compiled: bool = False
    rounds_literals: bool = False


_TILE = "tl.full({like}.shape, {0}, {like}.dtype)"
_VECTOR = "full({like}, {0})"
_ROWS = (
    Backend("triton", ("fused", "expand"), ("cuda",), _TILE, _TILE, is_compiled=True, rounds_literals=True),
    Backend("native", ("native",), ("cpu",), _VECTOR, _VECTOR, "where({0}, 1.0, 0.0)", is_compiled=True),
    Backend("torch", ("torch",), (), "{like}.new_full((), {0})", "torch.full_like({like}, {0})"),
)

BACKENDS = {row.name: row for row in _ROWS}
"""The rows by name, in the order in which "auto" tries them. The last is the reference for the others."""
