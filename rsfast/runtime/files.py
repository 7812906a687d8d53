"""Where rsfast keeps things, and writing them whole or not at all."""

import errno
import glob
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rsfast.runtime.errors import DamagedFileError, RsfastError

SCRATCH_SUFFIX = ".scratch"


def home() -> Path:
    return Path(os.environ.get("RSFAST_HOME") or "rsfast-home").expanduser().absolute()


def cache_folder() -> Path:
    """For what belongs to this machine and not to a project: compiled kernels and choices among them."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rsfast")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write; it becomes `path` only if the block finishes."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(SCRATCH_SUFFIX, f".{path.name}.", path.parent) as folder:
            scratch = Path(folder, path.name)
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RsfastError(
            f"There is no room on the disk for {path} ({error.strerror}). "
            "Free some space, and run the same command again."
        ) from error


def remove_scratch(folder: Path, name: str | None = None) -> None:
    """What killed processes left of `atomic`, for the file `name` in `folder` or else for any under it.

    No other process may be writing those files.
    """
    start = "**/" if name is None else glob.escape(f".{name}")
    for each in list(folder.glob(f"{start}.*{SCRATCH_SUFFIX}")):
        shutil.rmtree(each)


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedFileError(
            f"{path} is damaged. Restore it, or delete it and run the command again."
        ) from error


def as_text_cell(text: str) -> str:
    """`text` in a form that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
