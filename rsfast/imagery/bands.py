"""What bands are called, and which of a file's bands are the ones that are wanted."""

import re

from rsfast.runtime.errors import RsfastError

RGB = ("red", "green", "blue")
GREY = ("grey",)
SENTINEL_2_RGB = ("B04", "B03", "B02")
ALPHA = "alpha"
TAGGED_UNASKED = (*RGB, "4")  # by GDAL, in a file of four 8-bit bands
_COLOURS = {each: name for name in RGB for each in (name, name[0])} | dict.fromkeys(
    ("nir", "nearinfrared", "nearir"), "nir"
)


def unnamed_bands(count: int) -> tuple[str, ...]:
    return {1: GREY, 3: RGB}.get(count) or tuple(str(number) for number in range(1, count + 1))


def band_key(band: str) -> str:
    """One spelling for B4, B04, SR_B4 and B04_10m, and one for R, Red and "Red band"."""
    key = re.sub(r"[\W_]+", " ", band.casefold()).strip()
    if numbered := re.fullmatch(r"(?:sr |toa )?b0?(\d+a?)(?: \d+ ?m)?", key):
        return f"b{numbered[1]}"
    words = [word for word in key.split() if word not in ("band", "channel")]
    if len(words) == 2 and re.fullmatch(r"b?\d+", words[0]):  # as in "Band 4 (Red)"
        words = words[1:]
    return _COLOURS.get("".join(words), band.casefold())


def is_known_band(band: str) -> bool:
    return bool(re.fullmatch(r"b\d+a?", key := band_key(band))) or key in _COLOURS.values()


def shown_bands(bands: tuple[str, ...]) -> list[int]:
    """True colour where the names allow; otherwise the first three bands, or the first as grey."""
    keys = _keys(bands)
    for names in (RGB, SENTINEL_2_RGB):
        if all(band_key(name) in keys for name in names):
            return [keys.index(band_key(name)) for name in names]
    return [0, 1, 2] if len(bands) >= 3 else [0, 0, 0]


def match_bands(
    bands: tuple[str, ...], named: bool, wanted: tuple[str, ...], source: tuple[str, ...], eight_bit: bool
) -> list[int]:
    """The position in `bands` of each wanted one. `source` is what a file without names is taken to hold."""
    by_name = bands_by_name(source, bands, named)
    if all(source.index(band) in by_name for band in wanted) and not (eight_bit and source == TAGGED_UNASKED):
        return [by_name[source.index(band)] for band in wanted]
    opaque = [band for band in bands if band != ALPHA]
    if opaque == list(GREY) and source == RGB:
        return [0] * len(wanted)
    mismatch = f"expected {_listed(source)}, found {_listed(bands)}."
    counts = (len(opaque),) if named else (len(opaque), len(bands))  # a TIFF's alpha is a guess
    others = (position for position in range(len(bands)) if position not in by_name.values())
    positions = [by_name[at] if at in by_name else next(others, 0) for at in range(len(source))]
    doubtful = eight_bit and TAGGED_UNASKED in (bands, source)
    # Position never overrules two names that disagree, unless GDAL may have made one of them up.
    disagrees = any(
        at not in by_name and not source[at].isdigit() and not bands[position].isdigit()
        for at, position in enumerate(positions)
    )
    if len(source) not in counts or (named and disagrees and not doubtful):
        raise RsfastError(f"{mismatch} Save it with those bands.")
    if doubtful and positions != sorted(positions):
        raise RsfastError(
            f"{mismatch} GDAL tags four 8-bit bands as red, green and blue unasked, so either order may "
            "be the true one. Give all files one order and the same band descriptions."
        )
    return [positions[source.index(band)] for band in wanted]


def bands_by_name(source: tuple[str, ...], bands: tuple[str, ...], named: bool) -> dict[int, int]:
    """For each of `source` that `bands` has under any name, its position in both."""
    matches: dict[int, int] = {}
    for keys_of in (_keys, _colours)[: 1 + named]:
        found = keys_of(bands)
        for at, key in enumerate(keys_of(source)):
            if key in found and not key.isdigit() and found.index(key) not in matches.values():
                matches.setdefault(at, found.index(key))
    return matches


def _keys(bands: tuple[str, ...]) -> list[str]:
    return list(map(band_key, bands))


def _colours(bands: tuple[str, ...]) -> list[str]:
    """B4 is red on Sentinel-2 and since Landsat 8. On earlier Landsats, which start at blue B1, it is not."""
    keys = _keys(bands)
    is_sentinel = (
        "b8a" in keys
        or any(re.match(r"[bB]0\d", band) for band in bands)
        or set(keys) == {"b2", "b3", "b4", "b8"}
    )
    is_recent = is_sentinel or "b1" not in keys or not {"b9", "b10", "b11"}.isdisjoint(keys)
    colours = {"b2": "blue", "b3": "green", "b4": "red"} | ({"b8": "nir"} if is_sentinel else {})
    return [colours.get(key, key) if is_recent else key for key in keys]


def _listed(bands: tuple[str, ...]) -> str:
    return f"{len(bands)} band{'s' * (len(bands) != 1)} ({', '.join(bands)})"
