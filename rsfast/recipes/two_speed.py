"""The two-speed ensemble: a fast network that is retrained often, beside a slow one that seldom is."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rsfast.data.sources.so2sat import FILES as SO2SAT_FILES
from rsfast.data.splits import Split, divide, make_split
from rsfast.inference.evaluation import frozen_logits
from rsfast.inference.metrics import score
from rsfast.models.classifier import Classifier, Lineage
from rsfast.models.model_file import MODEL_NAME, names_a_file
from rsfast.recipes.changes import Changes
from rsfast.recipes.ensembles import SWEEP, Member, best_alpha, join, mixed_logits, sweep
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.runs import Run, brief
from rsfast.recipes.single import train
from rsfast.recipes.start import model_identity, start_model
from rsfast.recipes.study import VALIDATION_SHARE, Study

FAST, SLOW = "hscnn", "vit"
INCREMENTS = 4
SLOW_INCREMENTS = (2, 4)  # the slow member finishes at these
FINE_SWEEP = tuple(hundredths / 100 for hundredths in range(1, 100))


def recipes(changes: Changes) -> tuple[Recipe, Recipe]:
    """For the fast member and the slow. A key that starts with `fast.` or `slow.` reaches only that one."""
    return changes.only("fast", "slow").apply("hscnn"), changes.only("slow", "fast").apply("vit")


def two_speed(study: Study, changes: Changes, slow: str, out: Path | None = None) -> Run:
    """The paper's staggered schedule, T1 to T4."""
    settings = study.identity(*recipes(changes)) | {
        "slow": model_identity(slow),
        "split_seed": study.split_seed,
    }
    order = study.order(f"two-speed-{study.data.name}", settings, out)
    return order.fill(partial(_two_speed, study, changes, slow))


def shares(study: Study) -> list[Study]:
    """Nested quarters of the training share. A tenth of each quarter validates, from then on."""
    data, seed = study.data, study.split_seed
    whole = make_split(data, study.train_ratio, seed, 0, study.split_lists)
    holdout = _so2sat_holdout(study)
    test = holdout if len(holdout) else whole.test
    rest, trained, validated, studies = whole.train, [], [], []
    for left in range(INCREMENTS, 0, -1):
        increment, rest = divide(data, rest, 1 / left, seed) if left > 1 else (rest, rest[:0])
        new_train, new_validation = divide(data, increment, 1 - VALIDATION_SHARE["honest"], seed)
        trained.append(new_train)
        validated.append(new_validation)
        split = Split(np.sort(np.concatenate(trained)), np.sort(np.concatenate(validated)), test)
        studies.append(replace(study, fixed_split=split))
    # Members of different ages read the same pixels, so the first share's scaling serves them all.
    return [replace(each, fixed_scaling=studies[0].scaling) for each in studies]


def _so2sat_holdout(study: Study) -> np.ndarray:
    """The paper's test set is So2Sat's validation.h5, even where testing.h5 exists."""
    own_split = study.train_ratio is None and study.split_lists is None
    return np.flatnonzero([own_split and path.startswith(f"{SO2SAT_FILES[1]}/") for path in study.data.paths])


def _two_speed(study: Study, changes: Changes, slow: str, folder: Path) -> dict[str, Any]:
    fast_recipe, slow_recipe = recipes(changes)
    start_model(study, slow_recipe, slow)  # fail now, not after the first stage
    studies = shares(study)
    beside = np.setdiff1d(study.split.test, studies[0].split.test)
    from_anywhere = str(Path(slow).absolute()) if names_a_file(slow) else slow
    lineage = Lineage(
        (0, 0), (), from_anywhere, asdict(changes), study.pretrained, {"test": study.data.hashes[beside]}
    )
    slow_member, stages = None, []
    for number, share in enumerate(studies, start=1):
        fast_member = Member.of(FAST, train(share, fast_recipe, FAST))
        if major := number in SLOW_INCREMENTS:
            slow_member = Member.of(slow, train(share, slow_recipe, slow))
        elif slow_member:
            slow_member = slow_member.on_new_validation(share)
        lineage = lineage.next(major, share.data.reference, share.hashes())
        ensemble, report = assemble(share, fast_member, slow_member, lineage)
        path = folder / (MODEL_NAME if number == INCREMENTS else f"T{number}.safetensors")
        study.save(ensemble, path)
        stage = {"name": f"T{number}", "model": str(path), "images": len(share.split.train), **brief(report)}
        if len(beside):
            logits = frozen_logits(ensemble, share.loader, beside, share.runtime)
            stage["second_test"] = score(logits, share.data.labels[beside], share.data.classes)["test"]
        stages.append(stage)
    share.record(folder)
    return report | {"stages": stages}


def assemble(
    study: Study, fast: Member, slow: Member | None, lineage: Lineage
) -> tuple[Classifier, dict[str, Any]]:
    """The ensemble of the members that there are, and its report. A weight is the fast member's share."""
    members = {"fast": fast, "slow": slow} if slow else {"fast": fast}
    listed = list(members.values())
    report: dict[str, Any] = {"version": lineage.name, "weight": 1.0}
    if slow:
        swept = sweep(study, listed, SWEEP, "probabilities", study.choosing_part)
        fitted = best_alpha(sweep(study, listed, FINE_SWEEP, "probabilities", "validation"), "honest")
        chosen = best_alpha(swept, "paper") if study.protocol == "paper" else fitted
        report |= {"weight": chosen, "fitted_weight": fitted, "sweep": swept}
    ensemble = join(study, listed, report["weight"], "probabilities")
    ensemble.lineage = lineage
    report |= {role: member.report(study) for role, member in members.items()}
    logits = mixed_logits(listed, "test", report["weight"], "probabilities")
    evaluation = score(logits, study.labels("test"), study.data.classes)
    seconds = sum(member.seconds for member in listed)
    return ensemble, report | {"protocol": ensemble.card.protocol, "training_seconds": seconds, **evaluation}
