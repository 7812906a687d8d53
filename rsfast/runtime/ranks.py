"""The processes that `torchrun` starts for one job. A lone process is a group of one."""

import atexit
import gc
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed

from rsfast.runtime.console import console
from rsfast.runtime.errors import RsfastError

# Tensors pass within a step, where the longest pause is a compiler's. After that a rank counts as dead.
LONGEST_WAIT_FOR_TENSORS = timedelta(minutes=15)
# Under `reproduce` a rank waits for whole runs. These messages go by gloo, which notices a dead rank at once.
LONGEST_WAIT_FOR_OBJECTS = timedelta(days=30)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "Ranks":
        if os.environ.get("WORLD_SIZE", "1") == "1" or "MASTER_ADDR" not in os.environ:
            return cls()
        if not distributed.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=LONGEST_WAIT_FOR_TENSORS)
            if device.type == "cpu":  # a rank that failed would wait there for NCCL's unfinished messages
                atexit.register(_leave_default_group)
        _group_for_objects()  # all ranks must make it together
        console.quiet = distributed.get_rank() > 0  # one voice is enough
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def on_rank_zero[**Arguments, Result](
        self, action: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Rank zero acts, and all receive its result or its error. This is how a job has one writer."""
        if self.world_size == 1:
            return action(*args, **kwargs)
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = action(*args, **kwargs)
            except (RsfastError, OSError) as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome, group=_group_for_objects())
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def all_gather_objects[Value](self, own: Value) -> list[Value]:
        """Every rank's value, in the order of the ranks."""
        values = [own] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, own, _group_for_objects())
        return values

    def shard(self, batch: Tensor) -> Tensor:
        """This rank's part of a batch that divides evenly."""
        return batch if self.world_size == 1 else batch.chunk(self.world_size)[self.rank]

    def all_gather(self, part: Tensor) -> Tensor:
        """The batch that the ranks' parts make up.

        Every rank is to compute the same loss from it, and DDP to average their gradients. So the gradient
        that flows back into `part` is multiplied by the number of ranks.
        """
        if self.world_size == 1:
            return part
        parts = [part.new_empty(part.shape) for _ in range(self.world_size)]
        distributed.all_gather(parts, part.detach().contiguous())
        parts[self.rank] = part.detach() + self.world_size * (part - part.detach())
        return torch.cat(parts)

    def all_reduce_mean(self, tensors: Iterable[Tensor]) -> None:
        """In place."""
        if self.world_size > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor)
                tensor /= self.world_size


@cache
def _group_for_objects() -> Any:
    """Apart from the tensors' group, so that it can be left at exit even where that one is NCCL's."""
    atexit.register(_leave_group_for_objects)
    return distributed.new_group(backend="gloo", timeout=LONGEST_WAIT_FOR_OBJECTS)


# A gloo thread that frees a tensor while Python shuts down aborts the process. The threads are joined not
# when their group is destroyed, but when the last reference to it goes.
def _leave_group_for_objects() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group(_group_for_objects())
    _group_for_objects.cache_clear()


def _leave_default_group() -> None:
    gc.collect()  # the DDP wrappers of finished steps refer to it
    if distributed.is_initialized():
        distributed.destroy_process_group()
