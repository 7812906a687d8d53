"""The card's memory and counters, and the marks that say where a tensor lies."""

import threading
import weakref
from contextlib import contextmanager

import torch

GIB = 2**30
HOST, PINNED, CARD = "host", "pinned", "card"


def storage_of(tensor):
    """None for tensors without plain memory, such as meta and fake ones: the simulation ignores those."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not torch._C._has_storage(tensor):
        return None
    storage = tensor.untyped_storage()
    return storage if storage.device.type == "cpu" else None


def place_of(tensor):
    # The mark is on the storage, so that views share it and cached tensors serve the next card too.
    return getattr(storage_of(tensor), "place", HOST)


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class ThreadState(threading.local):
    stream = None  # where it is not the default one
    capture = None
    requested = None  # the place that the running call was asked to make its result in
    implied = HOST  # where that call's inputs lie, and so the tensors that it makes for itself
    checking_bounds = False

    @contextmanager
    def having(self, **values):
        earlier = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(earlier)


class Card:
    def __init__(self, kind, memory, capability):
        self.kind, self.memory, self.capability = kind, memory, capability
        self.device = torch.device(kind, 0)
        self.operations = self.captures = self.replays = 0
        self.live_bytes = self.peak_bytes = self.peak_reserved_bytes = 0
        self.pooled_bytes = 0  # which graphs keep for their temporaries
        self.generator = torch.Generator().manual_seed(0)
        self.thread = ThreadState()

    @property
    def reserved_bytes(self):
        return self.live_bytes + self.pooled_bytes

    def hold(self, storage):
        """Mark `storage` as the card's and count it, or count what it has grown by."""
        growth = storage.nbytes() - getattr(storage, "counted", 0)
        if growth > 0:
            if growth > (free := self.memory - self.reserved_bytes):
                raise torch.OutOfMemoryError(
                    f"{self.kind.upper()} out of memory. Tried to allocate {growth} bytes, with {free} free."
                )
            storage.counted = storage.nbytes()
            weakref.finalize(storage, self._release, growth)
            self.live_bytes += growth
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        storage.place = CARD

    def reset_peaks(self, device=None):
        self.peak_bytes, self.peak_reserved_bytes = self.live_bytes, self.reserved_bytes

    def refuse_in_capture(self, action):
        if self.thread.capture:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({action})")

    def _release(self, size):
        self.live_bytes -= size
