"""So2Sat LCZ42's HDF5 files, read a patch at a time. The official split, by city, comes with them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rsfast.data.sources.listing import PART_BY_SPELLING, Listing, Sample
from rsfast.imagery.bands import RGB, band_key
from rsfast.imagery.image import Image
from rsfast.runtime.errors import RsfastError

CLASSES = (
    "compact high-rise",
    "compact mid-rise",
    "compact low-rise",
    "open high-rise",
    "open mid-rise",
    "open low-rise",
    "lightweight low-rise",
    "large low-rise",
    "sparsely built",
    "heavy industry",
    "dense trees",
    "scattered trees",
    "bush or scrub",
    "low plants",
    "bare rock or paved",
    "bare soil or sand",
    "water",
)
FILES = ("training.h5", "validation.h5", "testing.h5")
OPTICAL = ("B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B11", "B12")
RADAR = ("VH_real", "VH_imag", "VV_real", "VV_imag", "VH_lee", "VV_lee", "cov_real", "cov_imag")
RGB_GAIN = 3.5 * 255  # reflectance to the 8-bit pictures that the two-speed paper used
CHUNK_CACHE_BYTES = 128 << 20  # used only by files that were saved again with compression


def list_so2sat(source: Path, bands: Sequence[str]) -> Listing:
    """8-bit RGB if no bands are asked for; otherwise the measurements, with radar only if it is wanted."""
    optical = {*map(band_key, OPTICAL), *(str(number + 1) for number in range(len(OPTICAL)))}
    wanted = set(map(band_key, bands))
    offered = RGB if wanted <= set(RGB) else OPTICAL if wanted <= optical else OPTICAL + RADAR

    paths = [source] if source.is_file() else [path for name in FILES for path in source.rglob(name)]
    if not paths or len({path.parent for path in paths}) > 1:
        raise RsfastError(
            f"{source} does not hold one copy of {', '.join(FILES)}. Give the folder that does."
        )
    return Listing([sample for path in paths for sample in _samples(path, offered)], CLASSES)


def _samples(path: Path, bands: tuple[str, ...]) -> list[Sample]:
    import h5py

    try:
        file = h5py.File(path, rdcc_nbytes=CHUNK_CACHE_BYTES, locking=False)
        sensors = [file["sen2"], file["sen1"]] if RADAR[0] in bands else [file["sen2"]]
        one_hot = file["label"][:]
    except (OSError, KeyError) as error:
        raise RsfastError(f"Cannot read {path} as a So2Sat file ({error}). Fetch it again.") from error
    found = [(len(array), *array.shape[-1:]) for array in (one_hot, *sensors)]
    expected = [(len(one_hot), len(names)) for names in (CLASSES, OPTICAL, RADAR)]
    if found != expected[: len(found)] or not (np.count_nonzero(one_hot, axis=1) == 1).all():
        raise RsfastError(f"{path} does not hold So2Sat's patches and one-hot labels. Fetch it again.")

    part = PART_BY_SPELLING.get(path.stem, "")
    return [
        Sample(f"{path.name}/{row}", partial(_patch, sensors, row, bands), CLASSES[label], part)
        for row, label in enumerate(one_hot.argmax(1).tolist())
    ]


def _patch(sensors: list[Any], row: int, bands: tuple[str, ...]) -> Image:
    try:
        optical, *radar = (sensor[row] for sensor in sensors)
    except OSError as error:
        raise RsfastError(f"cannot be read ({error}).") from error
    if bands == RGB:
        pixels = (optical[..., 2::-1] * RGB_GAIN).clip(0, 255).astype(np.uint8)
    else:
        pixels = np.concatenate([optical, *radar], axis=2, dtype=np.float32)
    return Image(pixels, bands, named=True, original=optical)
