import errno
import itertools
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

pytest.importorskip("rasterio")  # a GPU host may lack it

import rasterio
import shapely
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio import Affine
from rasterio.enums import ColorInterp
from rasterio.warp import transform
from typer.testing import CliRunner

import rsfast
from rsfast import RsfastError
from rsfast.benchmarks.subjects import subject
from rsfast.cli.main import app
from rsfast.data.scaling import fit_scaling
from rsfast.data.views import CombinedDataset
from rsfast.imagery.units import Scaling, Units
from rsfast.inference import engine as engines
from rsfast.inference.mapping import mapper, outlines
from rsfast.inference.mapping.cells import Axis, Block
from rsfast.inference.mapping.labelling import Labeller
from rsfast.inference.mapping.legend import class_colours
from rsfast.inference.mapping.outputs import SIGNATURE
from rsfast.inference.probes import random_images
from rsfast.models.model_file import save_model
from rsfast.runtime.files import atomic
from tests.small import NET

pytestmark = pytest.mark.filterwarnings(
    "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:Use `@` matmul"
)

SIDE, NODATA = 32, 255
UTM = {"crs": "EPSG:32632", "transform": Affine(10, 0, 500_000, 0, -10, 5_000_000)}
ROTATED = Affine(8, 6, 500_000, 6, -8, 5_000_000)
COUNTS = {"dtype": "uint16", "scaling": Scaling((0.0,) * 3, (2550.0,) * 3)}
NAMED = {"bands": ("B4", "B3", "B2"), "source_bands": ("B2", "B3", "B4", "B8"), **COUNTS}


def write_model(path, count=6, **card):
    """Random weights, with a head that spreads images over its classes."""
    model = subject(NET, SIDE, count)
    head = model.networks[0].body.get_classifier()
    with torch.no_grad():
        logits = model(random_images(model.card, 32))
        head.bias.sub_(logits.mean(0)).div_(logits.std(0))
        head.weight.div_(logits.std(0)[:, None])
    model.card = replace(model.card, **{"classes": tuple(f"kind {n}" for n in range(count))} | card)
    save_model(model, path)
    return path


def picture(height, width, seed=0):
    """HWC, smooth, and nowhere 0."""
    coarse = np.random.default_rng(seed).integers(1, 256, (height // 4 + 1, width // 4 + 1, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def write_scene(path, pixels, names=None, mask=None, **profile):
    height, width, count = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **UTM | profile) as file:
        file.write(pixels.transpose(2, 0, 1))
        if names:
            file.descriptions = names
        if mask is not None:
            file.write_mask(mask)
    return path


def bands_of(result):
    with rasterio.open(result["path"]) as map_:
        return map_.read()


def total(result, key):
    return sum(area[key] for area in result["areas"].values())


def assert_as_predicted(result, cells, model, windows, folder, **options):
    paths = [write_scene(folder / f"window-{n}.tif", window) for n, window in enumerate(windows)]
    predictions = rsfast.predict(model, paths, device="cpu", **options)
    labels, confidences = bands_of(result)[:, *np.transpose(cells)]
    assert [result["classes"][label] for label in labels] == [each["label"] for each in predictions]
    assert confidences == pytest.approx([100 * each["confidence"] for each in predictions], abs=0.51)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.safetensors")


@pytest.fixture
def make_map(model, tmp_path):
    def make(scene, model=model, out="map.tif", **options):
        if isinstance(scene, np.ndarray):
            scene = write_scene(tmp_path / "scene.tif", scene)
        return rsfast.map(model, scene, tmp_path / out, device="cpu", **options)

    return make


@pytest.fixture
def scene(tmp_path):
    return write_scene(tmp_path / "scene.tif", picture(100, 150))


@pytest.fixture
def no_preview(monkeypatch):
    """Drawing takes longer than the rest of a small job."""
    monkeypatch.setattr(mapper, "write_preview", lambda path, **_: path.write_text(SIGNATURE))


@pytest.fixture
def small_blocks(monkeypatch, no_preview):
    monkeypatch.setattr(mapper, "MOST_BLOCK_CELLS", 5)


@pytest.fixture
def labelled(monkeypatch):
    """How many windows each block has sent to the model."""
    counts, label = [], Labeller.__call__
    monkeypatch.setattr(
        Labeller, "__call__", lambda self, cut: counts.append(len(cut.windows)) or label(self, cut)
    )
    return counts


# Cells


@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(1, 40), st.integers(3, 90)), min_size=2, max_size=2),
    st.integers(1, 200),
    st.integers(1, 20_000),
    st.integers(1, 64),
)
def test_blocks_are_bounded_and_hold_every_cell_once(axes, most_cells, most_pixels, tile_height):
    whole = Block(*(Axis.whole(*each) for each in axes))
    times = np.zeros(whole.shape, int)
    for block in whole.split(most_cells, most_pixels, tile_height):
        times[block.in_map.toslices()] += 1
        assert block.size <= most_cells
        assert block.in_scene.height * block.in_scene.width <= most_pixels or block.size == 1
    assert (times == 1).all()
    for axis in whole:
        assert axis.cells.lengths.sum() == axis.length
        assert axis.reach[0] >= 0
        assert axis.reach[1] <= axis.length
        assert (axis.cores.lengths == np.minimum(axis.cells.lengths, axis.window)).all()


def test_the_real_scene_keeps_its_bounds_and_nodata_and_agrees_with_predict(
    real_data, make_map, model, tmp_path
):
    path = real_data / "scenes" / "landsat-rgb-nodata.tif"
    result = make_map(path)
    with rasterio.open(path) as scene, rasterio.open(result["path"]) as map_:
        assert map_.crs == scene.crs
        assert map_.transform == scene.transform * Affine.scale(SIDE)
        assert shapely.box(*map_.bounds).covers(shapely.box(*scene.bounds))
        pixels, has_data, is_mapped = scene.read().transpose(1, 2, 0), scene.dataset_mask(), map_.read_masks()
    assert is_mapped.shape == (2, 23, 25)
    shares = np.pad(has_data > 0, ((0, 18), (0, 9))).reshape(23, SIDE, 25, SIDE).mean((1, 3))
    assert (shares == 0).sum() > 100
    assert ((is_mapped > 0) == (shares > 0)).all()
    assert total(result, "pixels") == np.count_nonzero(has_data)
    cells = np.argwhere(shares == 1)[::9]
    windows = [pixels[top : top + SIDE, left : left + SIDE] for top, left in cells * SIDE]
    assert_as_predicted(result, cells, model, windows, tmp_path)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("stride", "tops", "lefts", "storage"),
    [
        (None, [0, 32, 38], [0, 32, 64, 68], {"blockysize": 3}),
        (20, [0, 14, 34, 38], [0, 14, 34, 54, 68], {"tiled": True, "blockxsize": 16, "blockysize": 16}),
        (50, [9, 38], [9, 59], {"interleave": "band"}),
        (999, [19], [34], {}),
    ],
)
def test_each_cell_is_the_prediction_for_its_window(make_map, model, tmp_path, stride, tops, lefts, storage):
    pixels = picture(70, 100)
    result = make_map(write_scene(tmp_path / "scene.tif", pixels, **storage), stride=stride)
    assert result["shape"] == [len(tops), len(lefts)]
    windows = [pixels[top : top + SIDE, left : left + SIDE] for top, left in itertools.product(tops, lefts)]
    assert_as_predicted(result, list(np.ndindex(*result["shape"])), model, windows, tmp_path)
    assert total(result, "pixels") == 70 * 100
    assert result["warnings"] == []


@pytest.mark.usefixtures("no_preview")
def test_averaging_over_turns_gives_a_turned_scene_the_turned_map(make_map):
    pixels = picture(96, 128)
    upright, turned, plain = (
        bands_of(make_map(np.rot90(pixels, turns), tta=tta))
        for turns, tta in ((0, True), (1, True), (0, False))
    )
    assert np.array_equal(np.rot90(upright, axes=(1, 2)), turned)
    assert not np.array_equal(upright, plain)


@pytest.mark.usefixtures("no_preview")
def test_a_scene_smaller_than_a_window_is_mirrored(make_map, model, tmp_path):
    pixels = picture(16, 32)
    result = make_map(pixels)
    assert_as_predicted(result, [(0, 0)], model, [np.vstack([pixels, pixels[::-1]])], tmp_path)
    assert total(result, "pixels") == 16 * 32
    assert "mirror" in result["warnings"][0]


@pytest.mark.gpu
def test_a_gpu_gives_the_map_of_a_cpu(make_map, model, scene, tmp_path, small_blocks):
    on_gpu = bands_of(rsfast.map(model, scene, tmp_path / "gpu.tif", stride=14, device="cuda"))
    assert np.isclose(on_gpu, bands_of(make_map(scene, stride=14)), atol=[[[0]], [[2]]]).mean() > 0.95


# Missing data and bands


@pytest.mark.usefixtures("no_preview")
@pytest.mark.parametrize("kind", ["value", "nan", "mask", "alpha"])
def test_empty_cells_are_skipped_and_written_as_nodata(make_map, model, tmp_path, labelled, kind):
    pixels, has_data = picture(64, 96), np.ones((64, 96), bool)
    has_data[:32, :60] = False
    options = {"mask": has_data} if kind == "mask" else {}
    if kind == "value":
        pixels, options = pixels * has_data[..., None], {"nodata": 0}
        pixels[32:, :, 0] = 0  # a dark band is no gap
    elif kind == "nan":
        pixels = np.where(has_data[..., None], pixels * np.float32(10), np.nan)
        model = write_model(tmp_path / "counts.safetensors", **COUNTS)
    elif kind == "alpha":
        pixels = np.dstack([pixels, has_data * np.uint8(255)])
        pixels[-1, :, 3] = 100  # a feathered edge
    scene = write_scene(tmp_path / "scene.tif", pixels, **options)
    result = make_map(scene, model)
    assert (bands_of(result) == NODATA).tolist() == [[[True, False, False], [False] * 3]] * 2
    assert labelled == [5]
    assert total(result, "pixels") == has_data.sum()
    assert "(1 here)" in result["warnings"][-1]
    assert (bands_of(make_map(scene, model, min_data=0.5))[0, 0] == NODATA).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("dtype", "mark", "tagged"),
    [("uint16", 65535, True), ("int16", -9999, True), ("float32", np.nan, True), ("uint16", 65535, False)],
)
def test_neither_map_nor_predict_depends_on_how_gaps_are_marked(make_map, tmp_path, dtype, mark, tagged):
    model = write_model(tmp_path / "counts.safetensors", **COUNTS)
    counts, shown = picture(SIDE, SIDE).astype(np.uint16) * 10, np.full((SIDE, SIDE), True)
    shown[::4] = False
    marking = {"nodata": mark} if tagged else {"mask": shown}
    scene = write_scene(
        tmp_path / "gaps.tif", np.where(shown[..., None], counts.astype(dtype), mark), **marking
    )
    black = counts * shown[..., None]
    assert_as_predicted(make_map(scene, model), [(0, 0)], model, [black], tmp_path)
    marked, plain = rsfast.predict(model, [scene, write_scene(tmp_path / "black.tif", black)], device="cpu")
    assert marked["confidence"] == pytest.approx(plain["confidence"], abs=1e-5)


def test_gaps_look_as_in_training_and_one_saturated_band_is_no_gap(make_map, model, tmp_path):
    pixels = picture(SIDE, SIDE).clip(max=254)
    pixels[:8, :, 0] = 255
    scene = write_scene(tmp_path / "bright.tif", pixels, nodata=255)
    assert_as_predicted(make_map(scene), [(0, 0)], model, [pixels], tmp_path)
    pixels[:8] = 0
    scene, model = (
        write_scene(scene, pixels, nodata=0),
        write_model(tmp_path / "white.safetensors", nodata=255),
    )
    pixels[:8] = 255
    assert_as_predicted(make_map(scene, model), [(0, 0)], model, [pixels], tmp_path)


def test_a_model_that_does_not_know_its_datasets_gaps_is_shown_the_files_own(make_map, tmp_path):
    model, pixels = write_model(tmp_path / "old.safetensors", fills_gaps=False), picture(SIDE, SIDE)
    pixels[:8] = 255
    scene = write_scene(tmp_path / "white.tif", pixels, nodata=255)
    assert_as_predicted(make_map(scene, model), [(0, 0)], model, [pixels], tmp_path)


def test_predict_reads_a_mask_file_and_passes_over_an_empty_sidecar(model, tmp_path):
    pixels, shown = picture(SIDE, SIDE), np.tri(SIDE, dtype=bool)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        tile = write_scene(tmp_path / "tile.tif", pixels, mask=shown)
    assert (tmp_path / "tile.tif.msk").exists()
    (tmp_path / "tile.tif.aux.xml").touch()
    found, expected = rsfast.predict(
        model, [tile, write_scene(tmp_path / "black.tif", pixels * shown[..., None])]
    )
    assert found["confidence"] == pytest.approx(expected["confidence"], abs=1e-5)


def test_a_mask_conflicts_with_no_nodata_value_and_spoils_no_scaling(tmp_path):
    pixels, shown = picture(SIDE, SIDE).astype(np.int16), np.tri(SIDE, dtype=bool)
    for name, marking in ("masked", {"mask": shown}), ("tagged", {"nodata": 9999}):
        (folder := tmp_path / "tiles" / name).mkdir(parents=True)
        write_scene(folder / "tile.tif", np.where(shown[..., None], pixels, 9999), **marking)
    data = rsfast.convert(tmp_path / "tiles")
    scaling = fit_scaling(data, np.arange(2))
    assert 0 < min(scaling.low) < max(scaling.high) < 256
    clean = SimpleNamespace(**vars(data) | {"nodata": None, "hashes": data.hashes + 1})
    assert data.nodata == CombinedDataset([data, clean], ()).nodata == 9999


def test_predict_gives_no_label_to_a_tile_without_data(model, tmp_path):
    with pytest.raises(RsfastError, match="holds no data"):
        rsfast.predict(model, write_scene(tmp_path / "empty.tif", 0 * picture(SIDE, SIDE), nodata=0))


@pytest.mark.parametrize("packed", ["tiles/tile.tif", "tiles", "tiles.zip", "tiles.tar"])
def test_predict_reads_band_names_from_a_sidecar_as_map_does(model, tmp_path, packed):
    pixels, folder = picture(SIDE, SIDE), tmp_path / "tiles"
    folder.mkdir()
    tile = write_scene(folder / "tile.tif", pixels[..., ::-1])
    band = '<PAMRasterBand band="{}"><Description>{}</Description></PAMRasterBand>'
    bands = "".join(band.format(*each) for each in enumerate(("blue", "green", "red"), start=1))
    tile.with_suffix(".tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    for kind in "zip", "tar":
        shutil.make_archive(folder, kind, folder)
    found, expected = rsfast.predict(model, [tmp_path / packed, write_scene(tmp_path / "plain.tif", pixels)])
    assert found["confidence"] == pytest.approx(expected["confidence"], abs=1e-5)


def test_a_scene_without_data_gives_an_empty_map(make_map, tmp_path):
    scene = write_scene(tmp_path / "scene.tif", np.zeros((40, 40, 3), np.uint8), nodata=0)
    result = make_map(scene, geojson=tmp_path / "map.geojson")
    assert (bands_of(result) == NODATA).all()
    assert "no data" in result["warnings"][0]
    assert json.loads(result["geojson"].read_text())["features"] == []


@pytest.mark.usefixtures("no_preview")
def test_bands_are_matched_by_name_or_else_by_their_place_in_training(make_map, tmp_path):
    model = write_model(tmp_path / "named.safetensors", **NAMED)
    red, green, blue = picture(64, 64).transpose(2, 0, 1) * np.uint16(10)
    stacks = [
        ([red, green, blue], ("B4", "B3", "B2")),
        ([0 * red, green, blue, red], ("B08", "B03", "B02", "B04")),
        ([blue, green, red, 0 * red], None),
    ]
    first, *others = (
        bands_of(make_map(write_scene(tmp_path / "scene.tif", np.dstack(bands), names), model)).tolist()
        for bands, names in stacks
    )
    assert others == [first, first]
    with pytest.raises(RsfastError, match=r"scene\.tif: expected 4 bands .* found 3 bands \(VV, VH, B4\)"):
        make_map(write_scene(tmp_path / "scene.tif", np.dstack(stacks[0][0]), ("VV", "VH", "B4")), model)


@pytest.mark.usefixtures("no_preview")
def test_near_infrared_that_gdal_calls_alpha_is_no_mask(make_map, tmp_path):
    model = write_model(tmp_path / "four.safetensors", bands=("1", "2", "3"), source_bands=tuple("1234"))
    infrared = picture(64, 64)[..., 0]
    infrared[:32] = 0
    assert total(make_map(np.dstack([picture(64, 64), infrared]), model), "pixels") == 64 * 64


@pytest.mark.usefixtures("no_preview")
def test_transparency_does_not_stand_in_for_near_infrared(make_map, tmp_path):
    model = write_model(
        tmp_path / "four.safetensors", bands=("4", "1", "2"), source_bands=tuple("1234"), units=Units()
    )
    pixels = np.dstack([picture(64, 64), picture(64, 64, seed=1)[..., 0]])
    assert make_map(pixels, model)["warnings"] == []
    pixels[..., 3] = 255
    with pytest.raises(RsfastError, match="transparency where band 4"):
        make_map(pixels, model)


@pytest.mark.usefixtures("no_preview")
def test_paths_may_start_from_the_home_folder(model, scene, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(scene.parent))
    monkeypatch.chdir(tmp_path)
    result = rsfast.map(model, f"~/{scene.name}", "~/home.tif", geojson="~/home.geojson", device="cpu")
    assert result["path"].parent == result["geojson"].parent == scene.parent


@pytest.mark.usefixtures("no_preview")
def test_it_says_when_a_scene_is_unlike_the_training_data(make_map, tmp_path):
    counts = picture(64, 64) * np.uint16(10)
    model = write_model(tmp_path / "like.safetensors", pixel_metres=12.0, **COUNTS)
    assert make_map(counts, model)["warnings"] == []
    for unlike in counts + 3000, counts // 50:
        assert "value range is far" in make_map(unlike, model)["warnings"][0]
    with pytest.raises(RsfastError, match="found float32"):
        make_map(counts / np.float32(10_000), model)
    with pytest.raises(RsfastError, match=r"pixels of 10 m, and the model was trained on 0\.3 m"):
        make_map(counts, write_model(tmp_path / "fine.safetensors", pixel_metres=0.3, **COUNTS))


@pytest.mark.usefixtures("no_preview")
def test_values_are_checked_however_little_of_the_scene_has_data(make_map, tmp_path):
    model = write_model(tmp_path / "floats.safetensors", **COUNTS | {"dtype": "float32"})
    pixels = np.full((600, 600, 3), np.nan, np.float32)
    pixels[60:90, 60:90] = picture(30, 30) / 255
    with pytest.raises(RsfastError, match="same units"):
        make_map(pixels, model)


# The files


@pytest.mark.parametrize("count", [6, 255, 256])
def test_the_map_is_a_cog_with_colours_and_names_that_stay_text(make_map, scene, tmp_path, count):
    awkward = ["<b>&amp;", "=1+1", r"$\nocommand$", "_é森", "bell\a"]
    classes = (*awkward, *map(str, range(len(awkward), count)))
    result = make_map(scene, write_model(tmp_path / "many.safetensors", count, classes=classes))
    shown = [*awkward[:-1], r"bell\x07", *classes[len(awkward) :]]
    assert result["classes"] == list(result["areas"]) == list(classes)
    with rasterio.open(result["path"]) as map_:
        assert map_.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert map_.colorinterp == (ColorInterp.palette, ColorInterp.undefined)
        assert (map_.dtypes[0], map_.nodata) == (("uint8", 255) if count < 256 else ("uint16", 65535))
        assert [map_.tags(1)[f"CLASS_{value}"] for value in range(count)] == shown
        palette = map_.colormap(1)
    colours = [palette[value][:3] for value in range(count)]
    assert len(set(colours)) == count
    assert [each.text for each in ElementTree.parse(tmp_path / "map.tif.aux.xml").iter("Category")] == shown
    entries = ElementTree.parse(tmp_path / "map.qml").iter("paletteEntry")
    assert [(each.get("label"), tuple(bytes.fromhex(each.get("color")[1:]))) for each in entries] == list(
        zip(shown, colours, strict=True)
    )
    drawn = {colour for _, colour in Image.open(result["preview"]).convert("RGB").getcolors(1 << 24)}
    assert {colours[label] for label in bands_of(result)[0].flat} <= drawn


def test_a_class_keeps_its_colour_when_others_are_added():
    assert class_colours(45)[:17] == class_colours(17)


@pytest.mark.usefixtures("no_preview")
def test_overviews_hold_only_pairs_of_class_and_confidence_that_the_map_has(make_map, monkeypatch):
    def two_answers(_, windows):
        is_bright = np.array([window[0, 0, 0] > 128 for window in windows])
        return np.where(is_bright, 0.9, 0.5), 4 * is_bright

    monkeypatch.setattr(Labeller, "_best_guesses", two_answers)
    with rasterio.open(make_map(picture(32, 1100), stride=2)["path"], overview_level=0) as overview:
        assert overview.colorinterp[1] != ColorInterp.alpha
        assert np.unique(overview.read().reshape(2, -1), axis=1).T.tolist() == [[0, 50], [4, 90]]


def band_of_ellipsoid_km2(south, north, degrees_wide):
    radius, eccentricity = 6378.137, 0.0818191908426

    def from_equator(latitude):
        sine = eccentricity * math.sin(math.radians(latitude))
        return (1 - eccentricity**2) / eccentricity * (sine / (1 - sine**2) + math.atanh(sine)) / 2

    return radius**2 * math.radians(degrees_wide) * (from_equator(north) - from_equator(south))


def mercator_km2(left, bottom, right, top):
    (west, east), (south, north) = transform("EPSG:3857", "EPSG:4326", [left, right], [bottom, top])
    return band_of_ellipsoid_km2(south, north, east - west)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("crs", "place", "km2"),
    [
        ("EPSG:32632", ROTATED, 0.7 / 0.9996**2),
        ("EPSG:4326", Affine(0.01, 0, 179.6, 0, -0.01, 70), band_of_ellipsoid_km2(69.3, 70, 1)),
        ("EPSG:3857", Affine(100, 0, 0, 0, -100, 9e6), mercator_km2(0, 9e6 - 7000, 10_000, 9e6)),
    ],
)
def test_areas_are_those_on_the_ground(make_map, tmp_path, crs, place, km2):
    result = make_map(write_scene(tmp_path / "scene.tif", picture(70, 100), crs=crs, transform=place))
    assert total(result, "km2") == pytest.approx(km2, rel=1e-5)
    assert total(result, "share") == pytest.approx(1)
    cells = np.bincount(bands_of(result)[0].flat, minlength=6).tolist()
    assert [area["cells"] for area in result["areas"].values()] == cells
    with rasterio.open(result["path"]) as map_:
        assert map_.transform.almost_equals(place * Affine.scale(SIDE))


@pytest.mark.usefixtures("no_preview")
@pytest.mark.parametrize(
    ("crs", "place"),
    [
        ("EPSG:32632", ROTATED),
        ("EPSG:32660", Affine(1000, 0, 780_000, 0, -1000, 1_000_000)),  # across the antimeridian
        ("EPSG:4326", Affine(0.01, 0, 179.6, 0, 0.01, 10)),  # and with south up
    ],
)
def test_geojson_is_the_map_in_longitude_and_latitude(make_map, tmp_path, monkeypatch, crs, place):
    monkeypatch.setattr(outlines, "TILE_CELLS", 3)
    scene = write_scene(tmp_path / "scene.tif", picture(70, 100), crs=crs, transform=place)
    result = make_map(scene, geojson=tmp_path / "outlines.geojson")
    features = json.loads(result["geojson"].read_text())["features"]
    shapes = [shapely.geometry.shape(each["geometry"]) for each in features]
    for polygon in shapely.get_parts(shapes):
        assert polygon.is_valid
        assert polygon.exterior.is_ccw
        assert -180 <= polygon.bounds[0] < polygon.bounds[2] <= min(180, polygon.bounds[0] + 2)

    def labels_at(column, row):
        (longitude,), (latitude,) = transform(crs, "EPSG:4326", *zip(place * (column, row)))
        hits = shapely.contains_xy(shapes, (longitude + 180) % 360 - 180, latitude)
        return [each["properties"]["label"] for each in itertools.compress(features, hits)]

    for (row, column), label in np.ndenumerate(bands_of(result)[0]):
        assert labels_at(column * SIDE + 2, row * SIDE + 2) == [result["classes"][label]]
    assert labels_at(101, 69) == labels_at(99, 71) == []


@pytest.mark.usefixtures("no_preview")
def test_a_scene_without_a_crs_has_areas_in_pixels_and_no_geojson(make_map, tmp_path):
    Image.fromarray(picture(40, 50)).save(tmp_path / "photo.png")
    result = make_map(tmp_path / "photo.png")
    assert {area["km2"] for area in result["areas"].values()} == {None}
    assert (total(result, "pixels"), total(result, "share")) == (2000, pytest.approx(1))
    assert "no place on the Earth" in result["warnings"][0]
    with pytest.raises(RsfastError, match="GeoJSON needs longitudes"):
        make_map(tmp_path / "photo.png", geojson=tmp_path / "map.geojson")


@pytest.mark.usefixtures("no_preview")
def test_the_command_prints_json_or_a_table(model, scene, tmp_path):
    command = ["map", str(model), str(scene), "--out", str(tmp_path / "map.tif"), "--stride", "50"]
    result = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert (result["path"], result["classes"][0], result["shape"]) == (command[4], "kind 0", [2, 3])
    assert f"{result['areas']['kind 5']['km2']:.4f}" in CliRunner().invoke(app, command).stdout


# Bad input


def test_no_output_overwrites_an_input(make_map, model, scene, tmp_path):
    Image.fromarray(picture(40, 40)).save(tmp_path / "photo.png")
    (tmp_path / "link.tif").symlink_to(scene)
    (tmp_path / "model.tif").write_bytes(model.read_bytes())
    rasterio.shutil.copy(scene, tmp_path / "stack.vrt", driver="VRT")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments in (
        (scene, model, "scene.tif"),
        (tmp_path / "link.tif", model, "scene.tif"),
        (tmp_path / "stack.vrt", model, "scene.tif"),
        (tmp_path / "photo.png", model, "photo.tif"),
        (scene, tmp_path / "model.tif", "model.tif"),
    ):
        with pytest.raises(RsfastError, match="would overwrite"):
            make_map(*arguments)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 0}, "--stride"),
        ({"stride": 10**20}, "--stride"),
        ({"min_data": 50}, "--min-data"),
        ({"out": "map.png"}, "--out"),
        ({"geojson": "map.shp"}, "--geojson"),
    ],
)
def test_bad_options_are_refused(make_map, scene, options, message):
    with pytest.raises(RsfastError, match=message):
        make_map(scene, **options)


def test_bad_scenes_are_refused_and_leave_nothing(make_map, scene, tmp_path):
    (tmp_path / "text.tif").write_text("no scene")
    (tmp_path / "cut.tif").write_bytes(scene.read_bytes()[:30_000])
    write_scene(tmp_path / "deep.tif", picture(40, 40) * np.uint16(40))
    rasterio.open(tmp_path / "radar.tif", "w", "GTiff", 40, 40, 3, dtype="complex_int16", **UTM).close()
    before = set(tmp_path.iterdir())
    messages = {
        "no": "no file",
        "text": "be decoded",
        "cut": "be decoded",
        "deep": "same units",
    }
    messages["radar"] = "complex numbers"
    for name, message in messages.items():
        with pytest.raises(RsfastError, match=message):
            make_map(tmp_path / f"{name}.tif")
    assert set(tmp_path.iterdir()) == before


# Interruption


@pytest.fixture
def interrupted(make_map, scene, small_blocks, labelled, monkeypatch):
    """A job whose disk filled after three of its four blocks, of five cells each."""
    save = np.savez

    def save_or_fail(*arguments, **arrays):
        if len(labelled) > 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(*arguments, **arrays)

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", save_or_fail)
        with pytest.raises(RsfastError, match=r"No space left.*same command again"):
            make_map(scene)
    labelled.clear()


@pytest.mark.usefixtures("interrupted")
def test_only_missing_and_damaged_blocks_are_done_again(make_map, scene, tmp_path, labelled):
    assert not (tmp_path / "map.tif").exists()
    (damaged,) = tmp_path.rglob("1.npz")
    damaged.write_bytes(damaged.read_bytes().replace(b"\x01" * 4, b"\x01\x01\x01\x00", 1))
    resumed = make_map(scene)
    assert sum(labelled) == 10
    assert resumed["path"].read_bytes() == make_map(scene, out="unbroken.tif")["path"].read_bytes()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.usefixtures("interrupted")
@pytest.mark.parametrize("changed", ["model", "scene", "option"])
def test_a_change_reuses_nothing(make_map, model, scene, tmp_path, labelled, changed):
    if changed == "scene":
        before = scene.stat()
        write_scene(scene, picture(100, 150, seed=1))
        os.utime(scene, ns=(before.st_atime_ns, before.st_mtime_ns))
    if changed == "model":
        model = write_model(
            tmp_path / "other.safetensors", scaling=Scaling((0.0,) * 3, (255.0,) * 3), count=5
        )
    make_map(scene, model, tta=changed == "option")
    assert sum(labelled) == 20


def test_a_finished_map_is_reused_and_a_new_one_replaces_its_companions(
    make_map, scene, tmp_path, labelled, no_preview
):
    first = make_map(scene)
    first["preview"].unlink()
    assert make_map(scene) == first
    assert first["preview"].exists()
    assert labelled == [20]
    make_map(scene, write_model(tmp_path / "renamed.safetensors", classes=tuple("uvwxyz")))
    assert "<Category>u<" in (tmp_path / "map.tif.aux.xml").read_text()


@pytest.mark.usefixtures("interrupted")
def test_a_second_command_on_one_output_is_refused(make_map, scene, tmp_path):
    with (
        FileLock(tmp_path / ".map.tif.partial" / "lock"),
        pytest.raises(RsfastError, match="Another command"),
    ):
        make_map(scene, stride=7)
    assert len(list(tmp_path.rglob("*.npz"))) == 3


@pytest.mark.usefixtures("small_blocks")
def test_a_disk_that_fills_under_gdal_costs_no_work(make_map, scene, tmp_path, labelled):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(RsfastError, match="Make room"):
            make_map(scene)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / "map.tif").exists()
    make_map(scene)
    assert sum(labelled) == 20


# Each line on its input starts the command in a fork, which spares the test an import of PyTorch for each.
LAUNCHER = """
import os, signal, sys
import rsfast.api.map
from rsfast.cli.main import main
from rsfast.inference import engine as engines

engines.PIXELS_PER_BATCH["cpu"] = int(sys.argv.pop())
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
for _ in sys.stdin:
    if not (child := os.fork()):
        main()
    print(child, flush=True)
    print(os.waitpid(child, 0)[1], flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing PyTorch")
def test_killed_processes_leave_no_map_and_the_next_one_finishes_it(
    make_map, model, scene, tmp_path, labelled, monkeypatch
):
    monkeypatch.setitem(engines.PIXELS_PER_BATCH, "cpu", SIDE**2)
    unbroken = make_map(scene, out="unbroken.tif", stride=8)
    blocks, moments = len(labelled), random.Random(0)
    options = ["--out", tmp_path / "map.tif", "--stride", "8", "--device", "cpu"]
    command = [sys.executable, "-c", LAUNCHER, "map", model, scene, *options, str(SIDE**2)]

    def saved():
        return len(list(tmp_path.glob(".map.tif.partial/*/*.npz")))

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as launcher:
        for kill in signal.SIGKILL, signal.SIGTERM, signal.SIGINT:
            goal = saved() + moments.randint(1, 4)
            print(file=launcher.stdin, flush=True)
            child = int(launcher.stdout.readline())
            while saved() < goal:
                os.kill(child, 0)  # raises if it has ended
                time.sleep(0.001)
            time.sleep(moments.uniform(0, 0.01))
            os.kill(child, kill)
            assert int(launcher.stdout.readline()) != 0
            assert not (tmp_path / "map.tif").exists()
    kept = saved()
    labelled.clear()
    resumed = make_map(scene, stride=8)
    assert len(labelled) == blocks - kept < blocks
    for key in "path", "preview":
        assert resumed[key].read_bytes() == unbroken[key].read_bytes()
    assert not list(tmp_path.glob(".*"))


def test_an_earlier_map_is_replaced_but_never_a_scene_or_drawn_polygons(make_map, scene, tmp_path):
    other, drawn = write_scene(tmp_path / "2023.tif", picture(8, 8)), tmp_path / "drawn.geojson"
    drawn.write_text('{"type": "FeatureCollection", "features": []}')
    before = other.read_bytes(), drawn.read_bytes()
    for options in {"out": other}, {"geojson": drawn}:
        with pytest.raises(RsfastError, match="hoose another"):
            make_map(scene, **options)
    assert (other.read_bytes(), drawn.read_bytes()) == before
    maps = [make_map(scene, stride=stride, geojson=tmp_path / "map.geojson") for stride in (32, 64)]
    assert [each["stride"] for each in maps] == [[32, 32], [64, 64]]


def test_what_a_killed_writer_left_goes_and_other_writers_keep_theirs(make_map, scene, tmp_path):
    geojson = tmp_path / "elsewhere" / "outlines [1].geojson"
    writers = [atomic(path) for path in (tmp_path / "map.tif", geojson, tmp_path / "other.tif")]
    halves = [writer.__enter__() for writer in writers]  # never left, as after SIGKILL
    for half in halves:
        half.write_text("half")
    make_map(scene, geojson=geojson)
    assert [half.parent.exists() for half in halves] == [False, False, True]


@pytest.mark.parametrize("name", ["map.png", "map.qml"])
def test_a_file_of_the_users_beside_the_map_is_never_replaced(make_map, tmp_path, name):
    scene = write_scene(tmp_path / "scene.tif", picture(64, 64))
    make_map(scene)
    make_map(scene, stride=16)
    (tmp_path / name).write_text("mine")
    with pytest.raises(RsfastError, match="not as rsfast wrote it"):
        make_map(scene)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(("crs", "pixel"), [("EPSG:3857", 10), ("EPSG:3338", 10), ("EPSG:4269", 1e-4)])
def test_outlines_are_cut_at_180_degrees_in_any_crs(make_map, tmp_path, no_preview, crs, pixel):
    (x,), (y,) = rasterio.warp.transform("EPSG:4326", crs, [179.99999], [52])
    scene = write_scene(
        tmp_path / "far.tif",
        picture(96, 96),
        crs=crs,
        transform=Affine(pixel, 0, x - 50 * pixel, 0, -pixel, y),
    )
    make_map(scene, geojson=tmp_path / "far.geojson")
    west, _, east, _ = shapely.bounds(
        shapely.get_parts(shapely.get_parts(shapely.from_geojson((tmp_path / "far.geojson").read_text())))
    ).T
    assert (west.min(), east.max()) == (-180, 180)
    assert (east - west).max() < 0.1
