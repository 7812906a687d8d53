"""The hidden folder beside a map that holds its lock and its finished blocks."""

import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock, Timeout

from rsfast.inference.mapping.labelling import Labelled
from rsfast.inference.mapping.outputs import Outputs
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import atomic, remove_scratch


class Workspace:
    def __init__(self, blocks: Path) -> None:
        self._blocks = blocks

    def save(self, index: int, block: Labelled) -> None:
        with atomic(self._path(index)) as scratch:
            np.savez(scratch, **block._asdict())

    def load(self, index: int) -> Labelled:
        with self._path(index).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return Labelled(**arrays)

    def has(self, index: int) -> bool:
        """Whether the block is there and passes its checksums."""
        with suppress(OSError, EOFError, ValueError, TypeError, BadZipFile, zlib.error):
            return bool(self.load(index))
        return False

    def _path(self, index: int) -> Path:
        return self._blocks / f"{index}.npz"


@contextmanager
def open_workspace(outputs: Outputs, job: str) -> Iterator[Workspace]:
    """Lock `outputs`. The blocks outlast a failure, and only the same `job` finds them again."""
    out = outputs.map
    folder = out.with_name(f".{out.name}.partial")
    blocks = folder / job
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock", blocking=False):
            for other in folder.iterdir():
                if other.is_dir() and other != blocks:
                    shutil.rmtree(other)
            for path in outputs.files:
                remove_scratch(path.parent, path.name)
            try:
                yield Workspace(blocks)
            except BaseException:
                if not any(blocks.glob("*.npz")):
                    shutil.rmtree(folder, ignore_errors=True)
                raise
            shutil.rmtree(folder, ignore_errors=True)
    except Timeout as error:
        raise RsfastError(f"Another command is writing {out}. Wait for it, or change --out.") from error
    except OSError as error:
        raise RsfastError(
            f"Cannot write the files of {out} ({error}). Make room or get permission, and run the same "
            "command again: finished work is kept."
        ) from error
