import shutil

import pytest

import rsfast
from rsfast.inference import engine as engines
from rsfast.training.teachers import FrozenTeacher
from tests.small import NET, OTHER_NET, QUICK, same_weights

OPTIONS = QUICK | {"epochs": 2, "student": NET}


def stored_epochs(**options):
    return rsfast.distill(**OPTIONS | options).metrics["teacher"]["stored_epochs"]


@pytest.fixture
def first(data):
    rsfast.teach(teachers=OTHER_NET, **QUICK | {"epochs": 3})
    return rsfast.distill(**OPTIONS)


@pytest.mark.parametrize("engine", ["pytorch", "openvino"])
def test_live_and_stored_logits_give_the_same_run(first, home, tmp_path, monkeypatch, engine):
    if engine == "openvino":
        monkeypatch.setitem(engines.PIXELS_WORTH_AN_ENGINE, "cpu", 100 * 32**2)
        rsfast.distill(out=tmp_path / "storing", **OPTIONS)
    later = OPTIONS | {"student": "hscnn", "epochs": 3, "set": {"temperature": 4, "inter_weight": 1}}
    stored = rsfast.distill(out=tmp_path / "stored", **later)
    shutil.rmtree(home / "teacher-logits")
    live = rsfast.distill(out=tmp_path / "live", **later)
    assert [run.metrics["teacher"]["stored_epochs"] for run in (stored, live)] == [2, 0]
    assert live.metrics["teacher"]["engine"] == engine
    assert same_weights(stored.model, live.model)


def test_a_further_student_never_runs_the_teacher(first, monkeypatch):
    monkeypatch.delattr(FrozenTeacher, "_route")
    assert stored_epochs(student="hscnn", set={"loss": "kl", "early": 0.5}) == 2


def test_whatever_changes_a_batch_or_the_teacher_misses_the_store(first):
    changes = [
        {"seed": 1},
        {"batch_size": 15},
        *({"set": each} for each in ({"hue": 0.1}, {"crop": 0.9}, {"balance": "sampling"})),
    ]
    assert [stored_epochs(**change) for change in changes] == [0] * len(changes)
    rsfast.teach(teachers=OTHER_NET, seed=1, **QUICK | {"epochs": 3})
    assert stored_epochs() == 0


def test_a_damaged_entry_is_made_again(first, home, tmp_path):
    entry = next(home.glob("teacher-logits/*/*.safetensors"))
    sound = entry.read_bytes()
    entry.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    again = rsfast.distill(out=tmp_path / "again", **OPTIONS)
    assert again.metrics["teacher"]["stored_epochs"] == 1
    assert same_weights(again.model, first.model)


def test_a_store_that_cannot_be_written_costs_no_training(first, home, tmp_path, capsys):
    shutil.rmtree(home / "teacher-logits")
    (home / "teacher-logits").write_text("in the way")
    assert same_weights(rsfast.distill(out=tmp_path / "again", **OPTIONS).model, first.model)
    assert capsys.readouterr().err.count("not being stored") == 1
