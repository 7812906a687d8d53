import shutil

import numpy as np
import pytest

import rsfast
from rsfast import RsfastError
from rsfast.data.pool import read_pool
from rsfast.data.sources.tiles import TileSize, list_tiles
from rsfast.recipes.setup import Setup
from rsfast.runtime.device import choose_runtime
from tests.data.making import class_folders, noise, raster_folders, save_picture, save_raster


def pooled(data, *sources, **options):
    return Setup(data, choose_runtime("cpu"), **options).with_unlabelled(sources)


def unlabelled_pixels(setup):
    return {setup.learnt.data[index][0].tobytes() for index in setup.learnt.unlabelled}


def place(column=0, row=0, metres=10):
    affine = pytest.importorskip("affine").Affine(
        metres, 0, 500_000 + column * 10, 0, -metres, 5e6 - row * 10
    )
    return {"crs": "EPSG:32632", "transform": affine}


@pytest.fixture
def labelled(tmp_path):
    class_folders(tmp_path / "labelled", per_class=10)
    return rsfast.convert(tmp_path / "labelled")


def test_a_folder_an_archive_and_a_dataset_give_the_same_tiles(labelled, tmp_path):
    expected = {each.tobytes() for each in class_folders(tmp_path / "pool").values()}
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "pool")
    converted = rsfast.convert(tmp_path / "pool", unlabelled=True)
    for sources in [tmp_path / "pool"], [archive], ["pool"], [converted, archive]:
        setup = pooled(labelled, *sources)
        assert (unlabelled_pixels(setup), len(setup.learnt.unlabelled)) == (expected, 6)
        assert (setup.learnt.data.labels[setup.learnt.unlabelled] == -1).all()


def test_a_dataset_without_labels(labelled, tmp_path):
    class_folders(tmp_path / "pool")
    rsfast.convert(tmp_path / "pool", unlabelled=True)
    about = rsfast.info("pool", sheet=tmp_path / "sheet.png")
    assert (about["samples"], about["classes"], about["counts"]) == (6, (), {})
    assert rsfast.open_dataset().name == "labelled"
    with pytest.raises(RsfastError, match="has no labels"):
        rsfast.train("pool", model="b0")


def test_held_out_tiles_never_join_the_pool(labelled, tmp_path):
    new = save_picture(tmp_path / "pool" / "new.png")
    assert unlabelled_pixels(pooled(labelled, labelled.source, tmp_path / "pool")) == {new.tobytes()}
    few = pooled(labelled, labelled.source, labels_per_class=2)
    assert (len(few.split.train), len(few.split.validation), len(few.learnt.unlabelled)) == (4, 0, 12)
    assert not np.isin(few.learnt.unlabelled, few.split.test).any()
    with pytest.raises(RsfastError, match="All unlabelled tiles are in 'labelled' already"):
        pooled(labelled, labelled.source)


@pytest.mark.parametrize("crs", ["EPSG:32632", "EPSG:4326"])
def test_nor_does_their_ground(tmp_path, crs):
    warp = pytest.importorskip("rasterio.warp")
    ground = noise((16, 800, 3))
    for number in range(10):
        tile = ground[4:12, 80 * number + 3 :][:, :8]
        save_raster(
            tmp_path / "tiles" / "ab"[number % 2] / f"{number}.tif", tile, **place(80 * number + 3, 4)
        )
    where = place()
    if crs != where["crs"]:
        (west, east), (north, south) = warp.transform(where["crs"], crs, [500_000, 508_000], [5e6, 5e6 - 160])
        steps = (east - west) / 800, (south - north) / 16
        where = {"crs": crs, "transform": type(where["transform"])(steps[0], 0, west, 0, steps[1], north)}
    save_raster(tmp_path / "scene.tif", ground, **where)
    data = rsfast.convert(tmp_path / "tiles")
    setup = pooled(data, tmp_path / "scene.tif")
    kept = setup.pool.is_among(setup.learnt.unlabelled_hashes())
    columns = np.array([int(tile.path.rpartition("/x")[2].partition("_")[0]) for tile in setup.pool.tiles])
    for part, indices in setup.split.parts().items():
        for index in indices:
            overlapping = np.abs(columns - (80 * int(data.paths[index][2]) + 3)) < 8
            assert overlapping.any()
            assert (kept[overlapping] == (part == "train")).all()


def test_a_scene_is_cut_at_the_datasets_scale(tmp_path):
    for number in range(10):
        save_raster(tmp_path / "tiles" / "ab"[number % 2] / f"{number}.tif", noise(), **place(50 * number))
    scene = noise((64, 64, 3)) | 1
    scene[:16] = 0
    save_raster(tmp_path / "pool" / "scene.tif", scene, nodata=0, **place(0, 1000, metres=5))
    data = rsfast.convert(tmp_path / "tiles")
    for source in tmp_path / "pool", tmp_path / "pool" / "scene.tif":
        assert len(pooled(data, source).learnt.unlabelled) == 3 * 4
    assert len(rsfast.convert(tmp_path / "pool" / "scene.tif", unlabelled=True, size=32)) == 4


def test_large_tiles_are_resized_like_the_labelled_ones(tmp_path):
    for name in "labelled", "pool":
        class_folders(tmp_path / name, per_class=5, shape=(48, 48, 3))
    data, pool = (rsfast.convert(tmp_path / name, size=8) for name in ("labelled", "pool"))
    assert unlabelled_pixels(pooled(data, tmp_path / "pool")) == {image.tobytes() for image, _ in pool}


def test_a_choice_of_bands_reaches_the_pool(tmp_path):
    raster_folders(tmp_path / "labelled", 5, per_class=5)
    expected = {each[..., [3, 1]].tobytes() for each in raster_folders(tmp_path / "pool", 5).values()}
    data = rsfast.convert(tmp_path / "labelled", bands="4,2")
    for source in tmp_path / "pool", rsfast.convert(tmp_path / "pool", bands="4,2", unlabelled=True):
        assert unlabelled_pixels(pooled(data, source)) == expected


def test_a_huge_pool_is_sampled_without_being_listed(labelled, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    profile = {"dtype": "uint8", "tiled": True, "sparse_ok": True, "blockxsize": 1024, "blockysize": 1024}
    rasterio.open(tmp_path / "huge.tif", "w", "GTiff", 200_000, 200_000, 3, **place(), **profile).close()
    tiles, total = list_tiles([tmp_path / "huge.tif"], TileSize(8, None, 8), most=100)
    assert (len({tile.path for tile in tiles}), total) == (100, 25_000**2)
    assert len(read_pool([labelled], labelled.layout, TileSize(8, None, 8), most=7).pixels) == 7


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda pool: None, "does not exist"),
        (lambda pool: pool.mkdir(), "No images in"),
        (lambda pool: (pool.mkdir(), (pool / "a.png").write_text("no picture")), "1 of 1 images cannot be"),
        (lambda pool: raster_folders(pool, 5), "expected 3 bands"),
        (lambda pool: raster_folders(pool, 1, "uint8", 256), "has one band"),
    ],
)
def test_a_bad_pool_fails_before_anything_trains(labelled, tmp_path, home, make, message):
    make(tmp_path / "pool")
    with pytest.raises(RsfastError, match=message):
        rsfast.distill(unlabelled=tmp_path / "pool")
    assert not (home / "runs").exists()


def test_a_few_bad_files_are_named_and_left_out(labelled, tmp_path, capsys):
    class_folders(tmp_path / "pool")
    (tmp_path / "pool" / "cut.png").write_bytes(b"")
    assert len(pooled(labelled, tmp_path / "pool").learnt.unlabelled) == 6
    assert "cut.png: the file is empty" in capsys.readouterr().err


def test_a_dataset_that_does_not_say_where_it_lies_refuses_a_placed_pool(tmp_path):
    for number in range(10):
        save_raster(tmp_path / "tiles" / "ab"[number % 2] / f"{number}.tif", noise(), **place(50 * number))
    save_raster(tmp_path / "scene.tif", noise((16, 16, 3)), **place())
    data = rsfast.convert(tmp_path / "tiles")
    data.footprints = None  # as in format version 1
    with pytest.raises(RsfastError, match="'tiles' does not record where"):
        pooled(data, tmp_path / "scene.tif")
