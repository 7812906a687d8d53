"""Harder and easier forms of a few-label experiment, made from labels that a user would not have."""

from dataclasses import replace

import numpy as np

from rsfast.data.pool import Pool
from rsfast.data.sources.tiles import stored_tiles
from rsfast.data.splits import Split
from rsfast.data.views import view_of
from rsfast.models.model_file import read_model
from rsfast.recipes.setup import Setup
from rsfast.recipes.suggesting import tiles_to_label
from rsfast.runs.folder import Run
from rsfast.runtime.files import digest

SKEW = 20  # from the pool's commonest class to its rarest
MORE_LABELS = 50


def skewed(setup: Setup) -> Setup:
    """The pool's classes, in random order, dwindle geometrically."""
    random, labels, classes = np.random.default_rng(setup.seed), setup.data.labels, len(setup.data.classes)
    pool = random.permutation(setup.split.withheld)
    sizes = random.permutation(np.geomspace(1, 1 / SKEW, classes)) * len(pool) / classes
    kept = np.concatenate([pool[labels[pool] == label][: round(size)] for label, size in enumerate(sizes)])
    return replace(setup, fixed_split=replace(setup.split, withheld=np.sort(kept)))


def foreign(setup: Setup) -> Setup:
    """Half of the classes are no classes any more, but their tiles stay in the pool."""
    data, split, count = setup.data, setup.split, len(setup.data.classes)
    known = np.sort(np.random.default_rng(setup.seed).permutation(count)[: max(2, count // 2)])
    labels = np.where(np.isin(data.labels, known), np.searchsorted(known, data.labels), -1)
    view = view_of(
        data,
        data.format,
        labels=labels,
        classes=tuple(data.classes[each] for each in known),
        content_hash=digest([data.content_hash, known.tolist()]),
    )
    train, validation, test = (part[labels[part] >= 0] for part in split.parts().values())
    return replace(setup, data=view, fixed_split=Split(train, validation, test, split.withheld))


def with_random_labels(setup: Setup) -> Setup:
    return _labelling(
        setup, np.random.default_rng(setup.seed).permutation(setup.split.withheld)[:MORE_LABELS]
    )


def with_suggested_labels(setup: Setup, student: Run) -> Setup:
    data, pool = setup.data, setup.split.withheld
    tiles, pixels = list(map(stored_tiles(data).at, pool)), np.stack([data[index][0] for index in pool])
    offered = Pool(tiles, pixels, data.hashes[pool], data.stored_hashes[pool], np.empty((0, 4)))
    found = tiles_to_label(read_model(student.model), offered, MORE_LABELS, setup.runtime)
    return _labelling(setup, np.array([each.tile.origin[1] for each in found if each.tile.origin]))


def _labelling(setup: Setup, tiles: np.ndarray) -> Setup:
    split = setup.split
    more = replace(split, train=np.union1d(split.train, tiles), withheld=np.setdiff1d(split.withheld, tiles))
    return replace(setup, fixed_split=more)
