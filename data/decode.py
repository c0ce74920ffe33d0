"""The one image reader: any file becomes upright [H, W, C] pixels at full precision.

A file's content, never its name, picks the decoder: tifffile for TIFF, libpng for 16-bit PNG
(whose low byte Pillow drops), and Pillow for the rest.
"""

import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ..utils.errors import UserError, require
from ..utils.options import Size

MAX_PIXELS = 300_000_000
MAX_BANDS = 512
MAX_VALUES = 4 * MAX_PIXELS  # pixels x bands
RESAMPLING = Image.Resampling.BILINEAR  # Pillow widens it when shrinking, which antialiases.

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "PPM", "JPEG2000")
_PILLOW_DEEP = {"I;16": np.uint16, "I": np.uint16, "F": np.float32}
_TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
_PNG_16 = re.compile(rb"\x89PNG.{20}\x10", re.DOTALL)
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", re.DOTALL)
_OTHERS = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftypavi[fs]|BM....\0\0\0\0|\0\0\0\x0cjP  ",
    re.DOTALL,
)

# Set once, because changing and restoring them for each file would race between threads.
Image.MAX_IMAGE_PIXELS = None  # Our own limits take its place.
warnings.filterwarnings("ignore", module=r"PIL\.")
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)


class BadImage(UserError):
    """A file that cannot be used as an image. The message is one line: the file and the cause."""


class Header(NamedTuple):
    """What `read_image` would give with no size and no band choice."""

    height: int
    width: int
    bands: int
    dtype: np.dtype
    grey: bool = False
    turned: bool = False  # by a quarter, by its EXIF tag


def probe(path: Path) -> Header:
    """Read the header only, so a file that passes may still turn out to be truncated."""
    with _open(path) as picture:
        height, width = _turn_size(picture.stored[:2], picture.orientation)
        return picture.stored._replace(
            height=height, width=width, turned=picture.orientation in (5, 6, 7, 8)
        )


def read_image(
    path: Path, size: Size | None = None, bands: tuple[int, ...] | None = None
) -> np.ndarray:
    """Upright [H, W, C] pixels as uint8, uint16 or float32, squashed to `size` if it is given."""
    with _open(path) as picture:
        # Turning comes last, when the picture is small.
        size = _turn_size(size, picture.orientation) if size else None
        pixels = picture.decode(size, bands)
        if pixels.shape[2] == 1:
            pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
        if bands:
            require(
                max(bands) < pixels.shape[2],
                f"has {pixels.shape[2]} bands, but --bands {','.join(map(str, bands))} "
                f"needs {max(bands) + 1}",
            )
            pixels = pixels[..., list(bands)]
        require(
            pixels.dtype.kind != "f" or np.isfinite(pixels).all(),
            "has pixels that are NaN or infinite; fill them in first",
        )
        if size and size != pixels.shape[:2]:
            pixels = _resize_bands(pixels, size)
        return np.require(_turn(pixels, picture.orientation), requirements=["C", "W"])


def starts_like_image(path: str | Path) -> bool:
    """Whether the first bytes are those of an image, for files whose name does not say."""
    with suppress(OSError), Path(path).open("rb") as file:
        return _is_image(file.read(32))
    return False


def _is_image(start: bytes) -> bool:
    return any(signature.match(start) for signature in (_OTHERS, _TIFF, _HEIC))


@contextmanager
def _open(path: Path) -> Iterator["_Photo | _Tiff"]:
    """Check the header against the limits, and turn any failure, then or later, into BadImage."""
    start = b""
    try:
        with path.open("rb") as file:
            start = file.read(32)
            require(start, "is empty")
            file.seek(0)
            picture = _Tiff(file) if _TIFF.match(start) else _Photo(file, start)
            _check_limits(picture.stored)
            yield picture
    except Exception as error:  # Decoders raise nearly every type on damaged files.
        raise BadImage(" ".join(f"{path} {_cause(error, start)}".splitlines())) from error


def _cause(error: Exception, start: bytes) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError):
        return "is too large for the free memory"
    if not start:
        return f"cannot be opened: {getattr(error, 'strerror', error)}"
    if _HEIC.match(start):
        return "is a HEIC photo, which Podium cannot read; convert it to JPEG"
    if not isinstance(error, UnidentifiedImageError):
        return f"is truncated or damaged ({error})"
    if _is_image(start):
        return "is truncated or damaged (its header cannot be read)"
    return "is not an image, or not in a format that Podium reads"


def _check_limits(header: Header) -> None:
    height, width, bands = header[:3]
    require(height and width, "has no pixels")
    require(
        height * width <= MAX_PIXELS,
        f"has {width}x{height} pixels, over the limit of {MAX_PIXELS:,}; shrink or tile it",
    )
    require(bands <= MAX_BANDS, f"has {bands} bands, over the limit of {MAX_BANDS}")
    require(
        height * width * bands <= MAX_VALUES,
        f"has {width}x{height} pixels in {bands} bands, over the limit of {MAX_VALUES:,} values; "
        "shrink or tile it",
    )


class _Photo:
    """A file that Pillow opens. Of an animation, the first frame."""

    def __init__(self, file: BinaryIO, start: bytes) -> None:
        self.file, self.is_png_16 = file, bool(_PNG_16.match(start))
        self.image = image = Image.open(file, formats=_PILLOW_FORMATS)
        dtype = np.uint16 if self.is_png_16 else _PILLOW_DEEP.get(image.mode, np.uint8)
        grey = image.mode in ("1", "L", "LA", *_PILLOW_DEEP)
        self.stored = Header(image.height, image.width, 3, np.dtype(dtype), grey)
        self.orientation = 1
        with suppress(Exception):  # Damaged metadata does not spoil the picture.
            # The base method, because PNG's own decodes the whole picture.
            self.orientation = int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))

    def decode(self, size: Size | None, bands: tuple[int, ...] | None) -> np.ndarray:
        if self.is_png_16:
            from imagecodecs import png_decode

            self.file.seek(0)
            pixels = np.atleast_3d(png_decode(self.file.read()))
            return _over_white(pixels, -1) if pixels.shape[2] in (2, 4) else pixels
        image: Image.Image = self.image
        if image.mode in _PILLOW_DEEP:
            return np.atleast_3d(np.asarray(image).astype(self.stored.dtype))
        # JPEG can decode at 1/2, 1/4 or 1/8; stopping at twice the size keeps the detail.
        draft = image.draft(None, (2 * size[1], 2 * size[0])) if size else None
        if image.has_transparency_data:
            cutout, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
            image.paste(cutout, mask=cutout)
        elif image.mode != "RGB":
            image = image.convert("RGB")
        if size and size != (image.height, image.width):
            image = image.resize((size[1], size[0]), RESAMPLING, draft[1] if draft else None)
        return np.asarray(image)


class _Tiff:
    """A TIFF's first series, without its overviews. A stack of grey pages counts as bands."""

    def __init__(self, file: BinaryIO) -> None:
        from tifffile import TiffFile

        tiff = TiffFile(file)
        self.source: Any = tiff.series[0]
        page: Any = self.source.keyframe
        self.page = page
        require(
            max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
            <= tiff.filehandle.size,
            "is truncated",
        )
        require(not page.is_reduced, "starts with a preview, as camera raw files do; export it")
        self.colour = page.photometric.name
        require(
            self.colour in ("MINISBLACK", "MINISWHITE", "RGB", "YCBCR", "PALETTE", "SEPARATED"),
            f"is a {self.colour} TIFF, which Podium cannot read; convert it to RGB",
        )
        require(page.dtype.kind in "buif", f"has {page.dtype} pixels, which Podium cannot read")
        if page.samplesperpixel > 1 or self.colour == "PALETTE":
            self.source = page
        height, width, samples = self._lay_out()
        # Extra samples come last; 1 marks premultiplied transparency, and 2 the plain kind.
        extras = enumerate(page.extrasamples, samples - len(page.extrasamples))
        self.alpha, kind = next(((at, kind) for at, kind in extras if kind in (1, 2)), (0, 0))
        self.premultiplied = kind == 1
        bands = samples - bool(self.alpha) - (self.colour == "SEPARATED")
        dtype = {"bool": "uint8", "uint8": "uint8", "uint16": "uint16"}.get(page.dtype.name, "f4")
        if self.colour == "PALETTE":
            bands, dtype = 3, "uint8"
        self.stored = Header(height, width, 3 if bands == 1 else bands, np.dtype(dtype), bands == 1)
        self.orientation = int(page.tags.valueof("Orientation", 1))

    def _lay_out(self) -> tuple[int, int, int]:
        shape, axes = self.source.shape, self.source.axes
        # An array saved as it was has no named axes (Q): its bands are the shorter end.
        bands_last = axes[-1] == "S" or (axes == "QYX" and shape[2] < shape[0])
        self.bands_first = len(shape) > 2 and not bands_last and axes[-1] == "X"
        stack, plane = (shape[:-2], shape[-2:]) if self.bands_first else (shape[2:], shape[:2])
        require(
            sum(length > 1 for length in stack) <= 1,
            f"is a stack of shape {shape}, not one picture; save each picture on its own",
        )
        return plane[0], plane[1], math.prod(stack)

    def decode(self, size: Size | None, bands: tuple[int, ...] | None) -> np.ndarray:
        height, width, _, dtype = self.stored[:4]
        pixels = self.source.asarray(maxworkers=1)
        if self.bands_first:
            pixels = pixels.reshape(-1, height, width).transpose(1, 2, 0)
        pixels = pixels.reshape(height, width, -1)
        if self.colour == "PALETTE":
            colours = self.page.colormap.T
            return (
                (colours >> 8 if colours.max() > 255 else colours)
                .astype(dtype)
                .take(pixels[..., 0], axis=0)
            )
        with np.errstate(over="ignore"):  # The infinities that result are refused by name.
            pixels = pixels.astype(dtype, copy=False)
        if dtype == np.uint8 and self.page.bitspersample in (1, 2, 4):
            pixels = pixels * np.uint8(255 // (2**self.page.bitspersample - 1))
        return self._without_alpha(self._to_rgb(pixels), bands)

    def _to_rgb(self, pixels: np.ndarray) -> np.ndarray:
        white = _white(pixels)
        if self.colour == "MINISWHITE":
            pixels[..., 0] = white - pixels[..., 0]
        elif self.colour == "SEPARATED":
            rgb = (white - pixels[..., :3]) * (1 - pixels[..., 3:4] / np.float32(white))
            return np.dstack([_rounded(rgb, pixels.dtype), pixels[..., 4:]])
        elif self.colour == "YCBCR" and "JPEG" not in self.page.compression.name:
            image = Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes())
            return np.asarray(image.convert("RGB"))
        return pixels

    def _without_alpha(self, pixels: np.ndarray, bands: tuple[int, ...] | None) -> np.ndarray:
        # GDAL and tifffile tag any fourth band as transparency unless told not to, even infrared.
        if not self.alpha or (bands and not self.stored.grey and max(bands) >= self.stored.bands):
            return pixels
        alpha = self.alpha - (self.colour == "SEPARATED")
        if pixels.dtype != np.uint8 and pixels[..., alpha].max() != _white(pixels):
            require(
                bands,
                f"tags band {alpha} as transparency, but it looks like data; "
                "choose the bands with --bands",
            )
            return pixels
        return _over_white(pixels, alpha, self.premultiplied)


def _white(pixels: np.ndarray) -> int:
    return 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (values if dtype.kind == "f" else np.rint(values)).astype(dtype)


def _over_white(pixels: np.ndarray, alpha: int, premultiplied: bool = False) -> np.ndarray:
    white = np.float32(_white(pixels))
    colour, opacity = np.delete(pixels, alpha, axis=2), pixels[..., [alpha]] / white
    if premultiplied:
        return _rounded(np.minimum(colour + white * (1 - opacity), white), pixels.dtype)
    return _rounded(colour * opacity + white * (1 - opacity), pixels.dtype)


def _resize_bands(pixels: np.ndarray, size: Size) -> np.ndarray:
    """One band at a time and in float32, which is how Pillow keeps any precision."""
    resized = np.empty((*size, pixels.shape[2]), np.float32)
    for band in range(pixels.shape[2]):
        plane = Image.fromarray(pixels[..., band].astype(np.float32))
        resized[..., band] = np.asarray(plane.resize((size[1], size[0]), RESAMPLING))
    return _rounded(resized, pixels.dtype)


def _turn_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else (size[0], size[1])


def _turn(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
