"""What numba cannot say by itself: bilinear sampling in explicit vectors, and prefetching.

Left to itself LLVM would fetch RGB with twelve gathers, which are slow. A pixel's bands lie side by side,
so plain loads do. Places are flat indices. A store is a whole vector and may spill up to LANES values past
its last band, so fill a line from left to right and leave room at its end.

Numba's cache watches only the file of the kernel itself: after editing this one, touch that.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import float32, int64, void
from numba.extending import intrinsic

LANES = 4

_Typed = tuple[Any, Callable[..., None]]  # a signature and its code generator
_intrinsic: Callable[[Callable[..., _Typed]], Callable[..., None]] = intrinsic


@_intrinsic
def sample_bands(
    _: Any, source: Any, corner: Any, right: Any, below: Any, across: Any, down: Any, target: Any, at: Any
) -> _Typed:
    """LANES bands of one pixel: a blend of those at `corner` and those `right`, `below` and both from it."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        vectors = _Vectors(context, builder, signature, arguments)
        source, corner, right, below, across, down, target, at = vectors.arguments

        def blend_down(top: ir.Value) -> ir.Value:
            upper, lower = (vectors.load(source, index, LANES) for index in (top, builder.add(top, below)))
            return vectors.lerp(upper, lower, vectors.repeat(down))

        bands = vectors.lerp(
            blend_down(corner), blend_down(builder.add(corner, right)), vectors.repeat(across)
        )
        vectors.store(bands, target, at)

    return void(source, int64, int64, int64, float32, float32, target, int64), generate


@_intrinsic
def sample_triples(
    _: Any, source: Any, corners: Any, below: Any, across: Any, down: Any, target: Any, x: Any
) -> _Typed:
    """LANES pixels of three bands, from `x` on. A load of 8 holds a corner and its right neighbour."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        vectors = _Vectors(context, builder, signature, arguments)
        source, corners, below, across, down, target, x = vectors.arguments
        tops = [builder.load(builder.gep(corners, [builder.add(x, x.type(i))])) for i in range(LANES)]
        tops = [builder.sext(top, below.type) for top in tops]
        upper = vectors.join([vectors.load(source, top, 8) for top in tops])
        lower = vectors.join([vectors.load(source, builder.add(top, below), 8) for top in tops])
        weights = vectors.pick(vectors.load(down, x, LANES), (i // 8 for i in range(8 * LANES)))
        pairs = vectors.lerp(upper, lower, weights)

        places = [divmod(i % (3 * LANES), 3) for i in range(4 * LANES)]  # each lane's pixel and band
        left, right = (
            vectors.pick(pairs, (8 * pixel + band + step for pixel, band in places)) for step in (0, 3)
        )
        weights = vectors.pick(vectors.load(across, x, LANES), (pixel for pixel, _ in places))
        vectors.store(vectors.lerp(left, right, weights), target, builder.mul(x, x.type(3)))

    return void(source, corners, int64, across, down, target, int64), generate


@_intrinsic
def prefetch_for_write(_: Any, array: Any, index: Any) -> _Typed:
    """Only a hint, so `index` may lie past the end."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        data, index = _Vectors(context, builder, signature, arguments).arguments
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        address = builder.bitcast(builder.gep(data, [index]), pointer)
        write, keep_near, is_data = word(1), word(3), word(1)
        prefetch = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(prefetch, [address, write, keep_near, is_data])

    return void(array, int64), generate


class _Vectors:
    """Emits LLVM's operations on vectors of float32. Among `arguments`, an array is a pointer to its data."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        self._builder = builder
        self.arguments = [
            context.make_array(kind)(context, builder, value).data if hasattr(kind, "ndim") else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]

    def load(self, data: ir.Value, index: ir.Value, lanes: int) -> ir.Value:
        return self._builder.load(self._address(data, index, lanes), align=4)

    def store(self, vector: ir.Value, data: ir.Value, index: ir.Value) -> None:
        self._builder.store(vector, self._address(data, index, vector.type.count), align=4)

    def lerp(self, start: ir.Value, end: ir.Value, weights: ir.Value) -> ir.Value:
        step = self._builder.fmul(self._builder.fsub(end, start), weights, flags=("contract",))
        return self._builder.fadd(start, step, flags=("contract",))

    def repeat(self, scalar: ir.Value) -> ir.Value:
        return self.pick(self._builder.bitcast(scalar, ir.VectorType(scalar.type, 1)), [0] * LANES)

    def pick(self, vector: ir.Value, lanes: Iterable[int], more: ir.Value | None = None) -> ir.Value:
        order = list(lanes)
        return self._builder.shuffle_vector(
            vector, more or vector, ir.VectorType(ir.IntType(32), len(order))(order)
        )

    def join(self, parts: list[ir.Value]) -> ir.Value:
        if len(parts) == 1:
            return parts[0]
        first, second = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        return self.pick(first, range(2 * first.type.count), second)

    def _address(self, data: ir.Value, index: ir.Value, lanes: int) -> ir.Value:
        vector = ir.VectorType(ir.FloatType(), lanes)
        return self._builder.bitcast(self._builder.gep(data, [index]), vector.as_pointer())
