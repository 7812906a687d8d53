"""A frozen network's features. Each tile's are computed once, and stored for every later run."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from rsfast.data.dataset import Dataset
from rsfast.data.loaders import Loader
from rsfast.inference.engine import Engine
from rsfast.inference.evaluation import outputs_of
from rsfast.models.classifier import Card, Classifier
from rsfast.models.network import Network
from rsfast.runtime.console import progress
from rsfast.runtime.device import Runtime, half_precision
from rsfast.runtime.errors import DamagedFileError
from rsfast.runtime.files import digest
from rsfast.runtime.tensor_files import TensorFormat

FORMAT = TensorFormat("features", version=1, if_damaged="Delete it.")
TILES_PER_FILE = 512  # as many as a killed run can lose


class Features:
    """Of one probe's network. They are kept under `store`, and found again by the tiles' content."""

    def __init__(self, network: Network, card: Card, runtime: Runtime, store: Path) -> None:
        assert network.probe
        self._width, self._ranks = network.probe.projection.in_features, runtime.ranks
        self._engine = Engine(Classifier(card, [network]).without_heads(), runtime)
        self._precision = half_precision(runtime.device) or "fp32"
        weights = xxhash.xxh3_128(network.probe.colours.cpu().numpy().tobytes())
        for tensor in network.probe.backbone.state_dict().values():
            weights.update(tensor.cpu().numpy().tobytes())
        seen = vars(replace(network.architecture, classes=0)), card.dtype, vars(card.scaling), self._precision
        self._folder = store / digest([weights.hexdigest(), *seen])[:16]

    def of(self, data: Dataset, loader: Loader, indices: np.ndarray) -> Tensor:
        """A row for each of `indices`, in fp16."""
        hashes, firsts, places = np.unique(
            data.stored_hashes[indices], return_index=True, return_inverse=True
        )
        features, is_stored = self._ranks.on_rank_zero(self._stored, hashes)
        if missing := sorted(np.flatnonzero(~is_stored), key=firsts.__getitem__):
            route = self._engine.route(len(missing), self._precision)
            with progress("Computing the teacher's features", len(missing)) as advance:
                for part in np.array_split(missing, math.ceil(len(missing) / TILES_PER_FILE)):
                    found = outputs_of(route, self._engine, loader, indices[firsts[part]], advance)
                    features[part] = found.half()
                    self._ranks.on_rank_zero(self._write, hashes[part], features[part])
        return features[places]

    def _stored(self, hashes: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """`hashes` are sorted."""
        features = torch.zeros(len(hashes), self._width, dtype=torch.float16)
        is_stored = np.zeros(len(hashes), bool)
        for path in sorted(self._folder.glob("*.safetensors")):
            with suppress(DamagedFileError):  # those are computed again
                tensors, _ = FORMAT.read(path)
                known = tensors["hashes"].numpy().view(np.uint64)
                places = np.searchsorted(hashes, known).clip(max=len(hashes) - 1)
                wanted = hashes[places] == known
                features[places[wanted]], is_stored[places[wanted]] = tensors["features"][wanted], True
        return features, is_stored

    def _write(self, hashes: np.ndarray, features: Tensor) -> None:
        path = self._folder / f"{xxhash.xxh3_64_hexdigest(hashes.tobytes())}.safetensors"
        FORMAT.write(path, {"hashes": torch.from_numpy(hashes.view(np.int64)), "features": features}, {})
