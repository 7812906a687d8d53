"""The two-speed ensemble: a fast network that is retrained often, beside a slow one that seldom is."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from rsfast.data.sources.so2sat import FILES as SO2SAT_FILES
from rsfast.data.splits import Split, divide, make_split
from rsfast.inference.evaluation import frozen_logits
from rsfast.models.classifier import Classifier, Lineage
from rsfast.models.model_file import MODEL_NAME, names_a_file
from rsfast.recipes.ensembles import SWEEP, Member, best_alpha, join, mixed_logits, sweep
from rsfast.recipes.overrides import Overrides
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.setup import VALIDATION_SHARE, Setup
from rsfast.recipes.single import train
from rsfast.recipes.start import model_identity, start_model
from rsfast.runs.folder import Run
from rsfast.runs.record import Record

FAST, SLOW = "hscnn", "vit"
INCREMENTS = 4
SLOW_INCREMENTS = (2, 4)  # the slow member finishes at these
FINE_SWEEP = tuple(hundredths / 100 for hundredths in range(1, 100))


def recipes(overrides: Overrides) -> tuple[Recipe, Recipe]:
    """For the fast member and the slow. A key that starts with `fast.` or `slow.` reaches only that one."""
    return overrides.only("fast", "slow").apply("hscnn"), overrides.only("slow", "fast").apply("vit")


def two_speed(setup: Setup, overrides: Overrides, slow: str, out: Path | None = None) -> Run:
    """The paper's staggered schedule, T1 to T4."""
    identity = setup.identity(*recipes(overrides)) | {
        "slow": model_identity(slow),
        "split_seed": setup.split_seed,
    }
    folder = setup.run_folder(f"two-speed-{setup.data.name}", identity, out)
    return folder.get_or_make(partial(_two_speed, setup, overrides, slow))


def shares(setup: Setup) -> list[Setup]:
    """Nested quarters of the training share. A tenth of each quarter validates, from then on."""
    data, seed = setup.data, setup.split_seed
    whole = make_split(data, setup.train_ratio, seed, 0, setup.split_lists)
    holdout = _so2sat_holdout(setup)
    test = holdout if len(holdout) else whole.test
    rest, trained, validated, setups = whole.train, [], [], []
    for left in range(INCREMENTS, 0, -1):
        increment, rest = divide(data, rest, 1 / left, seed) if left > 1 else (rest, rest[:0])
        new_train, new_validation = divide(data, increment, 1 - VALIDATION_SHARE["honest"], seed)
        trained.append(new_train)
        validated.append(new_validation)
        split = Split(np.sort(np.concatenate(trained)), np.sort(np.concatenate(validated)), test)
        setups.append(replace(setup, fixed_split=split))
    # Members of different ages read the same pixels, so the first share's scaling serves them all.
    return [replace(each, fixed_scaling=setups[0].scaling) for each in setups]


def _so2sat_holdout(setup: Setup) -> np.ndarray:
    """The paper's test set is So2Sat's validation.h5, even where testing.h5 exists."""
    own_split = setup.train_ratio is None and setup.split_lists is None
    return np.flatnonzero([own_split and path.startswith(f"{SO2SAT_FILES[1]}/") for path in setup.data.paths])


def _two_speed(setup: Setup, overrides: Overrides, slow: str, folder: Path) -> Record:
    fast_recipe, slow_recipe = recipes(overrides)
    start_model(setup, slow_recipe, slow)  # fail now, not after the first stage
    setups = shares(setup)
    beside = np.setdiff1d(setup.split.test, setups[0].split.test)
    from_anywhere = str(Path(slow).absolute()) if names_a_file(slow) else slow
    lineage = Lineage(
        (0, 0), (), from_anywhere, asdict(overrides), setup.pretrained, {"test": setup.data.hashes[beside]}
    )
    slow_member, stages = None, []
    for number, share in enumerate(setups, start=1):
        fast_member = Member.of(FAST, train(share, fast_recipe, FAST))
        if major := number in SLOW_INCREMENTS:
            slow_member = Member.of(slow, train(share, slow_recipe, slow))
        elif slow_member:
            slow_member = slow_member.on_new_validation(share)
        lineage = lineage.next(major, share.data.reference, share.hashes())
        ensemble, record = assemble(share, fast_member, slow_member, lineage)
        path = folder / (MODEL_NAME if number == INCREMENTS else f"T{number}.safetensors")
        setup.save(ensemble, path)
        stage = replace(record.brief(), name=f"T{number}", model=str(path), images=len(share.split.train))
        if len(beside):
            logits = frozen_logits(ensemble, share.loader, beside, share.runtime)
            stage = replace(stage, second_test=share.task.evaluate(logits, share.data.labels[beside])["test"])
        stages.append(stage)
    share.write_circumstances(folder)
    return replace(record, stages=tuple(stages))


def assemble(setup: Setup, fast: Member, slow: Member | None, lineage: Lineage) -> tuple[Classifier, Record]:
    """The ensemble of the members that there are, and its record. A weight is the fast member's share."""
    members, weight, swept, fitted = [fast, slow] if slow else [fast], 1.0, None, None
    if slow:
        swept = sweep(setup, members, SWEEP, "probabilities", setup.choosing_part)
        fitted = best_alpha(sweep(setup, members, FINE_SWEEP, "probabilities", "validation"), "honest")
        weight = best_alpha(swept, "paper") if setup.protocol == "paper" else fitted
    ensemble = join(setup, members, weight, "probabilities")
    ensemble.lineage = lineage
    return ensemble, Record(
        **setup.test_scores(mixed_logits(members, "test", weight, "probabilities")),
        protocol=ensemble.card.protocol,
        training_seconds=sum(member.seconds for member in members),
        fast=fast.record(setup),
        slow=slow.record(setup) if slow else None,
        sweep=swept,
        weight=weight,
        fitted_weight=fitted,
        version=lineage.name,
    )
