"""Benchmarks, side by side with their peers."""

from collections.abc import Callable, Sequence
from datetime import date
from typing import Any

from rsfast.api.arguments import Data, model_list
from rsfast.benchmarks import augment, convert, inference, loader, mapping, training
from rsfast.benchmarks.measure import Row
from rsfast.data.dataset import open_dataset
from rsfast.runtime.device import autotune_convolutions, choose_runtime
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.process import tuned_for_batches


def bench(
    suite: str,
    models: str | Sequence[str] | None = None,
    images: int | None = None,
    device: str | None = None,
    full: bool = False,
    data: Data = None,
) -> dict[str, Any]:
    """Time about `images` images for each contender. `full` adds subjects, and slowly compiled peers."""
    names, runtime = model_list(models), choose_runtime(device)
    if data is not None and suite not in ("train", "distill"):
        raise RsfastError("--data goes with `bench train` and `bench distill` only.")
    dataset = None if data is None else open_dataset(data)
    suites: dict[str, Callable[[], list[Row]]] = {
        "inference": lambda: inference.run(names, images, runtime, full),
        "flops": lambda: inference.count(names),
        "augment": lambda: augment.run(images, runtime.device, full),
        "loader": lambda: loader.run(images, runtime.device),
        "train": lambda: training.run(names, images, runtime, full, dataset, distill=False),
        "distill": lambda: training.run(names, images, runtime, full, dataset, distill=True),
        "map": lambda: mapping.run(names, images, runtime, full),
        "convert": lambda: convert.run(images, runtime.device),
    }
    if suite not in suites:
        raise RsfastError(f"Unknown benchmark '{suite}'. Choose from {', '.join(suites)}.")
    if images is not None and images < 1:
        raise RsfastError(f"--images must be 1 or more, not {images}.")
    with tuned_for_batches():  # for every contender alike
        autotune_convolutions()
        rows = suites[suite]()
    return {"suite": suite, "date": str(date.today()), "environment": runtime.describe(), "rows": rows}
