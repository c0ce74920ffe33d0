import struct
import subprocess
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from podium.data.decode import MAX_BANDS, BadImage, configure_decoders, probe, read_image
from tests.helpers import ROOT

RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 256, (18, 24, 3), dtype=np.uint8)
DEEP = RNG.integers(0, 65536, (18, 24, 13), dtype=np.uint16)
HEIC = Path(__file__).with_name("files") / "turned.heic"


def check(path, expected, tolerance=0):
    pixels = read_image(path)
    assert probe(path)[:4] == (*expected.shape, expected.dtype) == (*pixels.shape, pixels.dtype)
    assert pixels.flags.c_contiguous and pixels.flags.writeable
    assert np.abs(pixels.astype(float) - expected).max() <= tolerance


def thrice(grey):
    return np.dstack([grey] * 3)


@pytest.mark.parametrize("form", ["PNG", "BMP", "TIFF", "WEBP", "PPM", "JPEG2000"])
def test_content_and_not_name_picks_the_decoder(tmp_path, form):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", form, lossless=True)
    check(tmp_path / "a.jpg", RGB)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_undone(tmp_path, form, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(tmp_path / "a", form, exif=exif.tobytes())
    with Image.open(tmp_path / "a") as image:
        upright = ImageOps.exif_transpose(image)
    check(tmp_path / "a", np.asarray(upright))
    small = np.asarray(upright.resize((11, 7), Image.Resampling.BILINEAR)).astype(int)
    assert np.abs(read_image(tmp_path / "a", (7, 11)) - small).max() <= 1


@pytest.mark.parametrize(
    ("mode", "form"),
    [(mode, form) for mode in ("1", "L", "P") for form in ("PNG", "TIFF")] + [("CMYK", "TIFF")],
)
def test_colour_modes_become_rgb(tmp_path, mode, form):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "a", form)
    check(tmp_path / "a", np.asarray(image.convert("RGB")))
    assert probe(tmp_path / "a").grey == (mode in "1L")


def test_inverted_and_ycbcr_tiffs(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB[..., 0], photometric="miniswhite")
    check(tmp_path / "a.tif", thrice(255 - RGB[..., 0]))
    Image.fromarray(RGB).convert("YCbCr").save(tmp_path / "b.tif")
    check(tmp_path / "b.tif", RGB, tolerance=3)


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
@pytest.mark.parametrize("colour", [RGB, RGB[..., :1]])
def test_transparency_lies_over_white(tmp_path, form, colour):
    alpha = RGB[::-1, :, :1]
    Image.fromarray(np.dstack([colour, alpha])).save(tmp_path / "a", form)
    expected = np.rint(colour * (alpha / 255) + (255 - alpha)).astype(np.uint8)
    check(tmp_path / "a", np.broadcast_to(expected, RGB.shape), tolerance=1)


def test_16_bit_png_keeps_its_low_byte(tmp_path):
    path, alpha = tmp_path / "a.png", np.where(RGB[..., :1] > 99, 65535, 0).astype(np.uint16)
    for stored, expected in [
        (DEEP[..., :3], DEEP[..., :3]),
        (DEEP[..., 0], thrice(DEEP[..., 0])),
        (np.dstack([DEEP[..., :3], alpha]), np.where(alpha, DEEP[..., :3], np.uint16(65535))),
    ]:
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(stored)))
        check(path, expected)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (DEEP, {"planarconfig": "contig", "compression": "lzw", "byteorder": ">"}),
        (DEEP.transpose(2, 0, 1), {"planarconfig": "separate", "tile": (16, 16)}),
        (DEEP, {}),
        (DEEP.transpose(2, 0, 1), {}),
        (DEEP.transpose(2, 0, 1), {"metadata": None}),
    ],
)
def test_every_band_is_kept_in_any_tiff_layout(tmp_path, stored, options):
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", **options)
    check(tmp_path / "a.tif", DEEP)
    assert (read_image(tmp_path / "a.tif", bands=(3, 2, 1, 7)) == DEEP[..., [3, 2, 1, 7]]).all()


def test_infrared_is_never_taken_for_transparency(tmp_path):
    path, four = tmp_path / "a.tif", DEEP[..., :4] // 16
    tifffile.imwrite(path, four, photometric="rgb", extrasamples=["unspecified"])
    check(path, four)
    tifffile.imwrite(path, four, photometric="rgb", extrasamples=["unassalpha"])
    assert (read_image(path, bands=(0, 1, 2, 3)) == four).all()
    assert (read_image(path, bands=(0, 1, 2)) == four[..., :3]).all()
    with pytest.raises(BadImage, match=r"transparency.*--bands"):
        read_image(path)


@pytest.mark.parametrize("dtype", ["int16", "uint32", "float64"])
def test_other_types_become_float32(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "a.tif", DEEP[..., 0].astype(dtype))
    check(tmp_path / "a.tif", thrice(DEEP[..., 0].astype(dtype).astype(np.float32)))


@pytest.mark.parametrize(("dtype", "name"), [("uint8", "a.png"), ("uint16", "a.tif")])
def test_shrinking_antialiases(tmp_path, dtype, name):
    stripes = np.tile(np.array([0, 0, 240], dtype), (60, 40))
    Image.fromarray(stripes).save(tmp_path / name)
    small = read_image(tmp_path / name, (5, 8))
    assert (small.shape, small.dtype) == ((5, 8, 3), dtype)
    assert (small[:, 1:-1] == 80).all()


def test_a_drafted_jpeg_matches_a_full_decode(tmp_path):
    Image.fromarray(RGB).resize((1003, 757)).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as image:
        full = np.asarray(image.resize((48, 32), Image.Resampling.BILINEAR))
    assert np.abs(read_image(tmp_path / "a.jpg", (32, 48)).astype(int) - full).mean() < 1


def test_a_missing_band_names_both_counts(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    with pytest.raises(BadImage, match=r"a\.png has 3 bands, but --bands 0,1,2,3 needs 4"):
        read_image(tmp_path / "a.png", bands=(0, 1, 2, 3))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "is not an image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is truncated"),
        (b"\xff\xd8\xff\xe0\0", "is truncated"),
        (None, "cannot be opened"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    for read in (probe, read_image):
        with pytest.raises(BadImage, match=rf"a\.jpg {cause}"):
            read(tmp_path / "a.jpg")


def test_nan_is_refused_only_in_the_chosen_bands(tmp_path):
    pixels = RGB.astype(np.float32)
    pixels[0, 0, 2] = np.nan
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb")
    assert (read_image(tmp_path / "a.tif", bands=(1, 0)) == pixels[..., [1, 0]]).all()
    with pytest.raises(BadImage, match="NaN"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP", "AVIF"])
def test_a_cut_file_is_refused_in_silence(tmp_path, form, capfd, caplog):
    configure_decoders()
    path = tmp_path / "a"
    Image.fromarray(RGB).save(path, form)
    whole = path.read_bytes()
    for length in range(1, len(whole) - 30, len(whole) // 25):
        path.write_bytes(whole[:length])
        with pytest.raises(BadImage) as caught:
            read_image(path)
        assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_limits_are_checked_on_the_header(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 89_478_485)  # Pillow's own

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    def png(side):
        header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
        (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
        return tmp_path / "a.png"

    with warnings.catch_warnings(action="error"):
        assert probe(png(15_000))[:2] == (15_000, 15_000)
    with pytest.raises(BadImage, match="60000x60000 pixels, over the limit"):
        read_image(png(60_000))
    path, layout = tmp_path / "a.tif", {"photometric": "minisblack", "planarconfig": "contig"}
    tifffile.imwrite(path, np.zeros((2, 2, MAX_BANDS + 1), np.uint8), **layout)
    with pytest.raises(BadImage, match=f"{MAX_BANDS + 1} bands, over the limit"):
        probe(path)
    tifffile.imwrite(path, np.zeros((2, 2, 100), np.uint8), metadata=None, **layout)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages[0].tags[tag].overwrite(10_000)
    with pytest.raises(BadImage, match="in 100 bands, over the limit"):
        read_image(path)


def test_threads_get_their_own_pixels(tmp_path):
    paths = [tmp_path / f"{level}.{('png', 'tif')[level % 2]}" for level in range(40)]
    for level, path in enumerate(paths):
        Image.new("L", (30, 20), level).save(path)
    with ThreadPoolExecutor(8) as pool:
        means = list(pool.map(lambda path: read_image(path, (8, 8)).mean(), paths))
    assert means == list(range(40))


def test_a_heic_photo_is_turned_upright_once(tmp_path):
    """The file holds four fields, 96x64, with a quarter turn both in its container and in EXIF."""
    fields = np.array([[(220, 30, 30), (30, 220, 30)], [(30, 30, 220), (220, 220, 220)]])
    assert probe(HEIC)[:3] == (96, 64, 3)
    assert np.abs(read_image(HEIC)[24::48, 16::32] - np.rot90(fields, -1)).max() < 8
    assert read_image(HEIC, (10, 20)).shape == (10, 20, 3)
    (tmp_path / "cut.heic").write_bytes(HEIC.read_bytes()[:-40])
    with pytest.raises(BadImage, match=r"cut\.heic is truncated"):
        read_image(tmp_path / "cut.heic")


def test_importing_and_reading_change_nothing_in_the_process():
    script = f"""
import logging, sys, types, warnings, numpy
from PIL import Image

def state():
    levels = [logging.getLogger(name).level for name in ("tifffile", "imagecodecs")]
    return Image.MAX_IMAGE_PIXELS, list(warnings.filters), levels, "HEIF" in Image.OPEN

before = state()
sys.modules["podium"] = types.ModuleType("podium")
sys.modules["podium"].__path__ = [{str(ROOT)!r}]
from podium.data.decode import configure_decoders, read_image
read_image({str(HEIC)!r})
assert state() == before
configure_decoders()
assert state() != before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def raster(path, pixels, nodata, **options):
    options = {"photometric": "minisblack", "planarconfig": "contig"} | options
    tifffile.imwrite(path, pixels, extratags=[(42113, "s", 0, nodata)], **options)
    return path


@pytest.mark.parametrize(
    ("dtype", "mark", "text"),
    [
        ("float32", -9999, "-9999"),
        ("float32", np.nan, "nan"),
        ("float32", np.finfo("f4").min, "-3.40282e+38"),
        ("float64", np.finfo("f8").min, "-1.7976931348623157e+308"),
        ("int16", -32768, "-32768,0"),
        ("uint16", 65535, "65535"),
        ("uint8", 0, "0"),
    ],
)
def test_no_data_takes_its_bands_mean_before_resizing(tmp_path, dtype, mark, text):
    pixels = np.tile(np.array([[[10, 100]], [[30, 140]]], dtype), (8, 16, 1))
    pixels[:, :5] = mark
    path = raster(tmp_path / "a.tif", pixels, text)
    filled = read_image(path)
    assert (filled[:, :5] == (20, 120)).all() and (filled[:, 5:] == pixels[:, 5:]).all()
    assert np.abs(read_image(path, (2, 3)) - np.array([20, 120])).max() <= 1  # the stripes
    if dtype[0] != "f":
        assert (read_image(path, nodata=False) == pixels).all()


def test_no_data_spares_colours_and_transparency_and_cannot_be_all(tmp_path):
    path, pixels = tmp_path / "a.tif", np.array([[(200, 0, 0), (0, 0, 0), (0, 0, 100)]], np.uint8)
    raster(path, pixels, "0", photometric="rgb")
    assert read_image(path).tolist() == [[[200, 0, 0], [100, 0, 50], [0, 0, 100]]]
    raster(path, np.dstack([pixels, np.uint8([[255, 0, 255]])]), "0", photometric="rgb")
    assert read_image(path).tolist() == [[[200, 0, 0], [255] * 3, [0, 0, 100]]]
    raster(path, np.uint16([[(7, 0, 0), (0, 9, 0)]]), "0")  # Deeper bands each have their own.
    assert read_image(path).tolist() == [[[7, 9, 0]] * 2]
    with pytest.raises(BadImage, match=r"a\.tif holds only its no-data value, 0"):
        read_image(raster(path, pixels * 0, "0"))


@pytest.mark.parametrize("size", [None, (7, 11)])
@pytest.mark.parametrize(
    ("array", "form"),
    [(array, "PNG") for array in (RGB, RGB[..., 0], RGB[..., :2], RGB[..., 0] > 99)]
    + [(np.dstack([RGB, RGB[::-1, :, 0]]), "PNG"), (DEEP[..., 0], "PNG")]
    + [(DEEP[..., 0].astype(">u2"), "TIFF"), (RGB[..., 0] / np.float32(7), "TIFF")]
    + [(DEEP[..., 0].astype("i4") - 9999, "TIFF")],
)
def test_an_image_in_memory_reads_as_its_file_does(tmp_path, array, form, size):
    array, image = array.copy(), Image.fromarray(array)
    before = array.copy()
    image.save(tmp_path / "a", form)
    expected = read_image(tmp_path / "a", size)
    for given in (array, image, str(tmp_path / "a")):
        pixels = read_image(given, size)
        assert pixels.dtype == expected.dtype and np.array_equal(pixels, expected)
        pixels[:] = 0
    assert np.array_equal(array, before) and np.array_equal(image, before)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_an_opened_image_is_turned_as_its_file_is_and_left_alone(tmp_path, form):
    path, exif = tmp_path / "a", Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RGB).resize((240, 180)).save(path, form, exif=exif.tobytes())
    with Image.open(path) as image, Image.open(path) as untouched:
        assert np.array_equal(read_image(image, (20, 12)), read_image(path, (20, 12)))
        assert np.array_equal(image, untouched)
        assert np.array_equal(read_image(image), read_image(path))  # now loaded
        assert image.getexif() == untouched.getexif()


def test_a_masked_array_is_filled_and_other_things_are_refused():
    assert (read_image(np.ma.masked_equal([[2.0, -9999.0, 4.0]], -9999))[0, 1] == 3).all()
    with pytest.raises(BadImage, match=r"the array has shape \(1, 18, 24, 3\)"):
        read_image(RGB[None])
    with pytest.raises(BadImage, match="not list"):
        read_image([[1, 2]])
