"""Brief timings, which place the models of one report beside each other."""

from collections.abc import Sequence
from functools import partial

from rsfast.inference.engine import Engine
from rsfast.inference.probes import random_images
from rsfast.models.classifier import Card, Classifier
from rsfast.models.network import Architecture, Network
from rsfast.runtime.device import Runtime
from rsfast.runtime.timing import typical_seconds

BATCH_SIZE = {"cpu": 8, "gpu": 128}
ROUNDS = 5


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
        route = Engine(model, self.runtime).route(images=0)  # a faster one takes seconds to prepare
        images = random_images(model.card, min(route.batch_size, BATCH_SIZE[self.runtime.kind]))
        return typical_seconds(partial(route, images.to(self.runtime.device)), ROUNDS, warm_up=1) / len(
            images
        )
