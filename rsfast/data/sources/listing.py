"""What every kind of source is turned into before any pixel is read."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rsfast.imagery.image import Image
from rsfast.runtime.errors import RsfastError

PARTS = ("train", "validation", "test")
PART_BY_SPELLING = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Sample(NamedTuple):
    path: str
    decode: Callable[[], Image]
    label: str
    part: str = ""  # one of PARTS, if the source comes split
    group: str = ""


class Listing(NamedTuple):
    samples: Sequence[Sample]
    classes: tuple[str, ...] = ()  # if the source orders them; otherwise they are sorted
    skipped: tuple[str, ...] = ()  # the paths of what the source has already left out
    labelled: bool = True


def name_problems(problems: Mapping[str, RsfastError], total: int, found: int = 0) -> str:
    """`found` is how many there are at least, where only some are given."""
    lines = (f"{path}: {problems[path]}" for path in sorted(problems))
    return "\n  ".join(
        [
            f"{'At least ' * (0 < found < total)}{found or len(problems)} of {total} images cannot be used:",
            *lines,
        ]
    )
