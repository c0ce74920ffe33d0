"""The one image reader: a file, a PIL image or an array becomes upright [H, W, C] pixels.

A file's content, never its name, picks the decoder: tifffile for TIFF, libpng for 16-bit PNG
(whose low byte Pillow drops), libheif for HEIC, and Pillow for the rest.
"""

import errno
import io
import logging
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile

from ..utils.errors import UserError, require
from ..utils.options import Size
from .readers import RESAMPLING, Array, Header, Photo, Tiff, orientation_of, rounded

ImageLike = Path | str | Image.Image | np.ndarray
Reader = Photo | Tiff | Array

MAX_PIXELS = 300_000_000
MAX_BANDS = 512
MAX_VALUES = 4 * MAX_PIXELS  # pixels x bands

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "PPM", "JPEG2000")
_TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
_PNG_16 = re.compile(rb"\x89PNG.{20}\x10", re.DOTALL)
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", re.DOTALL)
_OTHERS = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftypavi[fs]|BM....\0\0\0\0|\0\0\0\x0cjP  ",
    re.DOTALL,
)
_CALLERS_IMAGES = Lock()  # A batch may hold one PIL image twice, and it has one file position.


class BadImage(UserError):
    """A file that cannot be used as an image. The message is one line: the file and the cause."""


def configure_decoders() -> None:
    """For the command line: keep the libraries' own complaints out of Podium's messages.

    These settings hold for the whole process, since changing them for each file would race.
    """
    Image.MAX_IMAGE_PIXELS = None  # Podium's limits take its place.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    for library in ("tifffile", "imagecodecs"):
        logging.getLogger(library).setLevel(logging.CRITICAL)


def name_of(image: ImageLike) -> str:
    """For messages."""
    if isinstance(image, Path | str):
        return str(image)
    return "the PIL image" if isinstance(image, Image.Image) else "the array"


def probe(image: ImageLike) -> Header:
    """Read the header only, so a file that passes may still turn out to be truncated."""
    with _open(image) as picture:
        height, width = _turn_size(picture.stored[:2], picture.orientation)
        return picture.stored._replace(
            height=height, width=width, turned=picture.orientation in (5, 6, 7, 8)
        )


def read_image(
    image: ImageLike,
    size: Size | None = None,
    bands: tuple[int, ...] | None = None,
    nodata: bool = True,
) -> np.ndarray:
    """Upright [H, W, C] pixels as uint8, uint16 or float32, squashed to `size` if it is given.

    With `nodata`, pixels that hold a TIFF's no-data value are filled in, before any resizing.
    """
    with _open(image, nodata) as picture:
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
def _open(image: ImageLike, nodata: bool = True) -> Iterator[Reader]:
    """Check the header against the limits, and turn any failure, then or later, into BadImage."""
    if not isinstance(image, ImageLike):
        raise BadImage(f"an image is a path, a PIL image or an array, not {type(image).__name__}")
    try:
        with ExitStack() as stack:
            picture: Reader
            if isinstance(image, np.ndarray):
                picture = Array(image)
            elif isinstance(image, Image.Image):
                with _CALLERS_IMAGES:
                    picture = _pillow_reader(image, nodata)
            else:
                picture = _file_reader(stack.enter_context(Path(image).open("rb")), nodata)
            _check_limits(picture.stored)
            yield picture
    except Exception as error:  # Decoders raise nearly every type on damaged files.
        raise BadImage(" ".join(f"{name_of(image)} {_cause(error)}".splitlines())) from error


def _file_reader(file: BinaryIO, nodata: bool) -> Reader:
    start = file.read(32)
    require(start, "is empty")
    file.seek(0)
    if _TIFF.match(start):
        return Tiff(file, nodata)
    # Not Image.open, whose limit on pixels is lower than Podium's and is set for the whole process.
    Image.preinit()
    for name in _PILLOW_FORMATS:
        if name not in Image.OPEN:
            Image.init()
        opener, accepts = Image.OPEN[name]
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # "not this format"
            if accepts and accepts(start) is True:
                file.seek(0)
                return Photo(opener(file, ""), file if _PNG_16.match(start) else None)
    if _HEIC.match(start):
        from pi_heif import HeifImageFile

        # libheif turns the picture upright, and this class resets the EXIF tag to match.
        file.seek(0)
        return Photo(HeifImageFile(file))
    require(_is_image(start), "is not an image, or not in a format that Podium reads")
    raise UserError("is truncated or damaged (its header cannot be read)")


def _pillow_reader(image: Image.Image, nodata: bool) -> Reader:
    """An image that is only opened is read from its file, for the very pixels of its path."""
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.tell() == 0:
        if image.fp is None:
            raise UserError("was closed before it was loaded")
        position = image.fp.tell()
        image.fp.seek(0)
        content = image.fp.read()
        image.fp.seek(position)
        if _is_image(content[:32]):
            return _file_reader(io.BytesIO(content), nodata)
    own = image.copy()  # This loads it, which comes first because Pillow then turns a TIFF itself.
    if own.mode == "I":  # 32-bit integers, in which Pillow also holds 16-bit files
        values = np.asarray(own)
        fits = (values == values.astype(np.uint16)).all()
        return Array(values.astype(np.uint16) if fits else values, orientation_of(image))
    picture = Photo(own)
    picture.orientation = orientation_of(image)
    return picture


def _cause(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError):
        return "is too large for the free memory"
    if isinstance(error, Image.DecompressionBombError):
        return "has more pixels than PIL.Image.MAX_IMAGE_PIXELS allows"
    # A damaged offset makes a seek fail with EINVAL.
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
        return f"cannot be {'opened' if error.filename else 'read'}: {error.strerror}"
    return f"is truncated or damaged ({error})"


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


def _resize_bands(pixels: np.ndarray, size: Size) -> np.ndarray:
    """One band at a time and in float32, which is how Pillow keeps any precision."""
    resized = np.empty((*size, pixels.shape[2]), np.float32)
    for band in range(pixels.shape[2]):
        plane = Image.fromarray(pixels[..., band].astype(np.float32))
        resized[..., band] = np.asarray(plane.resize((size[1], size[0]), RESAMPLING))
    return rounded(resized, pixels.dtype)


def _turn_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else (size[0], size[1])


def _turn(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
