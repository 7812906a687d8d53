"""Swapping a model's blocks for fused ones, wherever those prove right and faster on this card."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from rsfast.kernels.gpu.autotune import STOCK, Autotuner, Timer, Verdict, replayed_seconds, unopposed
from rsfast.kernels.gpu.autotune_cache import AutotuneCache
from rsfast.kernels.gpu.blocks import BLOCK_TYPES, FusedBlock, Stages, UnsupportedError
from rsfast.runtime.budget import ENDLESS, Budget
from rsfast.runtime.console import progress


class Choice(Verdict):
    """Plain data. The bytes are calculated, and only for a fused route."""

    block: str
    shape: list[int]
    bytes_moved: int | None
    bytes_per_second: float | None


@torch.no_grad()
def fuse_blocks(
    folded: nn.Module, example: Tensor, timer: Timer = replayed_seconds, budget: Budget = ENDLESS
) -> list[Choice]:
    """In place. `folded` is on its device, in its final dtype and layout; `example` is a full-size batch."""
    inputs, choices = block_inputs(folded, as_input_of(folded, example)), list[Choice]()
    with progress("Choosing kernels", len(inputs)) as advance:
        for name, given in inputs.items():
            share = budget.share(1 / (len(inputs) - len(choices)))
            verdict, fused = _choose(folded.get_submodule(name), given, timer, share)
            choice = Choice(
                block=name, shape=list(given.shape), bytes_moved=None, bytes_per_second=None, **verdict
            )
            if fused and (seconds := verdict["trials"][verdict["route"]]["seconds"]):
                folded.set_submodule(name, fused)
                moved = fused.bytes_moved(len(given), *given.shape[2:])
                choice.update({"bytes_moved": moved, "bytes_per_second": moved / seconds})
            choices.append(choice)
            advance(1)
    return choices


def as_input_of(model: nn.Module, images: Tensor) -> Tensor:
    weight = next(model.parameters())
    return images.to(weight.device, weight.dtype, memory_format=torch.channels_last)


def block_inputs(model: nn.Module, images: Tensor) -> dict[str, Tensor]:
    """What each inverted-residual block receives, by the block's name."""
    names = {module: name for name, module in model.named_modules() if type(module) in BLOCK_TYPES}
    inputs = {}

    def watch(block: nn.Module, given: tuple[Tensor, ...]) -> None:
        inputs[names[block]] = given[0]

    with ExitStack() as hooks:
        for block in names:
            hooks.enter_context(block.register_forward_pre_hook(watch))
        model(images)
    return inputs


def _choose(block: Any, given: Tensor, timer: Timer, budget: Budget) -> tuple[Verdict, FusedBlock | None]:
    try:
        stages = Stages(block)
    except UnsupportedError as error:
        return unopposed(str(error)), None
    plans = {str(plan): plan for plan in stages.plans()}
    autotuner = Autotuner(block, given, lambda route: FusedBlock(stages, plans[route]), timer, budget)
    cache = AutotuneCache(f"{block}, skip {block.has_skip}", given)  # blocks that repeat are timed once
    verdict = autotuner.decide(cache, lambda seconds: stages.search(lambda plan: seconds(str(plan))))
    return verdict, None if verdict["route"] == STOCK else FusedBlock(stages, plans[verdict["route"]])
