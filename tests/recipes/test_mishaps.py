"""Each gives a clear message, and the same command then ends as an unbroken run does."""

import errno
import math
import os

import pytest
import torch

import rsfast
from rsfast import RsfastError
from rsfast.recipes.scoring import BestEpoch
from rsfast.runtime.files import atomic
from rsfast.training import loop
from rsfast.training.step import Step
from tests.small import NET, QUICK, same_weights

OPTIONS = QUICK | {"model": NET, "epochs": 4, "set": {"average": 1}}


@pytest.fixture
def stop_in_the_last_epoch(data, tmp_path, monkeypatch):
    """Returns the checkpoints, after the third epoch and after the second."""

    def stop(mishap, message):
        epoch = Step.epoch
        with monkeypatch.context() as patch:
            patch.setattr(loop, "SHARE_OF_TIME_FOR_CHECKPOINTS", math.inf)
            patch.setattr(
                Step, "epoch", lambda step, number: (number == 3 and mishap(patch)) or epoch(step, number)
            )
            with pytest.raises(RsfastError, match=message):
                rsfast.train(out=tmp_path / "run", **OPTIONS)
        return [tmp_path / "run" / "checkpoints" / f"step-1{age}.safetensors" for age in ("", "-previous")]

    return stop


@pytest.fixture
def finish(tmp_path, capsys):
    def finish(after_epoch):
        resumed = rsfast.train(out=tmp_path / "run", **OPTIONS)
        notes = capsys.readouterr().err
        assert f"resuming after epoch {after_epoch} of 4" in notes
        assert same_weights(resumed.model, rsfast.train(**OPTIONS).model)
        return notes

    return finish


def out_of_memory(_):
    raise torch.OutOfMemoryError


def full_disk(patch):
    def fsync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        (out_of_memory, "GPU ran out of memory"),
        (full_disk, "no room on the disk"),
        (lambda _: [torch.tensor(math.nan)], "the loss became nan in epoch 4"),
    ],
)
def test_finished_epochs_outlive_it(stop_in_the_last_epoch, finish, mishap, message):
    stop_in_the_last_epoch(mishap, message)
    finish(after_epoch=3)


@pytest.mark.parametrize(
    "damage", [lambda sound: sound[:999], lambda sound: sound[:-9] + bytes(8) + sound[-1:]]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(stop_in_the_last_epoch, finish, damage):
    newest, _ = stop_in_the_last_epoch(out_of_memory, "memory")
    newest.write_bytes(damage(newest.read_bytes()))
    assert "is damaged" in finish(after_epoch=2)


def test_with_no_sound_checkpoint_the_message_says_what_to_do(stop_in_the_last_epoch, tmp_path):
    for each in stop_in_the_last_epoch(out_of_memory, "memory"):
        each.write_bytes(b"")
    with pytest.raises(RsfastError, match=r"is damaged.*Delete it"):
        rsfast.train(out=tmp_path / "run", **OPTIONS)


def test_what_a_killed_writer_left_is_cleared(stop_in_the_last_epoch, finish, tmp_path):
    stop_in_the_last_epoch(out_of_memory, "memory")
    never_left = atomic(tmp_path / "run" / "curves.csv")
    scratch = never_left.__enter__()
    finish(after_epoch=3)
    assert not scratch.parent.exists()


@pytest.mark.parametrize("name", ["model.safetensors", "metrics.json", "settings.json"])
def test_damage_to_a_finished_run_is_named_and_hides_no_other_run(data, name):
    harmed, sound = (rsfast.train(model=NET, seed=seed, **QUICK) for seed in (0, 1))
    (harmed.path / name).write_bytes((harmed.path / name).read_bytes()[:99])
    with pytest.raises(RsfastError, match=f"{name} is damaged.*delete"):
        rsfast.train(model=NET, **QUICK)
    assert str(sound.path) in rsfast.info()["runs"]


def test_a_lost_best_epoch_is_found_again(data, tmp_path, monkeypatch):
    options = QUICK | {"model": NET, "recipe": "fst", "protocol": "paper", "set": {"closing_epochs": 4}}
    with monkeypatch.context() as patch:
        patch.setattr(BestEpoch, "restore", out_of_memory)
        with pytest.raises(RsfastError, match="memory"):
            rsfast.train(out=tmp_path / "run", **options)
    (tmp_path / "run" / "checkpoints" / "best.safetensors").unlink()
    assert same_weights(rsfast.train(out=tmp_path / "run", **options).model, rsfast.train(**options).model)
