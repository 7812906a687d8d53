"""What values measure, how they become 0..1, and whether new ones are in the units that are known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rsfast.runtime.errors import RsfastError

MOST_TIMES_LARGER = 30  # a cloud is a few times brighter than a dataset's range; counts are 10,000 times
MOST_REFLECTANCE, LEAST_COUNTS = 2, 100  # a ratio would not do here: calm water is that dark to a radar
OUTLIERS = 0.02  # the share of an image's values that decides nothing, such as glint
LEAST_RAISED = 0.8  # of the count that stands for zero: few values of a raised product lie below that


class Units(NamedTuple):
    """For each band, a measurement is the stored value times `scale`, plus `offset`."""

    scale: tuple[float, ...] = ()  # empty if the files declare nothing
    offset: tuple[float, ...] = ()

    def of_bands(self, positions: Sequence[int]) -> "Units":
        scale, offset = (tuple(each[at] for at in positions) if each else () for each in self)
        return Units(scale, offset) if set(scale) - {1} or set(offset) - {0} else Units()

    def __str__(self) -> str:
        return (
            f"scale {self.scale[0]:g} and offset {self.offset[0]:g}" if self.scale else "no scale or offset"
        )


@dataclass(frozen=True)
class Scaling:
    """clip((x - low) / (high - low), 0, 1), band by band."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def eight_bit(cls, bands: int) -> "Scaling":
        return cls((0.0,) * bands, (255.0,) * bands)

    @property
    def reach(self) -> float:
        return max(map(abs, self.low + self.high))


def conversion(sample: np.ndarray, found: Units, wanted: Units, scaling: Scaling) -> tuple[Any, Any] | None:
    """The gain and the shift that bring values like `sample` to the wanted units, if any is needed."""
    if found == wanted:
        return None
    (scale, offset), (wanted_scale, wanted_offset) = (
        np.array(each) if each.scale else np.array([[1.0], [0.0]]) for each in (found, wanted)
    )
    if wanted.scale:
        # Of undeclared values, only floats that cannot be the stored counts are taken as measurements.
        measured = found.scale or (sample.dtype.kind == "f" and not _suits(sample, scaling))
        return (scale / wanted_scale, (offset - wanted_offset) / wanted_scale) if measured else None
    # The training data declared nothing, so its range has to show whether it held counts or measurements.
    if (scale != 1).any() and scaling.reach <= np.abs(scale * np.iinfo(np.uint16).max + offset).max():
        return scale, offset
    if (offset < 0).all() and (np.array(scaling.low) >= -LEAST_RAISED * offset / scale).all():
        raise RsfastError(
            f"declares {found}, and the training images, which declare none, may or may not have had that "
            "offset. Declare theirs and convert them again, or take this file's away if they had the same."
        )
    return (1, offset / scale) if offset.any() else None


def check_units(sample: np.ndarray, scaling: Scaling) -> None:
    """Refuse values that are plainly in other units than those which `scaling` was fitted on."""
    if not _suits(sample, scaling):
        raise RsfastError(
            f"expected values from about {min(scaling.low):g} to {max(scaling.high):g}, as in the training "
            f"data; found {sample.dtype} from {np.nanmin(sample):g} to {np.nanmax(sample):g}. "
            "Give it in the same units (8-bit, raw counts or reflectance)."
        )


def check_offset(sample: np.ndarray, wanted: Units) -> None:
    """Refuse undeclared counts that plainly lack the offset of the training data."""
    zero = min((-offset / scale for scale, offset in zip(*wanted, strict=True)), default=0)
    if zero > 0 and sample.size and np.mean(sample < LEAST_RAISED * zero) > OUTLIERS:
        raise RsfastError(
            f"declares no offset, and its values are too low to have the training data's {wanted}. "
            "Declare its own with gdal_edit -scale and -offset."
        )


def _suits(sample: np.ndarray, scaling: Scaling) -> bool:
    is_eight_bit = scaling == Scaling.eight_bit(len(scaling.low))
    if sample.dtype == np.uint8:
        return is_eight_bit or MOST_REFLECTANCE < scaling.reach < 2 * 255
    values = sample[np.isfinite(sample)].astype(np.float64)
    # An unknown fill, whatever its value, is at one end or the other.
    inner = values[(values > values.min(initial=np.inf)) & (values < values.max(initial=-np.inf))]
    sizes = np.abs(inner if inner.size or not is_eight_bit else values)
    if not sizes.size:
        return True
    middle, top = np.quantile(sizes, (0.5, 1 - OUTLIERS))
    too_small = sample.dtype.kind == "f" and scaling.reach > LEAST_COUNTS and 0 < top < MOST_REFLECTANCE
    return not (too_small or middle > scaling.reach * MOST_TIMES_LARGER or (is_eight_bit and top > 255))
