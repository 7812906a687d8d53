"""The fastest form of a whole frozen model on this card: fused or stock, and compiled or eager."""

import copy
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from rsfast.inference.fused.contest import STOCK, Contest, Verdict, describe_failure, unopposed
from rsfast.inference.fused.fusing import Choice, as_input_of, block_inputs, fuse_blocks
from rsfast.inference.fused.memory import Memory
from rsfast.inference.fused.timing import Forward, Timer, replayed_seconds

COMPILED, FUSED, FUSED_AND_COMPILED = "inductor", "triton", "triton+inductor"


class Record(Verdict):
    """Plain data. `blocks` is empty where no fused model had to be built."""

    blocks: list[Choice]


@torch.no_grad()
def fastest_on_gpu(
    folded: nn.Module, example: Tensor, may_compile: bool, timer: Timer = replayed_seconds
) -> tuple[Forward, str, Record]:
    """A forward, its engine's name, and the evidence. The arguments are as for `fuse_blocks`.

    `folded` is left as it is. The forward casts images to the model's dtype, and a graph can capture it.
    """
    given, blocks = as_input_of(folded, example), list[Choice]()

    @cache
    def fused() -> nn.Module:
        model = copy.deepcopy(folded)
        blocks.extend(fuse_blocks(model, given, timer))
        return model

    @cache
    def build(engine: str) -> Forward:
        model = fused() if engine in (FUSED, FUSED_AND_COMPILED) else folded
        return torch.compile(model, dynamic=False) if engine in (COMPILED, FUSED_AND_COMPILED) else model

    def search(seconds: Callable[[str], float]) -> None:
        fused()
        engines = [COMPILED] if may_compile else []
        if any(choice["route"] != STOCK for choice in blocks):
            engines += [FUSED, FUSED_AND_COMPILED] if may_compile else [FUSED]
        for engine in engines:
            seconds(engine)

    try:
        # A network may resize its input, which only its blocks' shapes give away.
        shapes = [each.shape[1:] for each in block_inputs(folded, given[:1]).values()]
        memory = Memory(f"{folded}, {shapes}, compiling {may_compile}", given)
        verdict = Contest(folded, given, build, timer).decide(memory, search)
    except torch.OutOfMemoryError as error:  # the check needs more memory than the model does
        verdict = unopposed(describe_failure(error), COMPILED if may_compile else STOCK)
    forward, dtype = build(verdict["route"]), given.dtype
    return (
        lambda images: forward(images.to(dtype, memory_format=torch.channels_last)),
        verdict["route"],
        Record(**verdict, blocks=blocks),
    )
