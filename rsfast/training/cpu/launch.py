"""Compiling the kernels, handing them tensors, and sharing their work among PyTorch's threads."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray
from torch import Tensor

from rsfast.augment.threads import openmp_parallel
from rsfast.training.cpu.vectors import LANES, intrinsic

Floats = NDArray[np.float32]
Activations = NDArray[Any]  # images, .., channels: float32, or bf16's bits as uint16
Team = tuple[int, int]  # the address of OpenMP's entry point, and its number of threads

# Those that Python calls return nothing: while numba wraps a result, Ctrl-C turns into a SystemError.
serial: Callable[..., Any] = numba.njit(cache=True, nogil=True, error_model="numpy")
# What runs on the team's threads allocates nothing, and so needs no reference counting.
kernel: Callable[..., Any] = numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)  # type: ignore[call-overload]


def team() -> Team:
    return _openmp_address(), torch.get_num_threads()


@cache
def _openmp_address() -> int:
    return ctypes.cast(openmp_parallel(), ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def nhwc(tensor: Tensor) -> Activations:
    """A view of a channels_last tensor, or a copy of any other."""
    bits = tensor.detach().view(torch.uint16 if tensor.dtype == torch.bfloat16 else tensor.dtype)
    return np.ascontiguousarray(bits.numpy().transpose(0, 2, 3, 1))


def empty_channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)


@intrinsic
def share_out(typing: Any, team: Any, function: Any, images: Any, arguments: Any) -> Any:
    """Call `function(part, start, stop, *arguments)` for each thread's equal part of `images`.

    A step launches some 400 kernels. Through a Python callback, each would wait for the GIL on every thread.
    """
    call = function.get_call_type(typing, (types.int64,) * 3 + tuple(arguments), {})
    compiled = function.dispatcher.get_compile_result(call)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        (address, parts), word = cgutils.unpack_tuple(builder, values[0]), ir.IntType(32)
        job = cgutils.make_anonymous_struct(builder, [parts.type(0), parts, values[2], values[3]])
        shared = cgutils.alloca_once_value(builder, job)
        context.add_linking_libs([compiled.library])
        worker = _worker(context, builder.module, shared.type, compiled)
        entry = ir.FunctionType(ir.VoidType(), [worker.type, shared.type, word, word])
        threads = builder.trunc(parts, word)
        builder.call(builder.inttoptr(address, entry.as_pointer()), [worker, shared, threads, word(0)])
        return context.get_dummy_value()

    return types.void(team, function, types.int64, arguments), generate


def _worker(context: Any, module: ir.Module, job_pointer: ir.Type, compiled: Any) -> ir.Function:
    """A C function that takes parts of the job until none is left: OpenMP may grant fewer threads."""
    worker = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [job_pointer]), module.get_unique_name("worker")
    )
    worker.linkage = "internal"
    begin, take, work, end = (worker.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(begin)
    taken, *fields = (cgutils.gep_inbounds(builder, worker.args[0], 0, index) for index in range(4))
    parts, images, arguments = map(builder.load, fields)
    builder.branch(take)
    with builder.goto_block(take):
        part = builder.atomic_rmw("add", taken, parts.type(1), "monotonic")
        builder.cbranch(builder.icmp_signed("<", part, parts), work, end)
    with builder.goto_block(work):
        edges = [
            builder.sdiv(builder.mul(images, each), parts) for each in (part, builder.add(part, part.type(1)))
        ]
        values = [part, *edges, *cgutils.unpack_tuple(builder, arguments)]
        context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
        builder.branch(take)
    with builder.goto_block(end):
        builder.ret_void()
    return worker


@kernel
def block_start(block: int, channels: int) -> int:
    """Channels go LANES at a time, and the last block steps back to end at the last channel."""
    return min(block, channels - LANES)


@serial
def blocked_zeros(parts: int, sums: int, channels: int) -> Floats:
    """Sums by part and channel, in which the last block has room of its own and counts nothing twice."""
    return np.zeros((parts, sums, -(-channels // LANES) * LANES), np.float32)


@serial
def add_up(blocked: Floats, result: Floats) -> None:
    """Add every part to `result`, each channel in its own place."""
    (parts, sums, width), channels = blocked.shape, result.shape[1]
    for part in range(parts):
        for row in range(sums):
            for channel in range(channels - LANES):
                result[row, channel] += blocked[part, row, channel]
            for lane in range(LANES):
                result[row, channels - LANES + lane] += blocked[part, row, width - LANES + lane]
