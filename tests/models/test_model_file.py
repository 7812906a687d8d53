from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from rsfast import RsfastError
from rsfast.benchmarks.subjects import subject
from rsfast.inference.probes import random_images
from rsfast.models import model_file
from rsfast.models.model_file import read_model, save_model
from tests.small import NET


@pytest.fixture
def model():
    model = subject(NET, 32, classes=3)
    model.card = replace(model.card, classes=("é", "=1", "a b"), seen=np.array([1, 2**64 - 1], np.uint64))
    return model


@pytest.fixture
def path(model, tmp_path):
    save_model(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_model_comes_back_whole(model, path):
    again, images = read_model(path.parent), random_images(model.card, 2)
    assert torch.equal(again(images), model(images))
    np.testing.assert_equal(vars(again.card), vars(model.card))


def test_other_files_are_refused(path, tmp_path):
    save_file({"weight": torch.ones(1)}, tmp_path / "foreign.safetensors")
    torch.save({}, tmp_path / "pickled.pt")
    path.write_bytes(path.read_bytes()[:-100])
    for name in "foreign.safetensors", "pickled.pt", path.name, "missing":
        with pytest.raises(RsfastError, match=name):
            read_model(tmp_path / name)


def test_a_newer_format_is_refused(model, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT", replace(model_file.FORMAT, version=99))
        save_model(model, path)
    with pytest.raises(RsfastError, match=r"format 99.*Upgrade rsfast"):
        read_model(path)


@pytest.mark.parametrize(("sound", "changed"), [(b"green", b"greem"), (b"version", b"versiom")])
def test_damage_to_the_description_is_noticed(tmp_path, sound, changed):
    path = tmp_path / "model.safetensors"
    save_model(subject(NET, 32, classes=3), path)
    path.write_bytes(path.read_bytes().replace(sound, changed, 1))
    with pytest.raises(RsfastError, match="no rsfast model file"):
        read_model(path)
