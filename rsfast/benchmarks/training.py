"""`bench train` and `bench distill`: whole steps, loading and augmentation included."""

import copy
import math
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, count
from pathlib import Path

from torch import Tensor

from rsfast.augment.chain import CHAINS
from rsfast.benchmarks.measure import (
    ROUNDS,
    WARM_UP_CALLS,
    Contender,
    Row,
    calls_per_round,
    compare,
    seconds_for,
)
from rsfast.benchmarks.peer_training import plain_steps, tuned_steps
from rsfast.benchmarks.subjects import size_of, subject
from rsfast.data.conversion import convert_listing
from rsfast.data.dataset import Dataset
from rsfast.data.generated import write_scenes
from rsfast.data.sources.folders import list_folders
from rsfast.imagery.bands import RGB
from rsfast.inference.evaluation import frozen_logits
from rsfast.inference.frozen import freeze
from rsfast.inference.metrics import accuracy
from rsfast.models.classifier import Classifier
from rsfast.models.model_file import names_a_file
from rsfast.models.names import TEACHERS
from rsfast.recipes.recipe import FAST, HSCNN, SLT, Recipe
from rsfast.recipes.study import Study
from rsfast.runtime.device import Precision, Runtime, half_precision
from rsfast.runtime.errors import RsfastError
from rsfast.training.step import Step, Teaching, precision_for
from rsfast.training.teacher_logits import TeacherLogits

SIDES = {"cpu": (64, 256), "gpu": (256, 64)}  # the second only with --full
HSCNN_SIDE, CLASSES = 32, 17  # as So2Sat has them
DEFAULT_STEPS = {"cpu": 20, "gpu": 200}
BATCHES_IN_DATA = 32
MOST_PIXELS_SCORED = 2000 * 64**2

# Gates for each image, as the peers' libraries draw them. Both recipes are long enough to be compiled.
SLT_PER_IMAGE = replace(SLT, stage=replace(SLT.stage, chain=CHAINS["uniform"], epochs=10**6))
HSCNN_WITHOUT_END = replace(HSCNN, stage=replace(HSCNN.stage, epochs=10**6))


def run(
    models: Sequence[str] | None,
    images: int | None,
    runtime: Runtime,
    full: bool,
    data: Dataset | None,
    distill: bool,
) -> list[Row]:
    if data and (data.bands, data.dtype, data.shape[0]) != (RGB, "uint8", data.shape[1]):
        raise RsfastError(f"The peers need square 8-bit RGB images, which '{data.name}' does not have.")
    rows = []
    for name in models or ["b1"]:
        if name in TEACHERS or names_a_file(name):
            raise RsfastError(
                f"This benchmark trains one new network, so it takes a model's name, not '{name}'."
            )
        recipe, sides = (
            (HSCNN_WITHOUT_END, [HSCNN_SIDE])
            if name == "hscnn"
            else (SLT_PER_IMAGE, SIDES[runtime.kind][: 1 + full])
        )
        for side in [data.shape[0]] if data else sides:
            with tempfile.TemporaryDirectory() as scratch:
                study = Study(data or generated_dataset(Path(scratch), side, recipe), runtime)
                steps = DEFAULT_STEPS[runtime.kind]
                rows += _compare(
                    study,
                    recipe,
                    name,
                    images or steps * recipe.stage.batch_size,
                    full,
                    distill,
                    Path(scratch),
                )
    return rows


def generated_dataset(scratch: Path, side: int, recipe: Recipe) -> Dataset:
    per_class = math.ceil(BATCHES_IN_DATA * recipe.stage.batch_size / CLASSES)
    return convert_listing(
        list_folders(write_scenes(scratch / "scenes", CLASSES, per_class, side)), scratch / "generated"
    )


def _compare(
    study: Study, recipe: Recipe, name: str, images: int, full: bool, distill: bool, scratch: Path
) -> list[Row]:
    """Every contender trains its own copy of one network for as many steps, and is then scored."""
    runtime, side, classes = study.runtime, study.data.shape[0], len(study.data.classes)
    (bounded,) = study.stages(replace(recipe, least_steps=0, cpu_batch_pixels=FAST.cpu_batch_pixels))
    batch_size = min(bounded.batch_size, len(study.split.train))  # 64 large images would fill a CPU's memory
    recipe = replace(recipe, stage=replace(recipe.stage, batch_size=batch_size))
    student, teacher = subject(name, side, classes), subject("teacher", side, classes) if distill else None
    # A trained teacher must pass a check to run in 16 bits. For these random ones, both sides assume it.
    lowest: Precision = half_precision(runtime.device) or "fp32"
    warm_up_calls = WARM_UP_CALLS if runtime.graphs else 1
    ours = partial(our_steps, study, recipe)
    trainers: dict[str, Callable[[Classifier], Iterator[Tensor]]] = {"rsfast": ours}
    if teacher:
        feed = study.feed(recipe.stage)
        frozen = cache(partial(freeze, teacher, runtime, (batch_size, side, side), math.inf, lowest))
        live, stored = (TeacherLogits(frozen, feed, runtime, folder) for folder in (None, scratch / "logits"))
        steps = warm_up_calls + 2 + ROUNDS * calls_per_round(images, batch_size)
        trainers = {
            "rsfast": partial(ours, teacher=live),
            "rsfast, stored logits": partial(ours, teacher=stored, stored_steps=steps),
            "rsfast, no teacher": ours,
        }
    tuned = partial(tuned_steps, study, recipe, teacher=teacher, teacher_precision=lowest)
    trainers["tuned"] = partial(tuned, compiled=runtime.compile)
    if full and not runtime.compile:
        trainers["tuned, compiled"] = partial(tuned, compiled=True)
    # Last, so that what its workers load after its turn slows rsfast's next round and not a peer's.
    trainers["plain"] = partial(plain_steps, study, recipe, teacher=teacher, folder=scratch / "files")

    precisions = {
        "rsfast": precision_for(student.networks[0], runtime),
        "tuned": runtime.for_stock_layers(student).precision,
    }
    copies, contenders = {key: copy.deepcopy(student) for key in trainers}, {}
    for key, trainer in trainers.items():
        step = trainer(copies[key]).__next__
        details = {
            "batch": batch_size,
            "precision": precisions.get(key.partition(",")[0], "fp32"),
            "teacher_precision": teacher and ("fp32" if key == "plain" else lowest),
            "first_call_seconds": seconds_for(step),
        }
        contenders[key] = Contender(step, batch_size, details, warm_up_calls)
    rows, size = compare(f"{name}, {side} px", contenders, images), size_of(student)
    scored = study.split.test[:: math.ceil(len(study.split.test) * side**2 / MOST_PIXELS_SCORED)]
    for row, key in zip(rows, trainers, strict=True):
        row |= size | {"data": study.data.name, "loss": float(contenders[key].call())}
        student.load_state_dict(copies[key].state_dict())
        row["oa"] = accuracy(frozen_logits(student, study.loader, scored, runtime), study.data.labels[scored])
    return rows


def our_steps(
    study: Study,
    recipe: Recipe,
    student: Classifier,
    teacher: TeacherLogits | None = None,
    stored_steps: int = 0,
) -> Iterator[Tensor]:
    """Before the first, the teacher stores its logits for `stored_steps`."""
    feed = study.feed(recipe.stage)
    for epoch in range(math.ceil(stored_steps / feed.steps)):
        deque(teacher.with_draws(epoch) if teacher else (), maxlen=0)
    teaching = Teaching(teacher, recipe.distillation) if teacher else None
    step = Step(student.networks[0], feed, recipe.stage, study.runtime, teaching)
    yield from chain.from_iterable(map(step.epoch, count()))
