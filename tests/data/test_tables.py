import os
import subprocess
import sys

import pytest

from rsfast.api.data import convert
from rsfast.data.dataset import open_dataset
from rsfast.data.splits import make_split
from rsfast.runtime.errors import RsfastError
from tests.data.making import assert_holds, class_folders


@pytest.fixture
def pixels(root):
    return class_folders(root, ("a", "é"), per_class=2)


def table(root, text, encoding="utf-8"):
    (root / "labels.csv").write_bytes(text.encode(encoding))
    return root / "labels.csv"


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/a0.png,a\na/a1.png,a\né/é0.png,é\né/é1.png,é",
        "\ufeffSurvey, 2024;;\r\n;;\r\nClass;File name;Note\r\n"
        "a;a\\a0.png;1,5\r\n;;\r\n\r\na ; .\\a\\a1.png\r\n"
        'é;"é\\é0.png";"two\r\nlines"\r\né;D:\\work\\scenes\\é\\é1.png;\r\n',
        "PATH\tLABEL\né/é1.png\té\né/é0.png\té\nPATH\tLABEL\na/a1.png\ta\na/a0.png\ta\na/a0.png\ta\n",
    ],
    ids=["plain", "spreadsheet", "two tables joined"],
)
def test_a_table_gives_the_same_dataset_however_it_was_saved(root, pixels, text):
    assert_holds(convert(table(root, text)), pixels)


def test_split_and_group_columns(root, pixels):
    text = (
        "path,label,split,group\na/a0.png,a,Train,x\na/a1.png,a,test,y\né/é0.png,é,train,\né/é1.png,é,TEST,y"
    )
    data = convert(table(root, text))
    split = make_split(data, None, 0, 0)
    assert (split.train.tolist(), split.test.tolist()) == ([0, 2], [1, 3])
    assert data.groups.tolist() == [0, 1, -1, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a/a0.png,a\né/é0.png,é", "no header"),
        ("path,label\n", "no rows"),
        ("path,label\na/a0.png,\n,a", "line 2 has no label\n  line 3 has no path"),
        ("path,label,split\na/a0.png,a,train\na/a1.png,a,later", "line 3 has the split 'later'"),
        ("path,label\na/a0.png,a\na/a0.png,b", "line 3 lists a/a0.png again"),
        ("path,label\na/a0.png,forest, dense", "line 2: the cells do not fit"),
        ('path,label\né/é0.png,é\na/a0.png,"a\na/a1.png,a', "quotes"),
        ("path,label\na/a0.png,a\né/é0.png,é\na/gone.png,a", "a/gone.png: cannot be read"),
    ],
)
def test_a_faulty_table_is_refused_with_its_lines(root, pixels, text, message):
    with pytest.raises(RsfastError, match=message):
        convert(table(root, text))


def test_another_encoding_is_refused_rather_than_guessed(root, pixels):
    with pytest.raises(RsfastError, match="UTF-8"):
        convert(table(root, "path,label\né/é0.png,é", "cp1252"))


def test_accented_names_under_an_ascii_locale(root, pixels, tmp_path):
    table(root, "path,label\na/a0.png,a\na/a1.png,a\né/é0.png,é\né/é1.png,é")
    (root / "train.txt").write_text("a0\né0", encoding="utf-8")
    (root / "test.txt").write_text("a1\né/é1.png", encoding="utf-8")
    program = """if True:
        import pathlib, sys, rsfast
        from rsfast.data.splits import make_split
        root = pathlib.Path(sys.argv[1])
        for source in (root / "labels.csv", root):
            print(make_split(rsfast.convert(source), None, 0, 0, root).test)
    """
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output([sys.executable, "-c", program, root], env=locale, text=True)
    assert printed.splitlines() == ["[1 3]"] * 2
    for name in ("labels", "scenes"):
        assert_holds(open_dataset(name), pixels)
        assert open_dataset(name).classes == ("a", "é")
