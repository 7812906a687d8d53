"""The error that users see."""

import importlib
import textwrap
from types import ModuleType


class RsfastError(Exception):
    """A problem that the user can put right. Its message names the cause and the remedy."""


class DamagedFileError(RsfastError, ValueError):
    """Also a ValueError, as the JSON error behind it is, for readers that have a remedy of their own."""


def one_line(error: BaseException) -> str:
    """Another library's error, short enough for a note."""
    first, *_ = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {textwrap.shorten(first, 200)}"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RsfastError(
            f"This needs {module}, which did not load ({error}). Install rsfast's '{extra}' extra."
        ) from error
