"""How stored values become 0..1, and whether new values are in the units that a model knows."""

from dataclasses import dataclass

import numpy as np

from rsfast.runtime.errors import RsfastError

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
