import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rsfast
from rsfast import RsfastError
from rsfast.data.generated import write_scenes
from rsfast.imagery.decoding import decode
from rsfast.imagery.encoding import encode
from tests.data.making import noise, save_raster
from tests.small import FROZEN_NET, QUICK


@pytest.fixture
def model(data):
    return rsfast.teach(teachers=FROZEN_NET, **QUICK)


@pytest.mark.parametrize("kind", ["folder", "archive", "scene"])
def test_the_table_converts_once_it_is_filled_in(model, tmp_path, kind):
    source = pool = write_scenes(tmp_path / "pool", classes=3, per_class=8, size=32, seed=7)
    tiles = [np.array(Image.open(path)) for path in pool.glob("*/*")]
    if kind == "archive":
        source = shutil.make_archive(pool, "zip", pool)
    elif kind == "scene":
        save_raster(source := tmp_path / "scene.tif", np.hstack(tiles))
    table = tmp_path / "out" / "next.csv"
    for _ in range(2):  # an untouched table may be replaced
        found = rsfast.suggest(model, source, count=5, out=table, device="cpu")
    assert len({each["path"] for each in found["suggestions"]}) == 5
    assert Image.open(found["sheet"]).width > 5 * 32
    with pytest.raises(RsfastError, match="line 2 has no label"):
        rsfast.convert(table)

    with table.open() as file:
        header, *rows = csv.reader(file)
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([header, *([row[0], row[3], *row[2:]] for row in rows)])
    labelled = rsfast.convert(table)
    assert len({image.tobytes() for image, _ in labelled} & {each.tobytes() for each in tiles}) == 5
    with pytest.raises(RsfastError, match="would be replaced"):
        rsfast.suggest(model, source, out=table, device="cpu")


def test_suggestions_are_new_and_doubtful(model, scenes, tmp_path):
    with pytest.raises(RsfastError, match="has a label already"):
        rsfast.suggest(model, scenes, device="cpu")
    pool = write_scenes(tmp_path / "pool", classes=3, per_class=40, size=32, seed=7)
    found = rsfast.suggest(model, [scenes, pool], count=10, device="cpu")["suggestions"]
    leads = {
        each["path"]: each["top"][0]["confidence"] - each["top"][1]["confidence"]
        for each in rsfast.predict(model, pool, top=2, device="cpu")
    }
    scores = [each["score"] for each in found]
    assert scores == pytest.approx(
        sorted((1 - leads[each["path"]] for each in found), reverse=True), abs=1e-3
    )
    assert np.mean(scores) > 1 - np.mean(list(leads.values()))


def test_spoilt_labels_come_first(tmp_path):
    for number in range(80):
        pixels, is_spoilt = noise((16, 16, 3), high=100), number < 4
        pixels[..., number % 2] += 150
        path = tmp_path / "tiles" / "ab"[(number + is_spoilt) % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    model = rsfast.teach(rsfast.convert(tmp_path / "tiles"), teachers=FROZEN_NET, **QUICK)
    found = rsfast.suggest(model, count=4, out=tmp_path / "check.csv", device="cpu")["suggestions"]
    assert {Path(each["path"]).stem for each in found} == set("0123")
    assert all({each["label"], each["given"]} == {"a", "b"} for each in found)


@pytest.mark.parametrize(("bands", "dtype"), [(4, "uint8"), (3, "uint16"), (6, "float32")])
def test_a_tile_is_written_as_it_was_read(tmp_path, bands, dtype):
    names = [f"B{number}" for number in range(2, bands + 2)]
    save_raster(tmp_path / "tile.tif", noise((8, 8, bands), dtype), names, nodata=7)
    image = decode((tmp_path / "tile.tif").read_bytes())
    again = decode(encode(image)[0])
    assert (again.bands, again.nodata, again.values.tobytes()) == (image.bands, 7, image.values.tobytes())
