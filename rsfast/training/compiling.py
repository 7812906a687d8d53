"""A network through `torch.compile`, if that works for it."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from rsfast.runtime.console import note
from rsfast.runtime.device import Runtime, autotune_convolutions
from rsfast.runtime.errors import one_line
from rsfast.runtime.snapshot import Snapshot


def compiled(network: nn.Module, batch: Tensor, zooms: Iterable[float], runtime: Runtime) -> nn.Module | None:
    """Both passes are compiled now, so that no failure comes in the middle of a run. They leave no trace."""
    note("Compiling the network, which this long a run repays.")
    autotune_convolutions()
    result = cast(nn.Module, torch.compile(network.train(), dynamic=False))
    start = Snapshot(list(network.buffers()), runtime.device)
    try:
        for zoom in zooms:
            with runtime.autocast():
                logits = result(batch, zoom)
            logits.float().sum().backward()
    except Exception as error:  # compilers raise classes that share no base but this one
        note(f"The network cannot be compiled, so it trains more slowly ({one_line(error)}).")
        return None
    finally:
        network.zero_grad()
        start.restore()
    return result
