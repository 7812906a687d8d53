"""Tensors with a JSON description in one safetensors file. Nothing is pickled."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from rsfast.runtime.errors import DamagedFileError, RsfastError
from rsfast.runtime.files import atomic


@dataclass(frozen=True)
class TensorFormat:
    kind: str
    version: int
    if_damaged: str  # the remedy

    def write(self, path: Path, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
        header = {"kind": self.kind, "version": self.version, **description}
        on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        # One key only: safetensors writes several in any order, and equal content must give equal files.
        metadata = {"rsfast": json.dumps(header | {"checksum": _checksum(on_host, header)})}
        with atomic(path) as scratch:
            scratch.write_bytes(save(on_host, metadata))

    def read(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
        if not path.is_file():
            raise RsfastError(f"There is no {self.kind} file at {path}. Check the path.")
        damaged = DamagedFileError(f"{path} is damaged or is no rsfast {self.kind} file. {self.if_damaged}")
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {}).get("rsfast", "{}"))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, ValueError) as error:
            raise damaged from error
        checksum = header.pop("checksum", None)
        if header.get("kind") != self.kind or not isinstance(header.get("version"), int):
            raise DamagedFileError(f"{path} is no rsfast {self.kind} file. {self.if_damaged}")
        if (version := header["version"]) > self.version:
            raise RsfastError(
                f"{path} has {self.kind} format {version}, and this rsfast reads up to {self.version}. "
                "Upgrade rsfast."
            )
        if checksum and checksum != _checksum(tensors, header):
            raise damaged
        return tensors, {key: value for key, value in header.items() if key not in ("kind", "version")}


def _checksum(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> str:
    checksum = xxhash.xxh3_64(json.dumps(header).encode())
    for name in sorted(tensors):
        checksum.update(name.encode())
        if tensors[name].numel():
            checksum.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return checksum.hexdigest()
