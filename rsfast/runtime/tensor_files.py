"""Tensors with a JSON description in one safetensors file. Nothing is pickled."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import atomic


@dataclass(frozen=True)
class TensorFormat:
    kind: str
    version: int
    if_damaged: str  # the remedy

    def write(self, path: Path, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
        header = json.dumps({"kind": self.kind, "version": self.version, **description})
        with atomic(path) as scratch:
            scratch.touch()
            usual_mode = scratch.stat().st_mode
            on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
            save_file(on_host, scratch, {"rsfast": header})
            scratch.chmod(usual_mode)  # safetensors leaves the file readable by its owner alone

    def read(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
        if not path.is_file():
            raise RsfastError(f"There is no {self.kind} file at {path}. Check the path.")
        try:
            with safe_open(path, "pt") as file:
                description = json.loads((file.metadata() or {}).get("rsfast", "{}"))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, ValueError) as error:
            raise RsfastError(
                f"{path} is damaged or is no rsfast {self.kind} file. {self.if_damaged}"
            ) from error
        if description.pop("kind", None) != self.kind:
            raise RsfastError(f"{path} is no rsfast {self.kind} file. {self.if_damaged}")
        if (version := description.pop("version")) > self.version:
            raise RsfastError(
                f"{path} has {self.kind} format {version}, and this rsfast reads up to {self.version}. "
                "Upgrade rsfast."
            )
        return tensors, description
