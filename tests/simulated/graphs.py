"""CUDA graphs: a list of ATen calls on addresses. As on a card, a graph keeps no tensor alive."""

import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from tests.simulated.card import HOST, place_of, storage_of, tensors_in
from tests.simulated.operations import run
from tests.simulated.streams import Stream, current_stream


class Address:
    """A storage as a graph remembers it."""

    def __init__(self, storage):
        self.storage = weakref.ref(storage)


class Operand:
    def __init__(self, address, tensor):
        self.address, self._dtype = address, tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self, temporaries):
        storage = temporaries.get(self.address, self.address.storage())
        if storage is None:
            raise RuntimeError("The graph uses memory that has been freed since its capture.")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class Call(NamedTuple):
    func: object
    arguments: tuple
    results: list  # the address of each, or None where it is no new memory


class Capture:
    """Calls do run, so that their results have shapes. What they change is put back at the end."""

    def __init__(self, card):
        self._card, self._origin = card, current_stream(card)
        self.steps = []  # calls, and the addresses of temporaries at the moment of their release
        self._addresses = weakref.WeakKeyDictionary()
        self._made, self._overwritten, self._streams = {}, {}, set()
        self._random_state = card.generator.get_state()
        self._origin.add_work()
        self._start = self._origin.follows[self._origin]
        self.peak_bytes = card.live_bytes

    def before(self, func, args, kwargs, written):
        stream = current_stream(self._card)
        if stream.follows[self._origin] < self._start:
            raise RuntimeError(f"{func} is left out of the graph: its stream has not waited for the capture.")
        self._streams.add(stream)
        for storage in map(storage_of, written):
            address = self._address(storage)
            if address not in self._made and address not in self._overwritten:
                self._overwritten[address] = storage.clone()
        return Call(func, tree_map_only(torch.Tensor, self._operand, (args, kwargs)), [])

    def after(self, call, result):
        for storage in map(storage_of, tensors_in([result])):
            fresh = storage not in self._addresses
            call.results.append(address := self._address(storage) if fresh else None)
            if fresh:
                self._made[address] = weakref.finalize(storage, self.steps.append, address)
        self.steps.append(call)
        self.peak_bytes = max(self.peak_bytes, self._card.live_bytes)

    def undo(self):
        self._card.generator.set_state(self._random_state)
        with _unwatched():
            for address, content in self._overwritten.items():
                if (storage := address.storage()) is not None:
                    storage.copy_(content)
            for address, release in self._made.items():
                if release.detach():
                    address.storage().fill_(255)  # NaN: results hold nothing until the first replay

    def is_joined(self):
        return all(self._origin.follows[stream] >= stream.follows[stream] for stream in self._streams)

    def _address(self, storage):
        return self._addresses.setdefault(storage, Address(storage))

    def _operand(self, tensor):
        if place_of(tensor) == HOST:  # a scalar, which a kernel takes by value
            return tensor.clone()
        return Operand(self._address(storage_of(tensor)), tensor)


class Graph:
    def __init__(self, card):
        self._card, self._steps = card, None
        self._free_pool = lambda: None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._card.refuse_in_capture("another capture")
        if current_stream(self._card) is self._card.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._card.thread.capture = Capture(self._card)

    def capture_end(self):
        card = self._card
        capture, card.thread.capture = card.thread.capture, None
        capture.undo()
        if not capture.is_joined():
            raise RuntimeError("CUDA error: capturing stream has unjoined work")
        self._steps = capture.steps
        card.captures += 1
        pool_bytes = capture.peak_bytes - card.live_bytes
        card.pooled_bytes += pool_bytes
        self._free_pool = weakref.finalize(self, _free_pool, card, pool_bytes)

    def replay(self):
        if self._steps is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        self._card.refuse_in_capture("a replay")
        self._card.replays += 1
        temporaries = {}
        with _unwatched():
            for step in self._steps:
                if isinstance(step, Address):
                    del temporaries[step]
                else:
                    self._repeat(step, temporaries)

    def reset(self):
        self._steps = None
        self._free_pool()

    def pool(self):
        return 0, 0

    def _repeat(self, call, temporaries):
        args, kwargs = tree_map_only(Operand, lambda each: each.tensor(temporaries), call.arguments)
        results = tensors_in([run(self._card, call.func, args, kwargs)])
        for address, result in zip(call.results, results, strict=True):
            if address and (kept := address.storage()) is not None:
                kept.copy_(result.untyped_storage())
            elif address:
                temporaries[address] = result.untyped_storage()


@contextmanager
def capturing(card, graph, pool=None, stream=None, capture_error_mode="global"):
    with card.thread.having(stream=stream or Stream(card)):
        graph.capture_begin()
        try:
            yield
        except BaseException:
            capture, card.thread.capture = card.thread.capture, None
            capture.undo()
            raise
        graph.capture_end()


def _free_pool(card, size):
    card.pooled_bytes -= size


@contextmanager
def _unwatched():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        yield
