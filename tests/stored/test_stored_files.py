"""Files that earlier releases wrote, by tools/stored-files, must open whole."""

import json
import tarfile
from pathlib import Path

import pytest
import torch

import rsfast
from rsfast import RsfastError
from rsfast.models import model_file
from rsfast.models.model_file import FORMAT, read_model
from rsfast.recipes.recipe import SLT
from rsfast.recipes.setup import Setup
from rsfast.runtime.device import choose_runtime
from rsfast.runtime.files import read_json
from rsfast.runtime.tensor_files import TensorFormat
from rsfast.training import checkpoint
from rsfast.training.step import Step

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def files(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


def has_the_pattern(tensors):
    floats = [each.flatten() for each in tensors if each.is_floating_point() and each.ndim]
    return len(floats) > 50 and all(
        torch.equal(each, (torch.arange(len(each)) % 7 + 1) / 1024) for each in floats
    )


@pytest.mark.parametrize("store", ["ffcv", "dali"])
def test_datasets(files, store):
    data, expected = rsfast.open_dataset(files / f"{store}-dataset"), read_json(files / "expected.json")
    assert [int(data[index][0].sum()) for index in range(len(data))] == expected["sums"]
    assert (list(data.classes), list(data.paths)) == (expected["classes"], expected["paths"])
    assert (data.labels.tolist(), data.content_hash) == (expected["labels"], expected["content_hash"])


def test_the_model(files):
    model, expected = read_model(files / "model.safetensors"), read_json(files / "expected.json")
    assert has_the_pattern(model.state_dict().values())
    assert (list(model.card.classes), len(model.card.seen)) == (expected["classes"], expected["seen"])
    assert model.lineage.name == "2.0"
    assert model.card.fills_gaps == ("nodata" in FORMAT.read(files / "model.safetensors")[1]["card"])
    assert rsfast.evaluate(files / "model.safetensors", files / "ffcv-dataset")["test"]["samples"] == 12


def test_a_frozen_teacher(tmp_path):
    with tarfile.open(Path(__file__).with_name("formats-3.tar.xz")) as archive:
        archive.extract("./frozen.safetensors", tmp_path, filter="data")
    model = read_model(tmp_path / "frozen.safetensors")
    assert model.networks[0].probe.colours.tolist() == [0, 1, 2]
    assert has_the_pattern(model.state_dict().values())


def test_the_checkpoint(files):
    setup = Setup(rsfast.open_dataset(files / "ffcv-dataset"), choose_runtime("cpu"))
    network = read_model(files / "model.safetensors").networks[1]
    for parameter in network.parameters():
        torch.nn.init.zeros_(parameter)
    step = Step(network, setup.stage_sampler(SLT.stage), SLT.stage, setup.runtime)
    assert checkpoint.restore_checkpoint(files / "checkpoint.safetensors", step)[0]["loss"] == 0.5
    assert has_the_pattern(network.state_dict().values())
    assert has_the_pattern(each for state in step.optimizer.state.values() for each in state.values())


@pytest.mark.parametrize("known", [model_file.FORMAT, checkpoint.FORMAT], ids=lambda each: each.kind)
def test_a_newer_file_is_refused(known, tmp_path):
    TensorFormat(known.kind, known.version + 1, "").write(tmp_path / "newer", {}, {})
    with pytest.raises(RsfastError, match=f"format {known.version + 1}.*Upgrade rsfast"):
        known.read(tmp_path / "newer")


def test_the_newest_archive_has_todays_versions(tmp_path):
    with tarfile.open(ARCHIVES[-1]) as archive:
        for known in model_file.FORMAT, checkpoint.FORMAT:
            file = archive.extractfile(f"./{known.kind}.safetensors")
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            assert json.loads(header["__metadata__"]["rsfast"])["version"] == known.version
