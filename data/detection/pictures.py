"""Boxes drawn on images."""

import hashlib
import io
import os
import unicodedata
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ...utils.evaluation.average_precision import Detections
from ...utils.files import atomic_write
from ...utils.report import html
from ..decode import probe, read_image

Mark = tuple[np.ndarray, str, str]  # a box, its caption and its colour
SIGNATURE, DIGEST_LENGTH = b"Drawn by Podium ", 16  # in the JPEG's comment
_font = cache(ImageFont.load_default)


def draw(path: Path, marks: Sequence[Mark], longest: int, enlarge: bool = False) -> Image.Image:
    """At most `longest` pixels a side. Enlarging keeps captions from hiding a small image."""
    header = probe(path)
    scale = longest / max(header.height, header.width, 0 if enlarge else longest)
    size = max(1, round(header.height * scale)), max(1, round(header.width * scale))
    image = Image.fromarray(html.to_rgb(read_image(path, size)))
    pen, font_size = ImageDraw.Draw(image), max(13, max(size) // 45)
    for box, caption, colour in marks:
        corners = (box * (image.size * 2)).tolist()
        pen.rectangle(corners, outline=colour, width=max(2, max(size) // 250))
        if caption:
            image.paste(_plate(caption, colour, font_size), (int(corners[0]), int(corners[1])))
    return image


@lru_cache(4096)
def _plate(caption: str, colour: str, font_size: int) -> Image.Image:
    """Setting the text costs more than the rest of a small picture, and captions repeat."""
    text, font = f" {' '.join(caption.split())} ", _font(font_size)
    *_, width, height = font.getbbox(text, anchor="lt")
    plate = Image.new("RGB", (int(width) + 1, int(height) + 1), colour)
    ImageDraw.Draw(plate).text((0, 0), text, "white", font, "lt")
    return plate


def detection_marks(
    found: Detections, classes: Sequence[str], colours: Sequence[str]
) -> list[Mark]:
    """The best comes last, and so lies on top."""
    rows = zip(found.boxes, found.classes, found.scores, colours, strict=True)
    return [(box, f"{classes[k]} {score:.2f}", colour) for box, k, score, colour in rows][::-1]


def save_signed(image: Image.Image, path: Path) -> None:
    """A JPEG that holds a digest of its own name and bytes, so that `is_signed` knows it."""
    content = io.BytesIO()
    image.save(content, "JPEG", quality=85, comment=SIGNATURE + b"0" * DIGEST_LENGTH)
    with atomic_write(path) as temporary:
        temporary.write_bytes(_signed(content.getvalue(), path))


def is_signed(path: Path) -> bool:
    """Whether `save_signed` wrote this file, and it was neither changed nor renamed since."""
    return path.is_file() and _signed(content := path.read_bytes(), path) == content


def _signed(content: bytes, path: Path) -> bytes:
    before, _, rest = content.partition(SIGNATURE)
    name = os.fsencode(unicodedata.normalize("NFC", path.name))  # Some disks respell accents.
    digest = hashlib.sha256(name + before + rest[DIGEST_LENGTH:]).hexdigest()[:DIGEST_LENGTH]
    return before + SIGNATURE + digest.encode() + rest[DIGEST_LENGTH:]
