"""Replaying a function of tensors as one CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

EAGER_CALLS = 3


class Replayed:
    """Calls `function` a few times as usual, captures it, and replays it from then on.

    The first calls let kernels compile and optimiser state appear. They do real work, so there is nothing
    to undo. Shapes must not change, and each replay overwrites the result of the one before.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._eager_inputs: list[tuple[Tensor, ...]] = []

    def __call__(self, *inputs: Tensor) -> Tensor:
        if len(self._eager_inputs) < EAGER_CALLS:
            return self._call_eagerly(inputs)
        if self._graph is None:
            self._graph = self._capture(inputs)
        for captured, given in zip(self._inputs, inputs, strict=True):
            if captured is not given:
                captured.copy_(given)
        self._graph.replay()
        return self._output

    def _call_eagerly(self, inputs: tuple[Tensor, ...]) -> Tensor:
        self._eager_inputs.append(inputs)
        # Autograd binds state to the stream that it first runs on: it must be the capturing one.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _capture(self, inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        # An input that is the same tensor in every call, such as a resident dataset, is read where it lies.
        self._inputs = [
            given if all(given is earlier for earlier in history) else given.clone()
            for given, *history in zip(inputs, *self._eager_inputs, strict=True)
        ]
        graph = torch.cuda.CUDAGraph()
        with (
            _no_collecting(),
            _own_cublas_workspace(),
            # A loader's thread may be using CUDA meanwhile.
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            self._output = self._function(*self._inputs)
        return graph


def free_unused_graphs() -> None:
    """They wait in reference cycles, each with its pool of memory. This takes tenths of a second."""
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
