"""Two-speed in service: adding new imagery to a model."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from rsfast.data.dataset import Dataset, open_dataset
from rsfast.data.sources.listing import PARTS
from rsfast.data.splits import Split, families
from rsfast.data.views import CombinedDataset
from rsfast.inference.engine import Engine
from rsfast.inference.evaluation import frozen_logits, plain_batches
from rsfast.models.classifier import Classifier, Lineage
from rsfast.models.model_file import MODEL_NAME, read_model
from rsfast.recipes.ensembles import Member, mixed_logits
from rsfast.recipes.overrides import Overrides
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.scoring import held_out_logits
from rsfast.recipes.setup import Setup
from rsfast.recipes.single import train
from rsfast.recipes.start import continued, model_identity
from rsfast.recipes.two_speed import FAST, assemble, recipes
from rsfast.runs.folder import Run
from rsfast.runs.record import Record
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.process import seeded
from rsfast.training.probing import even_sample, refit_classifier

MOST_IMBALANCE = 2  # between two classes' training images


def update(new: Setup, overrides: Overrides, model: Path, major: bool, out: Path | None = None) -> Run:
    """Retrain on all that `model` has seen and on `new`'s data. The earlier version stays as it is."""
    old = read_model(model)
    if old.lineage is None:
        raise RsfastError(f"{model} is no two-speed model. Make one with `rsfast two-speed`.")
    if new.loader_kind == "ffcv":
        raise RsfastError("An update reads several datasets as one, which FFCV cannot. Leave --loader out.")
    overrides = Overrides(**old.lineage.changes).then(overrides)
    setup = _combined_setup(new, old, old.lineage)
    setup.check_unseen(old.card, str(model))
    identity = setup.identity(*_recipes(setup, overrides)) | {
        "earlier": model_identity(str(model)),
        "major": major and model_identity(old.lineage.slow),
        "changes": asdict(overrides),
    }
    folder = setup.run_folder(f"update-{new.data.name}", identity, out)
    return folder.get_or_make(partial(_update, setup, overrides, old, old.lineage, major))


def _combined_setup(new: Setup, old: Classifier, lineage: Lineage) -> Setup:
    earlier = [_open_earlier(name) for name in lineage.datasets if name != new.data.reference]
    for each in *earlier, new.data:
        old.card.check_input(each)
    # Earlier classes keep their places, so a member that lacks the newest ones lacks only the last outputs.
    data = CombinedDataset([*earlier, new.data], old.card.classes)
    if missing := int((~np.isin(lineage.hashes["train"], data.hashes)).sum()):
        raise RsfastError(
            f"{missing:,} images that the model trained on are no longer in {', '.join(lineage.datasets)}. "
            "Convert them again under that name, and the new imagery under another."
        )
    # A new image takes the side that the new data's own split gives it, unless it is kin to a known one.
    # Of several sides the most held out counts, and an image that was ever held out stays so.
    fresh, known = (
        _parts(data, hashes) for hashes in (replace(new, protocol="honest").hashes(), lineage.hashes)
    )
    family = families(data)
    known_to_family = np.full(len(data), -1)
    np.maximum.at(known_to_family, family, known)
    parts = np.where(
        known >= 0,
        known,
        np.where((fresh >= 0) & (known_to_family[family] >= 0), known_to_family[family], fresh),
    )
    split = Split(*(np.flatnonzero(parts == number) for number in range(len(PARTS))))
    pretrained = new.pretrained and lineage.pretrained
    return replace(new, data=data, fixed_split=split, fixed_scaling=old.card.scaling, pretrained=pretrained)


def _open_earlier(name: str) -> Dataset:
    try:
        return open_dataset(name)
    except RsfastError as error:
        raise RsfastError(
            f"An update retrains on all that the model has seen, and needs '{name}' for that. {error}"
        ) from error


def _parts(data: Dataset, hashes: dict[str, np.ndarray]) -> np.ndarray:
    """Each image's place in PARTS, or -1."""
    parts = np.full(len(data), -1)
    for number, name in enumerate(PARTS):
        parts[np.isin(data.hashes, hashes[name])] = number
    return parts


def _recipes(setup: Setup, overrides: Overrides) -> tuple[Recipe, Recipe]:
    """A class that arrives late has few images, and would be drowned by the others."""
    counts = np.bincount(setup.labels("train"))
    if counts.max() > MOST_IMBALANCE * counts[counts > 0].min():
        overrides = Overrides(set={"balance": "sampling"}).then(overrides)
    return recipes(overrides)


def _with_every_class(setup: Setup, recipe: Recipe, slow: Classifier) -> Classifier:
    with seeded((setup.seed,), torch.device("cpu")):
        model = continued(setup, recipe, slow, "The slow member").to(setup.runtime.device)
    shown = even_sample(setup.split.train, setup.data.labels)
    batches = plain_batches(
        setup.loader, shown, setup.scaling, min(len(shown), Engine(model, setup.runtime).batch_size)
    )
    refit_classifier(model.networks[0], setup.task, batches, setup.data.labels[shown])
    return model


def _update(
    setup: Setup, overrides: Overrides, old: Classifier, lineage: Lineage, major: bool, folder: Path
) -> Record:
    fast_recipe, slow_recipe = _recipes(setup, overrides)
    slow = None
    if major:
        slow = Member.of(lineage.slow, train(setup, slow_recipe, lineage.slow))
    elif len(old.networks) > 1:
        kept = Classifier(old.card, old.networks[1:])
        if kept.networks[0].architecture.classes < len(setup.data.classes):
            kept = _with_every_class(setup, slow_recipe, kept)
        slow = Member(lineage.slow, kept, held_out_logits(setup, kept))
    fast = Member.of(FAST, train(setup, fast_recipe, FAST))
    successor = replace(lineage, changes=asdict(overrides)).next(major, setup.data.reference, setup.hashes())
    ensemble, record = assemble(setup, fast, slow, successor)
    setup.write_circumstances(folder)
    setup.save(ensemble, folder / MODEL_NAME)

    test, labels = setup.split.test, setup.labels("test")
    logits = {
        "old": frozen_logits(old, setup.loader, test, setup.runtime),
        "new": mixed_logits([fast, slow] if slow else [fast], "test", ensemble.weights[0], "probabilities"),
    }
    earlier = np.isin(setup.data.hashes[test], lineage.hashes["test"])
    groups = {"all": np.ones_like(earlier), "earlier": earlier, "added": ~earlier}
    # An overall score would hide a new class that is seldom found.
    groups |= {
        f"class {name}": labels == label
        for label, name in enumerate(setup.data.classes)
        if name not in old.card.classes
    }
    comparison = {
        name: {
            age: setup.task.evaluate(each[chosen.tolist()], labels[chosen])["test"]
            for age, each in logits.items()
        }
        for name, chosen in groups.items()
        if chosen.any()
    }
    return replace(record, earlier_version=lineage.name, comparison=comparison)
