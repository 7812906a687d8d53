"""The raw pixels that an export is checked, calibrated and scored on."""

import numpy as np

from rsfast.data.dataset import Dataset
from rsfast.inference.probes import random_images
from rsfast.models.classifier import Card


def at_most(count: int, indices: np.ndarray) -> np.ndarray:
    """A repeatable random choice, in random order."""
    return np.random.default_rng(0).permutation(indices)[:count]


def pixels_of(data: Dataset, indices: np.ndarray) -> np.ndarray:
    return np.stack([data[index][0] for index in indices])


def made_up_pixels(card: Card, count: int) -> np.ndarray:
    """Images in the model's units, with a few values at the ends of their type and a few missing."""
    low, high = np.array(card.scaling.low), np.array(card.scaling.high)
    values = low + (high - low) * random_images(card, count).permute(0, 2, 3, 1).numpy()
    if np.issubdtype(card.dtype, np.integer):
        limits = np.iinfo(card.dtype)
        values, oddities = values.clip(limits.min, limits.max), np.array([limits.min, limits.max])
    else:
        oddities = np.array([-np.inf, np.inf, np.nan])
    values[:, 0] = np.resize(oddities, values[:, 0].shape)
    return values.astype(card.dtype, order="C")
