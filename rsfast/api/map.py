"""`map`: a scene to a georeferenced class map."""

from pathlib import Path
from typing import Any

from rsfast.inference.mapping.mapper import Mapper, Options
from rsfast.inference.mapping.outputs import Outputs
from rsfast.inference.predictor import StrPath
from rsfast.models.model_file import model_path, read_model
from rsfast.runtime.device import choose_runtime
from rsfast.runtime.process import tuned_for_batches


@tuned_for_batches()
def map(
    model: StrPath,
    scene: StrPath,
    out: StrPath,
    *,
    stride: int | None = Options.stride,
    min_data: float = Options.min_data,
    tta: bool = Options.tta,
    geojson: StrPath | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Write a GeoTIFF of `scene`'s classes and their confidence, with a pixel for every `stride` of its own.

    Cells with no data, or with a smaller share than `min_data`, are nodata. `geojson` names a file for the
    map as polygons. The same call finishes a job that was interrupted.
    """
    options = Options(stride, min_data, tta)
    outputs = Outputs(Path(out).expanduser(), Path(geojson).expanduser() if geojson else None)
    mapper = Mapper(read_model(Path(model)), choose_runtime(device))
    outputs.check_against([model_path(Path(model))])
    summary = mapper.map(Path(scene).expanduser(), outputs, options)
    return {"path": outputs.map, "preview": outputs.preview, "geojson": outputs.geojson, **summary}
