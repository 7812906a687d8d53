"""The whole job: a scene in, a map and its companions out."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from hashlib import file_digest
from pathlib import Path

import numpy as np
import torch
import xxhash

from rsfast.data.parallel import cores
from rsfast.imagery.ground import pixel_metres
from rsfast.imagery.scene import Scene, files_of, reading_scenes
from rsfast.inference.engine import Engine
from rsfast.inference.mapping.cells import Axis, Block
from rsfast.inference.mapping.geotiff import stored_summary, write_map
from rsfast.inference.mapping.labelling import Labeller, cut_ahead
from rsfast.inference.mapping.legend import write_gdal_names, write_qgis_style
from rsfast.inference.mapping.outlines import write_outlines
from rsfast.inference.mapping.outputs import Outputs
from rsfast.inference.mapping.preview import write_preview
from rsfast.inference.mapping.suitability import doubts_about, window_size
from rsfast.inference.mapping.summary import Summary, add_up
from rsfast.inference.mapping.workspace import Workspace, open_workspace
from rsfast.models.classifier import Classifier
from rsfast.runtime.console import note, progress
from rsfast.runtime.device import Runtime
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import atomic

FORMAT_VERSION = 2  # of saved blocks and of the map; a change to either's meaning must raise it
BATCHES_PER_BLOCK = 8  # what an interruption can cost
MOST_BLOCK_BYTES = 96 << 20
MOST_BLOCK_CELLS = 1 << 14
MOST_STRIDE = 1_000_000
MOSTLY_EMPTY = (
    "Cells that are mostly nodata have doubtful classes ({:,} here). --min-data 0.5 leaves them out."
)


@dataclass(frozen=True)
class Options:
    stride: int | None = None  # by default the ground of one of the model's images
    min_data: float = 0.0
    tta: bool = False

    def __post_init__(self) -> None:
        if self.stride is not None and not 1 <= self.stride <= MOST_STRIDE:
            raise RsfastError(f"--stride must be from 1 to {MOST_STRIDE:,}, not {self.stride}.")
        if not 0 <= self.min_data <= 1:
            raise RsfastError(f"--min-data takes a share from 0 to 1, not {self.min_data}.")


class Mapper:
    """A trained model, ready for scenes."""

    def __init__(self, model: Classifier, runtime: Runtime) -> None:
        self._model, self._runtime = model, runtime
        self._layout = model.card.layout
        self._model_hash = _hash_of(model)
        self._engine = Engine(model, runtime)

    def map(self, path: Path, outputs: Outputs, options: Options) -> Summary:
        """Write whatever `outputs` still lack."""
        with reading_scenes(cores()), closing(Scene(path)) as scene:
            files = files_of(path)
            outputs.check_against(files)
            outputs.check_replaceable()
            if outputs.geojson and pixel_metres(scene.grid) is None:
                raise RsfastError(
                    f"GeoJSON needs longitudes and latitudes, and {path} has no place on the Earth. "
                    "Give it a CRS and a transform, or leave out --geojson."
                )
            job = self._job(files, options)
            with open_workspace(outputs, job) as workspace:
                if summary := stored_summary(outputs.map, job):
                    note(f"Reusing the finished map {outputs.map}")
                    _say(summary["warnings"])
                else:
                    summary = self._make_map(scene, outputs, options, workspace, job)
                _write_companions(outputs, summary)
        return summary

    def plan(self, scene: Scene, stride: int | None = None) -> tuple[Block, list[Block]]:
        """All the cells, and the blocks that they are worked in."""
        sides = zip((scene.grid.height, scene.grid.width), window_size(scene, self._model.card), strict=True)
        whole = Block(*(Axis.whole(length, window, stride or window) for length, window in sides))
        most_cells = BATCHES_PER_BLOCK * self._engine.usual_batch_size
        most_pixels = MOST_BLOCK_BYTES // (scene.value_bytes * len(self._layout.bands))
        return whole, whole.split(min(most_cells, MOST_BLOCK_CELLS), most_pixels, scene.tile_height)

    def _make_map(
        self, scene: Scene, outputs: Outputs, options: Options, workspace: Workspace, job: str
    ) -> Summary:
        outputs.check_companions()
        card = self._model.card
        whole, blocks = self.plan(scene, options.stride)
        doubts = _say(doubts_about(scene, card, blocks))
        self._label(scene, blocks, options, workspace)
        areas, mostly_empty = add_up(map(workspace.load, range(len(blocks))), card.classes)
        if mostly_empty:
            doubts += _say([MOSTLY_EMPTY.format(mostly_empty)])
        summary = Summary(
            classes=list(card.classes),
            areas=areas,
            shape=list(whole.shape),
            stride=[axis.stride for axis in whole],
            scene_shape=[axis.length for axis in whole],
            warnings=doubts,
        )
        with atomic(outputs.map) as scratch:
            write_map(scratch, scene.grid, blocks, workspace.load, job, summary)
            for of_an_earlier_map in outputs.companions:
                of_an_earlier_map.unlink(missing_ok=True)
        return summary

    def _label(self, scene: Scene, blocks: Sequence[Block], options: Options, workspace: Workspace) -> None:
        """Save every block that the workspace lacks."""
        left = {index: block for index, block in enumerate(blocks) if not workspace.has(index)}
        cells = sum(block.size for block in blocks)
        if done := cells - sum(block.size for block in left.values()):
            note(f"Resuming with {done:,} of {cells:,} cells done.")
        label = Labeller(self._engine, cells, options.tta)
        with (
            closing(cut_ahead(scene, self._layout, list(left.values()), options.min_data)) as cuts,
            progress("Mapping", cells, done) as advance,
        ):
            for index, cut in zip(left, cuts, strict=True):
                workspace.save(index, label(cut))
                advance(cut.mapped.size)

    def _job(self, files: Sequence[Path], options: Options) -> str:
        """A name for everything that decides the map. Files count by content: dates can stay or change."""
        parts = [FORMAT_VERSION, self._model_hash, self._runtime.device.type, asdict(options)]
        for path in files:
            with path.open("rb") as file:
                parts.append(file_digest(file, xxhash.xxh3_128).hexdigest())
        return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def _hash_of(model: Classifier) -> str:
    architectures = [network.architecture for network in model.networks]
    card = [value for value in vars(model.card).values() if not isinstance(value, np.ndarray)]
    digest = xxhash.xxh3_128(ascii((card, architectures, model.weights, model.mix)).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def _write_companions(outputs: Outputs, summary: Summary) -> None:
    """Any that exist belong to this map, and may bear the user's changes."""
    writers = {
        outputs.gdal_names: partial(write_gdal_names, classes=summary["classes"]),
        outputs.qgis_style: partial(write_qgis_style, classes=summary["classes"]),
        outputs.preview: partial(write_preview, map_path=outputs.map, summary=summary),
    }
    for target, write in writers.items():
        if not target.exists():
            with atomic(target) as scratch:
                write(scratch)
    if outputs.geojson:
        with atomic(outputs.geojson) as scratch:
            write_outlines(scratch, outputs.map, summary)


def _say(warnings: list[str]) -> list[str]:
    for warning in warnings:
        note(f"Warning: {warning}")
    return warnings
