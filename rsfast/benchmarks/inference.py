"""`bench inference` and `bench flops`: the SLT paper's Table 14, from batches on the device to logits."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch._inductor import config as inductor_config

from rsfast.benchmarks import peer_tensorrt
from rsfast.benchmarks.measure import Contender, Row, compare
from rsfast.benchmarks.peer_engines import engine_peers
from rsfast.benchmarks.subjects import size_of, subject
from rsfast.inference.engine import Engine, Forward
from rsfast.inference.probes import random_images
from rsfast.models.classifier import Classifier
from rsfast.runtime.agreement import relative_error
from rsfast.runtime.console import note
from rsfast.runtime.device import DTYPES, Precision, Runtime, half_precision
from rsfast.runtime.timing import WARM_UP_CALLS, seconds_for, typical_seconds

SIDE = 256
TABLE_IMAGES = 25_200
STUDENTS_AND_TEACHER = ("r18", "mbv2", "b0", "b1", "teacher")
# Table 14: seconds for 25,200 images on an RTX 4070 Ti.
PAPER_SECONDS = {
    "b3": 23.80,
    "r50": 23.78,
    "swin_tiny_patch4_window7_224": 31.98,
    "swin_base_patch4_window7_224": 75.64,
    "heavy": 71.85,
    "teacher": 50.79,
    "r18": 11.63,
    "mbv2": 11.69,
    "b0": 12.70,
    "b1": 17.43,
}
DEFAULT_IMAGES = {"cpu": 160, "gpu": TABLE_IMAGES}
LATENCY_CALLS = 9

Prepare = Callable[[int], Forward]  # for a batch size


def run(models: Sequence[str] | None, images: int | None, runtime: Runtime, full: bool) -> list[Row]:
    images = images or DEFAULT_IMAGES[runtime.kind]
    if images < TABLE_IMAGES:
        note(f"Times for {TABLE_IMAGES:,} images are scaled up from about {images:,}.")
    rows = []
    for name in models or (PAPER_SECONDS if full else STUDENTS_AND_TEACHER):
        model = subject(name, SIDE)
        about = size_of(model) | {"paper_seconds": PAPER_SECONDS.get(name)}
        for row in compare(name, _contenders(model, runtime, images, full), images):
            table = {
                "table_seconds": TABLE_IMAGES / row["images_per_second"],
                "scaled_up": row["images"] < 0.95 * TABLE_IMAGES,
            }
            rows.append(row | about | table)
    return rows


def table_seconds(name: str, images: int, runtime: Runtime) -> float:
    """rsfast's time for Table 14's images in fp32, from about `images` of them."""
    model = subject(name, SIDE)
    route = Engine(model, runtime).route(math.inf)
    batch = random_images(model.card, min(images, route.batch_size)).to(runtime.device)
    return (
        typical_seconds(partial(route, batch), 1, math.ceil(images / len(batch))) * TABLE_IMAGES / len(batch)
    )


def count(models: Sequence[str] | None) -> list[Row]:
    """Sizes alone; nothing is timed."""
    untimed = {"implementation": "rsfast", "images_per_second": None, "seconds": None}
    return [{"subject": name, **untimed, **size_of(subject(name, SIDE))} for name in models or PAPER_SECONDS]


def _contenders(model: Classifier, runtime: Runtime, images: int, full: bool) -> dict[str, Contender]:
    device, on_gpu = runtime.device, runtime.kind == "gpu"
    usual = min(images, Engine(model, runtime).batch_size)
    # Each side runs at its best of these. A CPU's engines split a batch into requests by themselves.
    # A GPU compiles anew for every size, so other sizes, and with them the latency, wait for `full`.
    engine_sizes = [usual // 2 or 1, usual, 2 * usual] if on_gpu and full else [usual]
    eager_sizes = engine_sizes if on_gpu else sorted({usual // share or 1 for share in (1, 4, 8)})
    batch = random_images(model.card, max(engine_sizes)).to(device)
    expected = stock_forward(model, device, "fp32", torch.contiguous_format)(batch)
    entry = partial(_entry, batch, expected, latency=full or not on_gpu)

    def stock(precision: Precision, layout: torch.memory_format, compiled: bool = False) -> Prepare:
        return _for_any_batch(partial(stock_forward, model, device, precision, layout, compiled))

    contenders = {}
    precisions: list[Precision] = ["fp32", half] if (half := half_precision(device)) else ["fp32"]
    for precision in precisions:
        ours = partial(_our_route, model, runtime, precision)
        contenders["rsfast" if precision == "fp32" else f"rsfast {precision}"] = entry(
            ours, engine_sizes, precision
        )
    contenders["plain"] = entry(stock("fp32", torch.contiguous_format), [usual], "fp32")
    for precision in precisions:
        tuned = contenders[f"tuned {precision}"] = entry(
            stock(precision, torch.channels_last), eager_sizes, precision
        )
        # Eager PyTorch is no fair peer on a GPU, however long compiling takes.
        if precision == precisions[-1] and (full or runtime.compile):
            sizes = engine_sizes if on_gpu else [tuned.images_per_call]
            contenders[f"tuned {precision}, compiled"] = entry(
                stock(precision, torch.channels_last, True), sizes, precision
            )
        for name, prepare in ({} if on_gpu else engine_peers(model, batch, precision)).items():
            contenders[f"{name} {precision}"] = entry(_for_any_batch(prepare), engine_sizes, precision)
    if device.type == "cuda" and find_spec("tensorrt"):
        for precision in peer_tensorrt.PRECISIONS:
            built = partial(peer_tensorrt.tensorrt_forward, model, precision)
            contenders[f"tensorrt {precision}"] = entry(built, engine_sizes, precision)
    return contenders


def _our_route(model: Classifier, runtime: Runtime, precision: Precision, batch_size: int) -> Forward:
    return Engine(model, runtime, batch_size).route(math.inf, precision)


def _for_any_batch(prepare: Callable[[], Forward]) -> Prepare:
    once = cache(prepare)
    return lambda _: once()


def _entry(
    batch: Tensor,
    expected: Tensor,
    prepare: Prepare,
    sizes: Sequence[int],
    precision: Precision,
    latency: bool,
) -> Contender:
    """What `prepare` makes, at the fastest of `sizes`. Its first call includes the preparing."""
    prepare, first_call = cache(prepare), {}

    def call(size: int) -> Tensor:
        return prepare(size)(batch[:size])

    def seconds(size: int, rounds: int) -> float:
        first_call[size] = seconds_for(partial(call, size))
        return typical_seconds(partial(call, size), rounds, warm_up=WARM_UP_CALLS * batch.is_cuda)

    size = max(sizes, key=lambda size: size / seconds(size, 1))
    details = {
        "precision": precision,
        "engine": getattr(prepare(size), "engine", None),
        "batch": size,
        "first_call_seconds": first_call[size],
        "relative_error": relative_error(call(size), expected[:size]),
        "latency_ms": 1000 * seconds(1, LATENCY_CALLS) if latency else None,
    }
    return Contender(partial(prepare(size), batch[:size]), size, details, warm_up_calls=0)


def stock_forward(
    model: Classifier,
    device: torch.device,
    precision: Precision,
    layout: torch.memory_format,
    compiled: bool = False,
) -> Forward:
    """The timm networks as they come, for inference."""
    # Eagerly, cast weights are fastest; compiled, autocast is, by a third on a CPU.
    dtype = torch.float32 if compiled else DTYPES[precision]
    casting = Runtime(device, precision if compiled else "fp32")
    module = copy.deepcopy(model).eval().requires_grad_(False).to(device, dtype, memory_format=layout)  # type: ignore[call-overload]

    @torch.no_grad()
    def forward(images: Tensor) -> Tensor:
        with casting.autocast():
            return module(images.to(dtype, memory_format=layout))

    if not compiled:
        return forward
    module.compile(dynamic=False, mode="reduce-overhead" if device.type == "cuda" else None)
    # Freezing folds BatchNorm. Dynamo heeds only the global setting, not an option of `compile`.
    return inductor_config.patch(freezing=True)(forward)
