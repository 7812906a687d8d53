import os
import resource
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from rsfast.api.data import convert
from rsfast.data.dataset import open_dataset
from rsfast.data.publishing import publishing
from rsfast.runtime.errors import RsfastError
from tests.data.making import assert_holds, class_folders

MOMENTS = 60  # more than a small conversion has


@pytest.mark.parametrize("stop", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_a_conversion_stopped_at_any_moment_loses_nothing_and_can_be_repeated(
    root, home, tmp_path, monkeypatch, stop
):
    class_folders(root, per_class=1)
    earlier = convert(root).content_hash
    homes = [shutil.copytree(home, tmp_path / f"home{moment}") for moment in range(MOMENTS)]
    class_folders(root, per_class=1)
    program = [sys.executable, Path(__file__).with_name("stopping.py"), root, stop, *homes]
    outcomes = subprocess.run(program, capture_output=True, text=True, check=True).stdout.split()
    later = open_dataset().content_hash
    assert outcomes[-1] == "finished"

    found = []
    for stopped in homes[: outcomes.index("finished")]:
        monkeypatch.setenv("RSFAST_HOME", str(shutil.copytree(stopped, f"{stopped}-opened")))
        found.append(open_dataset().content_hash)
        monkeypatch.setenv("RSFAST_HOME", str(stopped))
        assert convert(root).content_hash == later
        assert [path.name for path in (stopped / "datasets").iterdir()] == ["scenes"]
    assert list(dict.fromkeys(found)) == [earlier, later]


def test_every_file_is_on_disk_before_the_dataset_appears(root, home, monkeypatch):
    class_folders(root)
    target, before, after = home / "datasets" / "scenes", set(), set()
    monkeypatch.setattr(
        os, "fsync", lambda file: (after if target.exists() else before).add(os.fstat(file).st_ino)
    )
    convert(root, format="dali")
    assert before == {path.stat().st_ino for path in (target, *target.iterdir())}
    assert after == {target.parent.stat().st_ino}


@pytest.mark.parametrize(
    ("source", "format"), [("scenes", "ffcv"), ("scenes", "dali"), ("scenes.tar", "ffcv")]
)
def test_a_full_disk_is_named_and_loses_nothing(root, home, tmp_path, source, format):
    pixels = class_folders(root)
    with tarfile.open(tmp_path / "scenes.tar", "w") as archive:
        archive.add(root, "")
    convert(root)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(RsfastError, match="Make room"):
            convert(tmp_path / source, name="scenes", format=format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_holds(open_dataset(), pixels)
    assert [path.name for path in (home / "datasets").iterdir()] == ["scenes"]


def test_a_second_command_on_one_name_is_refused_and_disturbs_nothing(root, home):
    class_folders(root)
    target = home / "datasets" / "scenes"
    with publishing(target) as folder:
        (folder / "first").touch()
        program = [sys.executable, "-c", "import sys, rsfast; rsfast.convert(sys.argv[1])", root]
        assert "Another process is writing" in subprocess.run(program, capture_output=True, text=True).stderr
    assert [path.name for path in target.parent.rglob("*")] == ["scenes", "first"]
