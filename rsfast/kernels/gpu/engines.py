"""The fastest form of a whole frozen model on this card: fused or stock, and compiled or eager."""

import copy

import torch
from torch import Tensor, nn

from rsfast.kernels.gpu.autotune import STOCK, Autotuner, Forward, Timer, Verdict, replayed_seconds, unopposed
from rsfast.kernels.gpu.autotune_cache import AutotuneCache
from rsfast.kernels.gpu.fusing import Choice, as_input_of, block_inputs, fuse_blocks
from rsfast.runtime.budget import ENDLESS, Budget, compiling_seconds
from rsfast.runtime.device import fused_kernel_obstacle
from rsfast.runtime.errors import one_line

FUSED = "triton"
COMPILED = {STOCK: "inductor", FUSED: "triton+inductor"}


class Evidence(Verdict):
    """Plain data. `blocks` is empty where nothing can be fused."""

    blocks: list[Choice]


@torch.no_grad()
def fastest_on_gpu(
    folded: nn.Module, example: Tensor, calls: float, timer: Timer = replayed_seconds
) -> tuple[Forward, str, Evidence]:
    """For a job of `calls` batches like `example`: a forward, its engine's name, and the evidence.

    `folded` is as for `fuse_blocks`, but is left as it is. The forward casts images to the model's dtype.
    """
    given = as_input_of(folded, example)
    try:
        forward, record = _choose(folded, given, Budget.for_job(calls * timer(folded, given)), timer)
    except RuntimeError as error:  # the model cannot be captured, or the checks need more memory than it does
        forward, record = folded, Evidence(**unopposed(one_line(error)), blocks=[])
    dtype = given.dtype
    return (
        lambda images: forward(images.to(dtype, memory_format=torch.channels_last)),
        record["route"],
        record,
    )


def _choose(folded: nn.Module, given: Tensor, budget: Budget, timer: Timer) -> tuple[Forward, Evidence]:
    # A network may resize its input, which only its blocks' shapes give away.
    shapes = [each.shape[1:] for each in block_inputs(folded, given[:1]).values()]
    may_fuse = bool(shapes) and not (given.is_cuda and fused_kernel_obstacle(given.device))
    compiling = compiling_seconds(folded) * (1 + may_fuse)
    may_compile = budget.seconds_left >= compiling * (1 + may_fuse)  # the blocks get at least as much
    models, blocks = {STOCK: folded}, list[Choice]()
    if may_fuse:
        fused = copy.deepcopy(folded)
        blocks = fuse_blocks(fused, given, timer, budget.less(compiling * may_compile))
        if any(choice["route"] != STOCK for choice in blocks):
            models[FUSED] = fused
    engines: dict[str, Forward] = dict(models)
    if may_compile:
        engines |= {COMPILED[name]: torch.compile(model, dynamic=False) for name, model in models.items()}
    cache = AutotuneCache(f"{folded}, {shapes}, {list(engines)}, {[each['route'] for each in blocks]}", given)
    autotuner = Autotuner(folded, given, engines.__getitem__, timer, ENDLESS)
    verdict = autotuner.decide(cache, lambda seconds: list(map(seconds, engines)))
    return engines[verdict["route"]], Evidence(**verdict, blocks=blocks)
