"""A teacher's logits for each training batch: computed once, and stored for every later student."""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rsfast.inference.frozen import Frozen
from rsfast.runtime.console import note
from rsfast.runtime.device import Runtime
from rsfast.runtime.errors import DamagedFileError, RsfastError
from rsfast.runtime.graphs import Replayed
from rsfast.runtime.tensor_files import TensorFormat
from rsfast.training.feed import Draw, Feed

FORMAT = TensorFormat("teacher logits", version=1, if_damaged="Delete it.")


class TeacherLogits:
    """Live logits are rounded to fp16 like stored ones, so a run is the same whichever it is given.

    `folder` must be named after the teacher and all that shapes its arithmetic. A file in it is named after
    the batches of one epoch. `freeze` is called only if an epoch is not there yet.
    """

    def __init__(
        self, freeze: Callable[[], Frozen], feed: Feed, runtime: Runtime, folder: Path | None
    ) -> None:
        self._freeze, self._feed, self._runtime, self._folder = freeze, feed, runtime, folder
        self.route: dict[str, Any] = {}
        self.stored_epochs = 0

    def with_draws(self, epoch: int) -> Iterator[tuple[Draw, Tensor]]:
        ranks = self._runtime.ranks
        path = self._folder and self._folder / f"{self._feed.fingerprint(epoch)}.safetensors"
        if path and (found := ranks.once(_read, path)):
            stored, self.route = found
            self.stored_epochs += 1
            yield from zip(self._feed.draws(epoch), stored.to(self._runtime.device), strict=True)
            return
        computed = []
        for drawn in self._feed.draws(epoch):
            computed.append(self._live(*drawn).half())
            yield drawn, computed[-1]
        if path:
            try:
                ranks.once(FORMAT.write, path, {"logits": torch.stack(computed)}, self.route)
            except (RsfastError, OSError) as error:  # the store only saves time, and must cost no epoch
                note(f"The teacher's logits are not being stored. {error}")
                self._folder = None

    @cached_property
    def _live(self) -> Callable[..., Tensor]:
        teacher, feed, ranks = self._freeze(), self._feed, self._runtime.ranks
        self.route = teacher.route()

        def logits(*drawn: Tensor) -> Tensor:
            images, _ = feed.batch(Draw(*drawn))
            return ranks.whole(teacher(ranks.part(images)))

        return Replayed(logits, "The teacher") if self._runtime.graphs else logits


def _read(path: Path) -> tuple[Tensor, dict[str, Any]] | None:
    if not path.exists():
        return None
    try:
        tensors, route = FORMAT.read(path)
    except DamagedFileError:
        return None  # the teacher makes them again
    return tensors["logits"], route
