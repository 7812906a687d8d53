"""Numba operations on LANES neighbouring bands of one pixel at once.

Left to itself LLVM vectorises across pixels, which for a rotation takes twelve gathers. Across bands it takes
four plain loads. Places are flat indices. Spare lanes spill past a pixel's last band, so fill a line from
left to right and leave room at its end.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import float32, int64, void
from numba.extending import intrinsic

LANES = 4

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FUSED = ("contract",)

_Typed = tuple[Any, Callable[..., None]]  # a signature and its code generator
_intrinsic: Callable[[Callable[..., _Typed]], Callable[..., None]] = intrinsic


@_intrinsic
def copy_bands(_: Any, source: Any, start: Any, target: Any, at: Any) -> _Typed:
    """`target[at:][:LANES] = source[start:][:LANES]`."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> None:
        source_array, start, target_array, at = arguments
        bands = builder.load(_address(context, builder, source, source_array, start), align=4)
        builder.store(bands, _address(context, builder, target, target_array, at), align=4)

    return void(source, int64, target, int64), generate


@_intrinsic
def interpolate_bands(
    _: Any, source: Any, corner: Any, right: Any, below: Any, across: Any, down: Any, target: Any, at: Any
) -> _Typed:
    """Blend the bands at `corner` with those `right`, `below` and both further on, into `target[at:]`."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> None:
        source_array, corner, right, below, across, down, target_array, at = arguments

        def along_line(left: ir.Value) -> ir.Value:
            start, end = (
                builder.load(_address(context, builder, source, source_array, index), align=4)
                for index in (left, builder.add(left, right))
            )
            return _lerp(builder, start, end, across)

        bands = _lerp(builder, along_line(corner), along_line(builder.add(corner, below)), down)
        builder.store(bands, _address(context, builder, target, target_array, at), align=4)

    return void(source, int64, int64, int64, float32, float32, target, int64), generate


def _address(context: Any, builder: ir.IRBuilder, kind: Any, array: ir.Value, index: ir.Value) -> ir.Value:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _VECTOR.as_pointer())


def _lerp(builder: ir.IRBuilder, start: ir.Value, end: ir.Value, weight: ir.Value) -> ir.Value:
    weights = _VECTOR(ir.Undefined)
    for lane in range(LANES):
        weights = builder.insert_element(weights, weight, ir.IntType(32)(lane))
    return builder.fadd(start, builder.fmul(builder.fsub(end, start), weights, flags=_FUSED), flags=_FUSED)
