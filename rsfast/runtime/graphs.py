"""Replaying a function of tensors as one CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor

from rsfast.runtime.agreement import MOST_ERROR, relative_error
from rsfast.runtime.console import note
from rsfast.runtime.errors import one_line
from rsfast.runtime.snapshot import Snapshot, moved_alike

EAGER_CALLS = 3

_captured: WeakSet[torch.cuda.CUDAGraph] = WeakSet()


class CudaGraph:
    """Calls `function` a few times as usual, captures it, and replays it from then on.

    The first calls let kernels compile and optimiser state appear. They do real work, so there is nothing
    to undo. Shapes must not change, and each replay overwrites the result of the one before.

    The graph is kept only if a replay does what a call does, to the result and to the tensors that `state`
    lists. Otherwise the calls go on as usual, after a note that speaks of the function as `name`. Without a
    name it is an error, as it must be where the graph is being timed.
    """

    def __init__(
        self, function: Callable[..., Tensor], name: str = "", state: Callable[[], list[Tensor]] = list
    ) -> None:
        self._function, self._name, self._state = function, name, state
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._eager_inputs: list[tuple[Tensor, ...]] = []
        self._failure: str | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if len(self._eager_inputs) < EAGER_CALLS:
            self._eager_inputs.append(inputs)
        elif not self._graph and not self._failure:
            self._try_a_graph(inputs)
        if not self._graph:
            return self._call_eagerly(inputs)
        for captured, given in zip(self._inputs, inputs, strict=True):
            if captured is not given:
                captured.copy_(given)
        self._graph.replay()
        return self._output

    def _call_eagerly(self, inputs: tuple[Tensor, ...]) -> Tensor:
        # Autograd binds state to the stream that it first runs on: it must be the capturing one.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _try_a_graph(self, inputs: tuple[Tensor, ...]) -> None:
        """Leaves the state as it finds it."""
        start = Snapshot(self._state(), self._stream.device)
        expected, expected_moves = self._call_eagerly(inputs).float(), start.distances()
        start.restore()
        try:
            graph = self._capture(inputs)
            graph.replay()
            same_result = relative_error(self._output, expected) <= MOST_ERROR
            # A call that overflows by itself is no evidence against its graph.
            if not expected.isfinite().all() or (
                same_result and moved_alike(start.distances(), expected_moves)
            ):
                self._graph = graph
                _captured.add(graph)
            else:
                self._failure = "its replay gives other results"
        except RuntimeError as error:
            self._failure = one_line(error.__context__ or error)  # ending a broken capture raises again
            self._end_failed_capture()
        start.restore()
        if self._failure:
            vars(self).pop("_output", None)  # which holds on to the graph's memory
            if not self._name:
                raise RuntimeError(f"No CUDA graph can be made ({self._failure}).")
            note(f"{self._name} runs without a CUDA graph, and so more slowly ({self._failure}).")

    def _capture(self, inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        # An input that is the same tensor in every call, such as a resident dataset, is read where it lies.
        self._inputs = [
            given if all(given is earlier for earlier in history) else given.clone()
            for given, *history in zip(inputs, *self._eager_inputs, strict=True)
        ]
        with self._capturing() as graph:
            self._output = self._function(*self._inputs)
        return graph

    def _end_failed_capture(self) -> None:
        """The random generator may take itself to be capturing until some capture succeeds."""
        with self._capturing():
            torch.zeros(1, device=self._stream.device)

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        with (
            _no_collecting(),
            _own_cublas_workspace(),
            torch.cuda.stream(self._stream),  # a failed capture does not switch the stream back
            # A loader's thread may be using CUDA meanwhile.
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            yield graph


def free_unused_graphs() -> None:
    """They wait in reference cycles, each with its pool of memory. This takes tenths of a second."""
    if _captured:
        gc.collect()


@contextmanager
def _no_collecting() -> Iterator[None]:
    """Freeing another graph in the middle of a capture would spoil it."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """A graph keeps the workspace's address, and PyTorch may free the stream's shared one at any time.

    With that dropped, the capture allocates one in the graph's own pool, and no later work adopts it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
