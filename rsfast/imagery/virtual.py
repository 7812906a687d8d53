"""Files that GDAL does not open as bands on one grid: NetCDF's variables, and scenes with control points."""

import math
from collections import Counter
from xml.etree.ElementTree import Element, SubElement, tostring

import rasterio
from rasterio import DatasetReader
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.vrt import WarpedVRT

from rsfast.runtime.errors import RsfastError


def on_one_grid(dataset: DatasetReader) -> DatasetReader:
    if dataset.subdatasets and dataset.driver == "netCDF":
        with dataset:
            return _stacked([rasterio.open(name) for name in dataset.subdatasets])
    points, crs = dataset.gcps
    if points and crs and dataset.transform.is_identity:
        has_alpha = dataset.colorinterp[-1].name == "alpha"
        # Without a mark of its own, the empty corners of the rectified scene would count as data.
        return WarpedVRT(dataset, src_crs=crs, add_alpha=dataset.nodata is None and not has_alpha)
    return dataset


def _stacked(variables: list[DatasetReader]) -> DatasetReader:
    """The largest variables of the commonest type, as bands that bear their names."""
    kinds = Counter((each.shape, each.dtypes) for each in variables)
    kind = max(kinds, key=lambda each: (math.prod(each[0]), kinds[each]))
    first, *_ = chosen = [each for each in variables if (each.shape, each.dtypes) == kind]
    if first.count > 1:
        raise RsfastError(f"holds {first.count} dates or levels. Save one of them with gdal_translate.")
    root = Element("VRTDataset", rasterXSize=str(first.width), rasterYSize=str(first.height))
    SubElement(root, "SRS").text = first.crs.to_wkt() if first.crs else ""
    SubElement(root, "GeoTransform").text = ",".join(map(repr, first.transform.to_gdal()))
    for number, each in enumerate(chosen, start=1):
        band = SubElement(
            root, "VRTRasterBand", dataType=typename_fwd[dtype_rev[each.dtypes[0]]], band=str(number)
        )
        facts = {"Description": each.name.rpartition(":")[2].rpartition("/")[2], "NoDataValue": each.nodata}
        for name, fact in (facts | {"Scale": each.scales[0], "Offset": each.offsets[0]}).items():
            if fact is not None:
                SubElement(band, name).text = str(fact)
        SubElement(SubElement(band, "SimpleSource"), "SourceFilename").text = each.name
    return rasterio.open(tostring(root, encoding="unicode"))
