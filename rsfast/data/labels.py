"""Telling class names from what only looks like one."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress

from rsfast.runtime.errors import RsfastError

MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "-", "-9999"}
GROUP_FIELDS = "group", "site", "parcel", "field", "plot", "location"  # the widest first


def is_missing(label: str) -> bool:
    """As spreadsheets, R, pandas and databases write an empty cell."""
    return label.strip().casefold() in MISSING


def class_names(labels: Iterable[str]) -> tuple[str, ...]:
    """Sorted. Refuses two spellings of one class, and labels that are lists of classes."""
    names = tuple(sorted(set(labels)))
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(_spelling(name), name)) != name:
            raise RsfastError(
                f"The classes '{other}' and '{name}' look like one. Spell them alike, or apart."
            )
    if listing := _a_list(names):
        raise RsfastError(f"The label '{listing}' lists several classes, and each image can have only one.")
    return names


def _spelling(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).strip().rstrip(".\0") or name
    with suppress(ValueError):
        return repr(float(name.replace("_", " ")))
    return re.sub(r"(?<=\D)[\s_-]+|[\s_-]+(?=\D)", "", name.casefold()) or name


def _a_list(names: Sequence[str]) -> str | None:
    """A name may hold commas and spaces. In lists, a few words come back in many combinations."""
    for separator in r"[;|]", ",", r"\s":
        parts = {
            name: frozenset(each.strip(" []'\"") for each in re.split(separator, name)) - {""}
            for name in names
        }
        several = [name for name in names if len(parts[name]) > 1]
        are_few = len(frozenset().union(*parts.values())) < len(names)
        nested = (name for name in several if any(each < parts[name] for each in parts.values() if each))
        if found := next(iter(several) if separator == "[;|]" else nested if are_few else iter(()), None):
            return found
    return None
