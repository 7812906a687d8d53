"""The state of a stage between two epochs."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor

from rsfast.runtime.tensor_files import TensorFormat
from rsfast.training.step import Step

FORMAT = TensorFormat("checkpoint", version=1, if_damaged="Delete it to train this stage from its start.")

Curve = list[dict[str, Any]]  # one row for each finished epoch


def save_checkpoint(path: Path, step: Step, curve: Curve) -> None:
    tensors = {f"network/{name}": tensor for name, tensor in step.network.state_dict().items()}
    for index, moments in step.optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in moments.items()}
    FORMAT.write(path, tensors, {"curve": curve})


def restore_checkpoint(path: Path, step: Step) -> Curve:
    """Call before the first step: loading replaces the tensors that a graph would have captured."""
    tensors, description = FORMAT.read(path)
    owners: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        owner, name = key.split("/", 1)
        owners[owner][name] = tensor
    step.network.load_state_dict(owners.pop("network"))
    state = step.optimizer.state_dict()
    parameters = [parameter for group in step.optimizer.param_groups for parameter in group["params"]]
    # Fused AdamW walks a parameter and its moments as flat memory, so their layouts must agree.
    state["state"] = {
        int(index): {name: _laid_out_like(parameters[int(index)], moment) for name, moment in moments.items()}
        for index, moments in owners.items()
    }
    step.optimizer.load_state_dict(state)
    return description["curve"]


def _laid_out_like(parameter: Tensor, moment: Tensor) -> Tensor:
    return parameter.detach().clone().copy_(moment) if moment.ndim else moment
