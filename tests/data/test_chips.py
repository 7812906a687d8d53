import json
import zipfile
from itertools import combinations

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, reject, settings
from hypothesis import strategies as st

from rsfast.api.chips import chips
from rsfast.data.splits import make_split
from rsfast.runtime.errors import RsfastError
from tests.data.making import noise, save_raster

rasterio, shapely, pyogrio = map(pytest.importorskip, ("rasterio", "shapely", "pyogrio"))
warp = pytest.importorskip("rasterio.warp")
scenes_module = pytest.importorskip("rsfast.data.chipping.scenes")
box, Point = shapely.box, shapely.Point

UTM, NEXT_UTM, LON_LAT, MERCATOR = "EPSG:32633", "EPSG:32634", "EPSG:4326", "EPSG:3857"
GRID = rasterio.Affine(10, 0, 700_000, 0, -10, 5_000_000)  # shapes below are in its columns and rows
TWO_FIELDS = [(box(0, 0, 16, 8), "a"), (box(40, 40, 48, 56), "b")]
THEIR_CHIPS = {(0, 0): "a", (8, 0): "a", (40, 40): "b", (40, 48): "b"}


def on_ground(shape, crs=UTM):
    return shapely.transform(shape, lambda at: np.transpose(warp.transform(UTM, crs, *(GRID @ tuple(at.T)))))


def save_scene(path, pixels=None, **options):
    save_raster(
        path, noise((64, 64, 3)) if pixels is None else pixels, **{"crs": UTM, "transform": GRID} | options
    )
    return path


def save_labels(path, features, crs=UTM, stated=True, field="kind", **options):
    shapes, values = zip(*features, strict=True)
    binary = np.array([shape and on_ground(shape, crs).wkb for shape in shapes], object)
    values = np.array(values, object if isinstance(values[0], str) else None)
    crs = crs if stated else None
    pyogrio.raw.write(path, binary, [values], [field], geometry_type="Unknown", crs=crs, **options)
    return path


@pytest.fixture
def cut(tmp_path):
    def cut(labels=TWO_FIELDS, scenes=None, **options):
        if isinstance(labels, list):
            labels = save_labels(tmp_path / "labels.geojson", labels)
        scenes = scenes or save_scene(tmp_path / "scene.tif")
        return chips(scenes, labels=labels, **{"field": "kind", "size": 8} | options)

    return cut


def corner(path):
    return tuple(int(each[1:]) for each in path.rpartition("/")[2].split("_"))


def placed(data):
    return {corner(path): data.classes[label] for path, label in zip(data.paths, data.labels, strict=True)}


@pytest.mark.parametrize("format", ["ffcv", "dali"])
def test_chips_hold_the_scenes_pixels_in_the_chosen_bands(cut, tmp_path, format):
    pixels = noise((64, 64, 4), "uint16", 9000)
    scene = save_scene(tmp_path / "s2.tif", pixels, names=("B02", "B03", "B04", "B08"))
    data = cut(scenes=[scene, scene], bands="B8,1", format=format)
    assert (placed(data), len(data)) == (THEIR_CHIPS, 4)
    assert (data.name, data.bands, data.pixel_metres) == ("labels", ("B08", "B02"), 10)
    for (column, row), (image, _) in zip(map(corner, data.paths), data, strict=True):
        np.testing.assert_array_equal(image, pixels[row : row + 8, column : column + 8, [3, 0]], strict=True)


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    ("file", "crs", "stated"),
    [
        ("x.geojson", LON_LAT, True),
        ("x.gpkg", MERCATOR, True),
        ("x.shp", NEXT_UTM, True),
        *((file, UTM, False) for file in ("x.geojson", "x.gpkg", "x.shp")),
    ],
)
def test_any_format_and_crs_gives_the_same_chips(cut, tmp_path, capsys, file, crs, stated):
    features = [(shape, {"a": "forêt", "b": "水"}[label]) for shape, label in TWO_FIELDS]
    data = cut(save_labels(tmp_path / file, features, crs, stated, field="KIND"))
    assert (placed(data).keys(), data.classes) == (THEIR_CHIPS.keys(), ("forêt", "水"))
    assert ("taken to be EPSG:32633" in capsys.readouterr().err) != stated


def test_a_zipped_folder_of_shapefiles(cut, tmp_path):
    for number, feature in enumerate(TWO_FIELDS):
        save_labels(tmp_path / f"part{number}.shp", [feature])
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        archive.writestr("__MACOSX/survey/._part0.shp", "resource fork")
        for file in tmp_path.glob("part*"):
            archive.write(file, f"survey/{file.name}")
    assert placed(cut(tmp_path / "x.zip")) == THEIR_CHIPS


@pytest.mark.parametrize("file", ["x.geojson", "x.zip"])
def test_a_geojson_feature_without_its_type_is_not_lost_in_silence(cut, tmp_path, file):
    content = json.loads(save_labels(tmp_path / "x.geojson", TWO_FIELDS * 2).read_text())
    del content["features"][1]["type"]
    (tmp_path / "x.geojson").write_text(json.dumps(content), "utf-8-sig")
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        archive.write(tmp_path / "x.geojson", "survey/x.geojson")
    with pytest.raises(RsfastError, match="1 of the 4 features"):
        cut(tmp_path / file)


def test_layers_that_have_the_field_are_joined_unless_one_is_named(cut, tmp_path):
    file = save_labels(tmp_path / "x.gpkg", [(box(0, 0, 64, 64), "all")], field="title", layer="outline")
    save_labels(file, TWO_FIELDS[:1], LON_LAT, layer="north")
    save_labels(file, TWO_FIELDS[1:], layer="south")
    assert placed(cut(file)) == THEIR_CHIPS
    assert cut(file, layer="south").classes == ("b",)


def test_parts_holes_small_polygons_and_points(cut, capsys):
    parts = shapely.MultiPolygon([box(0, 32, 8, 40), box(20, 34, 22, 36)])
    line = shapely.LineString([(0, 60), (9, 60)])
    features = [
        (box(0, 0, 24, 24) - box(10, 10, 14, 14), "ring"),
        (shapely.GeometryCollection([parts, line]), "parts"),
        (shapely.MultiPoint([(40.2, 40.2), (61.5, 20.2), (63.9, 50.2), (900, 900)]), "points"),
        (line, "line"),
        (None, "nothing"),
    ]
    data = cut(features)
    ring = {(column, row): "ring" for column in (0, 8, 16) for row in (0, 8, 16) if (column, row) != (8, 8)}
    assert placed(data) == ring | {
        (0, 32): "parts",
        (17, 31): "parts",
        (36, 36): "points",
        (56, 16): "points",
    }
    assert data.skipped == ("scene.tif/x60_y46",)
    notes = capsys.readouterr().err
    assert "2 feature(s) of labels that have no readable" in notes
    assert "1 polygon(s) or point(s) that lie on no scene" in notes


def test_crossed_and_unclosed_rings_are_mended(cut, tmp_path):
    file = save_labels(
        tmp_path / "x.geojson", [(shapely.Polygon([(0, 0), (64, 32), (64, 0), (0, 32)]), "a"), TWO_FIELDS[1]]
    )
    content = json.loads(file.read_text())
    content["features"][1]["geometry"]["coordinates"][0].pop()
    file.write_text(json.dumps(content))
    lobes = {(column, row): "a" for column in (0, 8, 48, 56) for row in (8, 16)}
    assert placed(cut(file)) == lobes | {(40, 40): "b", (40, 48): "b"}


@pytest.mark.parametrize(
    ("values", "classes"),
    [([10, 2, np.nan], ("2", "10")), ([0, 0.5, np.nan], ("0", "0.5")), ([" b", "", None], ("b",))],
)
def test_labels_become_class_names_and_nulls_are_left_out(cut, capsys, values, classes):
    assert cut([(Point(10 + 20 * at, 10), value) for at, value in enumerate(values)]).classes == classes
    assert f"{3 - len(classes)} feature(s) of labels that have no value" in capsys.readouterr().err


def test_chips_that_two_classes_claim_are_dropped(cut):
    features = [
        (box(0, 0, 16, 8), "a"),
        (box(8, 0, 24, 8), "b"),  # shares a chip with the first
        (box(0, 16, 16, 24), "a"),
        (Point(4.2, 19.2), "b"),  # lies in the polygon above
        (box(0, 40, 8.3, 48), "a"),
        (box(7.8, 40, 16, 48), "b"),  # overlaps its neighbour by a sliver
        (Point(40.1, 40.1), "a"),
        (Point(40.2, 40.2), "b"),  # in the same pixel
        (box(40, 0, 64, 24) - box(50, 10, 54, 14), "a"),
        (box(50, 10, 54, 14), "b"),  # whose chip would be mostly of its surroundings
    ]
    data = cut(features)
    kept = {(0, 0): "a", (16, 0): "b", (8, 16): "a", (0, 40): "a", (8, 40): "b"}
    assert {at: label for at, label in placed(data).items() if at[0] < 40} == kept
    assert sorted(map(corner, data.skipped)) == [
        (0, 15),
        (0, 16),
        (8, 0),
        (8, 0),
        (36, 36),
        (36, 36),
        (48, 8),
    ]


@pytest.mark.parametrize("kind", ["value", "nan", "mask", "alpha", "palette"])
def test_chips_that_are_mostly_missing_are_dropped_and_counted(cut, tmp_path, capsys, kind):
    missing = np.zeros((64, 64), bool)
    missing[:5, :8] = missing[:4, 8:16] = True  # over half of one chip, and half of the next
    pixels = (
        noise((64, 64, {"alpha": 4, "palette": 1}.get(kind, 3)), "float32" if kind == "nan" else "uint8", 255)
        + 1
    )
    if kind == "alpha":
        pixels[..., 3] = np.where(missing, 0, 255)
        pixels[5, :, 3] = 128  # a feathered edge
    elif kind != "mask":
        pixels[missing] = np.nan if kind == "nan" else 0
        pixels[40:, :, 1:] = pixels[0, 0, 1:]  # one band with a value is enough
    scene = save_scene(tmp_path / "x.tif", pixels, nodata=0 if kind in ("value", "palette") else None)
    with rasterio.open(scene, "r+") as file:
        if kind == "mask":
            file.write_mask(~missing)
        if kind == "palette":
            file.write_colormap(1, {value: (value, 9, 9, 255) for value in range(256)})
    data = cut(scenes=scene)
    assert (data.skipped, len(data), data.bands) == (("x.tif/x0_y0",), 3, ("red", "green", "blue"))
    assert "1 chip(s) that are mostly nodata" in capsys.readouterr().err


def test_dark_near_infrared_is_not_transparency(cut, tmp_path):
    pixels = noise((64, 64, 4))
    pixels[:8, :16, 3] = 0
    data = cut(scenes=save_scene(tmp_path / "x.tif", pixels))
    assert (len(data), data.shape) == (4, (8, 8, 4))


def test_near_infrared_is_kept_however_little_of_the_scene_has_data(cut, tmp_path):
    pixels = np.zeros((400, 400, 4), np.uint8)
    pixels[40:56, 40:56] = noise((16, 16, 4))
    assert cut(scenes=save_scene(tmp_path / "x.tif", pixels), labels=TWO_FIELDS[1:]).shape == (8, 8, 4)
    pixels[40:56, 40:56, 3] = 255
    assert cut(scenes=save_scene(tmp_path / "x.tif", pixels), labels=TWO_FIELDS[1:]).shape == (8, 8, 3)


def test_one_scenes_transparency_is_not_stored_as_the_others_near_infrared(cut, tmp_path):
    scenes = [save_scene(tmp_path / f"{name}.tif", noise((64, 64, 4))) for name in "ab"]
    opaque = np.dstack([noise((64, 64, 3)), np.full((64, 64), 255, np.uint8)])
    scenes.append(save_scene(tmp_path / "rgba.tif", opaque))
    with pytest.raises(RsfastError, match=r"rgba\.tif: has transparency where band 4"):
        cut(scenes=scenes)
    assert len(cut(scenes=scenes, bands="1,2,3")) == 12


def test_complex_numbers_and_mixed_types_are_refused_once_for_the_scene(cut, tmp_path):
    with pytest.raises(RsfastError, match=r"^\S*radar\.tif: holds complex numbers"):
        cut(scenes=save_scene(tmp_path / "radar.tif", np.ones((64, 64, 1), np.complex64)))
    (tmp_path / "stack.vrt").write_text(
        f'<VRTDataset rasterXSize="64" rasterYSize="64"><SRS>{UTM}</SRS>'
        f"<GeoTransform>{','.join(map(str, GRID.to_gdal()))}</GeoTransform>"
        '<VRTRasterBand dataType="Byte"/><VRTRasterBand dataType="UInt16"/></VRTDataset>'
    )
    with pytest.raises(RsfastError, match=r"stack\.vrt: has bands of different value types"):
        cut(scenes=tmp_path / "stack.vrt")


def test_scenes_of_other_pixel_sizes_are_resampled_to_the_first(cut, tmp_path):
    coarse = np.kron(noise((8, 8, 3)), np.ones((8, 8, 1), np.uint8))
    fine = save_scene(
        tmp_path / "fine.tif", coarse.repeat(2, 0).repeat(2, 1), transform=GRID @ GRID.scale(0.5)
    )
    data = cut(scenes=[save_scene(tmp_path / "coarse.tif", coarse), fine])
    assert (data.paths[5], data.pixel_metres) == ("fine.tif/x16_y0", 10)
    images = [image for image, _ in data]
    np.testing.assert_array_equal(images[:4], images[4:])
    assert data.groups[:4].tolist() == data.groups[4:].tolist()


def test_labels_and_scenes_all_over_the_globe(cut, tmp_path):
    spots = {"fiji": (179.9995, -17, 32760), "chile": (-70, -30, 32719), "pole": (0, -89.9999, 3031)}
    scenes, features = [], []
    for name, (lon, lat, code) in spots.items():
        (x,), (y,) = warp.transform(LON_LAT, f"EPSG:{code}", [lon], [lat])
        grid = rasterio.Affine(10, 0, x - 322, 0, -10, y + 322)
        scenes.append(save_scene(tmp_path / f"{name}.tif", crs=f"EPSG:{code}", transform=grid))
        features.append((Point(lon, lat).wkb, name))
    features.append((box(-160, -50, -10, 70).wkb, "chile"))  # far larger than its scene's projection can take
    binary, names = (np.array(each, object) for each in zip(*features, strict=True))
    pyogrio.raw.write(tmp_path / "x.gpkg", binary, [names], ["kind"], geometry_type="Unknown", crs=LON_LAT)
    data = cut(tmp_path / "x.gpkg", scenes, size=32)
    assert {"fiji.tif/x16_y16", "pole.tif/x17_y17", "chile.tif/x32_y32"} <= set(data.paths)
    assert [path.partition(".")[0] for path in data.paths] == [data.classes[label] for label in data.labels]


def test_a_dense_stride_keeps_most_chips_and_splits_near_the_ratio(cut, tmp_path):
    scene = save_scene(tmp_path / "x.tif", noise((160, 160, 3)))
    data = cut([(box(0, 0, 160, 140), "a"), (box(0, 148, 24, 156), "rare")], scene, stride=4)
    assert len(data) + len(data.skipped) == 39 * 34 + 5
    assert len(data.skipped) < len(data) / 3
    for seed in range(5):
        split = make_split(data, 0.7, seed, 0)
        assert len(split.train) / (len(split.train) + len(split.test)) == pytest.approx(0.7, abs=0.05)
        assert set(data.labels[split.train]) == set(data.labels[split.test]) == {0, 1}


def test_blocks_keep_separate_polygons_whole(cut, tmp_path):
    fields = [
        (box(x, y, x + 16, y + 16), "ab"[(x + y) // 20 % 2])
        for x in range(0, 200, 20)
        for y in range(0, 200, 20)
    ]
    data = cut(fields, save_scene(tmp_path / "x.tif", noise((200, 200, 3))), stride=4)
    homes = {
        (column // 20, row // 20, group)
        for (column, row), group in zip(placed(data), data.groups, strict=True)
    }
    assert (len(homes), len(data), data.skipped) == (100, 900, ())


coordinates = st.integers(4, 90)
shapes = st.builds(Point, coordinates, coordinates) | st.builds(
    lambda x, y, width, height: box(x, y, x + width, y + height),
    coordinates,
    coordinates,
    *[st.integers(2, 45)] * 2,
)
other_grids = st.tuples(
    st.sampled_from([UTM, NEXT_UTM, MERCATOR, LON_LAT]),
    st.floats(-20, 40),
    st.sampled_from([1, 0.6, 1.5]),
    st.sampled_from([0, 30]),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(shapes, st.sampled_from("aab")), min_size=8, max_size=20),
    st.lists(other_grids, max_size=2),
    st.integers(3, 10),
    st.none() | st.floats(0.5, 0.9),
    st.integers(0, 99),
)
def test_overlapping_chips_never_land_on_two_sides(cut, tmp_path, features, grids, stride, ratio, seed):
    scenes = {"0.tif": (UTM, GRID)}
    for number, (crs, shift, scale, angle) in enumerate(grids, 1):
        origin, beside = (on_ground(Point(shift + step, shift), crs) for step in (0, scale))
        pixel = origin.distance(beside)
        scenes[f"{number}.tif"] = (
            crs,
            rasterio.Affine(pixel, 0, origin.x, 0, -pixel, origin.y) @ GRID.rotation(angle),
        )
    files = [
        save_scene(tmp_path / name, noise((100, 100, 3)), crs=crs, transform=grid)
        for name, (crs, grid) in scenes.items()
    ]
    data = cut(features, files, stride=stride, name="any")
    assume(data.groups.max() >= 5)

    sides = {scene.name: scene.side for scene in scenes_module.survey_scenes(files, 8)}

    def outline(path):
        name, (column, row) = path.partition("/")[0], corner(path)
        (crs, grid), square = scenes[name], box(column, row, column + sides[name], row + sides[name])
        return shapely.transform(
            square, lambda at: np.transpose(warp.transform(crs, UTM, *(grid @ tuple(at.T))))
        )

    outlines = np.array([outline(path) for path in data.paths])
    try:
        split = make_split(data, ratio, seed, 0.1)
    except RsfastError:  # so few chips, so close together, leave nothing to hold out
        reject()
    grounds = [shapely.union_all(outlines[side]) for side in vars(split).values()]
    for one, other in combinations(grounds, 2):
        assert (one & other).buffer(-0.1).is_empty  # in metres: a hundredth of a pixel
    assert shapely.distance(grounds[0], grounds[2]) > 30  # metres, which is nearly half a chip


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field": "class"}, "no field 'class'. Choose among kind"),
        ({"layer": "roads"}, "no layer 'roads'. Choose among labels"),
        ({"stride": 0}, "--stride"),
        ({"size": 0}, "--size"),
        ({"size": 65}, "No chip is left"),
        ({"bands": "nir"}, "no band 'nir'"),
        ({"scenes": "gone.tif"}, "does not exist"),
        ({"scenes": __file__}, "Give a whole image"),
        ({"labels": "gone.gpkg"}, "does not exist"),
        ({"labels": __file__}, "Give a GeoJSON"),
        ({"labels": [(Point(-900, 0), "a")]}, "No label lies on a scene.*EPSG:32633"),
        ({"labels": [(Point(9, 9), "")]}, "no polygon or point with a value"),
        ({"labels": [(Point(9, 9), "Sea"), (Point(30, 9), "sea")]}, "look like one"),
    ],
)
def test_bad_input_is_refused(cut, options, message):
    with pytest.raises(RsfastError, match=message):
        cut(**options)


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_scenes_that_cannot_be_used_are_named(cut, tmp_path):
    good = save_scene(tmp_path / "good.tif")
    with pytest.raises(RsfastError, match=r"plain\.tif is not georeferenced"):
        cut(scenes=save_scene(tmp_path / "plain.tif", crs=None))
    with pytest.raises(RsfastError, match=r"deep\.tif/x0_y0: expected values from about 0 to 255"):
        cut(
            scenes=[
                good,
                save_scene(tmp_path / "also.tif"),
                save_scene(tmp_path / "deep.tif", noise((64, 64, 3), "uint16", 9000)),
            ]
        )
    with pytest.raises(RsfastError, match="the scenes have several"):
        cut(
            save_labels(tmp_path / "x.shp", TWO_FIELDS, stated=False),
            [good, save_scene(tmp_path / "x.tif", crs=NEXT_UTM)],
        )
    with pytest.raises(RsfastError, match="larger --stride"):
        cut(
            [(box(0, 0, 300, 300), "a")],
            save_scene(tmp_path / "x.tif", noise((300, 300, 1))),
            size=64,
            stride=1,
        )
    good.write_bytes(good.read_bytes()[:1000])
    with pytest.raises(RsfastError, match=r"good\.tif: cannot be decoded"):
        cut(scenes=good)


def test_a_field_is_never_on_two_sides_and_test_chips_keep_a_gap(cut, tmp_path):
    fields = [
        (box(48 * x, 48 * y, 48 * x + 48, 48 * y + 48), "abc"[(x + y) % 3])
        for x in range(4)
        for y in range(3)
    ]
    data = cut(fields, save_scene(tmp_path / "wide.tif", noise((144, 192, 3))))
    corners = np.array(list(map(corner, data.paths)))
    for seed in range(3):
        split = make_split(data, 0.7, seed, 0)
        train, test = corners[split.train], corners[split.test]
        assert not set(map(tuple, train // 48)) & set(map(tuple, test // 48))
        assert np.abs(train[:, None] - test).max(axis=2).min() >= 16


def test_the_labels_of_one_stated_site_are_one_group(cut, tmp_path):
    rows = [
        (*(GRID @ at), kind, site)
        for at, kind, site in [((4, 4), "a", "x"), ((56, 56), "b", "X"), ((4, 56), "a", "y")]
    ]
    (tmp_path / "plots.csv").write_text(
        "x,y,kind,site_id\n" + "".join("{},{},{},{}\n".format(*row) for row in rows)
    )
    data = cut(tmp_path / "plots.csv")
    groups = dict(zip(map(corner, data.paths), data.groups, strict=True))
    assert groups[0, 0] == groups[52, 52] != groups[0, 52]


@pytest.mark.parametrize("encoding", ["UTF-8", "ISO-8859-1"])
def test_a_shapefile_without_a_cpg_keeps_its_names(cut, tmp_path, encoding):
    path = save_labels(
        tmp_path / "fields.shp",
        [(box(0, 0, 8, 8), "forêt"), (box(40, 40, 48, 48), "maïs")],
        encoding=encoding,
    )
    path.with_suffix(".cpg").unlink(missing_ok=True)
    assert cut(path).classes == ("forêt", "maïs")


@pytest.mark.parametrize("west", [200, 180 - 32e-4])
def test_longitudes_go_round(cut, tmp_path, west):
    place = rasterio.Affine(1e-4, 0, west, 0, -1e-4, -17)
    scene = save_scene(tmp_path / "pacific.tif", crs=LON_LAT, transform=place)
    points = [place @ (column, 12) for column in (12, 52)]
    rows = "".join(f"{(x + 180) % 360 - 180},{y},{kind}\n" for (x, y), kind in zip(points, "ab", strict=True))
    (tmp_path / "plots.csv").write_text(f"longitude,latitude,kind\n{rows}")
    assert placed(cut(tmp_path / "plots.csv", scene)) == {(8, 8): "a", (48, 8): "b"}


@pytest.mark.parametrize("form", ["netcdf", "control points"])
def test_any_georeference_that_gdal_reads_counts(cut, tmp_path, form):
    pixels = noise((64, 64, 3))
    if form == "netcdf":
        pytest.importorskip("rasterio.shutil").copy(
            save_scene(tmp_path / "plain.tif", pixels), scene := tmp_path / "scene.nc", driver="netCDF"
        )
    else:
        control = pytest.importorskip("rasterio.control").GroundControlPoint
        points = [control(y, x, *(GRID @ (x, y))) for x in (0, 64) for y in (0, 64)]
        scene = save_scene(tmp_path / "raw.tif", pixels, transform=None, gcps=points)
    data = cut(scenes=scene)
    assert placed(data) == THEIR_CHIPS
    np.testing.assert_array_equal(data[0][0], pixels[:8, :8])
