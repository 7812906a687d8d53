"""Compiling the kernels, handing them tensors, and sharing their work among PyTorch's threads."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray
from torch import Tensor

from rsfast.augment.threads import torch_libraries
from rsfast.training.cpu.vectors import LANES, intrinsic

FLOATS_BETWEEN_PARTS = 1024  # a page, or each core's prefetcher keeps taking the other's sums from it

Floats = NDArray[np.float32]
Activations = NDArray[Any]  # images, .., channels: float32, or bf16's bits as uint16
_INT = ir.IntType(32)

# Those that Python calls return nothing: while numba wraps a result, Ctrl-C turns into a SystemError.
serial: Callable[..., Any] = numba.njit(cache=True, nogil=True, error_model="numpy")
# What runs on the team's threads allocates nothing, and so needs no reference counting.
kernel: Callable[..., Any] = numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)  # type: ignore[call-overload]


def team() -> int:
    """How many threads PyTorch has. Call it before any kernel."""
    _link_openmp()
    return torch.get_num_threads()


@cache
def _link_openmp() -> None:
    """Under names of our own, since the process may hold another OpenMP beside PyTorch's."""
    libraries = torch_libraries()
    for name in "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads":
        binding.add_symbol(f"rsfast_{name}", ctypes.cast(getattr(libraries, name), ctypes.c_void_p).value)


def nhwc(tensor: Tensor) -> Activations:
    """A view of a channels_last tensor, or a copy of any other."""
    bits = tensor.detach().view(torch.uint16 if tensor.dtype == torch.bfloat16 else tensor.dtype)
    return np.ascontiguousarray(bits.numpy().transpose(0, 2, 3, 1))


def empty_channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)


@intrinsic
def share_out(typing: Any, threads: Any, function: Any, images: Any, arguments: Any) -> Any:
    """Call `function(part, start, stop, *arguments)` for each thread's equal part of `images`.

    A step launches some 400 kernels. Through a Python callback, each would wait for the GIL on every thread.
    """
    call = function.get_call_type(typing, (types.int64,) * 3 + tuple(arguments), {})
    compiled = function.dispatcher.get_compile_result(call)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        parts, _, images, rest = values
        job = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [parts, images, rest])
        )
        context.add_linking_libs([compiled.library])
        worker = _worker(context, builder.module, job.type, compiled)
        _call_openmp(
            builder, "GOMP_parallel", ir.VoidType(), worker, job, builder.trunc(parts, _INT), _INT(0)
        )
        return context.get_dummy_value()

    return types.void(types.int64, function, types.int64, arguments), generate


def _worker(context: Any, module: ir.Module, job_pointer: ir.Type, compiled: Any) -> ir.Function:
    """Each thread keeps to its own part, which is in its cache. If OpenMP grants fewer, they take several."""
    worker = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [job_pointer]), module.get_unique_name("worker")
    )
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    parts, images, rest = cgutils.unpack_tuple(builder, builder.load(worker.args[0]))
    own, threads = (
        builder.sext(_call_openmp(builder, name, _INT), parts.type)
        for name in ("omp_get_thread_num", "omp_get_num_threads")
    )
    with cgutils.for_range_slice(builder, own, parts, threads) as (part, _):
        start, stop = (
            builder.sdiv(builder.mul(images, each), parts) for each in (part, builder.add(part, part.type(1)))
        )
        values = [part, start, stop, *cgutils.unpack_tuple(builder, rest)]
        context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    builder.ret_void()
    return worker


def _call_openmp(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Workers differ in their types, so pointers go as pointers to bytes."""
    plain = [builder.bitcast(each, cgutils.voidptr_t) if each.type.is_pointer else each for each in arguments]
    signature = ir.FunctionType(result, [each.type for each in plain])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"rsfast_{name}"), plain)


@kernel
def block_start(block: int, channels: int) -> int:
    """Channels go LANES at a time, and the last block steps back to end at the last channel."""
    return min(block, channels - LANES)


@serial
def blocked_zeros(parts: int, sums: int, channels: int) -> Floats:
    """Sums by part and channel, in which the last block has room of its own and counts nothing twice."""
    width = -(-channels // LANES) * LANES
    return np.zeros((parts, sums + FLOATS_BETWEEN_PARTS // width + 1, width), np.float32)


@serial
def add_up(blocked: Floats, result: Floats) -> None:
    """Add every part to `result`, each channel in its own place."""
    (parts, _, width), (sums, channels) = blocked.shape, result.shape
    for part in range(parts):
        for row in range(sums):
            for channel in range(channels - LANES):
                result[row, channel] += blocked[part, row, channel]
            for lane in range(LANES):
                result[row, channels - LANES + lane] += blocked[part, row, width - LANES + lane]
