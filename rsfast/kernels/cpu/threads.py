"""Compiling numba kernels, and sharing their work among PyTorch's own OpenMP threads.

Those threads spin for milliseconds after each operator, so a second pool would fight them for the cores.
Borrowing them also means obeying `torch.set_num_threads`, which a forked DataLoader worker sets to 1.
"""

import ctypes
import sys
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

from rsfast.kernels.cpu.vectors import intrinsic

Floats = NDArray[np.float32]
_INT = ir.IntType(32)
_OPENMP = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"

# Those that Python calls return nothing: while numba wraps a result, Ctrl-C turns into a SystemError.
serial: Callable[..., Any] = numba.njit(cache=True, nogil=True, error_model="numpy")
# What runs on the team's threads allocates nothing, and so needs no reference counting.
KERNEL_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy", "_nrt": False}
kernel: Callable[..., Any] = numba.njit(**KERNEL_OPTIONS)


def team() -> int:
    """How many threads a kernel may use. Call it before any kernel."""
    return torch.get_num_threads() if has_openmp() else 1


@cache
def has_openmp() -> bool:
    """Links PyTorch's OpenMP under names of our own, since the process may hold another one as well."""
    libraries = ctypes.CDLL(torch._C.__file__)
    found = sys.platform == "linux" and all(hasattr(libraries, name) for name in _OPENMP)
    for name in _OPENMP:  # one thread calls none of them, but the linker wants an address
        function = getattr(libraries, name) if found else ctypes.pythonapi.Py_FatalError
        binding.add_symbol(f"rsfast_{name}", ctypes.cast(function, ctypes.c_void_p).value)
    return found


@intrinsic
def share_out(typing: Any, threads: Any, function: Any, images: Any, arguments: Any) -> Any:
    """Call `function(part, start, stop, *arguments)` for each thread's equal part of `images`.

    A step launches some 400 kernels. Through a Python callback, each would wait for the GIL on every thread.
    """
    call = function.get_call_type(typing, (types.int64,) * 3 + tuple(arguments), {})
    compiled = function.dispatcher.get_compile_result(call)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        parts, _, images, rest = values
        context.add_linking_libs([compiled.library])
        with builder.if_else(builder.icmp_signed("==", parts, parts.type(1))) as (alone, together):
            with alone:
                whole = [parts.type(0), parts.type(0), images, *cgutils.unpack_tuple(builder, rest)]
                context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, whole)
            with together:
                job = cgutils.alloca_once_value(
                    builder, cgutils.make_anonymous_struct(builder, [parts, images, rest])
                )
                worker = _worker(context, builder.module, job.type, compiled)
                _call_openmp(
                    builder, _OPENMP[0], ir.VoidType(), worker, job, builder.trunc(parts, _INT), _INT(0)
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
    own, threads = (builder.sext(_call_openmp(builder, name, _INT), parts.type) for name in _OPENMP[1:])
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
