"""What a stage of training is told to do."""

from dataclasses import dataclass, fields
from math import cos, inf, isfinite, pi
from typing import Annotated, Any, Literal, get_args, get_origin

from rsfast.augment.chain import Chain
from rsfast.runtime.errors import RsfastError

# A number's annotation gives the least and the most that it may be.
Count = Annotated[int, 1, inf]
Whole = Annotated[int, 0, inf]
Share = Annotated[float, 0, 1]
Amount = Annotated[float, 0, inf]
Positive = Annotated[float, 1e-12, inf]


@dataclass(frozen=True)
class Validated:
    """Settings whose values are checked against their annotations."""

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _checked(field.name, field.type, getattr(self, field.name)))


def _checked(name: str, annotation: Any, value: Any) -> Any:
    if get_origin(annotation) is Annotated:
        kind, least, most = get_args(annotation)
        if type(value) in (int, kind) and isfinite(value) and least <= value <= most:
            return kind(value)  # so that 2 and 2.0 name the same run
        bounds = f"of at least {least:g}" if most == inf else f"from {least:g} to {most:g}"
        expected = f"a {'whole ' if kind is int else ''}number {bounds}"
    elif get_origin(annotation) is Literal:
        if value in get_args(annotation):
            return value
        expected = " or ".join(get_args(annotation))
    else:
        if isinstance(value, annotation):
            return value
        expected = "true or false" if annotation is bool else f"a {annotation.__name__}"
    raise RsfastError(f"{name} must be {expected}, not {value!r}.")


@dataclass(frozen=True)
class Stage(Validated):
    epochs: Count
    batch_size: Annotated[int, 2, inf]  # BatchNorm and DIST need two images
    learning_rate: Positive
    chain: Chain
    weight_decay: Amount = 0.0
    dense_penalty: Amount = 0.0  # times the squared weights of the dense layers, added to the loss
    head_rate: Positive = 1.0  # the classifier's learning rate, as a multiple of the rest's
    warm_up: Share = 0.0  # of the steps
    decay: Literal["cosine", "constant"] = "cosine"
    clip_norm: Amount = 0.0  # 0 for no clipping
    label_smoothing: Share = 0.0
    balance: Literal["none", "weights", "sampling"] = "none"
    early: Share = 0.0  # of the epochs, in which the network sees the images smaller
    early_zoom: Annotated[float, 0.1, 1] = 0.5  # by this factor
    average: Share = 0.0  # of the epochs: the result is the mean of the weights after each of the last
    settling_steps: Whole = 0  # batches, an epoch's at most, over which BatchNorm is measured at the end

    def rate_at(self, step: int, steps: int) -> float:
        warm_up = round(self.warm_up * steps)
        if step < warm_up:
            return self.learning_rate * (step + 1) / warm_up
        if self.decay == "constant":
            return self.learning_rate
        return self.learning_rate * (1 + cos(pi * (step - warm_up) / (steps - warm_up))) / 2

    def zoom_at(self, epoch: int) -> float:
        """The last epoch is always at full size, for BatchNorm's sake."""
        return self.early_zoom if epoch < min(round(self.early * self.epochs), self.epochs - 1) else 1.0

    def unused(self) -> set[str]:
        return set() if self.early else {"early_zoom"}

    def zooms(self) -> set[float]:
        return {self.zoom_at(0), 1.0}


@dataclass(frozen=True)
class Distillation(Validated):
    loss: Literal["dist", "kl"] = "dist"
    temperature: Positive = 2.0
    inter_weight: Amount = 2.0
    intra_weight: Amount = 2.0
    temperature_squared: bool = False  # DIST's own code multiplies by it, and the paper's Eq. 13 does not
    kl_weight: Amount = 1.0
    ramp: Share = 0.0  # of the steps, over which the teacher's terms grow to their full weight

    def unused(self) -> set[str]:
        return (
            {"kl_weight"} if self.loss == "dist" else {"inter_weight", "intra_weight", "temperature_squared"}
        )
