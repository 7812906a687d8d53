import os
import unicodedata

import pytest

from rsfast.api.data import convert
from rsfast.data.splits import make_split
from rsfast.runtime.errors import RsfastError
from tests.data.making import assert_holds, class_folders, save_picture


def test_class_folders_keep_their_pixels_and_labels(root):
    pixels = class_folders(root, shape=(6, 10, 3))
    data = convert(root)
    assert (data.name, data.shape, data.dtype) == ("scenes", (6, 10, 3), "uint8")
    assert data.bands == ("red", "green", "blue")
    assert_holds(data, pixels)


def test_the_parent_folder_will_do_and_its_loose_images_are_no_class(root, capsys):
    pixels = class_folders(root / "Set" / "Images")
    save_picture(root / "preview.png")
    assert_holds(convert(root), {f"Set/Images/{name}": image for name, image in pixels.items()})
    assert "preview.png" in capsys.readouterr().err


def test_clutter_is_neither_class_nor_sample(root):
    pixels = class_folders(root)
    for name in (
        "__MACOSX/a/._a0.png",
        "a/._a0.png",
        ".ipynb_checkpoints/x.png",
        "a/.ipynb_checkpoints/x.png",
    ):
        save_picture(root / name)
    (root / "a" / "Thumbs.db").write_bytes(b"thumbnails")
    assert_holds(convert(root), pixels)


def test_capitals_spaces_and_accents_in_names(root):
    composed, decomposed = (unicodedata.normalize(form, "forêt dense") for form in ("NFC", "NFD"))
    class_folders(root / "train", (composed, "Open Sea"), suffix=".PNG")
    class_folders(root / "test", (decomposed, "Open Sea"), suffix=".JPEG")
    data = convert(root)
    assert (data.classes, len(data)) == (("Open Sea", composed), 12)


def test_a_tree_keeps_its_split_and_matches_classes_by_name(root):
    parts = {"Train": ("A0", "A1", "A10", "A2"), "val": ("A10", "A2"), "test": ("A1", "A2")}
    pixels = {
        f"{part}/{name}": image
        for part, classes in parts.items()
        for name, image in class_folders(root / part, classes).items()
    }
    data = convert(root)
    assert_holds(data, pixels)
    split = make_split(data, None, 0, 0.1)
    for part, indices in zip(parts, (split.train, split.validation, split.test), strict=True):
        assert {data.paths[index] for index in indices} == {path for path in pixels if path.startswith(part)}


def test_a_class_may_be_called_train_or_have_subfolders(root):
    class_folders(root, ("train", "test", "ship"))
    save_picture(root / "ship" / "more" / "x.png")
    data = convert(root)
    assert (data.classes, len(data)) == (("ship", "test", "train"), 10)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["north/a", "north/b", "south/a", "south/b"], "Cannot tell the class"),
        (["a/train", "a/test", "b/train", "b/test"], "Cannot tell the class"),
        (["train/a", "train/b", "extra/a"], "extra beside"),
        (["train/Forest", "train/sea", "test/forest"], "look like one"),
        (["."], "not in class folders"),
        ([], "No images"),
    ],
)
def test_an_unclear_layout_is_refused(root, home, folders, message):
    root.mkdir()
    for folder in folders:
        save_picture(root / folder / "x.png")
    with pytest.raises(RsfastError, match=message):
        convert(root)
    assert not list(home.glob("datasets/*"))


def test_links_are_followed_but_not_in_circles(root, tmp_path):
    class_folders(root)
    class_folders(tmp_path / "elsewhere", ("c",))
    (root / "c").symlink_to(tmp_path / "elsewhere" / "c")
    (root / "a" / "up").symlink_to(root)
    assert len(convert(root)) == 9


def test_all_broken_images_are_named_at_once_and_can_be_skipped(root, home):
    pixels = class_folders(root)
    broken = [
        "a/cut.jpg",
        "a/cut.png",
        "a/cut.tif",
        "b/dangling.png",
        "b/empty.jpg",
        "b/pipe.png",
        "c/text.png",
    ]
    for name in broken[:3]:
        save_picture(root / name)
        (root / name).write_bytes((root / name).read_bytes()[:-60])
    (root / "b/dangling.png").symlink_to("nowhere")
    (root / "b/empty.jpg").touch()
    os.mkfifo(root / "b/pipe.png")
    (root / "c").mkdir()
    (root / "c/text.png").write_text("404")

    with pytest.raises(RsfastError, match="--skip-bad") as refusal:
        convert(root)
    assert all(name in str(refusal.value) for name in broken)
    assert not list(home.glob("datasets/*"))
    for format in ("ffcv", "dali"):
        data = convert(root, skip_bad=True, format=format)
        assert (data.skipped, data.classes) == (tuple(broken), ("a", "b"))
        assert_holds(data, pixels)


@pytest.mark.parametrize("folder", ["solar", "wrapper/solar", "train/solar"])
def test_one_class_converts_with_a_note(root, capsys, folder):
    for name in ("1.png", "2.png", "more/3.png"):
        save_picture(root / folder / name)
    data = convert(root)
    assert (data.classes, len(data)) == (("solar",), 3)
    assert "'solar' is the only class" in capsys.readouterr().err
