"""Cards that are small, old or unusable, and fast routes that turn out wrong."""

import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import rsfast
from rsfast.augment import routes
from rsfast.benchmarks.subjects import subject
from rsfast.data.loaders import open_loader
from rsfast.data.loaders.native import ResidentLoader, StreamingLoader
from rsfast.inference import precision
from rsfast.inference.engine import Engine
from rsfast.inference.probes import random_images
from rsfast.kernels.cpu import chain as numba_kernels
from rsfast.models.network import Network
from rsfast.runtime import discovery
from rsfast.runtime.device import choose_runtime, fused_kernel_obstacle
from rsfast.runtime.files import read_json
from rsfast.runtime.graphs import EAGER_CALLS, CudaGraph
from rsfast.runtime.memory import memory_errors_explained
from rsfast.training import planning
from rsfast.training import step as step_module
from rsfast.training.checkpoint import restore_checkpoint, save_checkpoint
from rsfast.training.planning import InParts
from tests.simulated.test_card import MIB, having
from tests.simulated.test_commands import QUICK, losses
from tests.small import NET, OTHER_NET, same_weights
from tests.training import test_step
from tests.training.test_step import STAGE, make_step

T4 = having(capability=(7, 5))


def notes(capsys, words):
    return [line for line in capsys.readouterr().err.splitlines() if words in line]


@pytest.mark.parametrize(
    ("card", "loader"), [({"memory": MIB}, StreamingLoader), ({}, ResidentLoader)], indirect=["card"]
)
def test_a_dataset_stays_on_the_card_only_if_it_leaves_room(card, data, loader):
    assert type(open_loader(data, "native", card.device)) is loader


@having(memory=80 * MIB)
def test_a_batch_that_does_not_fit_is_split(card, scenes, tmp_path, monkeypatch, capsys):
    data = rsfast.convert(scenes, size=128)
    options = QUICK | {"model": NET, "batch_size": 32, "train_ratio": 0.8}
    run = rsfast.train(data, **options)
    assert read_json(run.path / "environment.json")["batch_parts"] > 1
    assert len(notes(capsys, "does not fit")) == 1
    assert losses(run) == pytest.approx(losses(rsfast.train(data, device="cpu", **options)), rel=0.03)
    monkeypatch.setattr(planning.Demand, "parts", lambda *_, **__: 1)
    with pytest.raises(rsfast.RsfastError, match="ran out of memory"):
        rsfast.train(data, out=tmp_path / "whole", **options)


@having(memory=4 * MIB)
def test_a_card_too_small_for_two_images_is_refused_before_the_first_step(card, data):
    with pytest.raises(rsfast.RsfastError, match="This training needs"):
        rsfast.train(model=NET, **QUICK)


def test_parts_give_the_gradient_of_a_loss_over_the_whole_batch():
    network, gradients = subject(NET, 32, classes=3).networks[0].eval(), []
    images = torch.rand(7, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    for module in network, InParts(network, 3):
        loss = module(images, 1.0).softmax(0).square().sum()
        gradients.append(torch.autograd.grad(loss, list(network.parameters())))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@having(memory=32 * MIB)
def test_a_teacher_takes_a_large_batch_in_chunks(card):
    model = subject(OTHER_NET, 64, classes=3)
    images = random_images(model.card, 101)
    found = Engine(model, choose_runtime(), 101).route(images=0)(images.cuda())
    torch.testing.assert_close(found.cpu(), model(images), rtol=1e-3, atol=1e-3)
    assert card.peak_bytes < 2 * images.nbytes


@T4
def test_a_card_without_bf16_trains_in_fp16(card, data):
    options = QUICK | {"model": NET, "epochs": 2}
    run = rsfast.train(**options)
    assert read_json(run.path / "environment.json")["precision"] == "fp16"
    assert card.replays
    assert losses(run) == pytest.approx(losses(rsfast.train(device="cpu", **options)), rel=0.02)
    assert "8.0" in fused_kernel_obstacle(card.device)


@T4
def test_a_step_that_overflows_is_skipped_and_the_scale_is_resumed(card, data, tmp_path, monkeypatch):
    monkeypatch.setattr(step_module, "FIRST_LOSS_SCALE", 2.0**21)
    step, resumed = (make_step(data, choose_runtime()) for _ in range(2))
    assert test_step.losses(step).isfinite().all()
    assert all(each.isfinite().all() for each in step.network.parameters())
    save_checkpoint(tmp_path / "checkpoint", step, [])
    restore_checkpoint(tmp_path / "checkpoint", resumed)
    assert resumed.scaler.get_scale() == step.scaler.get_scale() < 2**21


@T4
def test_a_card_without_bf16_tries_fp16_for_a_teacher(card, data, monkeypatch):
    monkeypatch.setattr(precision, "TRIAL_IMAGES", 2)
    monkeypatch.setattr(precision, "LEAST_AGREEMENT", 0.5)
    assert (
        rsfast.distill(student=NET, teachers=[OTHER_NET], **QUICK).metrics["teacher"]["precision"] == "fp16"
    )


@having(kind="mps")
@pytest.mark.parametrize("resident_share", [0, 1])
def test_apples_gpu_takes_the_plain_route(card, data, scenes, monkeypatch, resident_share):
    monkeypatch.setattr("rsfast.data.loaders.native.RESIDENT_SHARE", resident_share)
    options = QUICK | {"student": NET, "teachers": [OTHER_NET]}
    run = rsfast.distill(device="mps", **options)
    environment = read_json(run.path / "environment.json")
    assert [environment[key] for key in ("device", "precision", "graphs")] == ["mps", "fp32", False]
    found, expected = (rsfast.predict(run.model, scenes, device=each) for each in ("mps", "cpu"))
    assert [each["confidence"] for each in found] == pytest.approx(
        [each["confidence"] for each in expected], abs=1e-4
    )
    assert rsfast.doctor("mps")["ok"]


def test_a_network_that_cannot_be_captured_trains_without_a_graph(card, data, tmp_path, monkeypatch, capsys):
    graphed, forward = rsfast.train(model=NET, out=tmp_path / "graphed", **QUICK), Network.forward
    assert not notes(capsys, "more slowly")

    def uploading(network, images, zoom=1.0):  # as EdgeNeXt's position code does
        return forward(network, images * torch.ones(1).to(images.device), zoom)

    monkeypatch.setattr(Network, "forward", uploading)
    assert same_weights(rsfast.train(model=NET, out=tmp_path / "plain", **QUICK).model, graphed.model)
    assert len(notes(capsys, "The training step runs without a CUDA graph")) == 1


@pytest.mark.parametrize("stale", ["result", "state"])
def test_a_graph_that_replays_something_else_is_dropped(card, capsys, stale):
    total = torch.zeros(1, device="cuda")

    def add(amount):
        missing = torch.cuda.is_current_stream_capturing()
        total.add_(amount * (not (missing and stale == "state")))
        return amount * (not (missing and stale == "result"))

    replayed, calls = CudaGraph(add, "Adding", lambda: [total]), EAGER_CALLS + 3
    assert [replayed(torch.ones(1, device="cuda")).item() for _ in range(calls)] == [1] * calls
    assert total.item() == calls
    assert len(notes(capsys, "Adding runs without a CUDA graph")) == 1


@pytest.mark.parametrize("kernel", ["augment", "scale"])
@pytest.mark.parametrize("spoil", [lambda images: images.flip(-1), Mock(side_effect=OSError("no compiler"))])
def test_wrong_kernels_give_way_to_the_reference(data, monkeypatch, capsys, kernel, spoil):
    def first_batch():
        return next(iter(rsfast.batches(data, "train" if kernel == "augment" else "test", 8, device="cpu")))

    expected, sound = first_batch(), getattr(numba_kernels, kernel)
    monkeypatch.setattr(numba_kernels, kernel, lambda *arguments: spoil(sound(*arguments)))
    monkeypatch.setattr(routes, "_failed", set())
    monkeypatch.setattr("rsfast.augment.augmenter._scale_checked", set())
    for _ in range(2):
        torch.testing.assert_close(first_batch(), expected, rtol=0, atol=1e-3)
    assert len(notes(capsys, "without the numba kernels")) == 1


def test_only_a_long_run_is_compiled(card, data, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda network, **_: network)
    runtime = replace(choose_runtime(), compile=True)
    assert not make_step(data, runtime).runtime.compile
    assert make_step(data, runtime, replace(STAGE, epochs=10**6)).runtime.compile


def test_a_network_that_cannot_be_compiled_trains_as_it_is(card, data, monkeypatch, capsys):
    class Refusing(nn.Module):
        def forward(self, *_):
            raise NotImplementedError("no lowering")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: Refusing())
    step = make_step(data, replace(choose_runtime(), compile=True), replace(STAGE, epochs=10**6))
    assert all(math.isfinite(loss.item()) for loss in step.epoch(0))
    assert not step.runtime.compile
    assert len(notes(capsys, "cannot be compiled")) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is present")
def test_a_card_that_pytorch_does_not_see_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla K80 (UUID: GPU-0)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert choose_runtime().kind == "cpu"
    assert len(notes(capsys, "cannot use the Tesla K80")) == 1
    with pytest.raises(rsfast.RsfastError, match="Tesla K80"):
        choose_runtime("cuda")


def test_a_card_that_pytorch_has_no_kernels_for_is_named(card, monkeypatch, capsys):
    monkeypatch.setattr(torch, "ones", Mock(side_effect=torch.AcceleratorError("no kernel image")))
    assert discovery.find_device(None).type == "cpu"
    assert len(notes(capsys, "no kernel image")) == 1


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate"),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
    ],
)
def test_every_form_of_running_out_of_memory_is_explained(error):
    with pytest.raises(rsfast.RsfastError, match="ran out of memory"), memory_errors_explained():
        raise error
