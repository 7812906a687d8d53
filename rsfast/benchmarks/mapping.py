"""`bench map`: how much of the frozen model's rate is left once files are read and results are written."""

import math
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

from rsfast.benchmarks.inference import SIDE
from rsfast.benchmarks.measure import ROUNDS, Contender, Row, compare, memory_row
from rsfast.benchmarks.subjects import subject
from rsfast.data.generated import write_scenes
from rsfast.data.images import find_images, read_images
from rsfast.data.parallel import cores
from rsfast.imagery.bands import RGB
from rsfast.inference.engine import Engine
from rsfast.inference.predictor import Predictor
from rsfast.inference.probes import random_images
from rsfast.models.classifier import Card, Classifier
from rsfast.models.model_file import save_model
from rsfast.runtime.console import note
from rsfast.runtime.device import Runtime
from rsfast.runtime.errors import RsfastError

CLASSES = 45
DEFAULT_IMAGES = {"cpu": 576 * ROUNDS, "gpu": 4096 * ROUNDS}
DISTINCT_IMAGES = 48
MEMORY_SIDES = (10_980, 34_722)  # a Sentinel-2 tile, and ten times its area
TINY_MODEL = "test_efficientnet"  # its activations are small, which leaves the memory that mapping needs
MODEL_ALONE, DECODING_ALONE = "model alone", "decoding alone"


def run(models: Sequence[str] | None, images: int | None, runtime: Runtime, full: bool) -> list[Row]:
    """Each round is a whole job. The engines are prepared in the warm-up, as in `bench inference`."""
    cells_per_side = math.ceil(math.sqrt((images or DEFAULT_IMAGES[runtime.kind]) / ROUNDS))
    rows = []
    for name in models or ["b1"]:
        with tempfile.TemporaryDirectory() as scratch:
            rows += _speed_rows(name, subject(name, SIDE, CLASSES), cells_per_side, runtime, Path(scratch))
    if full and sys.platform == "linux":
        rows += [_memory_row(side, runtime) for side in MEMORY_SIDES]
    return rows


def _speed_rows(
    name: str, model: Classifier, cells_per_side: int, runtime: Runtime, folder: Path
) -> list[Row]:
    from rsfast.imagery.scene import Scene, reading_scenes
    from rsfast.inference.mapping.labelling import cut_ahead  # these need rasterio, and other suites do not
    from rsfast.inference.mapping.mapper import Mapper, Options
    from rsfast.inference.mapping.outputs import Outputs

    card, count = model.card, cells_per_side**2
    if (card.bands, card.dtype) != (RGB, "uint8") or card.size[0] != card.size[1]:
        raise RsfastError(f"`bench map` generates square 8-bit RGB images, which {name} does not take.")
    files, scene = _write_inputs(folder, card, cells_per_side)
    route = Engine(model, runtime).route(math.inf)
    batch = random_images(card, min(count, route.batch_size)).to(runtime.device)
    mapper, outputs = Mapper(model, runtime), Outputs(folder / "map.tif")

    def make_map() -> None:
        outputs.map.unlink(missing_ok=True)  # a finished map would be reused
        mapper.map(scene, outputs, Options())

    def read_scene() -> None:
        with reading_scenes(cores()), closing(Scene(scene)) as opened:
            deque(cut_ahead(opened, card.layout, mapper.plan(opened)[1], Options.min_data), maxlen=0)

    def read_files() -> None:
        deque(read_images(find_images([files]), card.layout), maxlen=0)

    jobs: dict[str, Callable[[], object]] = {
        "predict: rsfast": partial(Predictor(model, runtime).predict, files),
        f"predict: {DECODING_ALONE}": read_files,
        "map: rsfast": make_map,
        f"map: {DECODING_ALONE}": read_scene,
    }
    contenders = {MODEL_ALONE: Contender(partial(route, batch), len(batch), route.describe())}
    contenders |= {job: Contender(call, count, warm_up_calls=1) for job, call in jobs.items()}
    rows = compare(name, contenders, count * ROUNDS)
    for row in rows:
        command, _, row["implementation"] = row["implementation"].rpartition(": ")
        row["subject"] = f"{name}, {command}" if command else name
        row["share_of_model"] = row["images_per_second"] / rows[0]["images_per_second"]
    return rows


def _write_inputs(folder: Path, card: Card, cells_per_side: int) -> tuple[Path, Path]:
    """The same images as a folder of JPEGs and as one scene. A few are repeated, since drawing is slow."""
    side = card.size[0]
    drawn = find_images([write_scenes(folder / "drawn", 6, DISTINCT_IMAGES // 6, side, suffix=".jpg")])
    files = folder / "files"
    files.mkdir()
    for number, file in zip(range(cells_per_side**2), cycle(drawn)):
        (files / f"{number}.jpg").write_bytes(Path(file.name).read_bytes())
    tiles = [file.decode().values for file in drawn]
    return files, _write_scene(folder / "scene.tif", cells_per_side * side, tiles, "deflate")


def _write_scene(path: Path, side: int, tiles: Sequence[np.ndarray], compression: str) -> Path:
    """A GeoTIFF of 10 m pixels, laid with `tiles` in turn."""
    import rasterio
    from rasterio.windows import Window, subdivide

    place = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 300_000, 0, -10, 5_500_000)}
    storage = {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": compression, "zstd_level": 1}
    with rasterio.open(path, "w", "GTiff", side, side, 3, dtype="uint8", **place, **storage) as scene:
        for window, tile in zip(subdivide(Window(0, 0, side, side), *tiles[0].shape[:2]), cycle(tiles)):
            scene.write(tile[: window.height, : window.width].transpose(2, 0, 1), window=window)
    return path


def _memory_row(side: int, runtime: Runtime) -> Row:
    note(f"Mapping {side:,} x {side:,} px")
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch, "model.safetensors"), Path(scratch, "map.tif")
        save_model(subject(TINY_MODEL, SIDE, CLASSES), model)
        flat = np.full((512, 512, 3), 128, np.uint8)  # small on disk, and as large as any other in memory
        scene = _write_scene(Path(scratch, "scene.tif"), side, [flat], "zstd")
        load = "model, scene, out, device = sys.argv[1:]; kept = rsfast.load_model(model, device)"
        work, cells = "rsfast.map(model, scene, out, device=device)", math.ceil(side / SIDE) ** 2
        title = f"memory above a tiny model, {side:,} x {side:,} px"
        return memory_row(title, cells, load, work, model, scene, out, runtime.device)
