"""A SIMD vector as a Numba type, so that native kernels are vectorised by construction.

A `primitive` is a Python function of `Lanes`. It runs while Numba compiles its caller, and each operation on
`Lanes` emits one LLVM instruction there. No operation is reordered or contracted: only `fma` fuses.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

F = TypeVar("F", bound=Callable[..., Any])
INDEX = ir.IntType(32)
_ANY = [(types.VarArg(types.Any),)]


class Vector(types.Type):
    """`lanes` numbers of one floating type; or a mask, the result of comparing such numbers.

    With a `height` it is a block of that many vectors. Operations apply to each of them.
    """

    def __init__(self, dtype: Any, lanes: int, height: int = 0, mask: bool = False) -> None:
        self.dtype, self.lanes, self.height, self.mask = dtype, lanes, height, mask
        super().__init__(f"{'mask' if mask else 'vector'}({dtype}, {lanes}, {height})")

    @property
    def llvm(self) -> ir.Type:
        real = ir.FloatType() if self.dtype.bitwidth == 32 else ir.DoubleType()
        vector = ir.VectorType(ir.IntType(1) if self.mask else real, self.lanes)
        return ir.ArrayType(vector, self.height) if self.height else vector


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _arithmetic(real: str, whole: str, swap: bool = False) -> Callable[[Lanes, Any], Lanes]:
    def apply(self: Lanes, other: Any) -> Lanes:
        left, right = (self.like(other), self) if swap else (self, self.like(other))
        return self.new(getattr(self.builder, real if self.is_real else whole)(left.value, right.value))

    return apply


def _comparison(sign: str) -> Any:
    def apply(self: Lanes, other: Any) -> Lanes:
        builder = self.builder
        real = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        return self.new(
            (real if self.is_real else builder.icmp_signed)(sign, self.value, self.like(other).value)
        )

    return apply


class Lanes:
    """An LLVM vector of reals, integers or truths, with Python's operators. A Python number fills every lane."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.count, self.element = value.type.count, value.type.element
        self.is_real = not isinstance(self.element, ir.IntType)
        self.is_single = isinstance(self.element, ir.FloatType)
        self.width = (32 if self.is_single else 64) if self.is_real else self.element.width

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Lanes:
        return self.new(self.builder.fneg(self.value))

    def __invert__(self) -> Lanes:
        return self ^ 1

    def __abs__(self) -> Lanes:
        return self.call("fabs")

    def new(self, value: ir.Value) -> Lanes:
        return Lanes(self.builder, value)

    def like(self, other: Any) -> Lanes:
        return other if isinstance(other, Lanes) else self.new(self.value.type([other] * self.count))

    def cast(self, how: str, element: ir.Type) -> Lanes:
        return self.new(getattr(self.builder, how)(self.value, ir.VectorType(element, self.count)))

    @property
    def bits(self) -> Lanes:
        return self.cast("bitcast", ir.IntType(self.width))

    @property
    def from_bits(self) -> Lanes:
        return self.cast("bitcast", ir.FloatType() if self.width == 32 else ir.DoubleType())

    def call(self, name: str, *others: Any) -> Lanes:
        """LLVM's intrinsic of that name, on vectors of this type."""
        values = [self.like(other).value for other in (self, *others)]
        return self.new(
            call(self.builder, f"llvm.{name}.v{self.count}f{self.width}", self.value.type, values)
        )

    def shuffle(self, other: Lanes, order: Sequence[int]) -> Lanes:
        """The lanes that `order` lists, from this vector followed by `other`."""
        picks = ir.VectorType(INDEX, len(order))(list(order))
        return self.new(self.builder.shuffle_vector(self.value, other.value, picks))

    def any(self) -> ir.Value:
        packed = self.builder.bitcast(self.value, ir.IntType(self.count))
        return self.builder.icmp_unsigned("!=", packed, packed.type(0))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, values: Sequence[ir.Value]) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def spread(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> Lanes:
    """`scalar` in every lane."""
    first = Lanes(builder, builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INDEX(0)))
    return first.shuffle(first, [0] * lanes)


def _register(function: Callable[..., Any], patterns: Any, mask: bool = False, lanes: int = 0) -> None:
    """Let Numba call `function` on vectors and scalars. The result is like the last vector, unless it has `lanes`."""

    class Typing(AbstractTemplate):
        key = function

        def generic(self, kinds: Sequence[Any], keywords: Any) -> Any:
            if not (vectors := [kind for kind in kinds if isinstance(kind, Vector)]):
                return None
            height = max(vector.height for vector in vectors)
            result = Vector(vectors[-1].dtype, lanes or vectors[-1].lanes, height, mask)
            return result(*map(types.unliteral, kinds))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        result = signature.return_type

        def operand(kind: Any, value: ir.Value, row: int) -> Lanes:
            if not isinstance(kind, Vector):
                return spread(builder, context.cast(builder, value, kind, result.dtype), result.lanes)
            return Lanes(builder, builder.extract_value(value, row) if kind.height else value)

        rows = [
            function(*(operand(kind, value, row) for kind, value in zip(signature.args, values))).value
            for row in range(result.height or 1)
        ]
        return cgutils.pack_array(builder, rows) if result.height else rows[0]

    infer_global(function, types.Function(Typing))
    for pattern in patterns:
        lower_builtin(function, *pattern)(emit)


def primitive(function: F) -> F:
    """Make a function from `Lanes` to `Lanes` callable in kernels. Other primitives call it as it is."""
    _register(function, _ANY)
    return function


_PAIRS = [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]
for _name in ("add", "sub", "mul", "truediv", "iadd", "isub", "imul"):
    _register(getattr(operator, _name), _PAIRS)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "and_", "or_"):
    _register(getattr(operator, _name), _PAIRS, mask=True)
_register(operator.neg, [(Vector,)])
_register(operator.invert, [(Vector,)], mask=True)
_register(abs, [(Vector,)])


@primitive
def full(like: Lanes, value: Lanes) -> Lanes:
    """The scalar `value` in each lane of a vector like `like`."""
    return value


@primitive
def where(mask: Lanes, x: Any, other: Any) -> Lanes:
    like = x if isinstance(x, Lanes) else other
    return like.new(like.builder.select(mask.value, like.like(x).value, like.like(other).value))


@primitive
def fma(x: Lanes, factor: Any, addend: Any) -> Lanes:
    """x * factor + addend, rounded once."""
    return x.call("fma", factor, addend)


@primitive
def lane_numbers(like: Lanes) -> Lanes:
    """0, 1, 2, ..."""
    return like.new(like.value.type([float(lane) for lane in range(like.count)]))


def exchange(a: Lanes, b: Lanes, size: int) -> tuple[Lanes, Lanes]:
    """Swap the odd groups of `size` lanes in `a` with the even groups in `b`: one step of a transposition."""
    lanes = range(a.count)
    low = [lane + a.count - size if lane & size else lane for lane in lanes]
    high = [lane + a.count if lane & size else lane + size for lane in lanes]
    return a.shuffle(b, low), a.shuffle(b, high)


def totals(*vectors: Lanes) -> Lanes:
    """One lane for the sum of each vector. Kernels give it four, which costs little more than one."""
    count, size = len(vectors), 1
    while len(vectors) > 1:
        vectors = tuple(operator.add(*exchange(a, b, size)) for a, b in zip(vectors[::2], vectors[1::2]))
        size *= 2
    (sums,) = vectors
    while sums.count > count:
        half = sums.count // 2
        sums = sums.shuffle(sums, range(half)) + sums.shuffle(sums, range(half, 2 * half))
    return sums


_register(totals, _ANY, lanes=4)


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of a vector's lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(totals(Lanes(builder, values[0])).value, INDEX(0))

    return vector.dtype(vector), emit


@intrinsic(prefer_literal=True)
def pick(typing: Any, whole: Any, index: Any) -> Any:
    """One vector of a block, or one number of a vector."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if whole.height:
            return builder.extract_value(values[0], index.literal_value)
        return builder.extract_element(*values)

    return (Vector(whole.dtype, whole.lanes) if whole.height else whole.dtype)(whole, index), emit
