"""What a chain of augmentations is: plain data that can be set, saved and compared."""

from dataclasses import dataclass
from math import inf, isfinite
from statistics import NormalDist
from typing import Literal

from rsfast.runtime.errors import RsfastError

GAUSSIAN_GATE = NormalDist(mu=0.5, sigma=0.1)  # Eq. 1 of the SLT paper
UNITS = (
    "jitter",
    "horizontal_flip",
    "vertical_flip",
    "rotation",
    "grayscale",
    "auto_contrast",
    "blur",
    "cutmix",
)

_SCALAR_LIMITS = dict.fromkeys((*UNITS, "brightness", "contrast", "saturation", "crop"), (0.0, 1.0)) | {
    "hue": (0.0, 0.5),
    "degrees": (0.0, 180.0),
    "cutmix_alpha": (0.01, inf),
}
_MAGNITUDES = {
    "jitter": ("brightness", "contrast", "saturation", "hue"),
    "rotation": ("degrees",),
    "blur": ("blur_sigma",),
    "cutmix": ("cutmix_alpha",),
    "crop": ("crop_area", "crop_ratio"),
}
_RANGE_LIMITS = {"blur_sigma": (0.01, inf), "crop_area": (0.001, 1.0), "crop_ratio": (0.01, 100.0)}


@dataclass(frozen=True)
class Chain:
    """An optional random resized crop, then the SLT paper's eight units in order. Defaults are the paper's.

    A unit fires when its gate draws a number no larger than the unit's threshold.
    """

    jitter: float = 0.5
    horizontal_flip: float = 0.5
    vertical_flip: float = 0.5
    rotation: float = 0.5
    grayscale: float = 0.3
    auto_contrast: float = 0.3
    blur: float = 0.5
    cutmix: float = 0.5

    gate: Literal["gaussian", "uniform"] = "gaussian"
    per_image: bool = False  # whether gates are drawn for each image or once a batch

    brightness: float = 0.2
    contrast: float = 0.2
    saturation: float = 0.2
    hue: float = 0.05
    degrees: float = 180.0
    blur_sigma: tuple[float, float] = (0.1, 2.0)
    cutmix_alpha: float = 1.0

    crop: float = 0.0  # the output's side as a share of the input's; 0 for no crop
    crop_area: tuple[float, float] = (0.08, 1.0)
    crop_ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        if self.gate not in ("gaussian", "uniform"):
            raise RsfastError(f"chain.gate must be gaussian or uniform, not {self.gate!r}.")
        if not isinstance(self.per_image, bool):
            raise RsfastError(f"chain.per_image must be true or false, not {self.per_image!r}.")
        # Values are stored as floats and tuples, so that equal chains hash and serialise alike.
        for name, limits in _SCALAR_LIMITS.items():
            object.__setattr__(self, name, _number(name, getattr(self, name), *limits))
        for name, limits in _RANGE_LIMITS.items():
            object.__setattr__(self, name, _range(name, getattr(self, name), *limits))

    def probability(self, unit: str) -> float:
        """How often a unit fires. Thresholds of 0 and 1 mean never and always under either gate."""
        threshold: float = getattr(self, unit)
        if self.gate == "uniform" or threshold in (0, 1):
            return threshold
        return GAUSSIAN_GATE.cdf(threshold)

    def unused(self) -> set[str]:
        return {name for unit, names in _MAGNITUDES.items() if not getattr(self, unit) for name in names}

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        share = self.crop or 1
        return max(1, round(height * share)), max(1, round(width * share))


def _number(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, int | float) and isfinite(value) and least <= value <= most:
        return float(value)
    bounds = f"of at least {least:g}" if most == inf else f"from {least:g} to {most:g}"
    raise RsfastError(f"chain.{name} takes numbers {bounds}, not {value!r}.")


def _range(name: str, value: object, least: float, most: float) -> tuple[float, float]:
    if isinstance(value, tuple | list) and len(value) == 2:
        low, high = (_number(name, end, least, most) for end in value)
        if low <= high:
            return low, high
    raise RsfastError(f"chain.{name} must be two numbers, the smaller first, not {value!r}.")


CHAINS = {
    "slt": Chain(),
    "uniform": Chain(gate="uniform", per_image=True),
    "none": Chain(0, 0, 0, 0, 0, 0, 0, 0),
}
