"""The six convolutions: one implementation for any rank, and a thin class for each."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from tnlearn.errors import InputError
from tnlearn.modules.curves.edges import EdgeModule
from tnlearn.modules.starts import Weight
from tnlearn.modules.tracing import fx_call
from tnlearn.neuron import CompiledNeuron, compile
from tnlearn.ops.conv.geometry import Geometry, Sizes, same_padding
from tnlearn.ops.conv.op import conv, route

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def _per_axis(name: str, value: Any, rank: int, least: float) -> Sizes:
    """`value` as one integer for each axis. A lone integer, bare or in a sequence, serves for all."""
    try:
        values = tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
    except TypeError:
        raise TypeError(f"{name} must be an integer or a tuple of integers, not {value!r}") from None
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must have one number for each of {rank} spatial axes, not {value!r}")
    if min(values) < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
    return values * (rank // len(values))


class _ConvNd(EdgeModule):
    """What plain and transposed convolutions share. A subclass sets `padding`."""

    rank: ClassVar[int]
    transposed: bool
    padding: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int],
        dilation: int | Sequence[int],
        groups: int,
        symbolic_expression: str | CompiledNeuron,
        bias: bool,
        **factory: Any,
    ) -> None:
        nn.Module.__init__(self)  # the twin's constructor would make a weight of its own
        self.neuron = compile(symbolic_expression)
        (self.groups,) = _per_axis("groups", groups, 1, 1)
        (self.in_channels,) = _per_axis("in_channels", in_channels, 1, 1)
        (self.out_channels,) = _per_axis("out_channels", out_channels, 1, 1)
        for name, channels in (("in_channels", self.in_channels), ("out_channels", self.out_channels)):
            if channels % self.groups:
                raise ValueError(f"{name} must be divisible by groups, but they are {channels} and {groups}")
        self.kernel_size = _per_axis("kernel_size", kernel_size, self.rank, 1)
        self.stride = _per_axis("stride", stride, self.rank, 1)
        self.dilation = _per_axis("dilation", dilation, self.rank, 1)
        self.output_padding = (0,) * self.rank
        self.padding_mode = "zeros"
        self.weight = nn.Parameter(torch.empty(self._weight_shape(self.neuron.blocks), **factory))
        offsets = nn.Parameter(torch.empty(self.out_channels, **factory)) if bias else None
        self.register_parameter("bias", offsets)
        self._add_inner(self.in_channels, **factory)
        self.reset_parameters()

    def term_weights(self) -> tuple[Tensor, ...]:
        """Each term's block, in the shape of the `torch.nn` twin's weight, as a view of `weight`."""
        axis, weight = 0 if self.transposed else 1, self.weight
        width = self._weight_shape(1)[axis]
        return tuple([weight.narrow(axis, k * width, width) for k in range(self.neuron.blocks)])

    def _weight_shape(self, blocks: int) -> Sizes:
        wide = blocks * self.in_channels
        rows, cols = (wide, self.out_channels) if self.transposed else (self.out_channels, wide)
        return rows, cols // self.groups, *self.kernel_size

    def _batched(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(f"the input must be a tensor, not {type(input).__name__}")
        if input.dim() - self.rank not in (1, 2) or input.size(-self.rank - 1) != self.in_channels:
            axes = ("length", "height, width", "depth, height, width")[self.rank - 1]
            shape = f"{self.in_channels}, {axes}"
            raise InputError(f"the input must be (batch, {shape}) or ({shape}), not {tuple(input.shape)}")
        return input if input.dim() == self.rank + 2 else input.unsqueeze(0)

    def _prepared(self, input: Tensor) -> tuple[Tensor, Geometry]:
        """The batched input of the convolution itself, and its geometry."""
        raise NotImplementedError

    def _convolve(self, input: Tensor, x: Tensor, geometry: Geometry) -> Tensor:
        """The output for `input`, from what `_prepared` gave."""
        neuron = self.neuron
        learned = neuron.parameters(self.inner, x, axis=1) if neuron.learned else ()
        y = conv(neuron.basis, x, self.weight, self.bias, geometry, learned)
        return y if input.dim() == x.dim() else y.squeeze(0)

    def route(self, x: Tensor) -> str:
        batched, geometry = self._prepared(x)
        return route(self.neuron.basis, batched, self.weight, geometry)

    def _weights_with_terms(self) -> list[Weight]:
        taps = math.prod(self.kernel_size)
        fan_in = self.in_channels // self.groups * taps
        if not self.transposed:
            return [Weight(self.weight, 1, fan_in, 1 / math.sqrt(fan_in))]
        bound = 1 / math.sqrt(self.out_channels // self.groups * taps)  # as in torch
        return [Weight(self.weight, 0, fan_in / math.prod(self.stride), bound)]

    def _by_input(self, blocks: Tensor) -> Tensor:
        if not self.transposed:
            blocks = blocks.unflatten(1, (self.groups, -1)).transpose(2, 3).flatten(1, 2)
        return blocks.flatten(2)

    def _as_twins(self, by_input: Tensor) -> Tensor:
        blocks = by_input.unflatten(2, (self.out_channels // self.groups, *self.kernel_size))
        if self.transposed:
            return blocks
        return blocks.unflatten(1, (self.groups, -1)).transpose(2, 3).flatten(1, 2)

    def _inputs_last(self, input: Tensor) -> Tensor:
        return self._batched(input).movedim(1, -1)

    def _with_neuron(self, neuron: CompiledNeuron) -> EdgeModule:
        kind: Any = next(kind for kind in type(self).__mro__ if kind.__module__ == __name__)
        names = ["in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"]
        names.append("output_padding" if self.transposed else "padding_mode")
        options = {"bias": self.bias is not None, "device": "meta", "dtype": self.weight.dtype}
        return kind(**{name: getattr(self, name) for name in names}, symbolic_expression=neuron, **options)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self.rank, (1,) * self.rank
        usual = {
            "padding": zeros,
            "dilation": ones,
            "output_padding": zeros,
            "groups": 1,
            "padding_mode": "zeros",
        }
        unusual = [name for name, value in usual.items() if getattr(self, name) != value]
        shown = [
            f"{name}={getattr(self, name)!r}"
            for name in ("kernel_size", "stride", *unusual, "symbolic_expression")
        ]
        if self.bias is None:
            shown.append("bias=False")
        return ", ".join([f"{self.in_channels}, {self.out_channels}", *shown])


class _Conv(_ConvNd):
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        symbolic_expression: str | CompiledNeuron = "x",
        groups: int = 1,
        dilation: int | Sequence[int] = 1,
        padding_mode: str = "zeros",
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, dilation, groups)
        super().__init__(*sizes, symbolic_expression, bias, device=device, dtype=dtype)
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {', '.join(_PADDING_MODES)}, not {padding_mode!r}")
        self.padding_mode = padding_mode
        if not isinstance(padding, str):  # in the other modes, as in torch, a negative padding crops
            least = 0 if padding_mode == "zeros" else -math.inf
            self.padding = _per_axis("padding", padding, self.rank, least)
        elif padding in ("same", "valid"):
            self.padding = padding
        else:
            raise ValueError(f"padding must be 'same', 'valid' or integers, not {padding!r}")

    def forward(self, input: Tensor) -> Tensor:
        """`input` is (batch, in_channels, *size), and the output (batch, out_channels, *new size); or unbatched."""
        if isinstance(input, Proxy):
            return fx_call(self, input)
        return self._convolve(input, *self._prepared(input))

    def _prepared(self, input: Tensor) -> tuple[Tensor, Geometry]:
        x, zeros = self._batched(input), (0,) * self.rank
        padding, extra = zeros if self.padding == "valid" else self.padding, zeros
        if padding == "same":
            padding, extra = same_padding(x.shape[2:], self.kernel_size, self.stride, self.dilation)
        if self.padding_mode != "zeros":  # these modes copy pixels, so padding x pads every f(x)
            ends = [n for near, more in zip(padding[::-1], extra[::-1]) for n in (near, near + more)]
            x, padding, extra = F.pad(x, ends, self.padding_mode), zeros, zeros
        return x, Geometry(self.stride, self.dilation, padding, extra, self.groups, False)


class _ConvTranspose(_ConvNd):
    """These are subclasses of their twins, since `spectral_norm` finds the output axis by that."""

    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        symbolic_expression: str | CompiledNeuron = "x",
        groups: int = 1,
        bias: bool = True,
        dilation: int | Sequence[int] = 1,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, dilation, groups)
        super().__init__(*sizes, symbolic_expression, bias, device=device, dtype=dtype)
        if padding_mode != "zeros":
            raise ValueError(
                f"a transposed convolution takes only padding_mode='zeros', not {padding_mode!r}"
            )
        self.padding = _per_axis("padding", padding, self.rank, 0)
        self.output_padding = _per_axis("output_padding", output_padding, self.rank, 0)
        if any(more >= max(s, d) for more, s, d in zip(self.output_padding, self.stride, self.dilation)):
            raise ValueError(
                f"output_padding must be less than the stride or the dilation, not {output_padding!r}"
            )

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`input` is (batch, in_channels, *size), and the output (batch, out_channels, *new size); or unbatched.

        `output_size`, the output's spatial size or its whole shape, takes the place of `output_padding`.
        """
        if isinstance(input, Proxy):
            return fx_call(self, input, output_size)
        return self._convolve(input, *self._prepared(input, output_size))

    def _prepared(self, input: Tensor, output_size: Sequence[int] | None = None) -> tuple[Tensor, Geometry]:
        x = self._batched(input)
        extra = self.output_padding if output_size is None else self._padding_for(input, output_size)
        return x, Geometry(self.stride, self.dilation, self.padding, extra, self.groups, True)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> Sizes:
        if len(output_size) not in (self.rank, input.dim()):
            raise InputError(
                f"output_size must have {self.rank} or {input.dim()} numbers, not {len(output_size)}"
            )
        geometry = Geometry(self.stride, self.dilation, self.padding, (0,) * self.rank, self.groups, True)
        least = geometry.output_size(input.shape[-self.rank :], self.kernel_size)
        wanted = output_size[-self.rank :]
        if not torch.jit.is_tracing() and not all(isinstance(n, (int, torch.SymInt)) for n in wanted):
            wanted = _per_axis("output_size", wanted, self.rank, 1)  # a kernel takes only Python's integers
        if any(n < low or n >= low + s for n, low, s in zip(wanted, least, self.stride)):
            most = tuple(low + s - 1 for low, s in zip(least, self.stride))
            raise InputError(
                f"output_size must be from {least} to {most} for this input, not {tuple(wanted)}"
            )
        return tuple([n - low for n, low in zip(wanted, least)])


class TNConv1d(_Conv):
    """`nn.Conv1d` with task-based neurons: (batch, in_channels, L) to (batch, out_channels, L').

    `weight` is (out_channels, K * in_channels / groups, kernel_size), the terms' blocks side by side.
    Its arguments are those of `TNConv2d`.

    >>> TNConv1d(16, 33, 3, stride=2, symbolic_expression="x + sin(x)")(torch.randn(20, 16, 50)).shape
    torch.Size([20, 33, 24])
    """

    rank = 1


class TNConv2d(_Conv):
    """`nn.Conv2d` with task-based neurons: (batch, in_channels, H, W) to (batch, out_channels, H', W').

    `weight` is (out_channels, K * in_channels / groups, *kernel_size), the terms' blocks side by side.

    Args:
        in_channels, out_channels: the channels of the input, and of the output.
        kernel_size, stride, dilation: an integer, or one for each spatial axis.
        padding: the same, or "valid", or "same", which also works with a stride. Zeros pad f(x), not x.
        symbolic_expression: the K terms, as text such as "x + sin(x)" or as a `CompiledNeuron`.
        groups, padding_mode, bias, device, dtype: as in torch, but in another order, so give them by name.

    >>> TNConv2d(3, 8, 3, 2, "same", "x + x**2")(torch.randn(4, 3, 15, 16)).shape
    torch.Size([4, 8, 8, 8])
    """

    rank = 2


class TNConv3d(_Conv):
    """`nn.Conv3d` with task-based neurons: (batch, in_channels, D, H, W) to (batch, out_channels, D', H', W').

    `weight` is (out_channels, K * in_channels / groups, *kernel_size), the terms' blocks side by side.
    Its arguments are those of `TNConv2d`.

    >>> TNConv3d(2, 4, 3, symbolic_expression="x + cos(x)")(torch.randn(2, 5, 6, 7)).shape
    torch.Size([4, 3, 4, 5])
    """

    rank = 3


class TNConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):  # type: ignore[misc]
    """`nn.ConvTranspose1d` with task-based neurons: (batch, in_channels, L) to (batch, out_channels, L').

    `weight` is (K * in_channels, out_channels / groups, kernel_size), one term's block after another.
    Its arguments are those of `TNConvTranspose2d`.

    >>> TNConvTranspose1d(16, 33, 3, stride=2, symbolic_expression="x**2")(torch.randn(20, 16, 50)).shape
    torch.Size([20, 33, 101])
    """

    rank = 1


class TNConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):  # type: ignore[misc]
    """`nn.ConvTranspose2d` with task-based neurons: (batch, in_channels, H, W) to (batch, out_channels, H', W').

    `weight` is (K * in_channels, out_channels / groups, *kernel_size), one term's block after another.

    Args:
        in_channels, out_channels: the channels of the input, and of the output.
        kernel_size, stride, padding, output_padding, dilation: an integer, or one for each spatial axis.
        symbolic_expression: the K terms, as text such as "x + sin(x)" or as a `CompiledNeuron`.
        groups, bias, device, dtype: as in torch. They follow `symbolic_expression`, so give them by name.
        padding_mode: only "zeros".

    >>> layer = TNConvTranspose2d(8, 3, 3, 2, 1, symbolic_expression="x + sin(x)")
    >>> layer(torch.randn(4, 8, 6, 6), output_size=(12, 12)).shape
    torch.Size([4, 3, 12, 12])
    """

    rank = 2


class TNConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):  # type: ignore[misc]
    """`nn.ConvTranspose3d` with task-based neurons: (batch, in_channels, D, H, W) to (batch, out_channels, ...).

    `weight` is (K * in_channels, out_channels / groups, *kernel_size), one term's block after another.
    Its arguments are those of `TNConvTranspose2d`.

    >>> TNConvTranspose3d(4, 2, 2, 2, symbolic_expression="x**2 + cos(x)")(torch.randn(1, 4, 3, 4, 5)).shape
    torch.Size([1, 2, 6, 8, 10])
    """

    rank = 3
