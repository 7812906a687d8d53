"""How long a job may spend on compiling and tuning before it starts its work."""

import math
import time
from dataclasses import dataclass

from torch import nn

SHARE_OF_THE_JOB = 0.25  # which a route repays if it is a third faster than the plain one
MOST_SECONDS = 300.0
# What `torch.compile` takes for one pass, forward or backward, with an empty cache.
COMPILER_SECONDS, COMPILER_SECONDS_PER_LAYER = 10.0, 0.25


@dataclass(frozen=True)
class Budget:
    deadline: float

    @classmethod
    def for_job(cls, plain_seconds: float) -> "Budget":
        """For a job that would take `plain_seconds` with nothing compiled or tuned."""
        return cls(time.monotonic() + min(SHARE_OF_THE_JOB * plain_seconds, MOST_SECONDS))

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def share(self, fraction: float) -> "Budget":
        """The first `fraction` of what is left."""
        return Budget(time.monotonic() + fraction * self.seconds_left)

    def less(self, seconds: float) -> "Budget":
        return Budget(self.deadline - seconds)


ENDLESS = Budget(math.inf)


def compiling_seconds(model: nn.Module) -> float:
    """For one pass. A compiler cannot be stopped half way, so its time is estimated beforehand."""
    layers = sum(any(True for _ in each.parameters(recurse=False)) for each in model.modules())
    return COMPILER_SECONDS + COMPILER_SECONDS_PER_LAYER * layers
