"""Makes PyTorch's device modules answer for the card."""

import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch

# Both look for devices as they are imported, and would remember this one.
import torch._dynamo
import torch._inductor.runtime.cache_dir_utils
import torch.utils.checkpoint
from torch.utils._python_dispatch import _pop_mode, _push_mode

from tests.simulated.card import CARD, GIB, Card, place_of
from tests.simulated.graphs import Graph, capturing
from tests.simulated.operations import Operations
from tests.simulated.placement import Placement
from tests.simulated.streams import Event, Stream, current_stream


@contextmanager
def simulated_card(kind="cuda", memory=8 * GIB, capability=(8, 6)):
    """Within this, the machine has one GPU of `kind`, "cuda" or "mps". Yields its `Card`."""
    card = Card(kind, memory, capability)
    card.default_stream = Stream(card)
    answers = {"cuda": _cuda, "mps": _mps}[kind](card) | _any_kind(card)
    with ExitStack() as stack:
        for owner, replacements in answers.items():
            stack.enter_context(patch.multiple(owner, create=True, **replacements))
        stack.enter_context(_watching(card))
        yield card


@contextmanager
def _watching(card):
    """For the calling thread. Entering a dispatch mode by `with` would also set flags that all share."""
    _push_mode(Operations(card))
    try:
        with Placement(card):
            yield
    finally:
        _pop_mode()


def _always(value):
    return lambda *args, **kwargs: value


def _bound(base, card):
    """A class and not a partial, since annotations and `isinstance` name it."""

    class Bound(base):
        def __init__(self, *args, **kwargs):
            super().__init__(card, *args, **kwargs)

    return Bound


def _device_module(card):
    return {
        "is_available": _always(True),
        "device_count": _always(1),
        "synchronize": lambda device=None: card.refuse_in_capture("waiting for the device"),
        "empty_cache": _always(None),
        "manual_seed": lambda seed: card.generator.manual_seed(seed),
        "get_rng_state": lambda device=None: card.generator.get_state(),
        "set_rng_state": lambda state, device=None: card.generator.set_state(state),
        "Event": _bound(Event, card),
    }


def _cuda(card):
    major, minor = card.capability
    properties = SimpleNamespace(
        name=f"Simulated sm_{major}{minor}",
        major=major,
        minor=minor,
        total_memory=card.memory,
        multi_processor_count=40,
        memory_clock_rate=7_000_000,
        memory_bus_width=256,
    )
    cuda = _device_module(card) | {
        "is_initialized": _always(True),
        "init": _always(None),
        "current_device": _always(0),
        "set_device": _always(None),
        "_exchange_device": _always(0),
        "_maybe_exchange_device": _always(0),
        "get_device_properties": _always(properties),
        "is_bf16_supported": lambda including_emulation=True: major >= 8 or including_emulation,
        "manual_seed_all": lambda seed: card.generator.manual_seed(seed),
        "mem_get_info": lambda device=None: (card.memory - card.reserved_bytes, card.memory),
        "get_per_process_memory_fraction": _always(1.0),
        "memory_allocated": lambda device=None: card.live_bytes,
        "memory_reserved": lambda device=None: card.reserved_bytes,
        "max_memory_allocated": lambda device=None: card.peak_bytes,
        "max_memory_reserved": lambda device=None: card.peak_reserved_bytes,
        "reset_peak_memory_stats": card.reset_peaks,
        "Stream": _bound(Stream, card),
        "stream": lambda stream: card.thread.having(stream=stream or card.thread.stream),
        "set_stream": partial(setattr, card.thread, "stream"),
        "current_stream": lambda device=None: current_stream(card),
        "default_stream": _always(card.default_stream),
        "CUDAGraph": _bound(Graph, card),
        "graph": partial(capturing, card),
        "graph_pool_handle": _always((0, 0)),
        "is_current_stream_capturing": card.default_stream.is_capturing,
    }
    return {torch.cuda: cuda}


def _mps(card):
    mps = _device_module(card) | {
        "recommended_max_memory": _always(card.memory),
        "current_allocated_memory": lambda: card.live_bytes,
        "driver_allocated_memory": lambda: card.reserved_bytes,
    }
    backend = {
        "is_available": _always(True),
        "is_built": _always(True),
        "is_macos_or_newer": _always(True),
        "get_name": _always("Simulated Apple GPU"),
    }
    return {torch.mps: mps, torch.backends.mps: backend}


def _any_kind(card):
    make_autocast, start_thread = torch.autocast.__init__, threading.Thread.start
    group_tensors = torch._C._group_tensors_by_device_and_dtype

    def autocast_on_the_cpu(self, *args, **kwargs):
        make_autocast(self, *args, **kwargs)
        if self.device == card.kind:
            self.device = "cpu"

    def asking_the_cpu(question):
        return lambda kind="cuda": question("cpu" if kind == card.kind else kind)

    def start_watched(self):
        self.run = _watching(card)(self.run)
        start_thread(self)

    def group_by_marks(lists, with_indices=False):
        return {
            (card.device if place_of(group[0][0][0]) == CARD else device, dtype): group
            for (device, dtype), group in group_tensors(lists, with_indices).items()
        }

    return {
        torch: {"is_autocast_enabled": asking_the_cpu(torch.is_autocast_enabled)},
        # Tensors are saved from inside a call, where they show their true device.
        torch.utils.checkpoint: {
            "_allowed_determinism_checks_to_fns": {"default": lambda each: (each.shape, place_of(each))}
        },
        torch.autocast: {"__init__": autocast_on_the_cpu},
        threading.Thread: {"start": start_watched},
        torch._C: {
            "_group_tensors_by_device_and_dtype": group_by_marks,
            "_cuda_clearCublasWorkspaces": _always(None),
        },
        torch.accelerator: {
            "current_accelerator": _always(torch.device(card.kind)),
            "current_device_index": _always(0),
            "set_device_index": _always(None),
            "device_count": _always(1),
            "current_stream": lambda device=None: current_stream(card),
            "synchronize": _device_module(card)["synchronize"],
        },
    }
