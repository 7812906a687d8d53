"""Making a dataset folder appear whole or not at all, whenever its writer is stopped.

Replacing a folder takes two renames. Between them the earlier dataset waits in the writer's scratch folder,
from where it is put back if the second never comes.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rsfast.runtime.errors import RsfastError

SCRATCH_SUFFIX = ".partial"
NEW, EARLIER, LOCK = "new", "old", "lock"


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yield an empty folder, which replaces `target` only if the block finishes and its files are on disk."""
    try:
        with _scratch_folder(target) as scratch:
            new = scratch / NEW
            new.mkdir()
            yield new
            for path in (*new.iterdir(), new):
                _sync(path)
            if target.exists():
                target.rename(scratch / EARLIER)
            new.rename(target)
            _sync(target.parent)
    except Timeout as error:
        raise RsfastError(f"Another process is writing {target}. Wait for it, or use --name.") from error
    except OSError as error:
        raise RsfastError(f"Cannot write {target} ({error}). Make room, or set RSFAST_HOME.") from error


def recover(folder: Path) -> None:
    """Put back any dataset in `folder` whose replacement was killed between the two renames."""
    for earlier in list(folder.glob(f".*{SCRATCH_SUFFIX}/{EARLIER}")):
        target = folder / earlier.parent.name[1:].removesuffix(SCRATCH_SUFFIX)
        if not target.exists():
            with suppress(Timeout), _scratch_folder(target):  # a writer that is alive will see to it
                pass


@contextmanager
def _scratch_folder(target: Path) -> Iterator[Path]:
    """This process's alone, empty at the start and gone at the end."""
    scratch = target.with_name(f".{target.name}{SCRATCH_SUFFIX}")
    scratch.mkdir(parents=True, exist_ok=True)
    with FileLock(scratch / LOCK, blocking=False):
        try:
            _clear(scratch, target)
            yield scratch
        finally:
            _clear(scratch, target)
            with suppress(OSError):  # the next writer may move in as soon as the lock's file is gone
                (scratch / LOCK).unlink()
                scratch.rmdir()


def _clear(scratch: Path, target: Path) -> None:
    new, earlier = scratch / NEW, scratch / EARLIER
    shutil.rmtree(new, ignore_errors=True)
    if earlier.exists():
        # Never deleted under its own name, so that what is found there is always whole.
        earlier.rename(new if target.exists() else target)
        shutil.rmtree(new, ignore_errors=True)


def _sync(path: Path) -> None:
    """Windows flushes only a file that is open for writing, and never a folder."""
    if path.is_dir() and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
