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
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import atomic


class Workspace:
    def __init__(self, blocks: Path, scratch: Path) -> None:
        self._blocks = blocks
        self.scratch = scratch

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

    @contextmanager
    def publishing(self, target: Path) -> Iterator[Path]:
        """As `atomic`, but what a killed process leaves is inside this folder, and goes with it."""
        finished = self.scratch / f"finished{target.suffix}"
        with atomic(finished) as scratch:
            yield scratch
        finished.replace(target)

    def _path(self, index: int) -> Path:
        return self._blocks / f"{index}.npz"


@contextmanager
def open_workspace(out: Path, job: str) -> Iterator[Workspace]:
    """Lock `out`. The blocks outlast a failure, and only the same `job` finds them again."""
    folder = out.with_name(f".{out.name}.partial")
    blocks, scratch = folder / job, folder / "scratch"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock", blocking=False):
            for other in folder.iterdir():
                if other.is_dir() and other != blocks:
                    shutil.rmtree(other)
            scratch.mkdir()
            try:
                yield Workspace(blocks, scratch)
            except BaseException:
                shutil.rmtree(scratch if any(blocks.glob("*.npz")) else folder, ignore_errors=True)
                raise
            shutil.rmtree(folder, ignore_errors=True)
    except Timeout as error:
        raise RsfastError(f"Another command is writing {out}. Wait for it, or change --out.") from error
    except OSError as error:
        raise RsfastError(
            f"Cannot write the files of {out} ({error}). Make room or get permission, and run the same "
            "command again: finished work is kept."
        ) from error
