"""Splits given as text files: one for each part, with an image's name on each line."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rsfast.data.sources.files import composed, read_text
from rsfast.data.sources.listing import PART_BY_SPELLING, PARTS
from rsfast.runtime.errors import RsfastError


def read_split_lists(folder: Path, paths: Sequence[str]) -> np.ndarray:
    """Each image's index into PARTS, or -1 if no list names it."""
    by_ending = _index_endings(paths)
    parts = np.full(len(paths), -1)
    for part, file in _find_lists(folder).items():
        for number, name in _names(file):
            place = f"{file}, line {number}: '{name}'"
            matches = by_ending.get(name, [])
            if not matches:
                raise RsfastError(f"{place} is not in the dataset, whose paths look like '{paths[0]}'.")
            if len(matches) > 1:
                found = " and ".join(paths[index] for index in matches[:2])
                raise RsfastError(f"{place} fits both {found}. Write it with its folder.")
            if parts[matches[0]] not in (-1, PARTS.index(part)):
                raise RsfastError(f"{place} is in the {PARTS[parts[matches[0]]]} list too. Keep it in one.")
            parts[matches[0]] = PARTS.index(part)
    return parts


def _find_lists(folder: Path) -> dict[str, Path]:
    lists: dict[str, Path] = {}
    for file in sorted(folder.glob("[!.]*.txt")):
        part = PART_BY_SPELLING.get(re.split(r"[-_. ]", file.stem.lower())[-1])
        if part and lists.setdefault(part, file) != file:
            raise RsfastError(f"{lists[part]} and {file} are both {part} lists. Keep one in that folder.")
    if "train" not in lists or len(lists) < 2:
        raise RsfastError(
            f"{folder} is not a folder of split lists. Expected train.txt with test.txt, val.txt or both; "
            "the names may have a prefix, as in eurosat-train.txt."
        )
    return lists


def _names(file: Path) -> list[tuple[int, str]]:
    lines = read_text(file).splitlines()
    if not any(map(str.strip, lines)):
        raise RsfastError(f"{file} names no image. Fill it, or remove it.")
    names = (composed(line.strip()).replace("\\", "/").removeprefix("./") for line in lines)
    return [(number, name) for number, name in enumerate(names, 1) if name]


def _index_endings(paths: Sequence[str]) -> dict[str, list[int]]:
    """Each way to name an image: with any number of its folders, with or without its suffix."""
    by_ending = defaultdict(list)
    for index, path in enumerate(paths):
        steps = path.split("/")
        for start in range(len(steps)):
            ending = "/".join(steps[start:])
            for name in {ending, ending.rsplit(".", 1)[0]}:
                by_ending[name].append(index)
    return by_ending
