import json
import os
import pickle
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import rsfast
from rsfast.api.data import convert, describe_dataset
from rsfast.data.dataset import MANIFEST, list_datasets, open_dataset
from rsfast.data.generated import write_scenes
from rsfast.data.publishing import publishing
from rsfast.runtime.errors import RsfastError
from tests.data.making import assert_holds, class_folders, noise, save_picture


@pytest.fixture
def pixels(root):
    return class_folders(root)


def test_opening_by_name_by_path_and_by_default(root, pixels):
    with pytest.raises(RsfastError, match="rsfast convert"):
        open_dataset(None)
    data = convert(root, name="one")
    for same in (None, "one", data.path, data, pickle.loads(pickle.dumps(data))):
        assert_holds(open_dataset(same), pixels)
    convert(root, name="two")
    for unclear in (None, "three"):
        with pytest.raises(RsfastError, match="one, two"):
            open_dataset(unclear)


@pytest.mark.parametrize("format", ["ffcv", "dali"])
@pytest.mark.parametrize("harm", [lambda old: old[:-9], lambda old: old[:99].ljust(len(old), b"\0"), None])
def test_any_damaged_file_is_noticed_and_converting_again_mends_it(root, pixels, format, harm):
    for file in list(convert(root, format=format).path.iterdir()):
        file.write_bytes(harm(file.read_bytes())) if harm else file.unlink()
        with pytest.raises(RsfastError, match=r"damaged|not a converted dataset"):
            open_dataset("scenes")
        assert_holds(convert(root, name="scenes", format=format), pixels)


def test_a_newer_format_is_refused(root, pixels):
    manifest = convert(root).path / MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(RsfastError, match="Upgrade rsfast"):
        open_dataset("scenes")


def test_converting_again_follows_the_source_and_a_failure_loses_nothing(root, pixels):
    first = convert(root)
    assert convert(root, format="dali").content_hash == first.content_hash
    pixels["a/a0.png"] = save_picture(root / "a/a0.png")
    changed = convert(root)
    assert changed.content_hash != first.content_hash
    (root / "a/broken.png").touch()
    with pytest.raises(RsfastError):
        convert(root)
    assert_holds(open_dataset("scenes"), pixels)


def test_another_source_replaces_a_dataset_only_when_it_is_named(root, pixels, tmp_path):
    convert(root)
    other = class_folders(tmp_path / "other" / "scenes")
    with pytest.raises(RsfastError, match="--name"):
        convert(tmp_path / "other" / "scenes")
    assert_holds(convert(tmp_path / "other" / "scenes", name="scenes"), other)


def test_a_folder_of_the_users_is_never_replaced(home):
    class_folders(home / "datasets" / "mine")
    with pytest.raises(RsfastError, match="in the way"):
        convert(home / "datasets" / "mine", name="mine")


def test_an_unfinished_conversion_is_invisible_and_keeps_others_out(root, pixels, home):
    with pytest.raises(KeyboardInterrupt), publishing(home / "datasets" / "scenes") as folder:  # noqa: PT012
        (folder / MANIFEST).touch()
        assert list_datasets() == []
        with pytest.raises(RsfastError, match="Another process"):
            convert(root)
        raise KeyboardInterrupt
    assert not list((home / "datasets").iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "../up"}, "cannot name"),
        ({"size": 0}, "--size"),
        ({"size": 10**6}, "--size"),
        ({"format": "lmdb"}, "ffcv or dali"),
        ({"source": "x.zip"}, "--source goes with"),
    ],
)
def test_wrong_options_are_refused(root, pixels, options, message):
    with pytest.raises(RsfastError, match=message):
        convert(root, **options)


def test_a_missing_source_lists_the_known_names():
    with pytest.raises(RsfastError, match=r"does not exist.*nwpu45"):
        convert("nwpu")


def test_memory_does_not_hold_the_pixels(root, monkeypatch):
    monkeypatch.setattr("rsfast.data.parallel.cores", lambda: 2)
    class_folders(root, per_class=2, shape=(512, 512, 3), suffix=".jpg")
    for number in range(200):
        (root / f"a/copy{number}.jpg").hardlink_to(root / "a/a0.jpg")
    tracemalloc.start()
    data = convert(root)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(data) * data.layout.image_bytes / 4


def test_the_description_counts_classes_duplicates_and_parts(root):
    pixels = class_folders(root / "train")
    save_picture(root / "test/a/twin.png", pixels["a/a0.png"])
    save_picture(root / "test/a/mislabelled.png", pixels["b/b0.png"])
    save_picture(root / "test/b/other.png", noise())
    about = describe_dataset(convert(root))
    assert about["counts"] == {"a": 5, "b": 4}
    assert (about["duplicates"], about["conflicting_labels"]) == (2, 1)
    assert about["split"] == {"train": {"a": 3, "b": 3}, "test": {"a": 2, "b": 1}}
    reds = np.stack([image[..., 0] for image, _ in open_dataset()])
    assert about["ranges"]["red"] == (reds.min(), reds.max())


def test_generated_scenes_repeat_with_their_seed(tmp_path):
    first, again, other = (
        convert(write_scenes(tmp_path / name, classes=8, per_class=2, size=24, seed=seed))
        for name, seed in (("first", 0), ("again", 0), ("other", 1))
    )
    assert (len(first), len(first.classes), first.shape) == (16, 8, (24, 24, 3))
    assert first.content_hash == again.content_hash
    assert not np.isin(other.hashes, first.hashes).any()


@pytest.mark.parametrize("format", ["ffcv", "dali"])
def test_one_changed_bit_is_noticed_before_any_training(root, format):
    class_folders(root, per_class=40, shape=(64, 64, 3))
    data = rsfast.convert(root, format=format)
    store = next(path for path in data.path.iterdir() if path.suffix in (".beton", ".tar"))
    stored = data.store.read(41) if format == "ffcv" else data.store.payload(41)
    content = bytearray(store.read_bytes())
    content[content.index(stored.tobytes()) + 5000] ^= 1
    store.write_bytes(content)
    with pytest.raises(RsfastError, match="is damaged"):
        rsfast.batches(data.name, device="cpu")


def test_a_changed_class_name_is_noticed(root):
    class_folders(root, classes=("crop", "forest"))
    manifest = rsfast.convert(root).path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"forest"', '"forust"'))
    with pytest.raises(RsfastError, match="is damaged"):
        rsfast.open_dataset(root.name)


def test_a_worker_never_reads_a_dataset_that_was_converted_anew(root):
    class_folders(root)
    sent = pickle.dumps(rsfast.convert(root))
    class_folders(root)
    rsfast.convert(root)
    with pytest.raises(RsfastError, match="converted anew"):
        pickle.loads(sent)


def test_writing_keeps_to_the_rules_of_windows(root, monkeypatch):
    fcntl, fsync = pytest.importorskip("fcntl"), os.fsync

    def only_if_writable(descriptor):
        assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        fsync(descriptor)

    class_folders(root)
    monkeypatch.setattr(os, "fsync", only_if_writable)
    monkeypatch.setattr("rsfast.data.publishing.sys", SimpleNamespace(platform="win32"))
    assert len(rsfast.convert(root)) == 6
