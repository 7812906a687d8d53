"""What bands are called, and which of a file's bands are the ones that are wanted."""

import re

from rsfast.runtime.errors import RsfastError

RGB = ("red", "green", "blue")
GREY = ("grey",)
ALPHA = "alpha"
TAGGED_UNASKED = (*RGB, "4")  # by GDAL, in a file of four 8-bit bands


def unnamed_bands(count: int) -> tuple[str, ...]:
    return {1: GREY, 3: RGB}.get(count) or tuple(str(number) for number in range(1, count + 1))


def band_key(band: str) -> str:
    """One spelling for B4, b4 and B04."""
    return re.sub("^b0", "b", band.casefold())


def match_bands(
    bands: tuple[str, ...], named: bool, wanted: tuple[str, ...], source: tuple[str, ...], eight_bit: bool
) -> list[int]:
    """The position in `bands` of each wanted one. `source` is what a file without names is taken to hold."""
    found, wanted_keys, source_keys = ([band_key(band) for band in each] for each in (bands, wanted, source))
    opaque = [band for band in found if band != ALPHA]
    if all(band in found and not band.isdigit() for band in wanted_keys):
        return [found.index(band) for band in wanted_keys]
    if opaque == list(GREY) and source == RGB:
        return [0] * len(wanted)
    counts = (len(opaque),) if named else (len(opaque), len(found))  # a TIFF's alpha is a guess
    doubtful = eight_bit and TAGGED_UNASKED in (bands, source)
    # Names that disagree are never overruled by position, unless GDAL may have made them up.
    disagrees = named and any(not band.isdigit() and band not in found for band in source_keys)
    mismatch = f"expected {_listed(source)}, found {_listed(bands)}."
    if len(source) not in counts or (disagrees and not doubtful):
        raise RsfastError(f"{mismatch} Save it with those bands.")
    positions = _by_name_then_order(source_keys, found)
    if doubtful and positions != sorted(positions):
        raise RsfastError(
            f"{mismatch} GDAL tags four 8-bit bands as red, green and blue unasked, so either order may "
            "be the true one. Give all files one order and the same band descriptions."
        )
    return [positions[source.index(band)] for band in wanted]


def _by_name_then_order(source: list[str], found: list[str]) -> list[int]:
    by_name = {band: found.index(band) for band in source if band in found and not band.isdigit()}
    others = (position for position in range(len(found)) if position not in by_name.values())
    return [by_name[band] if band in by_name else next(others) for band in source]


def _listed(bands: tuple[str, ...]) -> str:
    return f"{len(bands)} band{'s' * (len(bands) != 1)} ({', '.join(bands)})"
