"""Running kernels on PyTorch's own OpenMP threads.

Those threads spin for milliseconds after each operator, so between two training steps a second pool would
have to fight them for the cores. Borrowing them also means obeying `torch.set_num_threads`, which a forked
DataLoader worker sets to 1.
"""

import ctypes
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run_on_threads(work: Callable[[], None], at_most: int) -> None:
    """Call `work` on several threads at once and wait. It should take its tasks from a shared iterator."""
    threads = torch.get_num_threads()
    if min(threads, at_most) <= 1:
        work()
        return
    errors: list[BaseException] = []

    def guarded(_: object) -> None:
        try:
            work()
        except BaseException as error:  # ctypes would print it and carry on, even Ctrl-C
            errors.append(error)

    if parallel := openmp_parallel():
        # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
        parallel(_Callback(guarded), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(guarded, range(min(threads, at_most)))
    if errors:
        raise errors[0]


@cache
def openmp_parallel() -> Callable[..., None] | None:
    """What `#pragma omp parallel` compiles to."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    parallel = getattr(torch_libraries(), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = _Callback, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel


def torch_libraries() -> ctypes.CDLL:
    """Finds a function among the libraries that PyTorch loaded, and so in its own OpenMP."""
    return ctypes.CDLL(torch._C.__file__)
