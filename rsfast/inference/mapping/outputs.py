"""The files that `map` writes, and the check that none of them replaces the user's data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import check_output

# How each output shows that it is ours.
SIGNATURE, JOB_TAG = "rsfast map", "RSFAST_JOB"


@dataclass(frozen=True)
class Outputs:
    map: Path
    geojson: Path | None = None

    def __post_init__(self) -> None:
        if self.map.suffix.lower() not in (".tif", ".tiff"):
            raise RsfastError(f"--out takes the name of a .tif file, not {self.map}.")
        if self.geojson and self.geojson.suffix.lower() not in (".geojson", ".json"):
            raise RsfastError(f"--geojson takes the name of a .geojson file, not {self.geojson}.")

    @property
    def preview(self) -> Path:
        return self.map.with_suffix(".png")

    @property
    def qgis_style(self) -> Path:
        return self.map.with_suffix(".qml")

    @property
    def gdal_names(self) -> Path:
        return self.map.with_name(f"{self.map.name}.aux.xml")

    @property
    def companions(self) -> tuple[Path, ...]:
        return self.gdal_names, self.qgis_style, self.preview

    @property
    def files(self) -> list[Path]:
        return list(filter(None, (self.map, *self.companions, self.geojson)))

    def check_against(self, inputs: Sequence[Path]) -> None:
        for output in self.files:
            for each in inputs:
                if output.exists() and output.samefile(each):
                    raise RsfastError(
                        f"Writing {output} would overwrite {each}, an input. Choose another name."
                    )

    def check_replaceable(self) -> None:
        """An earlier map and its polygons may go, but not a scene or labels that were named by mistake."""
        check_output(self.map, JOB_TAG.encode())
        if self.geojson:
            check_output(self.geojson, SIGNATURE.encode())

    def check_companions(self) -> None:
        """The user named only the map, so a new one replaces no file beside it that is not ours."""
        for path in self.preview, self.qgis_style:
            check_output(path, SIGNATURE.encode())
