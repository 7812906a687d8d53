"""The self-check. Timers are made up, so that each test knows which route must win."""

import copy
import json
import math
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from timm.models._efficientnet_blocks import InvertedResidual
from torch import nn

pytest.importorskip("triton")

from rsfast.benchmarks.subjects import subject
from rsfast.inference.folding import fold_batch_norms
from rsfast.inference.probes import random_images
from rsfast.kernels.gpu import autotune_cache as memory
from rsfast.kernels.gpu.blocks import FusedBlock, Stages
from rsfast.kernels.gpu.engines import fastest_on_gpu
from rsfast.kernels.gpu.fusing import fuse_blocks
from rsfast.runtime import budget
from rsfast.runtime.agreement import relative_error
from rsfast.runtime.budget import Budget
from rsfast.runtime.files import cache_folder
from rsfast.runtime.graphs import EAGER_CALLS, CudaGraph
from tests.kernels.gpu.making import EFFICIENT, folded, one_block, small_network

SHORT_JOB = 40  # calls of two seconds, which pay for tuning but not for compiling


def fused_in(model):
    return [each for each in model.modules() if isinstance(each, FusedBlock)]


def fused_is_faster(model, _):
    return 1.0 if fused_in(model) else 2.0


def no_timing(*_):
    pytest.fail("timed again")


@pytest.fixture
def two_plans(monkeypatch):
    """The first and the last, which keeps the expanded tensor out of memory. The interpreter is slow."""
    plans = Stages.plans
    monkeypatch.setattr(Stages, "plans", lambda stages: [plans(stages)[0], plans(stages)[-1]])


@pytest.fixture
def fake_kernels(monkeypatch):
    """Fused blocks run the references, and then `spoil(plan, result)`."""

    def install(spoil=lambda _, result: result):
        def forward(block, features):
            source = features.permute(0, 2, 3, 1)
            wide, _ = block.stages.depthwise.reference(source, block.stages.expand)
            return spoil(block.plan, block.stages.project.reference(wide, None, source).permute(0, 3, 1, 2))

        monkeypatch.setattr(FusedBlock, "forward", forward)

    return install


@pytest.mark.usefixtures("two_plans")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2)])
def test_a_fused_network_gives_the_stock_logits(device, dtype, tolerance):
    model, images = small_network(device, dtype)
    expected = model(images).float()
    choices = fuse_blocks(model, images, fused_is_faster)
    assert [choice["block"] for choice in choices] == ["1", "2", "3"]
    assert len(fused_in(model)) == 3
    assert not any(trial["failure"] for choice in choices for trial in choice["trials"].values())
    assert relative_error(model(images), expected) < tolerance
    assert json.loads(json.dumps(choices, allow_nan=False)) == choices


@pytest.mark.parametrize("plan", [0, -1])
def test_fused_blocks_compile_without_a_graph_break(device, plan):
    block = InvertedResidual(8, 8, exp_ratio=2, **EFFICIENT)
    model, images = folded(block, shape=(2, 8, 2, 2), device=device)
    stages = Stages(model[0])
    fused = FusedBlock(stages, stages.plans()[plan])
    found = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=False)(images)
    assert found.is_contiguous(memory_format=torch.channels_last)
    assert relative_error(found, model(images)) < 1e-5


def test_the_search_finds_the_best_tile_of_each_launch_in_few_trials():
    stages = Stages(folded(InvertedResidual(24, 80, exp_ratio=6), shape=(2, 24, 2, 2))[0][0])
    plans, tried = stages.plans(), set()
    for goal in plans[len(plans) // 2], plans[-1]:

        def seconds(plan, goal=goal):
            tried.add(plan)
            return sum(tile != vars(goal)[launch] for launch, tile in vars(plan).items())

        tried.clear()
        stages.search(seconds)
        assert goal in tried
        assert len(tried) < len(plans) / 4


def test_a_wrong_and_a_slow_candidate_both_lose(fake_kernels):
    model, images = one_block("cpu")
    slow, wrong, good, *_ = Stages(model[0]).plans()
    fake_kernels(lambda plan, result: result * (1.01 if plan == wrong else 1))
    times = {wrong: 0.1, slow: 9.0, good: 0.5, None: 2.0}
    [choice] = fuse_blocks(model, images, lambda block, _: times.get(getattr(block, "plan", None), 1.0))
    assert model[0].plan == good
    assert choice["route"] == str(good)
    assert choice["trials"][str(slow)]["seconds"] == 9.0
    assert choice["trials"][str(wrong)]["error"] == pytest.approx(0.01, rel=0.01)
    assert choice["trials"][str(wrong)]["seconds"] is None
    # Five passes over 64 values, nine taps and eight weights for each channel, in fp32.
    assert choice["bytes_moved"] == 4 * (5 * 64 + 9 * 8 + 8 * 8) == choice["bytes_per_second"] * 0.5


def one_value_off(_, result):
    result[0, 0, 0, 0] += 0.01 * result.abs().max()
    return result


def refusing(*_):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("spoil", "seconds", "reason"),
    [
        (lambda _, result: result, 0.99, "no other route is faster"),
        (one_value_off, 0.1, "the result differs from the stock one"),
        (lambda _, result: result * math.nan, 0.1, "the result is not finite"),
        (lambda _, result: result[:1], 0.1, "ValueError: the result has shape"),
        (refusing, 0.1, "RuntimeError: out of shared memory"),
    ],
)
def test_the_stock_block_stays_and_the_reason_is_recorded(fake_kernels, spoil, seconds, reason):
    model, images = folded(InvertedResidual(8, 8), shape=(4, 8, 16, 16))
    fake_kernels(spoil)
    [choice] = fuse_blocks(model, images, lambda block, _: seconds if fused_in(block) else 1.0)
    assert not fused_in(model)
    assert choice["route"] == "pytorch"
    assert choice["reason"].startswith(reason)
    json.dumps(choice, allow_nan=False)


@pytest.mark.parametrize(
    "options",
    [{"act_layer": nn.GELU}, {"dw_kernel_size": 7}, {"dilation": 2}, {"group_size": 2}, {"s2d": 1}],
    ids=str,
)
def test_blocks_that_no_kernel_computes_are_left_alone(options):
    model, images = folded(InvertedResidual(8, 16, **options), shape=(2, 8, 4, 4))
    [choice] = fuse_blocks(model, images, no_timing)
    assert choice["reason"].startswith("no kernel for")
    assert not fused_in(model)


def test_a_later_run_takes_the_same_route_untimed_but_checks_it_again(fake_kernels):
    fake_kernels()
    [first] = fuse_blocks(*one_block("cpu"), fused_is_faster)
    [again] = fuse_blocks(*one_block("cpu"), no_timing)
    assert again["route"] == first["route"] != "pytorch"
    assert (first["remembered"], again["remembered"]) == (False, True)
    fake_kernels(one_value_off)
    model, images = one_block("cpu")
    assert fuse_blocks(model, images, no_timing)[0]["reason"] == "the result differs from the stock one"
    assert not fused_in(model)


@pytest.mark.parametrize("change", ["batch", "dtype", "source", "damage", "failure"])
def test_timings_that_do_not_apply_are_taken_again(fake_kernels, monkeypatch, change):
    fake_kernels(refusing) if change == "failure" else fake_kernels()
    fuse_blocks(*one_block("cpu"), fused_is_faster)
    fake_kernels()
    model, images = one_block("cpu")
    if change == "dtype":
        model.half()
    elif change == "source":
        monkeypatch.setattr(memory, "_source_hash", lambda: "edited")
    elif change == "damage":
        next(cache_folder().rglob("*.json")).write_text("{")
    [choice] = fuse_blocks(model, images[:1] if change == "batch" else images, fused_is_faster)
    assert not choice["remembered"]
    assert fused_in(model)


@pytest.mark.parametrize(
    ("compiler_seconds", "times", "engine"),
    [
        (1, {"inductor": 3, "triton": 2, "triton+inductor": 1}, "triton+inductor"),
        (1, {"inductor": 1, "triton": 3, "triton+inductor": 2}, "inductor"),
        (100, {"triton": 3}, "triton"),
        (100, {"triton": 5}, "pytorch"),
    ],
)
def test_the_whole_model_takes_the_fastest_engine(fake_kernels, monkeypatch, compiler_seconds, times, engine):
    monkeypatch.setattr(budget, "COMPILER_SECONDS", compiler_seconds)
    fake_kernels()
    monkeypatch.setattr(torch, "compile", lambda model, **_: nn.Sequential(model, nn.Identity()))

    def timer(model, given):
        if not isinstance(model, nn.Sequential):
            return fused_is_faster(model, given)
        parts = ["triton"] * bool(fused_in(model)) + ["inductor"] * isinstance(model[-1], nn.Identity)
        return times["+".join(parts)] if parts else 4

    model, images = one_block("cpu")
    for remembered in False, True:
        forward, name, record = fastest_on_gpu(model, images, math.inf, timer)
        assert record["remembered"] == remembered
        assert name == record["route"] == engine
        assert set(record["trials"]) == {"pytorch", *times}
        assert relative_error(forward(images.double()), model(images)) < 1e-5
    assert not fused_in(model)


def test_a_search_stops_when_its_time_is_up_and_a_later_one_goes_on(fake_kernels, monkeypatch):
    timed = []
    monkeypatch.setattr(budget, "time", Mock(monotonic=lambda: len(timed)))

    def timer(block, _):
        timed.append(getattr(block, "plan", None))
        return 1 / len(timed)

    fake_kernels()
    [none] = fuse_blocks(*one_block("cpu"), timer, Budget(0))
    assert (none["route"], none["reason"]) == ("pytorch", "no other route was tried")
    timed.clear()
    [short] = fuse_blocks(*one_block("cpu"), timer, Budget(3))
    assert len(short["trials"]) == len(timed) == 3
    [whole] = fuse_blocks(*one_block("cpu"), timer)
    assert len(whole["trials"]) == len(timed) == len(set(timed)) > 3


def test_a_remembered_route_that_no_longer_agrees_gives_way_to_the_next_fastest(fake_kernels):
    first, second, *_ = Stages(one_block("cpu")[0][0]).plans()
    times = {first: 0.1, second: 0.2}
    fake_kernels()
    fuse_blocks(*one_block("cpu"), lambda block, _: times.get(getattr(block, "plan", None), 1.0))
    fake_kernels(lambda plan, result: result * (2 if plan == first else 1))
    assert fuse_blocks(*one_block("cpu"), no_timing)[0]["route"] == str(second)


def test_blocks_that_agree_are_dropped_if_the_logits_do_not(fake_kernels):
    fake_kernels(lambda _, result: result * 1.001)
    model, images = one_block("cpu")
    magnifier = nn.Conv2d(8, 8, 1)
    magnifier.weight.copy_(torch.eye(8).view(8, 8, 1, 1))
    magnifier.bias.fill_(-0.99 * float(model(images).max()))
    model.extend([magnifier, nn.ReLU()])
    _, engine, record = fastest_on_gpu(model, images, SHORT_JOB, fused_is_faster)
    assert record["blocks"][0]["route"] != engine == "pytorch"
    assert record["reason"] == "the result differs from the stock one"


def test_too_little_memory_for_the_check_means_the_stock_model_this_time_only(fake_kernels):
    def exhausted(*_):
        raise torch.OutOfMemoryError("no room")

    fake_kernels(exhausted)
    choose = partial(fastest_on_gpu, *one_block("cpu"), SHORT_JOB, fused_is_faster)
    assert choose()[2]["reason"] == "OutOfMemoryError: no room"
    fake_kernels()
    assert choose()[1] == "triton"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_engine_agrees_and_the_fastest_replays_bit_for_bit(monkeypatch, dtype):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model = subject("test_efficientnet", 64, classes=5)
    images = random_images(model.card, 16 * (EAGER_CALLS + 3))
    model = fold_batch_norms(model, images[:2]).requires_grad_(False)
    model.to("cuda", dtype, memory_format=torch.channels_last)
    batches = images.cuda().split(16)
    forward, _, record = fastest_on_gpu(model, batches[0], math.inf)
    assert record["blocks"]
    assert not [
        each for part in (record, *record["blocks"]) for each in part["trials"].values() if each["failure"]
    ]
    fused = copy.deepcopy(model)
    fuse_blocks(fused, batches[0][:8], fused_is_faster)
    assert fused_in(fused)
    for each in forward, lambda batch: fused(batch.to(dtype)):
        replayed = CudaGraph(each)
        assert all(torch.equal(replayed(batch), each(batch)) for batch in batches)
