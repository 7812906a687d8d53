from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rsfast.data.splits import divide, families, make_split
from rsfast.runtime.errors import RsfastError


class Table(SimpleNamespace):
    """The part of a dataset that splitting reads."""

    def __init__(self, labels, hashes=None, groups=None, parts=None):
        self.name, self.default_train_ratio, self.labels = "table", 0.8, np.array(labels)
        self.hashes = self.stored_hashes = np.arange(len(self)) if hashes is None else np.array(hashes)
        self.groups, self.parts = (
            np.array([-1] * len(self) if each is None else each) for each in (groups, parts)
        )
        self.blocks, self.neighbours = np.full(len(self), -1), np.empty((3, 0), int)
        self.classes = set(labels)
        self.paths = [f"set/c{label}/image {index}.jpg" for index, label in enumerate(labels)]

    def __len__(self):
        return len(self.labels)


def sides(split):
    return [split.train.tolist(), split.validation.tolist(), split.test.tolist()]


rows = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 200), st.integers(-40, 8)), min_size=12, max_size=80
)


@given(rows, st.floats(0.4, 0.9), st.integers(0, 9))
def test_relatives_never_straddle_and_the_test_set_ignores_validation(rows, ratio, seed):
    labels, hashes, groups = np.array(rows).T
    data = Table(labels, hashes, groups.clip(-1))
    assume(len(set(families(data))) >= 8)
    honest, paper = make_split(data, ratio, seed, 0.1), make_split(data, ratio, seed, 0)
    assert all(side == sorted(side) and side for side in sides(honest))
    assert sorted(np.concatenate(sides(honest))) == list(range(len(data)))
    assert sides(paper) == [sorted([*honest.train, *honest.validation]), [], honest.test.tolist()]
    for keys in (hashes.tolist(), [group if group >= 0 else None for group in groups]):
        held = [{keys[index] for index in side} - {None} for side in sides(honest)]
        assert sum(map(len, held)) == len(set.union(*held))


def test_images_that_conversion_made_identical_are_relatives():
    data = Table([0, 0, 1, 1])
    data.stored_hashes = np.array([7, 8, 7, 9])
    assert families(data).tolist() == [0, 1, 0, 3]


def test_shares_hold_in_each_class_and_follow_the_seed():
    data = Table(np.repeat([0, 1, 2], [700, 100, 50]))
    split = make_split(data, 0.2, 3, 0.1)
    counts = [np.bincount(data.labels[side]).tolist() for side in sides(split)]
    assert counts == [[126, 18, 9], [14, 2, 1], [560, 80, 40]]
    assert sides(split) == sides(make_split(data, 0.2, 3, 0.1)) != sides(make_split(data, 0.2, 4, 0.1))
    assert len(make_split(data, None, 0, 0).train) == 680


def test_tiny_classes_are_trained_on_and_validation_is_never_empty():
    data = Table([0, 1, 1, 2, 2, 2])
    assert data.labels[make_split(data, 0.05, 0, 0).train].tolist() == [0, 1, 2]
    assert data.labels[make_split(data, 0.95, 0, 0).test].tolist() == [1, 2]
    assert len(make_split(data, 0.05, 0, 0.1).validation) == 1


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_class_of_two_groups_is_on_both_sides(share):
    data = Table(np.arange(200) // 100, groups=np.arange(200) // 50)
    for side in divide(data, np.arange(200), share, 0):
        assert np.bincount(data.labels[side]).tolist() == [50, 50]


def test_groups_that_span_classes_come_near_the_share():
    random = np.random.default_rng(0)
    data = Table(random.integers(5, size=3000), groups=random.integers(100, size=3000))
    assert len(divide(data, np.arange(3000), 0.2, 0)[0]) == pytest.approx(600, abs=30)


def test_a_given_split_loses_the_relatives_of_held_out_images_and_yields_to_a_ratio():
    data = Table(
        [0, 1] * 4, [0, 1, 2, 3, 4, 5, 0, 7], [-1, 9, -1, -1, 9, -1, -1, -1], [0, 0, 0, 0, 1, 1, 2, 2]
    )
    assert sides(make_split(data, None, 0, 0.1)) == [[2, 3], [4, 5], [6, 7]]
    assert sides(make_split(data, None, 0, 0)) == [[2, 3], [], [6, 7]]
    assert sum(map(len, sides(make_split(data, 0.5, 0, 0)))) == 8


@pytest.mark.parametrize(
    ("data", "ratio", "message"),
    [
        (Table([0, 1]), 20, "between 0 and 1"),
        (Table([0, 1]), 0, "between 0 and 1"),
        (Table([0, 1, 0], groups=[0, 0, 0]), 0.5, "Cannot split"),
        (Table([0, 1], groups=[0, 0], parts=[0, 2]), None, "--train-ratio"),
    ],
)
def test_an_impossible_split_is_refused(data, ratio, message):
    with pytest.raises(RsfastError, match=message):
        make_split(data, ratio, 0, 0)


def split_by(folder, **lists):
    for part, text in lists.items():
        (folder / f"resisc45-{part}.txt").write_bytes(text.encode())
    data = Table([0, 0, 0, 1, 1, 1])
    data.paths[5] = "set/c1/image 2.jpg"
    return sides(make_split(data, None, 0, 0.1, folder))


def test_split_lists_name_images_in_any_of_the_usual_ways(tmp_path):
    train = "\ufeffimage 0.jpg\r\n\r\n  c1\\image 3.jpg \r\n"
    assert split_by(tmp_path, train=train, val="image 4", test="./set/c1/image 2.jpg\n") == [[0, 3], [4], [5]]


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"train": "image 0.jpg"}, "not a folder of split lists"),
        ({"train": "image 0.jpg", "test": "\nimage 9.jpg"}, "line 2: 'image 9.jpg' is not in the dataset"),
        ({"train": "image 0.jpg", "test": "image 2.jpg"}, "fits both"),
        ({"train": "image 0.jpg", "test": "image 0.jpg"}, "list too"),
        ({"train": "image 0.jpg", "val": "image 1.jpg", "test": ""}, "names no image"),
    ],
)
def test_faulty_split_lists_are_refused(tmp_path, lists, message):
    with pytest.raises(RsfastError, match=message):
        split_by(tmp_path, **lists)


@settings(max_examples=150)
@given(
    st.lists(st.sets(st.integers(0, 5), min_size=1, max_size=3), min_size=2, max_size=8),
    st.floats(0.05, 0.95),
    st.integers(0, 9),
)
def test_no_other_split_of_the_groups_has_more_classes_on_both_sides(groups, share, seed):
    rows = [(label, number) for number, labels in enumerate(groups) for label in sorted(labels) * 2]
    labels, numbers = np.array(rows).T
    first, second = divide(Table(labels, groups=numbers), np.arange(len(rows)), share, seed)
    choices = (np.array(choice)[numbers] for choice in product((True, False), repeat=len(groups)))
    best = max(len(set(labels[~taken])) for taken in choices if set(labels[taken]) == set(labels))
    assume(best)
    assert (set(labels[first]), len(set(labels[second]))) == (set(labels), best)


@given(rows, st.data())
def test_a_given_test_set_is_kept_whole_and_its_relatives_are_not_trained_on(rows, drawing):
    labels, hashes, groups = np.array(rows).T
    parts = drawing.draw(st.permutations(np.arange(len(rows)) % 3))
    data = Table([*labels, 0], [*hashes, -1], [*groups.clip(-1), -1], [*parts, 0])
    split = make_split(data, None, 0, 0)
    assert split.test.tolist() == np.flatnonzero(data.parts == 2).tolist()
    family = families(data)
    unrelated = (data.parts == 0) & ~np.isin(family, family[data.parts > 0])
    assert split.train.tolist() == np.flatnonzero(unrelated).tolist()


def test_a_given_validation_set_loses_the_relatives_of_test_images():
    data = Table([0] * 5, hashes=[0, 1, 2, 3, 2], parts=[0, 0, 1, 1, 2])
    assert sides(make_split(data, None, 0, 0.1)) == [[0, 1], [3], [4]]
