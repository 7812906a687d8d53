import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from rsfast.api.data import convert
from rsfast.data.images import find_images, read_images
from rsfast.data.scaling import fit_scaling
from rsfast.imagery import image as imagery
from rsfast.imagery.bands import RGB
from rsfast.imagery.decoding import decode
from rsfast.imagery.fitting import Layout, fit, resize
from rsfast.runtime.errors import RsfastError
from tests.data.making import assert_holds, class_folders, noise, raster_folders, save_picture, save_raster


def read_like(data, path):
    (image,) = read_images(
        find_images([path]), replace(data.layout, scaling=fit_scaling(data, np.arange(len(data))))
    )
    return image


def test_odd_pictures_among_ordinary_ones(root):
    expected = class_folders(root, per_class=6)
    pixels, grey = noise(), noise((8, 8))
    opaque = np.tri(8, dtype=np.uint8)[..., None]
    palette = Image.fromarray(pixels).quantize(16)
    odd = {
        "grey": (grey, np.dstack([grey] * 3)),
        "palette": (palette, np.asarray(palette.convert("RGB"))),
        "rgba": (np.dstack([pixels, grey | 1]), pixels),
        "partly clear": (np.dstack([pixels, 255 * opaque]), pixels * opaque),
        "large": (np.full((21, 13, 3), (9, 90, 200), np.uint8), np.full((8, 8, 3), (9, 90, 200), np.uint8)),
    }
    for name, (saved, shown) in odd.items():
        for suffix in (".png", ".tif"):
            save_picture(root / f"a/{name}{suffix}", saved)
            expected[f"a/{name}{suffix}"] = shown
    for suffix in (".jpg", ".tif"):
        save_picture(root / f"b/cmyk{suffix}", Image.new("CMYK", (8, 8), (0, 255, 255, 0)))
        expected[f"b/cmyk{suffix}"] = np.full((8, 8, 3), (255, 0, 0), np.uint8)
    assert_holds(convert(root), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_image_comes_out_as_pillow_shows_it(format, orientation):
    content, tags = io.BytesIO(), Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    Image.fromarray(noise((5, 9, 3))).save(content, format, exif=tags)
    np.testing.assert_array_equal(
        decode(content.getvalue()).values, ImageOps.exif_transpose(Image.open(content))
    )


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 2}, {"progressive": True}])
def test_jpeg_pixels_are_pillows(options):
    content = io.BytesIO()
    Image.fromarray(noise((37, 51, 3))).save(content, "JPEG", **options)
    np.testing.assert_array_equal(decode(content.getvalue()).values, Image.open(content))


@pytest.mark.parametrize("format", ["ffcv", "dali"])
@pytest.mark.parametrize(
    ("bands", "dtype", "options"),
    [
        (3, "uint16", {}),
        (3, "uint16", {"suffix": ".png"}),
        (1, "uint16", {"nbits": 12}),
        (4, "uint8", {}),  # GDAL marks the fourth as alpha
        (5, "int16", {"bigtiff": "yes"}),
        (4, "uint16", {"suffix": ".jp2", "driver": "JP2OpenJPEG", "reversible": "yes", "quality": 100}),
        (2, "float32", {}),
    ],
)
def test_every_band_and_every_bit_is_kept(root, bands, dtype, options, format):
    pixels = raster_folders(root, bands, dtype, 256 if dtype == "uint8" else 4096, **options)
    assert_holds(convert(root, format=format), pixels)


def test_a_tiffs_transparency_is_not_a_band(root):
    pixels = {name: noise() for name in ("a/0.tif", "b/0.tif")}
    for name, image in pixels.items():
        save_raster(root / name, np.dstack([image, np.full((8, 8), 255, np.uint8)]))
    assert_holds(convert(root), pixels)


def test_bands_are_chosen_by_name_or_number_whatever_their_order_in_a_file(root):
    names = ("B02", "B03", "B04", "B08")
    pixels = raster_folders(root, 4, names=names)
    save_raster(root / "b/0.tif", pixels["b/0.tif"][..., ::-1], names[::-1])
    data = convert(root, bands="b8, 3,B02")
    assert data.bands == ("B08", "B04", "B02")
    assert_holds(data, {name: image[..., [3, 2, 0]] for name, image in pixels.items()})


@pytest.mark.parametrize(("bands", "message"), [("5", "no band '5'"), ("0", "no band '0'"), ("1,1", "twice")])
def test_a_wrong_choice_of_bands_is_refused(root, bands, message):
    raster_folders(root, 4)
    with pytest.raises(RsfastError, match=message):
        convert(root, bands=bands)


@pytest.mark.parametrize("bands", [None, "4,3,2,1", "3,1"])
@pytest.mark.parametrize("size", [None, 5])
def test_loose_files_are_read_as_convert_stored_them(root, bands, size):
    raster_folders(root, 4)
    data = convert(root, bands=bands, size=size)
    for path, (stored, _) in zip(data.paths, data, strict=True):
        np.testing.assert_array_equal(read_like(data, root / path), stored, strict=True)


def test_a_file_that_does_not_fit_says_what_was_expected_and_found(root, tmp_path):
    raster_folders(root, 4, "float32", high=1)
    data = convert(root)
    misfits = {
        r"expected 4 bands .* found 3 bands": noise((8, 8, 3), "float32", 1),
        r"expected 4 bands .* found 13 bands": noise((8, 8, 13), "float32", 1),
        r"expected values from about .* found uint16 from \d+ to \d+": noise((8, 8, 4), "uint16", 9000),
    }
    for message, pixels in misfits.items():
        save_raster(tmp_path / "tile.tif", pixels)
        with pytest.raises(RsfastError, match=f"tile.tif: {message}"):
            raise read_like(data, tmp_path / "tile.tif")


def test_transparency_does_not_pass_for_a_fourth_band(root, tmp_path):
    raster_folders(root, 4, "uint8", 256)
    save_picture(tmp_path / "tile.png", noise((8, 8, 4)))
    assert "expected 4 bands" in str(read_like(convert(root), tmp_path / "tile.png"))


def test_other_bands_under_other_names_are_not_taken_by_position(root, tmp_path):
    raster_folders(root, 2, names=("VV", "VH"))
    save_raster(tmp_path / "tile.tif", noise((8, 6, 2), "uint16"), ("HH", "HV"))
    assert "found 2 bands (HH, HV)" in str(read_like(convert(root), tmp_path / "tile.tif"))


def test_a_deep_image_is_not_cut_to_fit_8_bit_ones(root):
    class_folders(root)
    save_raster(root / "a/deep.tif", noise((8, 8, 3), "uint16", 900))
    with pytest.raises(RsfastError, match=r"deep\.tif: expected values from about 0 to 255"):
        convert(root)


@pytest.mark.parametrize("exif", [False, True])
def test_an_ordinary_jpeg_gets_pillows_pixels_from_the_faster_decoder(exif, monkeypatch):
    pytest.importorskip("simplejpeg")
    content, tags = io.BytesIO(), Image.Exif()
    tags[ExifTags.Base.Orientation] = 1
    Image.fromarray(noise((64, 64, 3))).save(content, "JPEG", exif=tags if exif else b"")
    expected = np.asarray(Image.open(content))
    if exif:  # Pillow reads the header, but no pixels
        monkeypatch.delattr(Image.Image, "__array_interface__")
    else:
        monkeypatch.delattr(Image, "open")
    np.testing.assert_array_equal(decode(content.getvalue()).values, expected)


def test_a_jpeg_that_lost_its_middle_is_refused():
    pytest.importorskip("simplejpeg")
    content = io.BytesIO()
    Image.fromarray(noise((64, 64, 3))).save(content, "JPEG")
    with pytest.raises(RsfastError, match="cannot be decoded"):
        decode(content.getvalue()[:1000] + content.getvalue()[-100:])


def test_pages_are_not_taken_for_one_band():
    content = io.BytesIO()
    Image.new("L", (8, 8)).save(content, "TIFF", save_all=True, append_images=[Image.new("L", (8, 8))] * 3)
    with pytest.raises(RsfastError, match="4 pages"):
        decode(content.getvalue())


@pytest.mark.parametrize("missing", [-9999, np.nan])
def test_missing_values_do_not_bleed_when_resized(missing):
    pixels = np.full((9, 9, 2), 500, np.float32)
    pixels[:4] = missing
    resized = resize(pixels, (4, 4), None if np.isnan(missing) else missing)
    np.testing.assert_allclose(resized[:, 0, 0], [missing, missing, 500, 500], rtol=1e-6)


def test_each_file_has_its_own_nodata_value_and_the_dataset_one(root):
    for name, nodata in ("a/0.tif", -5), ("a/1.tif", -5), ("b/0.tif", 77):
        save_raster(root / name, np.int16([[[nodata], [9]]]), nodata=nodata)
    data = convert(root)
    assert (data.nodata, [image.ravel().tolist() for image, _ in data]) == (-5, [[-5, 9]] * 3)


def test_the_size_is_the_commonest_and_images_keep_their_hash_at_any(root):
    class_folders(root, per_class=30)
    class_folders(root, ("0 first",), per_class=40, shape=(12, 12, 3))
    data, resized = convert(root), convert(root, name="resized", size=5, bands="blue")
    assert (data.shape, resized.shape) == ((8, 8, 3), (5, 5, 1))
    assert data.hashes.tolist() == resized.hashes.tolist()
    assert len(set(data.hashes)) == len(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize("side", [10_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(depth, side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, depth, 2, 0, 0, 0))
    with pytest.raises(RsfastError, match="limit"):
        decode(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(bytes(99))) + chunk(b"IEND"))


def test_real_files_of_every_format(real_data):
    images = {
        file.name.rpartition("/")[2]: file.decode() for file in find_images([real_data / "image-formats.zip"])
    }

    def distance(first, second):
        return np.abs(images[first].values.astype(int) - images[second].values).mean()

    assert distance("Landscape_1.jpg", "Landscape_6.jpg") < 5
    assert distance("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg") < 5
    for deep in ("basn2c16.png", "rgb-3c-16b.tiff"):
        assert (images[deep].bands, images[deep].values.dtype) == (RGB, np.uint16)
        assert images[deep].values.max() > 255
    assert images["palette-1c-8b.tiff"].bands == images["quad-tile.jpg.tiff"].bands == RGB


def test_named_bands_keep_their_names_beside_an_unnamed_alpha_band(tmp_path):
    pixels = np.dstack([noise(), np.full((8, 8), 255, np.uint8)])
    path = tmp_path / "warped.tif"
    save_raster(path, pixels, ("B02", "B03", "B04", None), driver="GTiff")
    bands = "B04", "B03", "B02"
    (image,) = read_images(find_images([path]), Layout((8, 8), bands, "uint8", bands))
    assert np.array_equal(image, pixels[..., 2::-1])


@pytest.mark.parametrize(
    ("found", "named", "positions"),
    [
        ("red green blue 4", False, [2, 1, 0, 3]),
        ("nir red green blue", True, [3, 2, 1, 0]),
        ("1 2 3 4", False, [0, 1, 2, 3]),
        ("nir red green swir", True, None),
        ("B4 B3 B2 B8", True, [2, 1, 0, 3]),
    ],
)
def test_one_band_without_a_name_leaves_the_others_matched_by_theirs(found, named, positions):
    bands = "blue", "green", "red", "4"
    layout = Layout((1, 1), bands, "uint16", bands)
    image = imagery.Image(np.arange(4, dtype=np.uint16).reshape(1, 1, 4), tuple(found.split()), named)
    if positions:
        assert fit(image, layout).values.ravel().tolist() == positions
    else:
        with pytest.raises(RsfastError, match="expected 4 bands"):
            fit(image, layout)


def test_tags_that_gdal_gives_unasked_yield_to_other_names_and_overrule_none():
    tagged, pixels = ("red", "green", "blue", "4"), np.arange(4, dtype=np.uint8).reshape(1, 1, 4)
    layout = Layout((1, 1), tagged, "uint8", tagged)
    assert layout.band_positions(("B5", "B6", "B7", "B8"), named=True) == [0, 1, 2, 3]
    with pytest.raises(RsfastError, match="either order may be the true one"):
        fit(imagery.Image(pixels, ("blue", "green", "red", "nir"), named=True), layout)
