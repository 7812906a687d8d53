"""A block of floats as one numba value, with the arithmetic that the kernels need.

LLVM's own vectoriser keeps sums in memory and leaves short channel counts to scalar code. Written out,
sums stay in registers. Plain numbers stand for the same value in every lane, and places are flat indices.
An array of uint16 holds bf16, which is the upper half of a float32.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import models, overload, register_model

LANES = 32

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)
_FUSED = ("contract",)

# Typed loosely, because callers leave out an intrinsic's first argument.
intrinsic: Callable[..., Callable[..., Any]] = extending.intrinsic


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


Vector = Any  # for annotations
_VECTOR = VectorType()


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, _FLOATS)


def _lowered(
    result: Any, operands: tuple[Any, ...], emit: Callable[..., Any]
) -> tuple[Any, Callable[..., Any]]:
    """A signature, and code that calls `emit` with numbers as vectors and (array, place) as an address."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> Any:
        values, pending = [], iter(zip(operands, arguments, strict=True))
        for kind, value in pending:
            if isinstance(kind, types.Array):
                data = context.make_array(kind)(context, builder, value).data
                lanes = {types.float32: _FLOATS, types.uint16: _HALVES}[kind.dtype]
                value = builder.bitcast(builder.gep(data, [next(pending)[1]]), lanes.as_pointer())
            elif kind != _VECTOR:
                number = context.cast(builder, value, kind, types.float32)
                first_lane = builder.insert_element(_FLOATS(ir.Undefined), number, ir.IntType(32)(0))
                value = builder.shuffle_vector(first_lane, first_lane, _INTEGERS(None))
            values.append(value)
        emitted = emit(builder, *values)
        return emitted if result == _VECTOR else context.get_dummy_value()

    return result(*operands), generate


def _each(integer: int) -> ir.Constant:
    return _INTEGERS([integer] * LANES)


@intrinsic
def load(_: Any, array: Any, place: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        value = builder.load(address, align=2)
        if array.dtype == types.float32:
            return value
        return builder.bitcast(builder.shl(builder.zext(value, _INTEGERS), _each(16)), _FLOATS)

    return _lowered(_VECTOR, (array, types.int64), emit)


@intrinsic
def store(_: Any, array: Any, place: Any, vector: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
        if array.dtype == types.uint16:  # rounded to the nearest; a tie goes away from zero
            rounded = builder.add(builder.bitcast(value, _INTEGERS), _each(0x8000))
            value = builder.trunc(builder.lshr(rounded, _each(16)), _HALVES)
        builder.store(value, address, align=2)

    return _lowered(types.void, (array, types.int64, vector), emit)


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return _lowered(_VECTOR, (number,), lambda _, vector: vector)


@intrinsic
def where_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, *choices: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered("<", left, right), *choices)

    return _lowered(_VECTOR, (left, right, then, otherwise), emit)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return _lowered(_VECTOR, (), lambda _: _FLOATS([float(lane) for lane in range(LANES)]))


@intrinsic
def two_to_the(_: Any, biased: Any) -> Any:
    """The float whose exponent field is the lowest bits of `biased`."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return builder.bitcast(builder.shl(builder.bitcast(value, _INTEGERS), _each(23)), _FLOATS)

    return _lowered(_VECTOR, (biased,), emit)


def _define(instruction: str, *operators: Callable[..., Any]) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return _lowered(
            _VECTOR, (left, right), lambda builder, *pair: getattr(builder, instruction)(*pair, flags=_FUSED)
        )

    def choose(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202  # numba wants the lambda's signature
        return (lambda left, right: apply(left, right)) if _VECTOR in (left, right) else None

    for each in operators:
        overload(each)(choose)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub)
_define("fmul", operator.mul)
_define("fdiv", operator.truediv)
