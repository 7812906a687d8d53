"""`bench augment`: from uint8 images in memory to float32 batches and soft targets, CutMix included."""

from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from itertools import count

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from rsfast.augment.augmenter import Augmenter
from rsfast.augment.chain import CHAINS
from rsfast.augment.parameters import draw, mixed_targets
from rsfast.benchmarks import peer_chains
from rsfast.benchmarks.measure import ROUNDS, Contender, Row, compare
from rsfast.imagery.bands import RGB
from rsfast.imagery.units import Scaling
from rsfast.kernels.raw_batch import RawBatch
from rsfast.runtime.console import note
from rsfast.runtime.device import kind_of
from rsfast.runtime.graphs import CudaGraph
from rsfast.runtime.timing import seconds_for

CHAIN = CHAINS["uniform"]
SIDES = 256, 64
BATCH = 64
CLASSES = 45
STORED_IMAGES = 512  # at 256 px, more than a cache holds
DEFAULT_IMAGES = {"cpu": 2_560, "gpu": 25_600}
BATCHES_PER_WORKER = 2  # in each call, so that less of it goes to waiting for the slowest worker

GATES = "uniform, per image"
DETAILS = {"batch": BATCH, "precision": "fp32", "gates": GATES}

_cutmix = peer_chains.stock_cutmix(CHAIN, CLASSES)


def run(images: int | None, device: torch.device, full: bool) -> list[Row]:
    missing = [name for name in ("albumentations", "kornia") if not find_spec(name)]
    if missing:
        note(f"Leaving out {' and '.join(missing)}: install rsfast's 'bench' extra to compare.")
    workers = torch.get_num_threads()

    rows = []
    for side in SIDES:
        timed = images or DEFAULT_IMAGES[kind_of(device)] * max(SIDES) // side  # or a round is over too soon
        steps = max(1, round(timed / ROUNDS / BATCH))
        pixels = _scenes(side).to(device)
        with ProcessPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            contenders = {"rsfast": _table_driven(pixels, steps)}
            for name, stack in _WORKER_PEERS.items():
                if name not in missing:
                    contenders[name] = _in_workers(stack, side, pool, workers)
            if device.type != "cpu":
                if "kornia" not in missing:  # on the device, in place of the workers
                    contenders["kornia"] = _batched(peer_chains.kornia_chain(CHAIN), pixels, GATES)
                batched_v2 = peer_chains.device_chain(CHAIN)
                contenders["torchvision v2, batched"] = _batched(batched_v2, pixels, "uniform, per batch")
                if full:
                    contenders["reference, compiled"] = _table_driven(pixels, steps, compiled_reference=True)
            rows += compare(f"SLT chain, {side} px", contenders, timed)
    return rows


def _table_driven(pixels: Tensor, steps: int, compiled_reference: bool = False) -> Contender:
    """As in training: a call draws an epoch's order and table, uploads them, and makes its batches."""
    stored, device, epochs = RawBatch.of(pixels), pixels.device, count()
    build = partial(Augmenter, CHAIN, stored.shape, RGB, Scaling.eight_bit(3), device)
    reference = build(route="reference")
    augment = torch.compile(reference, dynamic=False) if compiled_reference else build()

    def make_batch(indices: Tensor, table: Tensor, augment: Callable[..., Tensor] = augment) -> Tensor:
        mixed_targets(functional.one_hot(indices % CLASSES, CLASSES).float(), table)
        return augment(stored._replace(offsets=stored.offsets[indices]), table)

    def draw_epoch() -> list[tuple[Tensor, Tensor]]:
        tables = torch.from_numpy(draw(CHAIN, (next(epochs),), steps, BATCH, stored.shape)).to(device)
        return list(zip(torch.randint(len(pixels), (steps, BATCH), device=device), tables, strict=True))

    step = CudaGraph(make_batch) if device.type == "cuda" else make_batch

    def epoch() -> None:
        for indices, table in draw_epoch():
            step(indices, table)

    indices, table = draw_epoch()[0]
    first_call = seconds_for(partial(make_batch, indices, table))  # which compiles
    error = float((make_batch(indices, table) - make_batch(indices, table, reference)).abs().max())
    return Contender(epoch, steps * BATCH, DETAILS | {"max_error": error, "first_call_seconds": first_call})


def _batched(transform: Callable[[Tensor], Tensor], pixels: Tensor, gates: str) -> Contender:
    def make_batch() -> None:
        indices = torch.randint(len(pixels), (BATCH,), device=pixels.device)
        _cutmix(transform(pixels[indices].permute(0, 3, 1, 2)), indices % CLASSES)

    return Contender(make_batch, BATCH, DETAILS | {"gates": gates})


def _in_workers(
    stack: Callable[[list[Tensor]], Tensor], side: int, pool: Executor, workers: int
) -> Contender:
    """A process on each core makes whole batches, and is spared a DataLoader's cost of delivering them."""
    batches = workers * BATCHES_PER_WORKER

    def make_batches() -> None:
        list(pool.map(partial(_worker_batch, stack), [side] * batches))

    return Contender(make_batches, batches * BATCH, DETAILS | {"processes": workers}, warm_up_calls=1)


def _worker_batch(stack: Callable[[list[Tensor]], Tensor], side: int) -> None:
    indices, pixels = torch.randint(STORED_IMAGES, (BATCH,)), _scenes(side)
    images, _ = _cutmix(stack([pixels[index] for index in indices.tolist()]), indices % CLASSES)
    peer_chains.to_float(images)


def _with_pil(images: list[Tensor]) -> Tensor:
    transform = peer_chains.pil_chain(CHAIN)
    return torch.stack([transform(Image.fromarray(image.numpy())) for image in images])


def _with_v2(images: list[Tensor]) -> Tensor:
    transform = peer_chains.v2_chain(CHAIN)
    return torch.stack([transform(image.permute(2, 0, 1).contiguous()) for image in images])


def _with_albumentations(images: list[Tensor]) -> Tensor:
    transform = peer_chains.albumentations_chain(CHAIN)
    # Stacked with the bands last, as OpenCV leaves them, which spares a transposition.
    return torch.stack([transform(image.numpy()).permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)


def _with_kornia(images: list[Tensor]) -> Tensor:
    return peer_chains.kornia_chain(CHAIN)(torch.stack(images).permute(0, 3, 1, 2).contiguous())


_WORKER_PEERS = {
    "albumentations": _with_albumentations,
    "torchvision v2": _with_v2,
    "PIL": _with_pil,
    "kornia": _with_kornia,
}


@cache
def _scenes(side: int) -> Tensor:
    """Blocks of colour. On pure noise the peers' HSV code would mispredict more than on real imagery."""
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(
        16, 240, (STORED_IMAGES, side // 8, side // 8, 3), generator=generator, dtype=torch.uint8
    )
    return blocks.repeat_interleave(8, dim=1).repeat_interleave(8, dim=2)
