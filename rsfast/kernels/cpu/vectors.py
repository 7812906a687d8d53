"""A vector of floats as one numba value, with the operations that the kernels need.

LLVM's own vectoriser keeps sums in memory, leaves short loops to scalar code and fetches RGB by slow gathers.
Here a plain number stands for the same value in every lane, and a place is a flat index into an array.
An array of uint16 holds bf16, which is the upper half of a float32.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import models, overload, register_model

LANES = 32  # of a vector, unless it was loaded or shuffled to another length

_FLOAT, _WORD, _HALF = ir.FloatType(), ir.IntType(32), ir.IntType(16)

Vector = Any  # for annotations
Intrinsic = Callable[..., Any]  # typed loosely, because callers leave out an intrinsic's first argument
intrinsic: Callable[[Intrinsic], Intrinsic] = extending.intrinsic


class VectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"Vector{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.lanes))


def _lowered(
    operands: tuple[Any, ...], emit: Callable[..., Any], result: Any = None
) -> tuple[Any, Intrinsic]:
    """A signature, and code that calls `emit` with numbers as vectors and (array, place) as an address."""
    lanes = next((each.lanes for each in (*operands, result) if isinstance(each, VectorType)), LANES)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> Any:
        values, pending = [], iter(zip(operands, arguments, strict=True))
        for kind, value in pending:
            if isinstance(kind, types.Array):
                data = context.make_array(kind)(context, builder, value).data
                stored = ir.VectorType({types.float32: _FLOAT, types.uint16: _HALF}[kind.dtype], lanes)
                value = builder.bitcast(builder.gep(data, [next(pending)[1]]), stored.as_pointer())
            elif not isinstance(kind, VectorType):
                one = builder.bitcast(
                    context.cast(builder, value, kind, types.float32), ir.VectorType(_FLOAT, 1)
                )
                value = builder.shuffle_vector(one, one, _words([0] * lanes))
            values.append(value)
        emitted = emit(builder, *values)
        return context.get_dummy_value() if result == types.void else emitted

    return (result or VectorType(lanes))(*operands), generate


def _words(integers: list[int]) -> ir.Constant:
    return ir.VectorType(_WORD, len(integers))(integers)


def _shifted_up(builder: ir.IRBuilder, words: ir.Value, bits: int) -> ir.Value:
    lanes = words.type.count
    return builder.bitcast(builder.shl(words, _words([bits] * lanes)), ir.VectorType(_FLOAT, lanes))


def loading(lanes: int) -> Intrinsic:
    """Makes a `load(array, place)` of that many lanes."""

    def load(_: Any, array: Any, place: Any) -> Any:
        def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
            value = builder.load(address, align=2)
            if array.dtype == types.float32:
                return value
            return _shifted_up(builder, builder.zext(value, ir.VectorType(_WORD, lanes)), 16)

        return _lowered((array, types.int64), emit, VectorType(lanes))

    return intrinsic(load)


def shuffling(lanes: Iterable[int]) -> Intrinsic:
    """Makes a `shuffle(first, second)` that picks those lanes, numbered through both vectors."""
    order = _words(list(lanes))

    def shuffle(_: Any, first: Any, second: Any) -> Any:
        result = VectorType(order.type.count)
        return _lowered((first, second), lambda builder, *pair: builder.shuffle_vector(*pair, order), result)

    return intrinsic(shuffle)


load = loading(LANES)


@intrinsic
def store(_: Any, array: Any, place: Any, vector: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
        if array.dtype == types.uint16:  # rounded to the nearest; a tie goes away from zero
            half, shift = _words([0x8000] * vector.lanes), _words([16] * vector.lanes)
            rounded = builder.add(builder.bitcast(value, half.type), half)
            value = builder.trunc(builder.lshr(rounded, shift), ir.VectorType(_HALF, vector.lanes))
        builder.store(value, address, align=2)

    return _lowered((array, types.int64, vector), emit, types.void)


@intrinsic
def prefetch_for_write(_: Any, array: Any, place: Any) -> Any:
    """Only a hint, so `place` may lie past the end."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), [address.type, _WORD, _WORD, _WORD])
        write, keep_near, is_data = _WORD(1), _WORD(3), _WORD(1)
        prefetch = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(prefetch, [address, write, keep_near, is_data])

    return _lowered((array, types.int64), emit, types.void)


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return _lowered((number,), lambda _, vector: vector)


@intrinsic
def where_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, *choices: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered("<", left, right), *choices)

    return _lowered((left, right, then, otherwise), emit)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return _lowered((), lambda _: ir.VectorType(_FLOAT, LANES)([float(lane) for lane in range(LANES)]))


@intrinsic
def two_to_the(_: Any, biased: Any) -> Any:
    """The float whose exponent field is the lowest bits of `biased`."""
    words = ir.VectorType(_WORD, biased.lanes)
    return _lowered((biased,), lambda builder, value: _shifted_up(builder, builder.bitcast(value, words), 23))


def _define(instruction: str, *operators: Callable[..., Any]) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return _lowered(
            (left, right), lambda builder, *pair: getattr(builder, instruction)(*pair, flags=["contract"])
        )

    def choose(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202  # numba wants the lambda's signature
        return (lambda left, right: apply(left, right)) if VectorType in (type(left), type(right)) else None

    for each in operators:
        overload(each)(choose)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub)
_define("fmul", operator.mul)
_define("fdiv", operator.truediv)
