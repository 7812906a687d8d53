import ast
import copy
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import rsfast
from rsfast import RsfastError
from rsfast.augment.augmenter import scaled
from rsfast.cli.main import app
from rsfast.data.generated import write_scenes
from rsfast.imagery.units import Scaling
from rsfast.inference.exporting import graph as graphs
from rsfast.inference.exporting import int8, quantising
from rsfast.inference.exporting.samples import made_up_pixels
from rsfast.inference.exporting.sessions import Session
from rsfast.inference.probes import random_images
from rsfast.kernels.raw_batch import RawBatch
from rsfast.models.classifier import Classifier
from rsfast.models.model_file import read_model, save_model
from rsfast.models.network import build_network
from rsfast.runtime.process import seeded
from tests.small import NET, OTHER_NET, QUICK

onnx = pytest.importorskip("onnx")

ROOT = Path(__file__).parents[2]
WATCHED_COMMAND = """
import os, sys

def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime" and "ORT_DISABLE_TELEMETRY" not in os.environ:
        sys.exit("ONNX Runtime was imported with its telemetry on")

os.environ.pop("ORT_DISABLE_TELEMETRY", None)
sys.addaudithook(watch)
import rsfast.api.export
from rsfast.cli.main import main

assert not {"onnx", "onnxruntime", "onnxscript"} & set(sys.modules)
main()
"""


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RSFAST_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        yield


@pytest.fixture(scope="module")
def data(home, scenes):
    return rsfast.convert(scenes)


@pytest.fixture(scope="module")
def model(data):
    return rsfast.train(data, model=NET, train_ratio=0.6, **QUICK | {"epochs": 15}).model


@pytest.fixture(scope="module")
def command(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "model.onnx"
    arguments = [sys.executable, "-c", WATCHED_COMMAND, "export", model, "--out", out, "--json"]
    finished = subprocess.run(arguments, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished


@pytest.fixture(scope="module")
def exported(command):
    return Path(json.loads(command.stdout)["path"])


@pytest.fixture
def graph(exported, monkeypatch):
    """What `export` takes for the converted model, which saves converting it in every test."""
    graph = onnx.load(exported)
    monkeypatch.setattr("rsfast.api.export.build_graph", lambda _: copy.deepcopy(graph))
    return graph


EARLIER = onnx.ModelProto(ir_version=8, producer_name="rsfast").SerializeToString()


@pytest.fixture
def earlier(tmp_path):
    """A file at `--out`, which the test must leave alone and as the only one in its folder."""
    path = tmp_path / "out" / "model.onnx"
    path.parent.mkdir()
    path.write_bytes(EARLIER)
    yield path
    assert [each.read_bytes() for each in path.parent.iterdir()] == [EARLIER]


def with_card(model, path, **changes):
    classifier = read_model(model)
    classifier.card = replace(classifier.card, **changes)
    save_model(classifier, path)
    return path


def test_the_command_quietly_writes_one_file_that_describes_itself(command, exported, data):
    assert command.stderr == "Converting to ONNX.\n"
    result = json.loads(command.stdout)
    assert result["check"]["real_images"] == 8
    assert list(exported.parent.iterdir()) == [exported]
    assert result["bytes"] == exported.stat().st_size
    graph = onnx.load(exported, load_external_data=False)
    onnx.checker.check_model(graph, full_check=True)
    facts = {each.key: json.loads(each.value) for each in graph.metadata_props}
    assert facts["classes"] == list(data.classes)
    assert (facts["bands"], facts["size"], facts["dtype"]) == (list(data.bands), [32, 32], "uint8")


def test_the_file_holds_nothing_of_this_machine(exported, data):
    content = exported.read_bytes()
    for trace in str(ROOT), sys.prefix, str(data.path.parent), '.py"', "site-packages", "stack_trace":
        assert trace.encode() not in content


def test_onnx_runtime_alone_gives_the_labels_of_predict(exported, model, scenes):
    predictions = rsfast.predict(model, scenes, device="cpu")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[1]
    program = "import sys; sys.modules.update(torch=None, rsfast=None)\n" + example.replace(
        '["tile.png"]', repr([each["path"] for each in predictions])
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=exported.parent, text=True)
    labels = ast.literal_eval(printed)
    assert labels == [each["label"] for each in predictions]
    assert len(set(labels)) == 3


@pytest.mark.parametrize(
    ("dtype", "low", "high", "members", "mix"),
    [
        # The second member of a two-speed model may lack the last classes.
        (
            "uint16",
            (100, 0, 5, 9, 40e3),
            (4e3, 9e3, 700, 3e3, 60e3),
            {"test_vit": 4, "hscnn": 3},
            "probabilities",
        ),
        ("float32", (-25, 0), (5, 0.4), {"tf_mobilenetv3_small_minimal_100": 4, OTHER_NET: 4}, "logits"),
    ],
)
def test_ensembles_export_for_any_pixels_without_their_dataset(
    model, tmp_path, dtype, low, high, members, mix
):
    bands, scaling = tuple("abcde"[: len(low)]), Scaling(low, high)
    card = replace(
        read_model(model).card, classes=tuple("wxyz"), size=(48, 32), dataset=str(tmp_path / "gone")
    )
    card = replace(card, bands=bands, dtype=dtype, scaling=scaling)
    with seeded((0,), torch.device("cpu")):
        networks = [
            build_network(name, card.shape, classes, pretrained=False, least_side=side)
            for (name, classes), side in zip(members.items(), (64, 0), strict=True)
        ]
    ensemble = Classifier(card, networks, (0.3, 0.7), mix)
    torch.optim.swa_utils.update_bn([random_images(card, 8)], ensemble)
    save_model(ensemble.eval(), tmp_path / "model.safetensors")

    result = rsfast.export(tmp_path, tmp_path / "model.onnx")
    assert result["check"]["real_images"] == 0
    assert card.dataset.encode() not in result["path"].read_bytes()
    pixels = made_up_pixels(card, 7)
    expected = ensemble(scaled(RawBatch.of(torch.from_numpy(pixels)), scaling)).detach().numpy()
    found = Session(onnx.load(result["path"]))(pixels)
    assert np.abs(found - expected).max() < 0.01 * expected.std(0).min()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32"])
def test_the_preprocessing_is_that_of_predict(model, dtype):
    scaling = Scaling((-20.0, 3.0, 50.0), (90.0, 250.0, 51.5))
    pixels = torch.from_numpy(
        made_up_pixels(replace(read_model(model).card, dtype=dtype, scaling=scaling), 2)
    )
    assert pixels.float().isnan().any() == (dtype == "float32")
    assert torch.equal(graphs.FromRawPixels(scaling)(pixels), scaled(RawBatch.of(pixels), scaling))


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_graph_with_other_logits_is_not_written(model, graph, earlier, factor):
    head = next(each for each in graph.graph.initializer if each.name == graph.graph.node[-1].input[1])
    head.raw_data = (onnx.numpy_helper.to_array(head) * np.float32(factor)).tobytes()
    with pytest.raises(RsfastError, match="disagrees with its source"):
        rsfast.export(model, earlier)


def test_a_graph_with_a_fixed_batch_is_not_written(model, graph, earlier):
    graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    with pytest.raises(RsfastError, match="ONNX Runtime cannot run"):
        rsfast.export(model, earlier)


def test_a_model_too_large_for_one_file_is_refused(model, earlier, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_BYTES", 1000)
    with pytest.raises(RsfastError, match="larger than the 2 GB"):
        rsfast.export(model, earlier)


def test_int8_is_chosen_on_seen_images_and_scored_on_the_others(model, data, graph, tmp_path, monkeypatch):
    used, choose = [], int8._choose
    monkeypatch.setattr(int8, "_choose", lambda graph, *images: used.extend(images) or choose(graph, *images))
    result = rsfast.export(model, tmp_path / "small.onnx", int8=True)
    seen = np.isin(data.hashes, read_model(model).card.seen)
    pixels = np.stack([image for image, _ in data])
    assert sorted(map(bytes, np.concatenate(used))) == sorted(map(bytes, pixels[seen]))

    written, comparison = onnx.load(result["path"]), result["comparison"]
    onnx.checker.check_model(written, full_check=True)
    assert {each.key: json.loads(each.value) for each in written.metadata_props}["precision"] == "int8"
    assert result["bytes"] < (0.5 + comparison["fp32_share"]) * comparison["fp32"]["bytes"]
    assert comparison["fp32"]["test"] == rsfast.evaluate(model, device="cpu")["test"]
    found, exact = (Session(each)(pixels[~seen]) for each in (written, graph))
    assert comparison["int8"]["test"]["oa"] == (found.argmax(1) == data.labels[~seen]).mean()
    assert 0 < np.median(np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact, axis=1)) < 0.1
    assert comparison["agreement"] == (found.argmax(1) == exact.argmax(1)).mean() > 0.9


def test_more_layers_stay_in_fp32_while_the_logits_are_noisy(graph, data, monkeypatch):
    pixels = np.stack([image for image, _ in data])
    chosen = {}
    for noise in 0, np.inf:
        monkeypatch.setattr(int8, "TOLERABLE_NOISE", noise)
        share, quantised = int8._choose(graph, pixels[::8], pixels[1::8])
        chosen[share] = sum(node.op_type == "QuantizeLinear" for node in quantised.graph.node)
    assert list(chosen) == [0.75, 0.1]
    assert 0 < chosen[0.75] < chosen[0.1]


def test_a_broken_int8_model_is_written_only_on_request(model, graph, earlier, tmp_path, monkeypatch):
    ranges = quantising._ranges
    monkeypatch.setattr(quantising, "_ranges", lambda *given: dict.fromkeys(ranges(*given), (0, 1e3)))
    monkeypatch.setattr(quantising, "FP32_SHARES", (0.1,))
    with pytest.raises(RsfastError, match=r"int8 lowers overall accuracy .* raise --max-loss"):
        rsfast.export(model, earlier, int8=True)

    out = tmp_path / "anyway.onnx"
    result = CliRunner().invoke(app, ["export", str(model), "--out", str(out), "--int8", "--max-loss", "0.9"])
    assert float(re.search(r"int8 loses ([\d.]+)", result.stdout)[1]) > 30
    assert out.exists()


@pytest.mark.parametrize(
    ("lost", "rate", "warning"), [(0.005, 2, ""), (0.03, 2, "may be chance"), (0.005, 0.9, "no faster")]
)
def test_a_doubtful_int8_model_comes_with_a_warning(capsys, lost, rate, warning):
    fp32 = {"images_per_second": 1, "test": {"oa": 0.9, "samples": 100}}
    quantised = {"images_per_second": rate, "test": {"oa": 0.9 - lost}}
    int8._judge({"fp32": fp32, "int8": quantised, "oa_lost": lost, "oa_lost_margin": 0.04}, max_loss=0.01)
    printed = capsys.readouterr().err
    assert warning in printed
    assert printed.count("Warning") == bool(warning)


def test_int8_needs_both_training_and_unseen_images(model, data, graph, earlier, tmp_path):
    moved = with_card(model, tmp_path / "moved.safetensors", dataset="gone")
    with pytest.raises(RsfastError, match=r"calibrates on the model's training images\. 'gone' is not"):
        rsfast.export(moved, earlier, int8=True)
    stranger = with_card(model, tmp_path / "stranger.safetensors", seen=np.zeros(1, np.uint64))
    with pytest.raises(RsfastError, match="lacks them"):
        rsfast.export(stranger, earlier, int8=True)
    saw_all = with_card(moved, tmp_path / "saw_all.safetensors", seen=data.hashes)
    with pytest.raises(RsfastError, match="cannot be measured"):
        rsfast.export(saw_all, earlier, int8=True, data=data.name)


def test_the_file_may_be_named_from_the_home_folder(model, graph, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert rsfast.export(model, "~/model.onnx")["path"] == tmp_path / "model.onnx"


def test_bad_arguments_are_refused(model, earlier, tmp_path):
    with pytest.raises(RsfastError, match=r"name of an \.onnx file"):
        rsfast.export(model, model)
    with pytest.raises(RsfastError, match="--max-loss is a fraction"):
        rsfast.export(model, earlier, int8=True, max_loss=2)
    other = rsfast.convert(write_scenes(tmp_path / "other", classes=2, per_class=2, size=16))
    with pytest.raises(RsfastError, match="takes 32x32 px"):
        rsfast.export(model, earlier, data=other)
