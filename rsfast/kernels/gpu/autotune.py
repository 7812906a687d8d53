"""The rule for blocks and whole models alike: the fastest route that agrees, or else the stock one."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypedDict

from torch import Tensor, nn

from rsfast.kernels.gpu.autotune_cache import AutotuneCache
from rsfast.runtime.agreement import exact_result, relative_error, tolerance
from rsfast.runtime.budget import Budget
from rsfast.runtime.errors import one_line
from rsfast.runtime.graphs import CudaGraph
from rsfast.runtime.memory import is_out_of_memory
from rsfast.runtime.timing import typical_seconds

STOCK = "pytorch"
LEAST_GAIN = 1.02  # a smaller one may be noise
ROUNDS, REPLAYS = 5, 10

Forward = Callable[[Tensor], Tensor]
Timer = Callable[[Forward, Tensor], float]


def replayed_seconds(forward: Forward, given: Tensor) -> float:
    """As a graph, so that launches decide nothing. What cannot be captured raises here, and not in a job."""
    return typical_seconds(partial(CudaGraph(forward), given), ROUNDS, REPLAYS)


class Trial(TypedDict):
    seconds: float | None  # only a route that agrees is timed
    error: float | None  # against the stock module in exact fp32
    failure: str | None


class Verdict(TypedDict):
    route: str
    reason: str | None  # for keeping the stock route
    remembered: bool
    tolerance: float | None
    trials: dict[str, Trial]


class Autotuner:
    """Routes go by name. `build` makes one, and is called only for those that have to run.

    No new route is tried once `budget` is spent. A later autotuner goes on from the remembered timings.
    """

    def __init__(
        self, stock: nn.Module, given: Tensor, build: Callable[[str], Forward], timer: Timer, budget: Budget
    ) -> None:
        self._given, self._timer, self._budget = given, timer, budget
        self._build = lambda route: stock if route == STOCK else build(route)
        self._exact = exact_result(stock, given)
        self._tolerance = tolerance(relative_error(stock(given), self._exact), given.dtype)
        self._trials: dict[str, Trial] = {}

    def decide(self, cache: AutotuneCache, search: Callable[[Callable[[str], float]], object]) -> Verdict:
        """`search` tries routes, with a function that gives their seconds."""
        if not math.isfinite(self._tolerance):
            return unopposed("the stock result is not finite")
        remembered = cache.recall() or {}
        self._trials = dict(remembered)
        self._seconds(STOCK)
        search(self._seconds)
        # If nothing else ran, the cause may be these weights or a missing compiler: ask again next time.
        if self._trials != remembered and any(trial["seconds"] for trial in self._rivals()):
            cache.keep(self._trials)
        if remembered:
            self._check_again()
        route = self._fastest()
        return Verdict(
            route=route,
            reason=self._why_stock() if route == STOCK else None,
            remembered=bool(remembered),
            tolerance=self._tolerance,
            trials=self._trials,
        )

    def _check_again(self) -> None:
        """The weights may be others than were timed, so agreement is never taken from cache."""
        while (route := self._fastest()) != STOCK:
            self._trials[route] = self._try(route, self._trials[route]["seconds"])
            if not self._trials[route]["failure"]:
                return

    def _rivals(self) -> list[Trial]:
        return [trial for route, trial in self._trials.items() if route != STOCK]

    def _seconds(self, route: str) -> float:
        if route not in self._trials:
            if route != STOCK and self._budget.seconds_left <= 0:
                return math.inf
            self._trials[route] = self._try(route)
        return self._trials[route]["seconds"] or math.inf

    def _fastest(self) -> str:
        best = min(self._trials, key=self._seconds)
        return best if self._seconds(best) * LEAST_GAIN < self._seconds(STOCK) else STOCK

    def _why_stock(self) -> str:
        failures = [trial["failure"] for trial in self._rivals()]
        if not failures:
            return "no other route was tried"
        return str(failures[0]) if all(failures) else "no other route is faster"

    def _try(self, route: str, known_seconds: float | None = None) -> Trial:
        try:
            forward = self._build(route)
            error = relative_error(forward(self._given), self._exact)
            if not math.isfinite(error):
                return Trial(seconds=None, error=None, failure="the result is not finite")
            if error > self._tolerance:
                return Trial(seconds=None, error=error, failure="the result differs from the stock one")
            return Trial(
                seconds=known_seconds or self._timer(forward, self._given), error=error, failure=None
            )
        except Exception as error:  # compilers and drivers raise classes that share no base but this one
            if is_out_of_memory(error):
                raise  # says nothing about the route, and must not be remembered against it
            return Trial(seconds=None, error=None, failure=one_line(error))


def unopposed(reason: str) -> Verdict:
    return Verdict(route=STOCK, reason=reason, remembered=False, tolerance=None, trials={})
