"""What every kind of source is turned into before any pixel is read."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rsfast.data.decoding import Decoded

PARTS = ("train", "validation", "test")
PART_BY_SPELLING = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Sample(NamedTuple):
    path: str
    decode: Callable[[], Decoded]
    label: str
    part: str = ""  # one of PARTS, if the source comes split
    group: str = ""


class Listing(NamedTuple):
    samples: Sequence[Sample]
    classes: tuple[str, ...] = ()  # if the source orders them; otherwise they are sorted
