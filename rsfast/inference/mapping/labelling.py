"""From blocks of a scene to the class and confidence of each of their cells."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from rsfast.imagery.fitting import Layout, resize
from rsfast.imagery.ground import pixel_areas
from rsfast.imagery.scene import Scene
from rsfast.inference.engine import Engine
from rsfast.inference.mapping.cells import Block

BLOCKS_READ_AHEAD = 2


class Cut(NamedTuple):
    """A block as the model needs it. All but `mapped` have an entry for each mapped cell only."""

    mapped: np.ndarray  # rows x columns: whether the cell has enough data
    windows: Sequence[Callable[[], np.ndarray]]  # made a batch at a time: overlapping copies could be huge
    pixels: np.ndarray  # that have data
    square_metres: np.ndarray  # of those pixels
    mostly_empty: np.ndarray


class Labelled(NamedTuple):
    """A finished block. As in `Cut`, empty cells have no entries."""

    mapped: np.ndarray
    labels: np.ndarray
    confidences: np.ndarray
    pixels: np.ndarray
    square_metres: np.ndarray
    mostly_empty: np.ndarray


def cut(scene: Scene, layout: Layout, block: Block, min_data: float) -> Cut:
    values, has_data, _ = scene.fitted(block.in_scene, layout)
    rows, columns = block
    counts = np.reshape([np.count_nonzero(has_data[core]) for core in block.cores()], block.shape)
    shares = counts / np.outer(rows.cores.lengths, columns.cores.lengths)
    mapped = (shares > 0) & (shares >= min_data)
    pixels = (shares * np.outer(rows.cells.lengths, columns.cells.lengths))[mapped]
    row, column = mapped.nonzero()
    square_metres = pixels * pixel_areas(scene.grid, columns.cells.middles[column], rows.cells.middles[row])

    def as_the_model_takes(window: tuple[slice, slice]) -> np.ndarray:
        pixels = _mirrored_to((rows.window, columns.window), values[window])
        if pixels.shape[:2] == layout.size:
            return pixels
        return resize(pixels, layout.size, None if has_data[window].all() else layout.gap)

    windows = [partial(as_the_model_takes, window) for window in compress(block.windows(), mapped.flat)]
    return Cut(mapped, windows, pixels, square_metres, shares[mapped] < 0.5)


def cut_ahead(
    scene: Scene, layout: Layout, blocks: Sequence[Block], min_data: float
) -> Generator[Cut, None, None]:
    """Each block in turn, while a thread reads the next. Close this before the scene."""
    pending: deque[Future[Cut]] = deque()
    with ThreadPoolExecutor(1) as reader:
        for block in blocks:
            pending.append(reader.submit(cut, scene, layout, block, min_data))
            if len(pending) > BLOCKS_READ_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@dataclass(frozen=True)
class Labeller:
    """No batch spans two blocks, so a block's result never depends on where a job was interrupted."""

    engine: Engine
    cells: int  # of the whole job, so that a resumed one computes by the same route
    tta: bool

    def __call__(self, block: Cut) -> Labelled:
        count = len(block.windows)
        labels, confidences = np.empty(count, np.int64), np.empty(count, np.float32)
        for start in range(0, count, self.engine.batch_size):
            batch = slice(start, start + self.engine.batch_size)
            confidences[batch], labels[batch] = self._best_guesses([make() for make in block.windows[batch]])
        return Labelled(
            block.mapped, labels, confidences, block.pixels, block.square_metres, block.mostly_empty
        )

    def _best_guesses(self, windows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        card = self.engine.model.card
        images = self.engine.batch_of(np.stack(windows), self.cells)
        confidences, labels = card.task.answers(
            self.engine.route(self.cells, tta=self.tta)(images).cpu(), top=1
        )
        return confidences[:, 0].numpy(), labels[:, 0].numpy()


def _mirrored_to(size: tuple[int, int], window: np.ndarray) -> np.ndarray:
    """For a scene smaller than a window. Stretching it would change the size of things on the ground."""
    below, right = size[0] - window.shape[0], size[1] - window.shape[1]
    return np.pad(window, ((0, below), (0, right), (0, 0)), "symmetric") if below or right else window
