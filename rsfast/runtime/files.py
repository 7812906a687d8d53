"""Where rsfast keeps things, and writing them whole or not at all."""

import errno
import glob
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rsfast.runtime.errors import DamagedFileError, RsfastError

SCRATCH_SUFFIX = ".scratch"
SIGNED_BYTES = 1 << 20  # at the start of a file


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


def check_output(path: Path, signature: bytes) -> None:
    """Before the work: `path` can be written, and is new, empty, or has rsfast's `signature`, a pattern."""
    if path.is_dir():
        raise RsfastError(f"{path} is a folder. Choose another name for the output.")
    check_writable(path.parent)
    if path.exists():
        with path.open("rb") as file:
            start = file.read(SIGNED_BYTES)
        if start and not re.search(signature, start):
            raise RsfastError(
                f"{path} is not as rsfast wrote it, and would be replaced. Move it, or choose another name."
            )


def check_writable(folder: Path) -> None:
    """It need not exist yet."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise RsfastError(f"Cannot write in {folder} ({error.strerror}). Choose another place.") from error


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
