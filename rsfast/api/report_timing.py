"""Brief timings, which place the models of one report beside each other."""

from collections.abc import Sequence
from functools import partial

from rsfast.benchmarks.measure import WARM_UP_CALLS, seconds_for
from rsfast.inference.frozen import batch_size_for, freeze_for_scoring
from rsfast.inference.probes import random_images
from rsfast.models.classifier import Card, Classifier
from rsfast.models.network import Architecture, Network
from rsfast.runtime.device import Runtime

BATCH_SIZE = {"cpu": 8, "gpu": 128}
SECONDS_PER_NETWORK = 0.15


class Stopwatch:
    """Times each architecture once, so that runs which share one get one figure."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._seconds_per_image: dict[tuple[Architecture, tuple[int, int]], float] = {}

    @property
    def hardware(self) -> str:
        machine = self.runtime.describe()
        threads = f", {machine['threads']} thread{'s' * (machine['threads'] > 1)}"
        return machine["hardware"] + threads * (machine["device"] == "cpu")

    def images_per_second(self, card: Card, networks: Sequence[Network]) -> float:
        """Of `networks` as an ensemble, whose members run one after another."""
        for network in networks:
            if (key := (network.architecture, card.size)) not in self._seconds_per_image:
                self._seconds_per_image[key] = self._time(Classifier(card, [network]))
        return 1 / sum(self._seconds_per_image[network.architecture, card.size] for network in networks)

    def _time(self, model: Classifier) -> float:
        runtime = self.runtime
        batch_size = batch_size_for(model, runtime, BATCH_SIZE[runtime.kind])
        frozen = freeze_for_scoring(model, runtime, batch_size, images=0)  # an engine takes seconds to build
        call = partial(frozen, random_images(model.card, batch_size).to(runtime.device))
        seconds_for(call, WARM_UP_CALLS if runtime.graphs else 1)
        seconds: list[float] = []
        while sum(seconds) < SECONDS_PER_NETWORK:
            seconds.append(seconds_for(call))
        return min(seconds) / batch_size  # the call that other programs disturbed least
