"""`bench train` and `bench distill`: whole steps under the SLT chain, loading and augmentation included."""

import copy
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from torch import Tensor

from rsfast.augment.chain import CHAINS
from rsfast.benchmarks.measure import Contender, Row, compare, seconds_for
from rsfast.benchmarks.peer_training import plain_steps, tuned_steps
from rsfast.benchmarks.subjects import size_of, subject
from rsfast.data.conversion import convert_listing
from rsfast.data.generated import write_scenes
from rsfast.data.sources.folders import list_folders
from rsfast.inference.frozen import freeze
from rsfast.models.classifier import Classifier
from rsfast.recipes.recipe import RECIPES
from rsfast.recipes.study import Study
from rsfast.runtime.device import Precision, Runtime, has_bf16
from rsfast.training.objectives import Teaching
from rsfast.training.step import Step

CLASSES, PER_CLASS = 10, 160
SIDES = {"cpu": (64, 256), "cuda": (256, 64)}  # the second only with --full
DEFAULT_IMAGES = {"cpu": 1280, "cuda": 12_800}

# Gates for each image, as the peers' libraries draw them.
RECIPE = replace(RECIPES["slt"], stage=replace(RECIPES["slt"].stage, chain=CHAINS["uniform"]))


def run(
    models: Sequence[str] | None, images: int | None, runtime: Runtime, full: bool, distill: bool
) -> list[Row]:
    rows = []
    for side in SIDES[runtime.device.type][: 1 + full]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_scenes(Path(scratch, "scenes"), CLASSES, PER_CLASS, side, suffix=".jpg")
            study = Study(convert_listing(list_folders(folder), Path(scratch, "dataset")), runtime)
            teacher = subject("teacher", side, CLASSES) if distill else None
            for name in models or ["b1"]:
                student = subject(name, side, CLASSES)
                contenders = _contenders(study, student, teacher, folder, full)
                timed = compare(
                    f"{name}, {side} px", contenders, images or DEFAULT_IMAGES[runtime.device.type]
                )
                size = size_of(student)
                for row, contender in zip(timed, contenders.values(), strict=True):
                    rows.append(row | size | {"loss": float(contender.call())})
    return rows


def _contenders(
    study: Study, student: Classifier, teacher: Classifier | None, folder: Path, full: bool
) -> dict[str, Contender]:
    runtime, batch_size = study.runtime, RECIPE.stage.batch_size
    # A trained teacher must pass a check to run in bf16. For these random ones, both sides assume it.
    teacher_precision: Precision = "bf16" if has_bf16(runtime.device) else "fp32"
    precision = runtime.for_training(student).precision + (
        f", teacher {teacher_precision}" if teacher else ""
    )
    steps = {
        "rsfast": (_our_steps(study, student, teacher, teacher_precision), precision),
        "tuned": (
            tuned_steps(study, RECIPE, student, teacher, teacher_precision, runtime.compile),
            precision,
        ),
    }
    if full and not runtime.compile:
        steps["tuned, compiled"] = (
            tuned_steps(study, RECIPE, student, teacher, teacher_precision, True),
            precision,
        )
    # Last, so that what its workers load after its turn slows rsfast's next round and not a peer's.
    steps["plain"] = plain_steps(study, RECIPE, student, teacher, folder), "fp32"
    return {
        name: Contender(
            losses.__next__,
            batch_size,
            {"batch": batch_size, "precision": precision, "first_call_seconds": seconds_for(losses.__next__)},
        )
        for name, (losses, precision) in steps.items()
    }


def _our_steps(
    study: Study, student: Classifier, teacher: Classifier | None, teacher_precision: Precision
) -> Iterator[Tensor]:
    stage, teaching = RECIPE.stage, None
    if teacher:
        teaching = Teaching(
            freeze(
                teacher, study.runtime, (stage.batch_size, *teacher.card.size), math.inf, teacher_precision
            ),
            RECIPE.distillation,
        )
    step = Step(copy.deepcopy(student.networks[0]), study.feed(stage), stage, study.runtime, teaching)
    yield from chain.from_iterable(map(step.epoch, count()))
