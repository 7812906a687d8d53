"""What belongs to the whole process, and so to the caller's program too. rsfast only borrows it."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC_MMAP_THRESHOLD = 32 << 20  # where its own threshold ends up once large blocks have been freed

_generators = threading.RLock()
_counting, _borrowers = threading.Lock(), list[bool]()


@contextmanager
def seeded(key: tuple[int, ...], device: torch.device) -> Iterator[None]:
    """PyTorch's own draws (first weights, dropout) follow from `key`; the caller's stream is left alone.

    There is one generator for all threads, so they take turns.
    """
    seed = int(np.random.SeedSequence([len(key), *key]).generate_state(1)[0])
    gpus = [] if device.type == "cpu" else [device]
    with _generators, torch.random.fork_rng(gpus, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.get_device_module(device).manual_seed(seed)
        yield


@contextmanager
def tuned_for_batches() -> Iterator[None]:
    """By default glibc hands large blocks back at once, and every batch faults its tensors in anew.

    When the last thread leaves, memory is handed back again, and cuDNN's autotuning is as it was.
    """
    with _counting:
        _borrowers.append(torch.backends.cudnn.benchmark)
        _set_thresholds(2**30, 2**31 - 1)
    try:
        yield
    finally:
        with _counting:
            autotuning = _borrowers.pop()
            if not _borrowers:
                torch.backends.cudnn.benchmark = autotuning
                _set_thresholds(_GLIBC_MMAP_THRESHOLD, 2 * _GLIBC_MMAP_THRESHOLD, trim=True)


def _set_thresholds(for_mapping: int, for_trimming: int, trim: bool = False) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, for_mapping)
        libc.mallopt(_M_TRIM_THRESHOLD, for_trimming)
        if trim:
            libc.malloc_trim(0)
