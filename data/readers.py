"""The readers behind `read_image`: each gives a header at once, and [H, W, C] pixels on demand."""

import math
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ..utils.errors import require
from ..utils.options import Size

RESAMPLING = Image.Resampling.BILINEAR  # Pillow widens it when shrinking, which antialiases.
JPEG_DRAFT = 2  # JPEG can decode at 1/2, 1/4 or 1/8. Stopping at twice the size keeps the detail.

_PILLOW_DEEP = dict.fromkeys(("I;16", "I;16L", "I;16B", "I"), "uint16") | {"F": "float32"}
_KEPT_AS = {"bool": "uint8", "uint8": "uint8", "uint16": "uint16"}  # Other types become float32.


class Header(NamedTuple):
    """What `read_image` would give with no size and no band choice."""

    height: int
    width: int
    bands: int
    dtype: np.dtype
    grey: bool = False
    turned: bool = False  # by a quarter, by its EXIF tag


class Photo:
    """An image of Pillow's, which decoding may change. Of an animation, the first frame."""

    def __init__(self, image: Image.Image, png_16: BinaryIO | None = None) -> None:
        self.image, self.png_16 = image, png_16
        dtype = "uint16" if png_16 else _PILLOW_DEEP.get(image.mode, "uint8")
        grey = image.mode in ("1", "L", "LA", *_PILLOW_DEEP)
        self.stored = Header(image.height, image.width, 3, np.dtype(dtype), grey)
        self.orientation = orientation_of(image)

    def decode(self, size: Size | None, bands: tuple[int, ...] | None) -> np.ndarray:
        if self.png_16:
            from imagecodecs import png_decode

            self.png_16.seek(0)
            pixels = np.atleast_3d(png_decode(self.png_16.read()))
            return _over_white(pixels, -1) if pixels.shape[2] in (2, 4) else pixels
        image = self.image
        if image.mode in _PILLOW_DEEP:
            return np.atleast_3d(np.asarray(image).astype(self.stored.dtype))
        draft = image.draft(None, (JPEG_DRAFT * size[1], JPEG_DRAFT * size[0])) if size else None
        if image.has_transparency_data:
            cutout, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
            image.paste(cutout, mask=cutout)
        elif image.mode != "RGB":
            image = image.convert("RGB")
        if size and size != (image.height, image.width):
            image = image.resize((size[1], size[0]), RESAMPLING, draft[1] if draft else None)
        return np.asarray(image)


class Tiff:
    """A TIFF's first series, without its overviews. A stack of grey pages counts as bands."""

    def __init__(self, file: BinaryIO, nodata: bool) -> None:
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
        dtype = _KEPT_AS.get(page.dtype.name, "float32")
        if self.colour == "PALETTE":
            bands, dtype = 3, "uint8"
        self.stored = Header(height, width, 3 if bands == 1 else bands, np.dtype(dtype), bands == 1)
        self.orientation = int(page.tags.valueof("Orientation", 1))
        self.nodata = None
        with suppress(ValueError):  # GDAL writes it as text, in some locales with a comma.
            text = str(page.tags.valueof("GDAL_NODATA", "")).replace(",", ".")
            self.nodata = float(text) if nodata else None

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
        missing = self._missing(pixels)
        if self.colour == "PALETTE":
            colours = self.page.colormap.T
            colours = (colours >> 8 if colours.max() > 255 else colours).astype(dtype)
            return _filled(colours.take(pixels[..., 0], axis=0), missing)
        pixels = _filled(_cast(pixels, dtype), missing)
        if dtype == np.uint8 and self.page.bitspersample in (1, 2, 4):
            pixels = pixels * np.uint8(255 // (2**self.page.bitspersample - 1))
        return self._without_alpha(self._to_rgb(pixels), bands)

    def _missing(self, pixels: np.ndarray) -> np.ndarray | None:
        """Where the samples hold the no-data value. A mask of 0 and 1 has no room for one."""
        if self.nodata is None or pixels.dtype == bool:
            return None
        if pixels.dtype.kind == "f":
            with np.errstate(all="ignore"):  # Some writers round the text of -3.4028235e38.
                missing = np.isclose(pixels, self.nodata, rtol=2e-6, atol=0, equal_nan=True)
        else:
            missing = pixels == self.nodata
        # Transparency is left to lay the picture over white.
        is_alpha = self.alpha and pixels[..., self.alpha].max() == white_of(pixels.dtype)
        bands = [band for band in range(pixels.shape[2]) if not is_alpha or band != self.alpha]
        if pixels.dtype == np.uint8:  # 0 and 255 are also parts of ordinary colours.
            missing &= missing[..., bands].all(2, keepdims=True)
        require(not missing[..., bands].all(), f"holds only its no-data value, {self.nodata:g}")
        if is_alpha:
            missing[..., self.alpha] = False
        return missing

    def _to_rgb(self, pixels: np.ndarray) -> np.ndarray:
        white = white_of(pixels.dtype)
        if self.colour == "MINISWHITE":
            pixels[..., 0] = white - pixels[..., 0]
        elif self.colour == "SEPARATED":
            rgb = (white - pixels[..., :3]) * (1 - pixels[..., 3:4] / np.float32(white))
            return np.dstack([rounded(rgb, pixels.dtype), pixels[..., 4:]])
        elif self.colour == "YCBCR" and "JPEG" not in self.page.compression.name:
            image = Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes())
            return np.asarray(image.convert("RGB"))
        return pixels

    def _without_alpha(self, pixels: np.ndarray, bands: tuple[int, ...] | None) -> np.ndarray:
        # GDAL and tifffile tag any fourth band as transparency unless told not to, even infrared.
        if not self.alpha or (bands and not self.stored.grey and max(bands) >= self.stored.bands):
            return pixels
        alpha = self.alpha - (self.colour == "SEPARATED")
        if pixels.dtype != np.uint8 and pixels[..., alpha].max() != white_of(pixels.dtype):
            require(
                bands,
                f"tags band {alpha} as transparency, but it looks like data; "
                "choose the bands with --bands",
            )
            return pixels
        return _over_white(pixels, alpha, self.premultiplied)


class Array:
    """An array, [H, W] or [H, W, C]. As in a PNG, a second or fourth band may be transparency."""

    def __init__(self, array: np.ndarray, orientation: int = 1) -> None:
        require(
            array.ndim in (2, 3) and array.dtype.kind in "buif",
            f"has shape {array.shape} and type {array.dtype}; pass numbers, as [H, W] or [H, W, C]",
        )
        self.array, self.orientation = np.atleast_3d(array), orientation
        height, width, samples = self.array.shape
        dtype = np.dtype(_KEPT_AS.get(array.dtype.name, "float32"))
        # Deeper values that are nowhere opaque are data, such as infrared.
        self.has_alpha = samples in (2, 4) and (
            dtype == np.uint8 or array[..., -1].max() == white_of(dtype)
        )
        bands = samples - self.has_alpha
        self.stored = Header(height, width, 3 if bands == 1 else bands, dtype, bands == 1)

    def decode(self, size: Size | None, bands: tuple[int, ...] | None) -> np.ndarray:
        pixels = _cast(np.array(self.array), self.stored.dtype)  # a copy, for the caller's sake
        if self.array.dtype == bool:
            pixels *= 255
        if np.ma.is_masked(self.array):  # how rasterio marks no-data
            missing = np.ma.getmaskarray(self.array)
            require(not missing.all(), "is masked throughout")
            pixels = _filled(pixels, missing)
        samples = pixels.shape[2]
        if samples > 4 or (self.has_alpha and bands and max(bands) >= samples - 1):
            return pixels
        if pixels.dtype == np.uint8:
            image = Image.fromarray(pixels[..., 0] if samples == 1 else pixels)
            return Photo(image).decode(size, bands)
        return _over_white(pixels, -1) if self.has_alpha else pixels


def orientation_of(image: Image.Image) -> int:
    with suppress(Exception):  # Damaged metadata does not spoil the picture.
        # The base method, because PNG's own decodes the whole picture.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return 1


def _cast(pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):  # The infinities that result are refused by name.
        return pixels.astype(dtype, copy=False)


def _filled(pixels: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
    """Missing values become the mean of their band's others, which adds no level and no detail."""
    if missing is None or not missing.any():
        return pixels
    known = ~np.broadcast_to(missing, pixels.shape)
    means = pixels.sum((0, 1), np.float64, where=known) / known.sum((0, 1)).clip(1)
    return np.where(known, pixels, rounded(means, pixels.dtype))


def white_of(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (values if dtype.kind == "f" else np.rint(values)).astype(dtype)


def _over_white(pixels: np.ndarray, alpha: int, premultiplied: bool = False) -> np.ndarray:
    white = np.float32(white_of(pixels.dtype))
    colour, opacity = np.delete(pixels, alpha, axis=2), pixels[..., [alpha]] / white
    if premultiplied:
        return rounded(np.minimum(colour + white * (1 - opacity), white), pixels.dtype)
    return rounded(colour * opacity + white * (1 - opacity), pixels.dtype)
