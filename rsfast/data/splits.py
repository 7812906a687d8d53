"""Splits that do not flatter: identical images, and the members of a group, stay on one side."""

from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np

from rsfast.data.dataset import Dataset
from rsfast.data.sources.listing import PARTS
from rsfast.data.split_lists import read_split_lists
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError

NOTICEABLE_SHARE = 0.05
USUAL_FOLDS = 5


@dataclass(frozen=True)
class Split:
    train: np.ndarray  # sorted int64 indices, as are the others
    validation: np.ndarray
    test: np.ndarray
    withheld: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # their labels go unused

    def parts(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in PARTS}


def make_split(
    data: Dataset, train_ratio: float | None, seed: int, validation_share: float, lists: Path | None = None
) -> Split:
    """Split by `lists`, else by `train_ratio`, else as the data came, else by the dataset's usual ratio.

    Validation images are `validation_share` of the training share, unless a given split has its own.
    """
    if lists is not None and train_ratio is not None:
        raise RsfastError("Split lists and a training ratio contradict each other. Give only one.")
    if train_ratio is not None and not 0 < train_ratio < 1:
        raise RsfastError(f"The training ratio is {train_ratio}. Give a share between 0 and 1, such as 0.2.")

    if lists is not None:
        train, validation, test = _given_split(data, read_split_lists(lists, data.paths))
    elif train_ratio is None and has_own_split(data):
        train, validation, test = _given_split(data, data.parts)
    else:
        train, test = divide(data, np.arange(len(data)), train_ratio or data.default_train_ratio, seed)
        train, test = _apart(data, train, test, data.neighbours[:2])
        validation = train[:0]
        share = train_ratio or data.default_train_ratio
        if abs((found := len(train) / len(data)) - share) > NOTICEABLE_SHARE and len(
            data
        ) * NOTICEABLE_SHARE > len(data.classes):
            note(
                f"{found:.0%} of the images are for training, not {share:.0%}: groups stay whole, and apart."
            )

    if not validation_share:
        validation = train[:0]
    elif not len(validation):
        train, validation = divide(data, train, 1 - validation_share, seed)
        train, validation = _apart(data, train, validation, _overlapping(data))
    return Split(train, validation, test)


def with_few_labels(data: Dataset, split: Split, per_class: int, seeds: tuple[int, ...]) -> Split:
    """Only `per_class` training images of each class keep their labels."""
    shuffled = np.random.default_rng(seeds).permutation(split.train)
    by_class = [shuffled[data.labels[shuffled] == label][:per_class] for label in range(len(data.classes))]
    if scarce := [name for name, each in zip(data.classes, by_class, strict=True) if len(each) < per_class]:
        note(f"These classes have fewer than {per_class} training images: {', '.join(scarce)}.")
    kept = np.sort(np.concatenate(by_class))
    return replace(split, train=kept, withheld=np.setdiff1d(split.train, kept))


def make_folds(data: Dataset, split: Split, count: int | None, seed: int) -> list[Split]:
    """Each training image of `split` is tested in one fold, whose training images are kept apart from it."""
    family = families(data)
    units = len(np.unique(family[split.train]))
    if not 2 <= (count := count or min(USUAL_FOLDS, units)) <= units:
        raise RsfastError(
            f"Cross-validation takes at least two folds, each with a labelled image or group of its own. "
            f"{data.name} has {units} for {count} folds. Add labels, or change --folds."
        )
    folds, rest = [], split.train
    for left in range(count, 0, -1):
        if len(np.unique(family[rest])) > left > 1:
            rest, test = divide(data, rest, 1 - 1 / left, seed)
        else:
            going = family[rest] == family[rest[0]] if left > 1 else np.ones(len(rest), bool)
            rest, test = rest[~going], rest[going]
        train, withheld = (
            each[~(np.isin(family[each], family[test]) | _beside(each, test, data.neighbours[:2]))]
            for each in (split.train, split.withheld)
        )
        if len(train) < 2:
            raise RsfastError(f"A fold of {data.name} leaves fewer than two images to train on. Add labels.")
        folds.append(Split(train, train[:0], test, withheld))
        if not len(rest):
            break
    return folds


def has_own_split(data: Dataset) -> bool:
    parts = np.unique(data.parts)
    return len(parts) > 1 and PARTS[parts[0]] == "train"


def divide(data: Dataset, indices: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """`share` of each class in `indices`, and the rest: both sorted, and neither empty.

    A class is on both sides where it can be, and otherwise on the first.
    """
    indices = np.random.default_rng([seed, len(indices)]).permutation(np.sort(indices)).astype(np.int64)
    labels = data.labels[indices]
    _, first_seen, family, sizes = np.unique(
        families(data)[indices], return_index=True, return_inverse=True, return_counts=True
    )
    if len(sizes) < 2:
        raise RsfastError(
            f"Cannot split {len(indices)} image(s) of {data.name} in two: that takes two that are neither "
            "identical nor in one group. Add images, or raise the training ratio."
        )

    alone = sizes[family] == 1
    members = np.split(np.argsort(family, kind="stable"), np.cumsum(sizes)[:-1]) if not alone.all() else []
    shuffled = [members[each] for each in np.argsort(first_seen) if sizes[each] > 1]
    chosen = _choose_families(shuffled, labels, alone, share)
    for label in np.unique(labels):  # single images make up each class's share
        in_class = labels == label
        total = in_class.sum()
        goal = max(1, min(round(share * total), total - 1))
        chosen[np.flatnonzero(in_class & alone)[: max(0, goal - chosen[in_class].sum())]] = True
    if chosen.all():
        chosen[family == sizes.argmin()] = False
    return np.sort(indices[chosen]), np.sort(indices[~chosen])


def families(data: Dataset, with_blocks: bool = True) -> np.ndarray:
    """For each image, the lowest index that a chain of identical images and shared groups links it to."""
    family = np.arange(len(data))
    kinds = (data.groups, data.blocks)[: 1 + with_blocks]
    groups = [np.where(each < 0, -1 - family, each) for each in kinds]
    links = [np.unique(keys, return_inverse=True)[1] for keys in (data.hashes, data.stored_hashes, *groups)]
    while True:
        before = family
        for link in links:
            lowest = np.full(len(data), len(data))
            np.minimum.at(lowest, link, family)
            family = lowest[link]
        if np.array_equal(family, before):
            return family


def _apart(
    data: Dataset, first: np.ndarray, second: np.ndarray, pairs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Without any of `pairs` across the sides. The larger gives way first, and `first` keeps every class."""
    sides, larger = [first, second], int(len(second) >= len(first))
    for own in larger, 1 - larger:
        going, labels = _beside(sides[own], sides[1 - own], pairs), data.labels[sides[own]]
        sides[own] = sides[own][~(going & np.isin(labels, labels[~going]))]
    trained, held_out = sides[0], sides[1][~_beside(sides[1], sides[0], pairs)]
    if not len(held_out):
        raise RsfastError(
            f"Every held-out image of {data.name} would overlap or touch a training image. "
            "Add images from other places, or try another --split-seed."
        )
    if dropped := len(first) + len(second) - len(trained) - len(held_out):
        note(f"Left out {dropped:,} image(s) to keep a gap between training and held-out ground.")
    return trained, held_out


def _overlapping(data: Dataset) -> np.ndarray:
    return data.neighbours[:2, data.neighbours[2] > 0]


def _beside(indices: np.ndarray, others: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Which of `indices` are paired with one of `others`."""
    return np.isin(indices, pairs[::-1][np.isin(pairs, others)])


def _choose_families(
    members: list[np.ndarray], labels: np.ndarray, alone: np.ndarray, share: float
) -> np.ndarray:
    """Take each family in turn if that brings the classes nearer to their shares. Returns a mask."""
    classes = labels.max() + 1
    total = np.bincount(labels[~alone], minlength=classes)
    no_singles = np.bincount(labels[alone], minlength=classes) == 0
    taken = np.zeros(classes, np.int64)
    is_taken = np.zeros(len(members), bool)
    for number, family in enumerate(members):
        counts = np.bincount(labels[family], minlength=classes)
        at_stake = no_singles & (counts > 0)
        brings_a_class = (taken[at_stake] == 0).any()
        empties_a_class = (taken + counts == total)[at_stake].any()
        nearer = counts @ (taken + counts / 2 - share * total) < 0  # the change in squared distance
        if brings_a_class or (nearer and not empties_a_class):
            taken += counts
            is_taken[number] = True

    if (emptied := np.flatnonzero(no_singles & (total > 0) & (taken == total))).size:
        holds = np.array([np.bincount(labels[family], minlength=classes) > 0 for family in members]).T
        if (holds[emptied].sum(axis=1) > 1).any():
            sizes = np.array([len(family) for family in members])
            is_taken = _on_both_sides(is_taken, holds[no_singles & (total > 0)], sizes)
    chosen = np.zeros(len(labels), bool)
    for family in compress(members, is_taken):
        chosen[family] = True
    return chosen


def _on_both_sides(taken: np.ndarray, holds: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Move the fewest images that leave every class on the first side, and the most on the second too.

    `holds` is classes by families. To free one class may trap another, so this is an integer programme, with
    a variable for each family (is it taken?) and for each class (is it missing from the second side?).
    """
    from scipy.optimize import LinearConstraint, milp

    classes, count = holds.shape
    moving = sizes + np.random.default_rng(0).random(count) / count  # no ties for a solver's version to break
    result = milp(
        np.concatenate([np.where(taken, -moving, moving), np.full(classes, moving.sum() + 1)]),
        constraints=[
            LinearConstraint(np.hstack([holds, np.zeros((classes, classes))]), lb=1),
            LinearConstraint(np.hstack([holds, -np.eye(classes)]), ub=holds.sum(axis=1) - 1),
        ],
        integrality=1,
        bounds=(0, 1),
        options={"mip_rel_gap": 0},
    )
    return result.x[:count] > 0.5


def _given_split(data: Dataset, parts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    train, validation, test = (np.flatnonzero(parts == number) for number in range(len(PARTS)))
    if not len(test):  # the only images held out are the test set, whatever they are called
        validation, test = test, validation

    # The test set stays as published, so that scores compare. Its relatives leave the other sides.
    family = families(data, with_blocks=False)
    given = len(train) + len(validation)
    validation = validation[~np.isin(family[validation], family[test])]
    train = train[~np.isin(family[train], family[np.concatenate([validation, test])])]
    train, validation = (each[~_beside(each, test, _overlapping(data))] for each in (train, validation))
    if not len(train) or not len(test):
        raise RsfastError(
            f"The given split of {data.name} has no test images, or no training images that differ from them "
            "in content and group. Mend it, or draw another with --train-ratio."
        )
    if dropped := given - len(train) - len(validation):
        note(f"Left out {dropped} image(s) that repeat or overlap a held-out image, or are in its group.")
    return train, validation, test
