"""What native kernels are made of, besides arithmetic: pointers, records, moves of vectors, and calls.

Kernels hold no arrays and allocate nothing, so their machine code needs neither Numba nor Python to run.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_jitable,
    register_model,
    type_callable,
)

from tnlearn.runtime.native.records import Numbers
from tnlearn.runtime.native.vectors import INDEX, Lanes, Vector, call, exchange, spread

_WORD = ir.IntType(64)

helper = register_jitable(error_model="numpy", no_cfunc_wrapper=True, no_rewrites=True)
"""A function that kernels call."""


def entry(*parameters: Any) -> Callable[..., Any]:
    """A function that Python or another library calls, with these types of parameters and no result."""
    return numba.cfunc(types.void(*parameters), error_model="numpy", no_rewrites=True)


class Record(types.Type):
    """The type of a read-only record of a class in `records`, whose `Numbers` point to `real`s."""

    def __init__(self, layout: Any, real: Any) -> None:
        kinds = {int: types.int64, float: types.float64, Numbers: types.CPointer(real)}
        self.fields = {name: kinds[kind] for name, kind in layout.__annotations__.items()}
        self.size = 8 * len(self.fields)
        super().__init__(f"{layout.__name__}({real})")


@register_model(Record)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Record) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = Record

    def generic_resolve(self, kind: Record, name: str) -> Any:
        return kind.fields.get(name)


@lower_getattr_generic(Record)
def _field(context: Any, builder: Any, kind: Record, value: Any, name: str) -> Any:
    place = builder.gep(value, [_WORD(list(kind.fields).index(name))])
    field = builder.load(builder.bitcast(place, context.get_value_type(kind.fields[name]).as_pointer()))
    field.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that loops read it once
    return field


@intrinsic
def record(typing: Any, kind: Any, address: Any, index: Any) -> Any:
    """One of the records of type `kind` that start at `address`."""
    found = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = builder.add(values[1], builder.mul(values[2], _WORD(found.size)))
        return builder.inttoptr(start, _WORD.as_pointer())

    return found(kind, types.int64, types.int64), emit


@type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    def typer(pointer: Any, offset: Any) -> Any:
        return pointer(pointer, types.int64) if isinstance(pointer, types.CPointer) else None

    return typer


@lower_builtin(operator.add, types.CPointer, types.int64)
def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@intrinsic
def given(typing: Any, pointer: Any) -> Any:
    """Whether a pointer is not null."""
    return types.boolean(pointer), lambda context, builder, _, values: cgutils.is_not_null(builder, values[0])


@intrinsic
def invoke(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the `entry` at `address` with a tuple of arguments."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), unpacked)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), emit


@intrinsic
def take_turn(typing: Any, address: Any) -> Any:
    """The integer at `address`, which then goes up by one. No two threads get the same."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], _WORD.as_pointer()), _WORD(1), "seq_cst")

    return types.int64(types.int64), emit


@intrinsic
def integer(typing: Any, address: Any, index: Any) -> Any:
    """One of the 64-bit integers that start at `address`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(values[0], _WORD.as_pointer()), [values[1]]))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def add_double(typing: Any, address: Any, value: Any) -> Any:
    """Add to the float64 at `address`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = builder.inttoptr(values[0], ir.DoubleType().as_pointer())
        builder.store(builder.fadd(builder.load(place), values[1]), place)
        return context.get_dummy_value()

    return types.void(types.int64, types.float64), emit


def _load(builder: Any, pointer: Any, lanes: int, count: Any = None) -> Lanes:
    """A vector from memory. With a `count`, the lanes from there on are 0 and their memory is not read."""
    kind = ir.VectorType(pointer.type.pointee, lanes)
    address = builder.bitcast(pointer, kind.as_pointer())
    if count is None:
        return Lanes(builder, builder.load(address, align=1))
    arguments = [address, INDEX(1), _first(builder, count, lanes), kind(None)]
    return Lanes(
        builder, call(builder, f"llvm.masked.load.v{lanes}{kind.element.intrinsic_name}.p0", kind, arguments)
    )


def _store(pointer: Any, vector: Lanes, count: Any = None) -> None:
    builder = vector.builder
    address = builder.bitcast(pointer, vector.value.type.as_pointer())
    if count is None:
        builder.store(vector.value, address, align=1)
    else:
        arguments = [vector.value, address, INDEX(1), _first(builder, count, vector.count)]
        call(builder, f"llvm.masked.store.v{vector.count}f{vector.width}.p0", ir.VoidType(), arguments)


def _first(builder: Any, count: Any, lanes: int) -> Any:
    counts = spread(builder, builder.trunc(count, INDEX), lanes)
    return (counts > counts.new(counts.value.type(list(range(lanes))))).value


@intrinsic(prefer_literal=True)
def load(typing: Any, pointer: Any, lanes: Any) -> Any:
    """The `lanes` numbers at `pointer`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _load(builder, values[0], lanes.literal_value).value

    return Vector(pointer.dtype, lanes.literal_value)(pointer, lanes), emit


@intrinsic(prefer_literal=True)
def splat(typing: Any, number: Any, lanes: Any) -> Any:
    """`lanes` copies of a number."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return spread(builder, values[0], lanes.literal_value).value

    return Vector(number, lanes.literal_value)(number, lanes), emit


@intrinsic
def store(typing: Any, pointer: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _store(values[0], Lanes(builder, values[1]))
        return context.get_dummy_value()

    return types.void(pointer, vector), emit


@intrinsic(prefer_literal=True)
def load_first(typing: Any, pointer: Any, count: Any, lanes: Any) -> Any:
    """`load`, but the lanes from `count` on are 0, and their memory is not read."""
    kind = Vector(pointer.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        found = cgutils.alloca_once(builder, kind.llvm)
        for count in _all_or_some(builder, values[1], kind.lanes):
            builder.store(_load(builder, values[0], kind.lanes, count).value, found)
        return builder.load(found)

    return kind(pointer, types.int64, lanes), emit


@intrinsic
def store_first(typing: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Store the first `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for count in _all_or_some(builder, values[2], vector.lanes):
            _store(values[0], Lanes(builder, values[1]), count)
        return context.get_dummy_value()

    return types.void(pointer, vector, types.int64), emit


def _all_or_some(builder: Any, count: Any, lanes: int) -> Iterator[Any]:
    """Emit two branches, since masks are slow: one with None where `count` fills a vector, and one with `count`."""
    with builder.if_else(builder.icmp_signed(">=", count, _WORD(lanes)), likely=True) as branches:
        for branch, first in zip(branches, (None, count)):
            with branch:
                yield first


def _row(builder: Any, first: Any, pitch: Any, i: int) -> Any:
    return builder.gep(first, [builder.mul(pitch, _WORD(i))])


@intrinsic(prefer_literal=True)
def load_block(typing: Any, pointer: Any, pitch: Any, height: Any, lanes: Any) -> Any:
    """`height` vectors that lie `pitch` apart."""
    kind = Vector(pointer.dtype, lanes.literal_value, height.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = [_row(builder, values[0], values[1], i) for i in range(kind.height)]
        return cgutils.pack_array(builder, [_load(builder, row, kind.lanes).value for row in rows])

    return kind(pointer, types.int64, height, lanes), emit


@intrinsic(prefer_literal=True)
def splat_block(typing: Any, pointer: Any, step: Any, height: Any, lanes: Any) -> Any:
    """A vector of copies for each of `height` numbers that lie `step` apart."""
    kind = Vector(pointer.dtype, lanes.literal_value, height.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        numbers = [builder.load(_row(builder, values[0], values[1], i)) for i in range(kind.height)]
        return cgutils.pack_array(builder, [spread(builder, number, kind.lanes).value for number in numbers])

    return kind(pointer, types.int64, height, lanes), emit


@intrinsic
def store_block(typing: Any, pointer: Any, pitch: Any, block: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for i, vector in enumerate(cgutils.unpack_tuple(builder, values[2])):
            _store(_row(builder, values[0], values[1], i), Lanes(builder, vector))
        return context.get_dummy_value()

    return types.void(pointer, types.int64, block), emit


@intrinsic
def add_block(typing: Any, pointer: Any, pitch: Any, block: Any, count: Any) -> Any:
    """Add to memory the first `count` lanes of each vector."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for count in _all_or_some(builder, values[3], block.lanes):
            for i, vector in enumerate(cgutils.unpack_tuple(builder, values[2])):
                row = _row(builder, values[0], values[1], i)
                _store(row, _load(builder, row, block.lanes, count) + Lanes(builder, vector), count)
        return context.get_dummy_value()

    return types.void(pointer, types.int64, block, types.int64), emit


@intrinsic
def transposed(typing: Any, square: Any) -> Any:
    """A block with as many vectors as lanes, mirrored in its diagonal."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = [Lanes(builder, row) for row in cgutils.unpack_tuple(builder, values[0])]
        for step in (1 << power for power in range(len(rows).bit_length() - 1)):
            for i in (i for i in range(len(rows)) if not i & step):
                rows[i], rows[i + step] = exchange(rows[i], rows[i + step], step)
        return cgutils.pack_array(builder, [row.value for row in rows])

    return square(square), emit


@intrinsic(prefer_literal=True)
def zeros(typing: Any, like: Any, height: Any, lanes: Any) -> Any:
    """A block of zeros, of the type of the number `like`."""
    kind = Vector(like, lanes.literal_value, height.literal_value)
    return kind(like, height, lanes), lambda *_: kind.llvm(None)
