"""What is a class, and what only looks like one."""

import zipfile

import pytest

from rsfast import RsfastError, convert
from rsfast.data.labels import class_names
from tests.data.making import save_picture


def table(root, header, rows):
    for number in range(len(rows)):
        save_picture(root / "upload" / "1" / f"{number}.png")
    (root / "labels.csv").write_text("\n".join([header, *rows]))
    return root / "labels.csv"


def labels_of(data):
    return [data.classes[label] for label in data.labels]


@pytest.mark.parametrize(
    "names",
    [
        ["dense residential", "sparse residential", "residential"],
        ["Beaches, dunes, sands", "Natural grassland", "Beaches"],
        ["1", "-1", "11", "1-1", "1.1"],
        ["low dense", "low open", "mid dense", "mid open", "high dense", "high open"],
    ],
)
def test_true_classes_stay(names):
    assert class_names(names) == tuple(sorted(names))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["Bare soil", "bare_soil"], "look like one"),
        (["AnnualCrop", "annual-crop"], "look like one"),
        (["1", "1.0"], "look like one"),
        (["forest", "forest."], "look like one"),
        (["forest", "forest\0"], "look like one"),
        (["A", "\N{FULLWIDTH LATIN CAPITAL LETTER A}"], "look like one"),
        (["a;b", "c"], "lists several"),
        (["a", "b", "a, b"], "lists several"),
        (["['a']", "['b']", "['a', 'b']"], "lists several"),
        (
            ["clear primary", "clear primary water", "haze primary", "haze primary water", "haze"],
            "lists several",
        ),
    ],
)
def test_second_spellings_and_lists_are_refused(names, cause):
    with pytest.raises(RsfastError, match=cause):
        class_names(names)


@pytest.mark.parametrize("missing", ["NA", "nan", "#N/A", "NULL"])
def test_a_missing_value_is_no_class(root, missing):
    with pytest.raises(RsfastError, match="line 3 has no label"):
        convert(table(root, "path,label", ["upload/1/0.png,a", f"upload/1/1.png,{missing}"]))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,choice,image", "7,{label},/data/upload/1/{name}"),
        ("image,choice", '/data/local-files/?d=upload/1/{name},"[""{label}""]"'),
        ("filename, a, b", "upload/1/{name}, {is_a}, {is_b}"),
    ],
)
def test_the_exports_of_labelling_tools(root, header, row):
    rows = [
        row.format(name=f"{n}.png", label=each, is_a=int(each == "a"), is_b=int(each == "b"))
        for n, each in enumerate("abba")
    ]
    assert labels_of(convert(table(root, header, rows))) == list("abba")


def test_split_folders_take_their_classes_from_their_tables(root):
    for part in "train", "test":
        for name in "xy":
            save_picture(root / part / f"{name}.png")
    with pytest.raises(RsfastError, match="are a split, not classes"):
        convert(root)
    for part in "train", "test":
        (root / part / "_classes.csv").write_text("filename,a,b\nx.png,0,1\ny.png,1,0\n")
    data = convert(root)
    assert (labels_of(data), data.parts.tolist()) == (list("baba"), [2, 2, 0, 0])


@pytest.mark.parametrize(
    "folders", [("batch1", "batch2"), ("images", "masks"), ("north/forest", "south/water")]
)
def test_folders_that_are_no_classes_are_refused(root, folders):
    for folder in folders:
        save_picture(root / folder / "1.png")
    with pytest.raises(RsfastError, match=r"not look like classes|Cannot tell the class"):
        convert(root)


def test_a_site_is_a_group_in_any_spelling(root):
    rows = [
        f"upload/1/{number}.png,a,{site}"
        for number, site in enumerate(["Oak Hill", "oak  hill", "Mill", "NA"])
    ]
    assert convert(table(root, "path,label,Site ID", rows)).groups.tolist() == [1, 1, 0, -1]


def test_an_archive_of_empty_files_is_refused_after_a_sample(tmp_path):
    with zipfile.ZipFile(tmp_path / "empty.zip", "w") as archive:
        for number in range(5000):
            archive.writestr(f"{'ab'[number % 2]}/{number}.jpg", b"")
    with pytest.raises(RsfastError, match="At least 1000 of 5000") as refusal:
        convert(tmp_path / "empty.zip")
    assert len(str(refusal.value).splitlines()) < 30
