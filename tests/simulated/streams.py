"""Streams and events. All work is done at once, so they only keep track of who has waited for whom."""

import time
from collections import Counter


def current_stream(card):
    return card.thread.stream or card.default_stream


class Stream:
    cuda_stream = 0

    def __init__(self, card, device=None, priority=0):
        self._card, self.device = card, card.device
        self.follows = Counter()  # how much of each stream's work comes before this one's next

    def add_work(self):
        self.follows[self] += 1

    def wait_stream(self, other):
        self.follows |= other.follows

    def wait_event(self, event):
        self.follows |= event.follows

    def record_event(self, event=None):
        event = event or Event(self._card)
        event.record(self)
        return event

    def synchronize(self):
        self._card.refuse_in_capture("waiting for a stream")

    def query(self):
        self.synchronize()
        return True

    def is_capturing(self):
        return self._card.thread.capture is not None


class Event:
    def __init__(self, card, enable_timing=False, blocking=False):
        self._card, self._timed = card, enable_timing
        self.follows, self._seconds = Counter(), None

    def record(self, stream=None):
        self.follows = (stream or current_stream(self._card)).follows.copy()
        self._seconds = time.perf_counter() if self._timed else None

    def wait(self, stream=None):
        (stream or current_stream(self._card)).wait_event(self)

    def synchronize(self):
        self._card.refuse_in_capture("waiting for an event")

    def query(self):
        self.synchronize()
        return True

    def elapsed_time(self, end):
        if self._seconds is None or end._seconds is None:
            raise RuntimeError("Both events must be recorded, with enable_timing=True.")
        return 1000 * (end._seconds - self._seconds)
