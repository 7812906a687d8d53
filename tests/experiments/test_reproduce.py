import csv
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rsfast
from rsfast import RsfastError
from rsfast.benchmarks import inference
from rsfast.data.catalogue import CATALOGUE
from rsfast.data.generated import write_scenes
from rsfast.experiments import variants
from rsfast.experiments.pipeline import pipeline_names, read_pipeline
from rsfast.models import bodies
from rsfast.models.names import TEACHERS
from rsfast.recipes.setup import Setup
from rsfast.runtime.device import choose_runtime
from tests.small import FROZEN_NET, NET, QUICK

OWN = """
title = "R&D <b>100%</b>"
seeds = 2
columns = [{ data = "nwpu45", train_ratio = 0.5 }]
defaults = { command = "distill", model = "test_efficientnet", teachers = "test_resnet" }
rows = [
    { name = "=A1|x_y", paper = [91.5] },
    { name = "warm", set = { temperature = 4 } },
]
"""


@pytest.fixture
def own(tmp_path, scenes):
    rsfast.convert("nwpu45", source=scenes, size=32)
    (tmp_path / "own.toml").write_text(OWN)
    return tmp_path / "own.toml"


@pytest.mark.parametrize("name", pipeline_names())
def test_every_pipeline_runs(name, data, monkeypatch):
    rows = read_pipeline(name).rows
    for model in {row.model for row in rows if row.model} - {*TEACHERS}:
        bodies.full_name(model)  # which fails for an unknown one
    for model in {*bodies.SHORT_NAMES, *(row.model for row in rows)}:
        monkeypatch.setitem(bodies.SHORT_NAMES, model, NET)
    monkeypatch.setattr(inference, "SIDE", 32)
    result = rsfast.reproduce(name, data, seeds=1, images=4, **QUICK | {"batch_size": 64})
    assert [each["row"] for each in result["rows"]] == [row.name for row in rows]
    assert all(each["mean"] > 0 if each["unit"] == "s" else 0 <= each["mean"] <= 1 for each in result["rows"])
    assert "does not compare with the paper" in Path(result["path"], "table.md").read_text()
    assert (
        rsfast.reproduce(name, data, seeds=1, images=4, plan=True, **QUICK | {"batch_size": 64})["plan"][
            "seconds"
        ]
        == 0
    )


def test_rows_share_teachers_and_the_plan_comes_first(own, home):
    plan = rsfast.reproduce(own, plan=True, **QUICK)["plan"]
    assert len(plan["trainings"]) == 6
    assert plan["seconds"] > 0
    assert not (home / "runs").exists()
    rsfast.reproduce(own, rows=["warm"], **QUICK)
    result = rsfast.reproduce(own, **QUICK)
    assert [each["finished"] for each in result["plan"]["trainings"]] == [True, False, True] * 2
    assert len(list(home.glob("runs/train-*"))) == 2
    cell = result["rows"][0]
    assert (cell["paper"], cell["seeds"]) == (0.915, 2)
    assert (cell["mean"], cell["deviation"]) == (
        statistics.fmean(cell["figures"]),
        statistics.stdev(cell["figures"]),
    )


def test_a_pipeline_without_columns_takes_the_users_data_and_names_its_score(own):
    teacher = rsfast.train(model=NET, train_ratio=0.2, **QUICK).model
    row = {"name": "x", "command": "distill", "model": NET, "teachers": str(teacher), "score": "test.f1"}
    own.write_text("title = 't'\nseeds = 1\n[[rows]]\n" + "".join(f"{k} = '{v}'\n" for k, v in row.items()))
    result = rsfast.reproduce(own, train_ratio=0.2, **QUICK)
    assert (result["rows"][0]["column"], len(result["plan"]["trainings"])) == ("nwpu45 20%", 1)
    assert result["notes"][0].startswith("Scores (f1)")


def test_names_stay_text_in_every_table(own):
    folder = Path(rsfast.reproduce(own, seeds=1, **QUICK)["path"])
    markdown, latex = ((folder / name).read_text() for name in ("table.md", "table.tex"))
    assert r"R\&D \<b\>" in markdown
    assert r"| =A1\|x\_y |" in markdown
    assert "| 91.50 |" in markdown
    assert r"=A1\textbar{}x\_y" in latex
    assert r"R\&D \textless{}b\textgreater{}100\%" in latex
    with (folder / "table.csv").open() as file:
        row = next(csv.DictReader(file))
    assert row["row"] == "'=A1|x_y"
    assert all("does not compare" in text for text in (markdown, latex, row["notes"]))


def test_only_the_papers_data_and_budget_compare(own, monkeypatch):
    def reasons(**options):
        return rsfast.reproduce(own, plan=True, device="cpu", **options)["notes"][-1]

    assert "partial" in reasons()
    monkeypatch.setitem(CATALOGUE, "nwpu45", replace(CATALOGUE["nwpu45"], images=90, size=32))
    assert rsfast.reproduce(own, "nwpu45", plan=True, device="cpu")["comparable"]
    assert "other epochs" in reasons(epochs=3)
    assert "training ratio" in reasons(train_ratio=0.3)
    assert "fewer seeds" in reasons(seeds=1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds = 2", "seeds = ", "Cannot use the pipeline"),
        ('name = "warm"', "nome = 1", "nome"),
        ("[91.5]", "[1, 2]", "one figure for each column"),
        ('"nwpu45"', '"aid30"', "needs aid30"),
        ("0.5 }", '0.5 }, { data = "nwpu45", train_ratio = 0.5, set = { hue = 0 } }', "need a `title`"),
    ],
)
def test_a_faulty_pipeline_says_what_is_wrong(own, old, new, message):
    own.write_text(OWN.replace(old, new))
    with pytest.raises(RsfastError, match=message):
        rsfast.reproduce(own, **QUICK)


def test_the_variants_of_a_pool(tmp_path):
    data = rsfast.convert(write_scenes(tmp_path / "four", classes=4, per_class=30, size=32))
    setup = Setup(data, choose_runtime("cpu"), labels_per_class=4)
    counts = sorted(np.bincount(data.labels[variants.skewed(setup).split.withheld]))
    assert (counts[0], counts[-1]) == (1, 20)
    foreign = variants.foreign(setup)
    assert (len(foreign.data.classes), (foreign.data.labels[foreign.split.withheld] < 0).mean()) == (2, 0.5)
    assert np.bincount(foreign.labels("test")).tolist() == [6, 6]
    student = rsfast.distill(student=NET, teachers=FROZEN_NET, labels_per_class=4, **QUICK)
    for more in variants.with_random_labels(setup), variants.with_suggested_labels(setup, student):
        assert (len(more.split.train), len(more.split.withheld)) == (16 + 50, 80 - 50)
        assert not np.isin(more.split.train, more.split.test).any()
