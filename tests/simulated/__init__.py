"""A GPU made of CPU tensors, so that tests take rsfast's GPU branches on any machine.

    with simulated_card(memory=GIB, capability=(7, 5)) as card:
        rsfast.train(model="b0")
    assert card.replays

It knows where each tensor lies, what a graph may hold and how much memory is taken. It says nothing about
speed, races between streams, cuDNN's workspaces or fragmentation, and neither Triton nor DALI starts on it.
"""

from tests.simulated.card import GIB
from tests.simulated.machine import simulated_card

__all__ = ["GIB", "simulated_card"]
