"""The state of a stage between two epochs."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor

from rsfast.runtime.console import note
from rsfast.runtime.errors import DamagedFileError
from rsfast.runtime.tensor_files import TensorFormat
from rsfast.training.step import Step

FORMAT = TensorFormat("checkpoint", version=1, if_damaged="Delete it to train this stage from its start.")

Curve = list[dict[str, Any]]  # one row for each finished epoch


def save_checkpoint(path: Path, step: Step, curve: Curve) -> None:
    """The one before it stays, in case this one comes to harm."""
    owners = {"network": step.network.state_dict(), "average": step.average}
    owners |= step.optimizer.state_dict()["state"]
    tensors = {f"{owner}/{name}": each for owner, named in owners.items() for name, each in named.items()}
    if path.exists():
        path.replace(_previous(path))
    FORMAT.write(path, tensors, {"curve": curve, "loss_scale": step.scaler.state_dict()})


def restore_checkpoint(path: Path, step: Step) -> Curve:
    """The finished epochs, if any. Call before the first step: it replaces tensors that a graph captures."""
    sound = step.runtime.ranks.on_rank_zero(_newest_sound, path)
    if sound is None:
        return []
    tensors, description = FORMAT.read(sound)
    owners: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        owner, name = key.split("/", 1)
        owners[owner][name] = tensor
    step.network.load_state_dict(owners.pop("network"))
    step.average = {name: each.to(step.runtime.device) for name, each in owners.pop("average", {}).items()}
    state = step.optimizer.state_dict()
    parameters = [parameter for group in step.optimizer.param_groups for parameter in group["params"]]
    # Fused AdamW walks a parameter and its moments as flat memory, so their layouts must agree.
    state["state"] = {
        int(index): {name: _laid_out_like(parameters[int(index)], moment) for name, moment in moments.items()}
        for index, moments in owners.items()
    }
    step.optimizer.load_state_dict(state)
    if loss_scale := description.get("loss_scale"):  # only fp16 has one
        step.scaler.load_state_dict(loss_scale)
    return description["curve"]


def discard_checkpoint(path: Path) -> None:
    for each in _previous(path), path:
        each.unlink(missing_ok=True)


def _newest_sound(path: Path) -> Path | None:
    previous = _previous(path)
    if path.exists() and previous.exists():
        try:
            FORMAT.read(path)
        except DamagedFileError:
            note(f"{path} is damaged, so training goes on from the checkpoint before it.")
            path.unlink()
    return next((each for each in (path, previous) if each.exists()), None)


def _previous(path: Path) -> Path:
    return path.with_stem(f"{path.stem}-previous")


def _laid_out_like(parameter: Tensor, moment: Tensor) -> Tensor:
    return parameter.detach().clone().copy_(moment) if moment.ndim else moment
