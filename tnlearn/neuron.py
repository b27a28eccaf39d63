"""`compile`, and the `CompiledNeuron` that it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tnlearn.compiler.backends import native, triton
from tnlearn.compiler.canonical import read_terms
from tnlearn.compiler.ir import Node
from tnlearn.compiler.lower import missing
from tnlearn.compiler.reading.printer import show_neuron, show_term
from tnlearn.errors import BackendError, InputError
from tnlearn.locks import COMPILING
from tnlearn.ops.expand import expand
from tnlearn.ops.linear.op import linear
from tnlearn.ops.linear.recording import record_launches
from tnlearn.runtime import gpus
from tnlearn.runtime.basis import basis_of
from tnlearn.runtime.native.program import tiling_of
from tnlearn.runtime.offline.resources import Resources, compile_launches
from tnlearn.runtime.router import DTYPES, is_fast

Inner = Mapping[str, Tensor] | torch.nn.ParameterDict


class CompiledNeuron:
    """The terms of an expression, and the kernels that compute them. Make one with `tnlearn.compile`.

    Attributes:
        terms: the text of each term in its standard form, in written order. A family such as `bspline(x)` is one
            term. Each compiles back to itself, unless it shares a weight or has a learned parameter.
        expression: the terms joined by " + ", then the learned parameters' declarations. A neuron pickles as this.
        blocks: how many blocks of weights a layer holds, side by side. A family has one for each member.
        learned: the names of the parameters inside the terms, such as the "a" of "sin(a*x); a=2".
        has_products: whether it has products of projections such as `<w1, x>*<w2, x>`, a weight that terms share,
            or a term without a weight. If not, a layer is a plain sum of terms.
    """

    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self._nodes = nodes
        self.basis = basis_of(nodes)
        self.description = self.basis.description
        self.terms = tuple(map(show_term, nodes))
        self.expression = self.basis.expression
        self.blocks = self.basis.blocks
        self.learned = tuple(parameter.name for parameter in self.description.learned)
        self.has_products = not self.basis.is_sum

    @property
    def parts(self) -> tuple[CompiledNeuron, ...]:
        """Each of `terms` as a neuron by itself, with the declarations that it needs."""
        return tuple(compile(show_neuron([node])) for node in self._nodes)

    @property
    def source(self) -> str:
        """The Triton module that runs on a GPU. Reading it needs neither a GPU nor Triton."""
        return self.basis.source

    @property
    def torch_source(self) -> str:
        """The torch module of the "torch" route."""
        return self.basis.torch_source

    @property
    def native_source(self) -> str:
        """The Numba modules that a float32 linear layer runs on the "native" route. Reading it compiles nothing."""
        return native.source(self.description, tiling_of(torch.float32))

    def source_of(self, kind: str) -> str:
        """The Triton source for one `kind` of layer: "linear", "conv", "recurrent" or "expand" (the terms alone).

        The linear ones end with a function `linear(x, weight, bias)` that has autograd. Saved as a file, they
        run without tnlearn. With a family or a learned parameter, convolutions and recurrent layers use "expand".

        >>> "def linear(x, weight, bias=None)" in compile("x + sin(x)").source_of("linear")
        True
        """
        if kind not in triton.KINDS:
            raise ValueError(f"unknown kind of layer {kind!r}; choose from {', '.join(triton.KINDS)}")
        with COMPILING:
            return triton.source(self.description, kind)

    def starting_values(
        self, features: int, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> dict[str, Tensor]:
        """A new tensor for each learned parameter, by name, for a layer whose input has so many `features`.

        One that was declared after ";" is (features,), and one of a family with `learn=True` is (n, features).
        `device` and `dtype` are those of the tensors.

        >>> compile("x + sin(a*x); a=2").starting_values(3)
        {'a': tensor([2., 2., 2.])}
        """
        values = {}
        for parameter in self.description.learned:
            rows = torch.tensor(parameter.starts, device=device, dtype=dtype)[:, None].repeat(1, features)
            values[parameter.name] = rows[0].clone() if parameter.term is None else rows
        return values

    def expand(self, x: Tensor, inner: Inner | None = None) -> Tensor:
        """The value of each term at `x`, side by side: (..., width) to (..., blocks * width).

        With products of projections, they are the functions that the blocks of weights multiply.
        `inner` has the learned parameters, as a layer's does. Without it they are at their starting values.

        >>> compile("x + x**2").expand(torch.tensor([2.0, 3.0]))
        tensor([2., 3., 4., 9.])
        """
        e = expand(self.basis, x, self.parameters(inner, x))
        if not self.has_products:
            return e
        members = e.unflatten(-1, (self.basis.size, x.shape[-1]))
        return members[..., list(self.description.block_members), :].flatten(-2)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, inner: Inner | None = None
    ) -> Tensor:
        """What `TNLinear` computes, as a function: sum_k W_k f_k(x) + b, of (..., out).

        Args:
            x: (..., in).
            weight: (out, blocks * in), the terms' blocks side by side.
            bias: (out,), or None.
            inner: the learned parameters by name, as in a layer's `inner`. None is their starting values.

        >>> compile("x + x**2").linear(torch.tensor([3.0]), torch.tensor([[1.0, 10.0]]))
        tensor([93.])
        """
        return linear(self.basis, x, weight, bias, self.parameters(inner, x) if self.learned else ())

    def parameters(self, inner: Inner | None, x: Tensor, axis: int = -1) -> list[Tensor]:
        """The tensors of `inner` in the order of `learned`, checked against the features of `x` along `axis`."""
        if not self.learned:
            return []
        if not isinstance(x, Tensor) or x.dim() == 0 or x.dtype not in DTYPES:
            raise InputError("the input must be a real floating-point tensor with an axis")
        features = x.shape[axis]
        if inner is None:
            dtype = torch.promote_types(x.dtype, torch.float32)
            return list(self.starting_values(features, x.device, dtype).values())
        tensors = []
        for parameter in self.description.learned:
            if parameter.name not in inner:
                raise InputError(
                    f"inner lacks '{parameter.name}'; this neuron learns {', '.join(self.learned)}"
                )
            tensor = inner[parameter.name]
            shape = (features,) if parameter.term is None else (parameter.rows, features)
            if tensor.shape != shape or tensor.device != x.device or tensor.dtype not in DTYPES:
                raise InputError(
                    f"for an input of {tuple(x.shape)} on {x.device}, '{parameter.name}' must be {shape}, floating "
                    f"point and there too; it is {tuple(tensor.shape)}, {tensor.dtype}, on {tensor.device}"
                )
            tensors.append(tensor)
        return tensors

    def resources(
        self,
        gpu: str = "sm_90",
        in_features: int = 64,
        out_features: int = 64,
        dtype: torch.dtype = torch.bfloat16,
        rows: int = 65536,
        route: str = "fused",
    ) -> dict[str, Resources]:
        """Registers, spills, shared memory and PTX of each kernel of a linear layer's forward and backward.

        Args:
            gpu: an architecture or a card to compile for, such as "sm_80" or "H100". No GPU needs to be present.
            in_features, out_features, dtype: those of the layer.
            rows: the size of the batch.
            route: "fused" or "expand".

        Returns:
            A `Resources` for each kernel's name, with `registers`, `spills`, `shared`, `tensor_cores` and `ptx`.
        """
        sizes = (rows, in_features, out_features)
        if route not in ("fused", "expand") or dtype not in DTYPES or min(sizes) < 1:
            raise ValueError(
                "resources needs the route 'fused' or 'expand', a floating dtype and positive sizes"
            )
        if lacking := missing(self.basis.nodes, "triton"):
            raise BackendError(f"there are no kernels: Triton has no {', '.join(lacking)}")
        launches = record_launches(self.basis, gpus.named(gpu), route, is_fast(dtype), dtype, *sizes)
        return {found.kernel: found for found in compile_launches(launches)}

    def __reduce__(self) -> tuple[Any, ...]:
        return compile, (self.expression,)

    def __repr__(self) -> str:
        return f"CompiledNeuron({self.expression!r})"


def compile(expression: str | Sequence[str] | CompiledNeuron) -> CompiledNeuron:
    """The neuron of an expression. It is read by a grammar, and never run as Python.

    Expressions with the same terms give the same object. Kernels are built later, when a layer first needs them.

    Args:
        expression: a formula in x, such as "x + sin(x)"; a list in which each entry is one term; or a
            `CompiledNeuron`, which is returned as it is.

    >>> compile("2@x + 4@x**3 + torch.sin(x)").terms
    ('x', 'x**3', 'sin(x)')
    >>> compile(["x", "2*x**2 - 1"]).terms
    ('x', '1@(2*x**2 - 1)')

    Raises:
        ExpressionError: with the place and the cause.
    """
    if isinstance(expression, CompiledNeuron):
        return expression
    if isinstance(expression, str):
        return _from_text(expression)
    if isinstance(expression, list | tuple) and all(isinstance(entry, str) for entry in expression):
        return _from_text(tuple(expression))
    raise TypeError(
        f"an expression is a string such as 'x + x**2', or a list of strings, not {type(expression).__name__}"
    )


_IN_USE: WeakValueDictionary[tuple[Node, ...], CompiledNeuron] = WeakValueDictionary()


@lru_cache(maxsize=256)
def _from_text(text: str | tuple[str, ...]) -> CompiledNeuron:
    with COMPILING:
        nodes = read_terms(text)
        return _IN_USE.get(nodes) or _IN_USE.setdefault(nodes, CompiledNeuron(nodes))
