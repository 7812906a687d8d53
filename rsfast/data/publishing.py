"""Making a dataset folder appear whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rsfast.runtime.errors import RsfastError


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yield an empty folder, which replaces `target` only if the block finishes.

    It does not wait for the disk. What a power cut loses, the manifest's fingerprints show on opening.
    """
    scratch = target.with_name(f".{target.name}.partial")
    new, old = scratch / "new", scratch / "old"
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        with FileLock(scratch / "lock", blocking=False):
            try:
                for left_by_a_killed_run in (new, old):
                    shutil.rmtree(left_by_a_killed_run, ignore_errors=True)
                new.mkdir()
                yield new
                if target.exists():
                    target.rename(old)
                new.rename(target)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except Timeout as error:
        raise RsfastError(f"Another process is writing {target}. Wait for it, or use --name.") from error
    except OSError as error:
        raise RsfastError(f"Cannot write {target} ({error}). Make room, or set RSFAST_HOME.") from error
