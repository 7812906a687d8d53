"""Finding the range of a dataset's values."""

import math

import numpy as np

from rsfast.data.dataset import Dataset
from rsfast.imagery.image import lowest_value, valid
from rsfast.imagery.units import Scaling

PERCENTILES = (0.1, 99.9)  # a few saturated or dead pixels must not flatten all the others
SAMPLED_IMAGES = 2000
SAMPLED_PIXELS = 1_000_000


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
