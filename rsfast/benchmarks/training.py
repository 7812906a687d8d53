"""`bench train` and `bench distill`: whole steps, loading and augmentation included."""

import copy
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count
from pathlib import Path

import torch
from torch import Tensor

from rsfast.augment.chain import CHAINS
from rsfast.benchmarks.measure import ROUNDS, Contender, Row, calls_per_round, compare
from rsfast.benchmarks.peer_training import plain_steps, tuned_steps
from rsfast.benchmarks.subjects import size_of, subject
from rsfast.data.conversion import convert_listing
from rsfast.data.dataset import Dataset
from rsfast.data.generated import write_scenes
from rsfast.data.sources.folders import list_folders
from rsfast.imagery.bands import RGB
from rsfast.inference.evaluation import frozen_logits
from rsfast.models.classifier import Classifier
from rsfast.models.model_file import names_a_file
from rsfast.models.names import TEACHERS
from rsfast.recipes.recipe import FAST, HSCNN, SLT, Recipe
from rsfast.recipes.setup import Setup
from rsfast.runtime.device import Precision, Runtime, half_precision
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.timing import WARM_UP_CALLS, seconds_for
from rsfast.training.step import Step, precision_for
from rsfast.training.teachers import FrozenTeacher, Teacher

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
                setup = Setup(data or generated_dataset(Path(scratch), side, recipe), runtime)
                steps = DEFAULT_STEPS[runtime.kind]
                rows += _compare(
                    setup,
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
    setup: Setup, recipe: Recipe, name: str, images: int, full: bool, distill: bool, scratch: Path
) -> list[Row]:
    """Every contender trains its own copy of one network for as many steps, and is then scored."""
    runtime, side, classes = setup.runtime, setup.data.shape[0], len(setup.data.classes)
    (bounded,) = setup.stages(replace(recipe, least_steps=0, cpu_batch_pixels=FAST.cpu_batch_pixels))
    batch_size = min(bounded.batch_size, len(setup.split.train))  # 64 large images would fill a CPU's memory
    recipe = replace(recipe, stage=replace(recipe.stage, batch_size=batch_size))
    student, teacher = subject(name, side, classes), subject("teacher", side, classes) if distill else None
    # A trained teacher must pass a check to run in 16 bits. For these random ones, both sides assume it.
    lowest: Precision = half_precision(runtime.device) or "fp32"
    warm_up_calls = WARM_UP_CALLS if runtime.graphs else 1
    ours = partial(our_steps, setup, recipe)
    trainers: dict[str, Callable[[Classifier], Iterator[Tensor]]] = {"rsfast": ours}
    if teacher:
        taught = partial(
            FrozenTeacher,
            teacher,
            recipe.distillation,
            setup.stage_sampler(recipe.stage),
            recipe.stage.epochs,
            runtime,
        )
        live, stored = (taught(folder, lowest) for folder in (None, scratch / "logits"))
        steps = warm_up_calls + 2 + ROUNDS * calls_per_round(images, batch_size)
        trainers = {
            "rsfast": partial(ours, teacher=live),
            "rsfast, stored logits": partial(ours, teacher=stored, stored_steps=steps),
            "rsfast, no teacher": ours,
        }
    tuned = partial(tuned_steps, setup, recipe, teacher=teacher, teacher_precision=lowest)
    trainers["tuned"] = partial(tuned, compiled=runtime.compile)
    if full and not runtime.compile:
        trainers["tuned, compiled"] = partial(tuned, compiled=True)
    # Last, so that what its workers load after its turn slows rsfast's next round and not a peer's.
    trainers["plain"] = partial(plain_steps, setup, recipe, teacher=teacher, folder=scratch / "files")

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
    scored = setup.split.test[:: math.ceil(len(setup.split.test) * side**2 / MOST_PIXELS_SCORED)]
    for row, key in zip(rows, trainers, strict=True):
        row |= size | {"data": setup.data.name, "loss": float(contenders[key].call())}
        student.load_state_dict(copies[key].state_dict())
        row["oa"] = setup.task.quick_scores(
            frozen_logits(student, setup.loader, scored, runtime), setup.data.labels[scored]
        )["oa"]
    return rows


def our_steps(
    setup: Setup,
    recipe: Recipe,
    student: Classifier,
    teacher: Teacher | None = None,
    stored_steps: int = 0,
) -> Iterator[Tensor]:
    """Before the first, the teacher stores its logits for `stored_steps`."""
    sampler = setup.stage_sampler(recipe.stage)
    for epoch in range(math.ceil(stored_steps / sampler.steps)):
        assert teacher
        with teacher.epoch(epoch) as soft_targets:
            for number, batch in enumerate(sampler.batches(epoch)):
                soft_targets(sampler.augmented(batch)[0], torch.tensor([number], device=setup.runtime.device))
    step = Step(student.networks[0], sampler, recipe.stage, setup.runtime, teacher)
    yield from chain.from_iterable(map(step.epoch, count()))
