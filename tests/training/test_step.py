import copy
import math
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from rsfast.augment.chain import CHAINS
from rsfast.benchmarks.subjects import subject
from rsfast.kernels.cpu import swap
from rsfast.recipes.recipe import FAST
from rsfast.recipes.setup import Setup
from rsfast.recipes.start import start_model
from rsfast.runtime.device import Runtime, choose_runtime
from rsfast.training import step as step_module
from rsfast.training.planning import Plan
from rsfast.training.step import Step
from rsfast.training.teachers import FrozenTeacher
from tests.small import NET, OTHER_NET

STAGE = replace(
    FAST.stage, epochs=3, batch_size=16, chain=CHAINS["uniform"], balance="weights", dense_penalty=1e-4
)


def make_step(data, runtime, stage=STAGE, seed=0):
    setup = Setup(data, runtime, seed=seed, pretrained=False)
    network = start_model(setup, FAST, NET).networks[0]
    sampler = setup.stage_sampler(stage)
    teacher = FrozenTeacher(subject(OTHER_NET, 32, classes=3), FAST.distillation, sampler, 1, runtime)
    return Step(network, sampler, stage, runtime, teacher)


def losses(step):
    return torch.tensor([loss.item() for epoch in range(step.stage.epochs) for loss in step.epoch(epoch)])


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(swap, "obstacle", lambda: "a GPU trains stock layers")
    monkeypatch.setattr(step_module, "plan_stage", lambda *given, taught: Plan(compile=given[-1].compile))


def test_the_step_compiles_whole_and_once_for_all_seeds(data, monkeypatch, as_on_a_gpu):
    """Dynamo and AOTAutograd as on a GPU; only Inductor's code generation is left out."""
    compile, backend = torch.compile, CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(compile, backend=backend, fullgraph=True))
    runtime = Runtime(torch.device("cpu"))
    compiled = losses(make_step(data, replace(runtime, compile=True)))
    torch.testing.assert_close(compiled, losses(make_step(data, runtime)), rtol=0.01, atol=0)
    assert backend.frame_count == 1
    losses(make_step(data, replace(runtime, compile=True), seed=1))
    assert backend.frame_count == 1


def test_averaging_gives_the_mean_of_the_last_epochs_weights(data):
    runtime, stage = (
        Runtime(torch.device("cpu")),
        replace(STAGE, epochs=5, decay="constant", settling_steps=0),
    )
    plain, history = make_step(data, runtime, stage), []
    for epoch in range(stage.epochs):
        list(plain.epoch(epoch))
        history.append(copy.deepcopy(plain.network.state_dict()))
    averaging = make_step(data, runtime, replace(stage, average=0.6))
    losses(averaging)
    for name, found in averaging.network.state_dict().items():
        if found.is_floating_point():
            torch.testing.assert_close(found, torch.stack([each[name] for each in history[2:]]).mean(0))


def test_early_epochs_see_smaller_images_and_the_last_never_does(data):
    step, sides = make_step(data, Runtime(torch.device("cpu")), replace(STAGE, early=1, early_zoom=0.75)), []
    step._module.body.register_forward_pre_hook(lambda _, inputs: sides.append(inputs[0].shape[-1]))
    losses(step)
    assert sides[:: step.sampler.steps] == [24, 24, 32, 32]


def test_settling_makes_batch_norm_the_mean_of_fresh_batches(data, as_on_a_gpu):
    step = make_step(data, Runtime(torch.device("cpu")), replace(STAGE, settling_steps=3))
    losses(step)
    expected, batches = (
        copy.deepcopy(step.network),
        map(step.sampler.augmented, step.sampler.batches(STAGE.epochs)),
    )
    torch.optim.swa_utils.update_bn(islice(batches, 3), expected)
    found, expected = (each.body.bn2 for each in (step.network, expected))
    torch.testing.assert_close(
        (found.running_mean, found.running_var), (expected.running_mean, expected.running_var)
    )
    assert found.momentum == 0.1


def test_gradients_stay_bounded_from_a_zero_classifier(data):
    step = make_step(data, Runtime(torch.device("cpu")), replace(STAGE, clip_norm=0, epochs=20))
    for epoch in range(3):
        for _ in step.epoch(epoch):
            assert torch.nn.utils.get_total_norm([each.grad for each in step.network.parameters()]) < 500


def test_the_rate_warms_up_and_falls_by_a_cosine():
    stage = replace(STAGE, learning_rate=1, warm_up=0.2)
    rates = [stage.rate_at(step, 10) for step in range(10)]
    assert rates[:3] == [0.5, 1, 1]
    assert rates[6] == pytest.approx(0.5)
    assert rates[9] == pytest.approx((1 + math.cos(math.pi * 7 / 8)) / 2)
    assert replace(stage, decay="constant").rate_at(9, 10) == 1


def test_class_weights_even_out_the_classes(data):
    step = make_step(data, Runtime(torch.device("cpu")))
    step.sampler = copy.copy(step.sampler)
    step.sampler.class_counts = [30, 10, 0]
    assert step._inverse_frequencies().tolist() == pytest.approx([2 / 3, 2, 1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "compiled", "tolerance"),
    [("fp32", False, 0.005), ("fp16", False, 0.02), ("bf16", True, 0.05)],
)
def test_the_graphed_step_matches_the_eager_one(data, precision, compiled, tolerance, as_on_a_gpu, capsys):
    eager = Runtime(choose_runtime("cuda").device, precision)
    graphed = make_step(data, replace(eager, compile=compiled, graphs=True))
    torch.testing.assert_close(losses(graphed), losses(make_step(data, eager)), rtol=tolerance, atol=0)
    assert "more slowly" not in capsys.readouterr().err


@pytest.mark.gpu
def test_steps_on_a_gpu_never_wait_for_it(data):
    step = make_step(data, choose_runtime("cuda"))
    losses(step)
    epoch = step.epoch(0)
    next(epoch)  # which uploads the epoch's tables
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(epoch)) == step.sampler.steps - 1
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("size", "precision"), [((32, 32), "bf16"), ((16, 16), "fp32"), ((32, 11), "fp32")])
def test_a_strided_convolution_over_one_cell_keeps_a_cpu_from_bf16(monkeypatch, size, precision):
    for module in "rsfast.training.step", "rsfast.runtime.device":
        monkeypatch.setattr(f"{module}.has_bf16", lambda _: True)
    network = subject("r18", 32).networks[0]
    assert step_module.precision_for(network, choose_runtime("cpu"), size) == precision
