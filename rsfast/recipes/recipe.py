"""Recipes: every setting of a method."""

from dataclasses import dataclass, replace
from math import inf
from typing import Annotated, Literal

from rsfast.augment.chain import CHAINS, Chain
from rsfast.training.settings import Count, Distillation, Positive, Stage, Validated, Whole

SMALLEST_BATCH = 16  # that `least_steps` may choose
MOST_STRETCH = 3  # by which `least_views` and `most_views` may change the epochs
SMALL_TILE = 128  # px: as far as `tile_zoom` enlarges
# These act only by choosing the epochs and the batch size.
BUDGET_FIELDS = frozenset({"epochs", "least_views", "most_views", "least_steps", "cpu_batch_pixels"})


@dataclass(frozen=True)
class Recipe(Validated):
    name: str
    stage: Stage
    teacher_epochs: Count
    distillation: Distillation = Distillation()  # noqa: RUF009  # frozen
    head: Literal["random", "zero"] = "random"  # how a new classifier starts
    least_side: Whole = 0  # smaller images are enlarged to it inside the model
    tile_zoom: Annotated[float, 1, 8] = 1.0  # by which a pretrained network enlarges small tiles
    least_views: Whole = 0  # on small data the epochs are raised until this many images are shown
    most_views: Whole = 0  # and on large data lowered; 0 for no bound
    least_steps: Whole = 0  # the batch is halved until an epoch has this many
    cpu_batch_pixels: Whole = 0  # and on a CPU, until it holds no more than this; 0 for no bound
    rate_follows_batch: bool = False  # a batch lowered by these lowers the rate by its square root
    delicate_rate: Positive = 1.0  # the rate's share for a pretrained body without BatchNorm, such as a ViT
    closing_epochs: Whole = 0  # of a second stage, which is the first without its crop
    closing_rate: Positive = 1e-5
    best_epoch: bool = False  # under the paper protocol, keep the last stage's best epoch on the test set

    @property
    def calibrates(self) -> bool:
        """The papers' recipes leave a model's confidence as training made it."""
        return self.name == "fast"

    def input_side(self, side: int, pretrained: bool) -> int:
        """The side at which a new network sees images whose shorter side is `side`."""
        zoomed = min(round(side * self.tile_zoom), SMALL_TILE) if pretrained else 0
        return max(side, self.least_side, zoomed)

    def stages(self, images: int, pixels_on_cpu: int = 0) -> list[Stage]:
        """For a training set of `images`, each of which has `pixels_on_cpu` if a CPU is to train on it."""
        batch_size = self.stage.batch_size
        while 0 < self.cpu_batch_pixels < batch_size * pixels_on_cpu and batch_size >= 4:
            batch_size //= 2
        while images < self.least_steps * batch_size and batch_size // 2 >= SMALLEST_BATCH:
            batch_size //= 2
        share = batch_size / self.stage.batch_size if self.rate_follows_batch else 1
        first = replace(
            self.stage,
            epochs=self._epochs_for(images),
            batch_size=batch_size,
            learning_rate=self.stage.learning_rate * share**0.5,
        )
        if not self.closing_epochs:
            return [first]
        closing = replace(first, epochs=self.closing_epochs, learning_rate=self.closing_rate, early=0)
        return [first, replace(closing, chain=replace(first.chain, crop=0))]

    def _epochs_for(self, images: int) -> int:
        epochs = self.stage.epochs
        suited = min(max(epochs, self.least_views / images), (self.most_views or inf) / images)
        return max(1, round(min(max(suited, epochs / MOST_STRETCH), epochs * MOST_STRETCH)))

    def for_delicate_body(self) -> "Recipe":
        """The classifier keeps its rate."""
        stage, share = self.stage, self.delicate_rate
        slower = replace(stage, learning_rate=stage.learning_rate * share, head_rate=stage.head_rate / share)
        return replace(self, stage=slower, closing_rate=self.closing_rate * share)

    def for_teachers(self) -> "Recipe":
        return replace(self, stage=replace(self.stage, epochs=self.teacher_epochs))

    def unused(self) -> set[str]:
        """A run names these apart, if they apply to it."""
        closing = () if self.closing_epochs else ["closing_rate"]
        return {"name", "teacher_epochs", "distillation", "delicate_rate", *closing}


_GEOMETRY_AND_COLOUR = Chain(grayscale=0, auto_contrast=0, blur=0, cutmix=0, gate="uniform", per_image=True)

FAST = Recipe(
    "fast",
    Stage(
        epochs=20,
        batch_size=64,
        learning_rate=5e-4,  # twice this helps on one dataset and harms on another
        chain=_GEOMETRY_AND_COLOUR,  # in so few epochs the other four units cost more than they give
        head_rate=2,
        warm_up=0.15,
        clip_norm=1,
        label_smoothing=0.1,
        settling_steps=64,
    ),
    teacher_epochs=10,
    distillation=Distillation(ramp=0.15),
    head="zero",
    tile_zoom=2,
    delicate_rate=0.05,
    least_views=6000,
    most_views=200_000,
    least_steps=32,
    cpu_batch_pixels=16 * 256**2,  # 64 such images can fill the memory
)
# `fast` for a student of unlabelled tiles. The teacher's targets are soft already.
FAST_WITH_POOL = replace(
    FAST, stage=replace(FAST.stage, epochs=8, label_smoothing=0), least_views=25_000, most_views=70_000
)
SLT = Recipe(
    "slt",
    Stage(epochs=1200, batch_size=64, learning_rate=2e-4, chain=CHAINS["slt"], weight_decay=1e-6),
    teacher_epochs=300,
)
FST = Recipe(
    "fst",
    Stage(
        epochs=120,
        batch_size=30,
        learning_rate=1e-4,
        chain=replace(_GEOMETRY_AND_COLOUR, crop=176 / 256, jitter=1, rotation=1),
        weight_decay=0.01,
        label_smoothing=0.1,
    ),
    teacher_epochs=120,
    closing_epochs=240,
    best_epoch=True,
)
_TWO_SPEED = Stage(
    epochs=10,
    batch_size=256,
    learning_rate=1e-3,
    chain=replace(_GEOMETRY_AND_COLOUR, jitter=1, hue=0, rotation=0),
    decay="constant",
)
HSCNN = Recipe(
    "hscnn",
    replace(_TWO_SPEED, dense_penalty=1e-4),
    teacher_epochs=10,
    least_steps=32,
    rate_follows_batch=True,
)
VIT = Recipe(
    "vit",
    replace(_TWO_SPEED, learning_rate=1e-4, weight_decay=0.01),
    teacher_epochs=10,
    least_side=64,
    least_steps=32,
    rate_follows_batch=True,
)

RECIPES = {recipe.name: recipe for recipe in (FAST, SLT, FST, HSCNN, VIT)}
