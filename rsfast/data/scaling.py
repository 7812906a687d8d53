"""How stored values become 0..1."""

import math
from dataclasses import dataclass

import numpy as np

from rsfast.data.dataset import Dataset
from rsfast.data.decoding import lowest_value
from rsfast.data.layout import valid
from rsfast.runtime.errors import RsfastError

PERCENTILES = (0.1, 99.9)  # a few saturated or dead pixels must not flatten all the others
SAMPLED_IMAGES = 2000
SAMPLED_PIXELS = 1_000_000

MOST_TIMES_LARGER = 30  # a cloud is a few times brighter than a dataset's range; counts are 10,000 times
MOST_REFLECTANCE, LEAST_COUNTS = 2, 100  # a ratio would not do here: calm water is that dark to a radar


@dataclass(frozen=True)
class Scaling:
    """clip((x - low) / (high - low), 0, 1), band by band."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def eight_bit(cls, bands: int) -> "Scaling":
        return cls((0.0,) * bands, (255.0,) * bands)


def fit_scaling(data: Dataset, indices: np.ndarray) -> Scaling:
    """The whole range for 8-bit data; otherwise the range of nearly all values in those images."""
    if data.dtype == "uint8":
        return Scaling.eight_bit(len(data.bands))
    ranges = [np.percentile(band, PERCENTILES).tolist() for band in sample_values(data, indices)]
    return Scaling(
        tuple(low for low, _ in ranges),
        tuple(high if high > low else low + max(1.0, abs(low)) for low, high in ranges),
    )


def sample_values(data: Dataset, indices: np.ndarray) -> list[np.ndarray]:
    """For each band, a repeatable sample of its values in those images, without the missing ones."""
    random = np.random.default_rng(0)
    chosen = np.sort(random.permutation(np.sort(indices))[:SAMPLED_IMAGES])
    area = data.shape[0] * data.shape[1]
    spots = random.permutation(area)[: math.ceil(SAMPLED_PIXELS / len(chosen))]
    pixels = np.concatenate([data.store.read(index).reshape(area, -1)[spots] for index in chosen])
    known = valid(pixels, data.nodata)
    if data.dtype == "int16":  # what a mask hid; in the other types that value is 0 or NaN, and does no harm
        known &= pixels != lowest_value(data.dtype)
    bands = [band[measured] for band, measured in zip(pixels.T, known.T, strict=True)]
    return [band if band.size else np.zeros(1) for band in bands]


def check_scaling(scaling: Scaling, pixels: np.ndarray, name: str) -> None:
    """Refuse pixels (bands last) that are plainly in other units than those `scaling` was fitted on."""
    eight_bit = scaling == Scaling.eight_bit(len(scaling.low))
    if eight_bit and pixels.dtype == np.uint8:
        return
    values = pixels[np.isfinite(pixels)]
    if not values.size:
        return
    lowest, highest = values.min(), values.max()
    # Nodata, whatever its value, is at one end or the other.
    sizes = np.abs(values[(values > lowest) & (values < highest)].astype(np.float32))
    reach = max(map(abs, scaling.low + scaling.high))
    other_depth = eight_bit or pixels.dtype == np.uint8
    other_units = sizes.size and (
        np.median(sizes) > reach * MOST_TIMES_LARGER
        or (pixels.dtype.kind == "f" and reach > LEAST_COUNTS and 0 < sizes.max() < MOST_REFLECTANCE)
    )
    if other_depth or other_units:
        raise RsfastError(
            f"{name}: expected {'8-bit ' * eight_bit}values from about {min(scaling.low):g} to "
            f"{max(scaling.high):g}, as in training; found {pixels.dtype} from {lowest:g} to {highest:g}. "
            "Give it in the training data's units (8-bit, raw counts or reflectance)."
        )
