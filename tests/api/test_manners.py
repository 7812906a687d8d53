"""rsfast replaces only what it wrote, and leaves its host program as it found it."""

import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rsfast
from rsfast import RsfastError
from tests.small import OTHER_NET, QUICK, same_weights

PIPELINE = f"""
title = "Own"
seeds = 1
columns = [{{ data = "scenes" }}]
rows = [{{ name = "alone", command = "train", model = "{OTHER_NET}" }}]
"""


@pytest.fixture
def commands(data, scenes, tmp_path):
    """By a file that each writes, with the `--out` that leads to it."""
    run, sample = rsfast.train(model=OTHER_NET, **QUICK), next(scenes.glob("*/*"))
    (tmp_path / "own.toml").write_text(PIPELINE)
    return {
        "predicted.csv": lambda path: rsfast.predict(run, sample, out=path),
        "model.onnx": lambda path: rsfast.export(run, path),
        "page.html": lambda path: rsfast.report(run, out=path),
        "sheet.png": lambda path: rsfast.info(data, sheet=path),
        "sheet.jpg": lambda path: rsfast.info(data, sheet=path),
        "table.tex": lambda path: rsfast.reproduce(tmp_path / "own.toml", out=path.parent, **QUICK),
    }


@pytest.mark.parametrize(
    "name", ["predicted.csv", "model.onnx", "page.html", "sheet.png", "sheet.jpg", "table.tex"]
)
def test_an_output_replaces_its_own_kind_and_nothing_else(commands, tmp_path, name):
    (tmp_path / "theirs").mkdir()
    (theirs := tmp_path / "theirs" / name).write_text(text := "path,label,confidence,checked_by\n")
    with pytest.raises(RsfastError, match="not as rsfast wrote it"):
        commands[name](theirs)
    assert theirs.read_text() == text
    with pytest.raises(RsfastError, match="Cannot write in"):
        commands[name](theirs / name)
    for _ in range(2):
        commands[name](tmp_path / "ours" / name)
    assert (tmp_path / "ours" / name).stat().st_size > len(text)


def test_trainings_in_two_threads_each_follow_their_own_seed(data, tmp_path):
    def model(seed, place):
        return rsfast.train(model="hscnn", seed=seed, out=tmp_path / f"{place}{seed}", **QUICK).model

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(model, (0, 1), ["together"] * 2))
    assert all(same_weights(each, model(seed, "alone")) for seed, each in enumerate(together))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="is about glibc's allocator")
def test_the_callers_freed_memory_still_goes_back_to_the_system(data):
    def resident_pages():
        return int(Path("/proc/self/statm").read_text().split()[1])

    rsfast.train(model=OTHER_NET, **QUICK)
    before = resident_pages()
    arrays = [np.ones(100 << 17) for _ in range(6)]
    taken = resident_pages() - before
    del arrays
    assert resident_pages() - before < taken / 4
