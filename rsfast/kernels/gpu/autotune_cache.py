"""Timings on disk, so that a later run skips them and takes the same route."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
import triton
import xxhash
from torch import Tensor

from rsfast.kernels.gpu.arithmetic import uses_tf32
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import cache_folder, read_json, write_json


class AutotuneCache:
    """One file for all that a timing depends on. Weights are not among that."""

    def __init__(self, subject: str, given: Tensor) -> None:
        self._key = {
            "card": torch.cuda.get_device_name(given.device) if given.is_cuda else given.device.type,
            "versions": {each.__name__: str(each.__version__) for each in (torch, triton, timm)},
            "source": _source_hash(),
            "dtype": str(given.dtype),
            "tf32": uses_tf32(),
            "shape": list(given.shape),
            "subject": xxhash.xxh3_64_hexdigest(subject.encode()),
        }
        name = xxhash.xxh3_64_hexdigest(json.dumps(self._key).encode())
        self._path = cache_folder() / "routes" / f"{name}.json"

    def recall(self) -> Any:
        """None if the file is missing or damaged."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return read_json(self._path)["trials"]
        return None

    def keep(self, trials: Any) -> None:
        with suppress(OSError, RsfastError):  # a full or read-only disk only costs the next run some time
            write_json(self._path, self._key | {"trials": trials})


@cache
def _source_hash() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(each.read_bytes() for each in sources))
