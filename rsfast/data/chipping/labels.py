"""The labelled polygons and points of a vector file."""

import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio import CRS

from rsfast.data.chipping.shapes import Shapes, crs_name, repaired
from rsfast.data.labels import GROUP_FIELDS, is_missing
from rsfast.data.sources.files import composed, is_clutter
from rsfast.runtime.console import note
from rsfast.runtime.errors import RsfastError

ZIPPED_SUFFIXES = (".shp", ".gpkg", ".geojson", ".fgb", ".kml", ".gml", ".tab", ".gdb/gdb")
FORMATS = "a GeoJSON, a GeoPackage, a Shapefile with its .shx and .dbf, a geodatabase or a CSV of points"
CSV_OPTIONS = {
    "X_POSSIBLE_NAMES": "lon,long,longitude,lng,x,easting",
    "Y_POSSIBLE_NAMES": "lat,latitude,y,northing",
}
FIRST_MULTIPART_TYPE = shapely.GeometryType.MULTIPOINT


class Layer(NamedTuple):
    shapes: Shapes
    labels: np.ndarray  # each shape's class name
    sites: np.ndarray  # each shape's group, or ""


class _Source(NamedTuple):
    file: str  # as GDAL names it
    layer: str
    fields: list[str]


def read_labels(path: Path, field: str, layer: str | None, scene_crss: Sequence[CRS]) -> list[Layer]:
    """Every layer that has `field`, or only the one named, with a shape for each part of each feature."""
    if not path.exists():
        raise RsfastError(f"'{path}' does not exist. Give --labels {FORMATS}.")
    try:
        # GDAL warns of each unclosed ring, and those are mended here.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            sources = _choose(path, list(_sources(path)), field, layer)
            layers = [each for source in sources if (each := _read(source, field, scene_crss))]
    except (DataSourceError, DataLayerError, zipfile.BadZipFile) as error:
        cause = str(error).partition(";")[0].rstrip(".")
        raise RsfastError(f"Cannot read {path} ({cause}). Give {FORMATS}.") from error
    except UnicodeError as error:
        raise RsfastError(f"Cannot read the text in {path} ({error}). Save it as UTF-8.") from error
    if not layers:
        raise RsfastError(
            f"{path} has no polygon or point with a value in '{field}'. Check --field and its geometries."
        )
    return layers


def _sources(path: Path) -> Iterator[_Source]:
    if path.suffix.lower() != ".zip":
        yield from _layers(str(path), path.read_bytes)
        return
    with zipfile.ZipFile(path) as archive:  # GDAL does not look into an archive's folders
        for name in sorted(archive.namelist()):
            if name.lower().endswith(ZIPPED_SUFFIXES) and not any(map(is_clutter, name.split("/"))):
                yield from _layers(
                    f"/vsizip/{path.absolute()}/{name.removesuffix('/gdb')}", partial(archive.read, name)
                )


def _layers(file: str, content: Callable[[], bytes]) -> Iterator[_Source]:
    for layer, _ in pyogrio.list_layers(file):
        about = pyogrio.read_info(file, layer, **_options(file))
        if about["driver"] == "GeoJSON":
            _refuse_unseen_features(layer, content(), about["features"])
        if about["geometry_type"]:
            yield _Source(file, layer, about["fields"].tolist())


def _options(file: str) -> dict[str, Any]:
    if file.lower().endswith(".csv"):
        return CSV_OPTIONS
    if file.lower().endswith(".shp"):  # without a .cpg, GDAL takes even UTF-8 for Latin-1
        with suppress(UnicodeError):
            if pyogrio.read_info(file)["encoding"] == "ISO-8859-1":
                pyogrio.raw.read(file, encoding="UTF-8", read_geometry=False)
                return {"encoding": "UTF-8"}
    return {}


def _refuse_unseen_features(layer: str, geojson: bytes, seen: int) -> None:
    """GDAL passes over an entry of another type without a word."""
    with suppress(ValueError):  # GDAL also reads some files that are not quite JSON
        # The hook keeps only that list of each object, and so no coordinates.
        listed = json.loads(geojson, object_hook=lambda each: each.get("features"))
        if isinstance(listed, list) and len(listed) > seen:
            raise RsfastError(
                f"{len(listed) - seen:,} of the {len(listed):,} features of {layer} would be lost. "
                'Give each of them "type": "Feature".'
            )


def _choose(path: Path, sources: list[_Source], field: str, layer: str | None) -> list[_Source]:
    if not sources:
        raise RsfastError(f"{path} holds no polygons or points. Give {FORMATS}.")
    named = [source for source in sources if layer is None or source.layer == composed(layer)]
    if not named:
        raise RsfastError(f"{path} has no layer '{layer}'. Choose among {_names(sources)}.")
    chosen = [source for source in named if _spelling(field, source)]
    if not chosen:
        fields = ", ".join(dict.fromkeys(name for source in named for name in source.fields))
        remedy = f"Choose among {fields}" if fields else "It has none at all: add one that holds the class"
        raise RsfastError(f"{path} has no field '{field}'. {remedy}.")
    if len(named) > 1:
        note(f"Of {len(named)} layers, using those that have '{field}': {_names(chosen)}. --layer picks one.")
    return chosen


def _names(sources: Sequence[_Source]) -> str:
    return ", ".join(source.layer for source in sources)


def _spelling(field: str, source: _Source) -> str | None:
    """The layer's own name for the field, whose case a Shapefile may have changed."""
    field = composed(field)
    alike = (name for name in source.fields if composed(name).casefold() == field.casefold())
    return field if field in source.fields else next(alike, None)


def _read(source: _Source, field: str, scene_crss: Sequence[CRS]) -> Layer | None:
    label_field, keys = (
        _spelling(field, source),
        {re.sub(r"[\W_]", "", name.lower()): name for name in source.fields},
    )
    site_fields = (keys.get(name + end) for name in GROUP_FIELDS for end in ("", "id", "name"))
    site_field = next((name for name in site_fields if name not in (None, label_field)), None)
    about, _, binary, columns = pyogrio.raw.read(
        source.file,
        source.layer,
        columns=list(filter(None, (label_field, site_field))),
        force_2d=True,
        datetime_as_string=True,
        **_options(source.file),
    )
    texts = {
        name: np.array(list(map(_class_name, each)), object)
        for name, each in zip(about["fields"], columns, strict=True)
    }
    labels = texts[label_field]
    sites = texts.get(site_field, np.full(len(labels), "", object))
    geometries, features = _single_parts(shapely.from_wkb(binary, on_invalid="fix"))
    geometries = repaired(geometries)
    usable = (shapely.get_dimensions(geometries) != 1) & ~shapely.is_empty(geometries)
    usable &= labels[features] != ""

    unlabelled = int((labels == "").sum())
    if unlabelled:
        note(f"Left out {unlabelled:,} feature(s) of {source.layer} that have no value in '{field}'.")
    if shapeless := len(labels) - unlabelled - len(np.unique(features[usable])):
        note(f"Left out {shapeless:,} feature(s) of {source.layer} that have no readable polygon or point.")
    if not usable.any():
        return None
    in_degrees = source.file.lower().endswith(".csv") and keys.keys() & {"lat", "latitude"}
    crs = _stated_crs("EPSG:4326" if in_degrees else about["crs"], geometries[usable]) or _assumed_crs(
        source.layer, scene_crss
    )
    return Layer(Shapes(geometries[usable], crs), labels[features[usable]], sites[features[usable]])


def _class_name(value: Any) -> str:
    """Empty for none. Whole numbers arrive as floats from a field that has nulls."""
    if isinstance(value, np.ndarray | bytes):
        raise RsfastError("That field holds lists or binary data. Give --field one with a name or a number.")
    if isinstance(value, np.floating):
        value = np.format_float_positional(value, trim="-")
    return "" if value is None or is_missing(str(value)) else composed(str(value).strip())


def _single_parts(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The parts of multi-geometries and of nested collections, and the feature that each is from."""
    parts, features = shapely.get_parts(geometries, return_index=True)
    while (shapely.get_type_id(parts) >= FIRST_MULTIPART_TYPE).any():
        parts, parents = shapely.get_parts(parts, return_index=True)
        features = features[parents]
    return parts, features


def _stated_crs(text: str | None, geometries: np.ndarray) -> CRS | None:
    if not text or '["undefined' in text.lower()[:30]:  # a GeoPackage's way to have none
        return None
    crs = CRS.from_user_input(text)
    # A GeoJSON that states no CRS reads as longitude and latitude, even if it holds metres.
    beyond_the_globe = crs.is_geographic and np.abs(shapely.total_bounds(geometries)).max() > 360
    return None if beyond_the_globe else crs


def _assumed_crs(layer: str, scene_crss: Sequence[CRS]) -> CRS:
    if any(crs != scene_crss[0] for crs in scene_crss):
        raise RsfastError(
            f"The labels in {layer} do not state their CRS, and the scenes have several. Give them theirs, "
            "as with `ogr2ogr -a_srs`."
        )
    note(f"The labels in {layer} do not state their CRS, so it is taken to be {crs_name(scene_crss[0])}.")
    return scene_crss[0]
