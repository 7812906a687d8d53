"""The model file: weights and card in one safetensors file."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rsfast.imagery.units import Scaling, Units
from rsfast.models.bodies import is_known
from rsfast.models.classifier import SEEN, Card, Classifier, Lineage
from rsfast.models.network import Architecture, Network
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.process import seeded
from rsfast.runtime.tensor_files import TensorFormat

MODEL_NAME = "model.safetensors"
HASHES = "hashes/"  # starts the names of the tensors that are not weights
CARD_HASHES = "tested", *SEEN
FORMAT = TensorFormat("model", version=3, if_damaged=f"Give the {MODEL_NAME} of a finished run.")


def save_model(model: Classifier, path: Path) -> None:
    card = asdict(model.card)
    hashes = {name: card.pop(name) for name in CARD_HASHES}
    lineage = asdict(model.lineage) if model.lineage else None
    if lineage:
        hashes |= lineage.pop("hashes")
    networks = [asdict(network.architecture) for network in model.networks]
    description = {
        "card": card,
        "networks": networks,
        "weights": model.weights,
        "mix": model.mix,
        "lineage": lineage,
    }
    tensors = {HASHES + name: torch.from_numpy(each.view(np.int64)) for name, each in hashes.items()}
    FORMAT.write(path, model.state_dict() | tensors, description)


def read_model(path: Path) -> Classifier:
    """Open a model file, or the one in a run folder. Needs no network connection and no dataset."""
    tensors, description = FORMAT.read(model_path(path))
    names = [name for name in tensors if name.startswith(HASHES)]
    hashes = {name.removeprefix(HASHES): tensors.pop(name).numpy().view(np.uint64) for name in names}
    try:
        fields = _with_tuples(description["card"])
        fields["scaling"] = Scaling(**_with_tuples(fields["scaling"]))
        fields.update({name: hashes.pop(name) for name in CARD_HASHES if name in hashes})
        fields.setdefault("fills_gaps", False)  # version 1 does not say how its dataset marked them
        if (units := fields.get("units")) is not None:  # which versions 1 and 2 lack
            fields["units"] = Units(*map(tuple, units))
        card = Card(**fields)
        architectures = [Architecture(**_with_tuples(each)) for each in description["networks"]]
        with seeded((0,), torch.device("cpu")):
            networks = [Network(each, card.size) for each in architectures]
        model = Classifier(card, networks, description["weights"], description["mix"])
        model.load_state_dict(tensors)
        if description["lineage"]:
            model.lineage = Lineage(**_with_tuples(description["lineage"]), hashes=hashes)
    except (KeyError, TypeError, RuntimeError) as error:
        raise RsfastError(f"{path} does not hold the model that it describes. {FORMAT.if_damaged}") from error
    return model.eval()


def model_path(path: Path) -> Path:
    return path / MODEL_NAME if path.is_dir() else path


def names_a_file(model: str) -> bool:
    """Whether `model` is meant as a path. `b1` is the architecture even beside a folder `./b1`."""
    path = Path(model)
    has_folder = path.name != model
    return path.suffix == ".safetensors" or has_folder or (model_path(path).is_file() and not is_known(model))


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
