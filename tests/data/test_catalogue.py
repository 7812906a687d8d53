import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rsfast.api.data import convert
from rsfast.data.catalogue import CATALOGUE
from rsfast.data.sources import so2sat
from rsfast.data.splits import make_split
from rsfast.runtime.errors import RsfastError
from tests.data.making import assert_holds, class_folders, noise, raster_folders


@pytest.fixture
def hub(root, monkeypatch):
    """Stands in for the hub, with a small archive. Returns the requests that it got."""
    class_folders(root)
    archive, requests = shutil.make_archive(root, "zip", root), []

    def download(repository, file, *, local_dir, **options):
        requests.append((repository, file, options))
        local_dir.mkdir(parents=True, exist_ok=True)
        return shutil.copy(archive, local_dir / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return requests


def test_a_download_is_pinned_verified_and_shows_its_licence(root, hub, monkeypatch, capsys):
    entry = CATALOGUE["nwpu45"]
    origin = replace(entry.origin, checksum=hashlib.md5(root.with_suffix(".zip").read_bytes()).hexdigest())
    monkeypatch.setitem(CATALOGUE, "nwpu45", replace(entry, origin=origin))
    data = convert("nwpu45")
    assert hub == [(origin.repository, origin.file, {"repo_type": "dataset", "revision": origin.revision})]
    assert (data.name, data.shape, data.default_train_ratio) == ("nwpu45", (256, 256, 3), 0.2)
    notes = capsys.readouterr().err
    assert "CC BY-NC 4.0" in notes
    assert "partial nwpu45: 6 of 31,500" in notes


def test_a_download_with_the_wrong_checksum_is_deleted(hub, home):
    with pytest.raises(RsfastError, match="sha256 checksum"):
        convert("eurosat")
    assert not any(map(Path.is_file, home.rglob("*")))


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(RsfastError, match=r"no route.*convert ucmerced --source"):
        convert("ucmerced")


@pytest.mark.parametrize(
    ("name", "site"), [("aid30", "captain-whu"), ("afgr50", "AFGR"), ("so2sat", "zhu-xlab")]
)
def test_data_that_is_fetched_by_hand_says_from_where(name, site):
    with pytest.raises(RsfastError, match=f"{site}.*rsfast convert {name} --source"):
        convert(name)


def test_afgrs_val_folder_is_its_test_set(root):
    for part in ("train", "val"):
        class_folders(root / "20-80" / part, ("A0", "A1", "A10", "A2"))
    data = convert("afgr50", source=root)
    split = make_split(data, None, 0, 0.1)
    assert [data.paths[index] for index in split.test] == [path for path in data.paths if "/val/" in path]
    assert len(split.train) + len(split.validation) == 12


def test_eurosats_b8a_is_its_last_band(root):
    pixels = raster_folders(root, 13)
    data = convert("eurosat-ms", source=root, bands="B8A,B09,B08")
    assert_holds(data, {name: image[..., [12, 8, 7]] for name, image in pixels.items()})


@pytest.fixture
def patches(root):
    """So2Sat's files. Returns each array over all three, in their order."""
    h5py = pytest.importorskip("h5py")
    root.mkdir()
    arrays = {
        "sen1": noise((30, 32, 32, 8), "float64", 2) - 1,
        "sen2": noise((30, 32, 32, 10), "float64", 0.4),
        "label": np.eye(17)[np.arange(30) % 16],
    }
    for name, rows in zip(so2sat.FILES, (slice(20), slice(20, 25), slice(25, 30)), strict=True):
        with h5py.File(root / name, "w") as file:
            file.update({key: array[rows] for key, array in arrays.items()})
    h5py.File(root / "training_geo.h5", "w").close()
    return arrays


def stacked(data):
    return np.stack([image for image, _ in data])


def test_so2sat_is_the_papers_rgb_with_the_official_split(root, patches):
    data = convert("so2sat", source=root)
    expected = (patches["sen2"][..., [2, 1, 0]] * 892.5).clip(0, 255).astype(np.uint8)
    np.testing.assert_array_equal(stacked(data), expected, strict=True)
    assert data.labels.tolist() == patches["label"].argmax(1).tolist()
    assert (data.classes[0], data.classes[16]) == ("compact high-rise", "water")
    split = make_split(data, None, 0, 0.1)
    assert [(part[0], len(part)) for part in (split.train, split.validation, split.test)] == [
        (0, 20),
        (20, 5),
        (25, 5),
    ]


@pytest.mark.parametrize(
    ("bands", "positions"), [("all", range(18)), ("B8A,B2", [7, 0]), ("VV_lee,3", [15, 2])]
)
def test_so2sats_measurements(root, patches, bands, positions):
    data = convert("so2sat", source=root, bands=bands)
    expected = np.concatenate([patches["sen2"], patches["sen1"]], 3)[..., positions].astype(np.float32)
    np.testing.assert_array_equal(stacked(data), expected, strict=True)
    assert data.hashes.tolist() == convert("so2sat", source=root, name="rgb").hashes.tolist()


def test_a_cut_off_so2sat_file_is_refused(root, patches):
    (root / "testing.h5").write_bytes((root / "testing.h5").read_bytes()[:-5000])
    with pytest.raises(RsfastError, match=r"testing\.h5"):
        convert("so2sat", source=root)


@pytest.mark.parametrize(
    ("name", "file", "samples", "classes", "shape"),
    [
        ("nwpu45", "NWPU-RESISC45-sample.zip", 1549, 45, (256, 256, 3)),
        ("eurosat-ms", "EuroSATallBands-sample.zip", 100, 10, (64, 64, 13)),
        ("ucmerced", "UCMerced_LandUse-sample.zip", 63, 21, (256, 256, 3)),
    ],
)
def test_real_samples(real_data, name, file, samples, classes, shape):
    data = convert(name, source=real_data / file)
    assert (len(data), len(data.classes), data.shape) == (samples, classes, shape)
    if name == "eurosat-ms":  # the cirrus band is nearly black, and B8A follows B08
        bands = dict(zip(data.bands, stacked(data).reshape(-1, 13).T, strict=True))
        assert bands["B10"].mean() < 30
        assert np.corrcoef(bands["B8A"], bands["B08"])[0, 1] > 0.95
