"""Georeferenced tiles never train beside the ground that tests them."""

from itertools import product

import numpy as np
import pytest

from rsfast import convert
from rsfast.data.splits import Split, make_folds, make_split
from tests.data.making import noise, save_picture, save_raster

rasterio = pytest.importorskip("rasterio")
SIDE = 8


def save_tile(path, column, row):
    west, north = 500_000 + 10 * column, 5_000_000 - 10 * row
    if path.suffix == ".tif":
        save_raster(path, noise(), crs="EPSG:32633", transform=rasterio.Affine(10, 0, west, 0, -10, north))
    else:
        save_picture(path)
        path.with_suffix({".jpg": ".jgw", ".png": ".pgw"}[path.suffix]).write_text(
            f"10\n0\n0\n-10\n{west + 5}\n{north - 5}\n"
        )


def least_distance(data, first, second):
    """In pixels, between the corners of tiles."""
    corners = np.array([path.rpartition("/")[2].partition(".")[0].split("_") for path in data.paths], int)
    return np.abs(corners[first, None] - corners[second]).max(axis=2).min()


@pytest.mark.parametrize("suffix", [".tif", ".jpg", ".png"])
def test_the_overlapping_tiles_of_a_site_stay_together(root, suffix):
    for site, left, top in product(range(20), (0, 2), (0, 2)):
        save_tile(root / "ab"[site % 2] / f"{100 * site + left}_{top}{suffix}", 100 * site + left, top)
    data = convert(root)
    split = make_split(data, 0.8, 0, 0.1)
    assert len(split.train) + len(split.validation) == 4 * len(split.test) == 64
    assert least_distance(data, split.train, np.append(split.test, split.validation)) > 50


@pytest.mark.parametrize("stride", [SIDE, SIDE // 2])
def test_tiles_cut_from_one_scene_keep_a_gap(root, stride):
    for column, row in product(range(0, 24 * stride, stride), repeat=2):
        save_tile(root / "ab"[(column + row) // stride % 2] / f"{column}_{row}.tif", column, row)
    data = convert(root)
    for seed in range(3):
        split = make_split(data, 0.8, seed, 0.1)
        assert least_distance(data, np.append(split.train, split.validation), split.test) >= 1.5 * SIDE
        assert least_distance(data, split.train, split.validation) >= SIDE
        assert len(split.train) > len(data) / 4
    every = np.arange(len(data))
    for fold in make_folds(data, Split(every, every[:0], every[:0]), 5, 0):
        assert least_distance(data, fold.train, fold.test) >= 1.5 * SIDE


def test_a_given_split_loses_only_the_training_tiles_that_overlap_its_test_set(root):
    for name in "test/a/0_0", "train/a/4_0", "train/a/0_8", "train/b/50_0", "test/b/90_0":
        save_tile(root / f"{name}.tif", *map(int, name.rpartition("/")[2].split("_")))
    data = convert(root)
    assert [data.paths[each] for each in make_split(data, None, 0, 0).train] == [
        "train/a/0_8.tif",
        "train/b/50_0.tif",
    ]


def test_one_place_that_every_tile_claims_is_ignored(root):
    for number in range(10):
        save_tile(root / "ab"[number % 2] / f"{number}.tif", 0, 0)
    assert len(make_split(convert(root), 0.8, 0, 0).test) == 2
