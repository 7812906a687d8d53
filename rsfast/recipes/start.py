"""The model that a run starts from: pretrained or random weights, or the user's model file."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch

from rsfast.models.bodies import full_name, has_batch_norm
from rsfast.models.classifier import Classifier
from rsfast.models.model_file import model_path, names_a_file, read_model
from rsfast.models.network import Network, build_network
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.setup import Setup
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import file_digest
from rsfast.runtime.process import seeded


def model_identity(model: str) -> str:
    if not names_a_file(model):
        return full_name(model)
    path = model_path(Path(model))
    if not path.is_file():
        raise RsfastError(f"There is no model file at {path}. Check the path.")
    return f"file:{file_digest(path)}"


def is_delicate(setup: Setup, recipe: Recipe, model: str) -> bool:
    """Whether the rate that suits a CNN would wreck what this model has learnt."""
    if recipe.delicate_rate == 1:
        return False
    if names_a_file(model):
        return not has_batch_norm(read_model(Path(model)).networks[0].architecture.name)
    return setup.pretrained and not has_batch_norm(full_name(model))


def require_two_classes(setup: Setup) -> None:
    if len(setup.data.classes) < 2:
        raise RsfastError(
            f"'{setup.data.name}' has one class, and a classifier needs two. Add another class's images, "
            "or add these to a two-speed model with `rsfast update`."
        )


def start_model(setup: Setup, recipe: Recipe, model: str) -> Classifier:
    require_two_classes(setup)
    with seeded((setup.seed,), torch.device("cpu")):
        if names_a_file(model):
            return continued(setup, recipe, open_for(setup, model), model)
        data = setup.data
        side = recipe.input_side(min(data.shape[:2]), setup.pretrained and model != "hscnn")
        network = build_network(model, data.shape, len(data.classes), setup.pretrained, side)
        _start_head(network, recipe)
        return Classifier(setup.card(), [network])


def open_for(setup: Setup, path: str) -> Classifier:
    """A model file that can take part in `setup`: it knows this kind of pixel and none of the test images."""
    model = read_model(Path(path))
    model.card.check_input(setup.data)
    setup.check_unseen(model.card, path)
    return model


def _start_head(network: Network, recipe: Recipe) -> None:
    if recipe.head == "zero":
        for parameter in network.head_parameters():
            torch.nn.init.zeros_(parameter)


@torch.no_grad()
def continued(setup: Setup, recipe: Recipe, earlier: Classifier, name: str) -> Classifier:
    """`earlier` with the setup's classes. Those that it knows, by name, keep their part of the classifier."""
    if len(earlier.networks) > 1:
        raise RsfastError(f"{name} is an ensemble. Train one of its members, or use it with --teachers.")
    card, old = setup.card().having_seen(earlier.card), deepcopy(earlier.networks[0])
    new = Network(replace(old.architecture, classes=len(card.classes)), card.size)
    _start_head(new, recipe)
    shared = [label for label in card.classes if label in earlier.card.classes]
    old_rows, new_rows = ([each.classes.index(label) for label in shared] for each in (earlier.card, card))
    for old_head, new_head in zip(old.head_parameters(), new.head_parameters(), strict=True):
        new_head[new_rows] = old_head[old_rows]
        old_head.data = new_head.data
    new.load_state_dict(old.state_dict())
    return Classifier(card, [new])
