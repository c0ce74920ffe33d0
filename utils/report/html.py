"""Self-contained HTML pages: no network, no scripts. Any string that is not `Html` is escaped."""

import base64
import html
import io
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

import numpy as np
from PIL import Image

from ..evaluation.metrics import format_number

CSS = """
* { box-sizing: border-box }
body { margin: 0; background: #f4f5f7; color: #1c2330; font: 15px/1.5 system-ui, sans-serif }
main { max-width: 1200px; margin: auto; padding: 28px 24px 48px }
h1 { margin: 0; font-size: 26px; line-height: 1.25; overflow-wrap: anywhere }
h2 { margin: 0 0 8px; font-size: 17px }
h3 { margin: 12px 0 6px; font-size: 14px; overflow-wrap: anywhere }
p, ul { margin: 6px 0 10px; overflow-wrap: anywhere }
img { max-width: 100% }
.note { color: #667085; font-size: 13.5px }
section, .tile { background: #fff; border: 1px solid #e2e5ea; border-radius: 10px }
section { margin-top: 16px; padding: 16px 20px; overflow-x: auto }
.columns { display: flex; flex-wrap: wrap; gap: 0 16px }
.columns > * { flex: 1 1 440px; min-width: 0 }
.tiles { display: flex; flex-wrap: wrap; gap: 16px; margin-top: 16px }
.tile { flex: 1 1 170px; padding: 12px 20px; color: #667085; font-size: 13.5px }
.tile b { display: block; color: #1c2330; font-size: 28px; line-height: 1.3 }
.charts { display: grid; gap: 8px; grid-template-columns: repeat(auto-fit, minmax(250px, 1fr)) }
.chart { display: block; margin: 4px auto }
table { width: 100%; margin: 4px 0 10px; border-collapse: collapse; font-size: 14px }
th, td { padding: 5px 8px; border-bottom: 1px solid #eceef2; text-align: left }
th { color: #667085; font-size: 13px; font-weight: 500 }
td { overflow-wrap: anywhere }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
.cards { display: grid; gap: 16px; grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)) }
figure { margin: 0; min-width: 0; position: relative }
figcaption { margin-top: 4px; font-size: 13.5px; line-height: 1.4; overflow-wrap: anywhere }
.strip { display: grid; gap: 3px; grid-auto-flow: column; grid-auto-columns: minmax(0, 1fr) }
.sheet { display: grid; gap: 3px; grid-template-columns: repeat(auto-fill, minmax(104px, 1fr)) }
.strip img, .sheet img { width: 100%; max-height: 320px; object-fit: contain; border-radius: 4px }
.tiny { image-rendering: pixelated }
.flags { position: absolute; top: 5px; left: 5px; display: flex; gap: 4px }
.flags b { padding: 0 7px; border-radius: 9px; background: #c2410c; color: #fff; font-size: 11.5px }
.warning { padding: 10px 20px; margin: 16px 0 0; border-radius: 10px; background: #ffedd5 }
summary { margin: 4px 0; color: #2563eb; cursor: pointer }
"""


class Html(str):
    """Markup that is safe as it stands."""


def join(*parts: object) -> Html:
    return Html("".join(p if isinstance(p, Html) else html.escape(str(p)) for p in parts))


def tag(name: str, *children: object, css: str = "", **attributes: object) -> Html:
    named = {"class": css, **attributes} if css else attributes
    start = name + "".join(f' {key}="{html.escape(str(value))}"' for key, value in named.items())
    return Html(f"<{start}>" if name == "img" else f"<{start}>{join(*children)}</{name}>")


def note(*text: object) -> Html:
    return tag("p", *text, css="note")


def section(title: str, *body: object) -> Html:
    return tag("section", tag("h2", title), *body)


def columns(*parts: Html) -> Html:
    """Side by side, where the window is wide enough."""
    return tag("div", *parts, css="columns")


def folded(title: str, *body: object) -> Html:
    return tag("details", tag("summary", title), *body)


def tiles(items: Iterable[tuple[str, str, str]]) -> Html:
    """Headline figures, each as (what it is, the figure, a remark)."""
    boxes = (tag("div", what, tag("b", value), remark, css="tile") for what, value, remark in items)
    return tag("div", *boxes, css="tiles")


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], most: int = 25, digits: str = ""
) -> Html:
    """Numbers are formatted and set to the right. Rows after the first `most` are folded away."""
    rows = list(rows)
    numeric = [any(isinstance(row[at], Real) for row in rows) for at in range(len(header))]

    def line(kind: str, cells: Sequence[object]) -> Html:
        paired = zip(cells, numeric, strict=True)
        return tag(
            "tr", *(tag(kind, _cell(cell, digits), css="number" * right) for cell, right in paired)
        )

    def part(rows: Sequence[Sequence[object]]) -> Html:
        return tag("table", line("th", header), *(line("td", row) for row in rows))

    rest = rows[most:]
    return join(part(rows[:most]), folded(f"{len(rest):,} more", part(rest)) if rest else "")


def _cell(value: object, digits: str) -> object:
    if isinstance(value, float | np.floating):
        return format(value, digits) if digits else format_number(float(value))
    return f"{value:,}" if isinstance(value, int | np.integer) else value


def to_rgb(images: np.ndarray) -> np.ndarray:
    """[..., C] of any type and range to bytes [..., 3], from the first three bands.

    Values that use little of their type's range, or exceed it, are stretched on one scale.
    """
    images = images[..., np.arange(3).clip(max=images.shape[-1] - 1)]
    if images.dtype == np.uint8:
        return images
    white = 65535 if images.dtype == np.uint16 else 1
    values = np.nan_to_num(images.astype(np.float32) / white, posinf=0, neginf=0)
    low, high = np.percentile(values, [0.5, 99.5]).tolist()
    if low == high:
        low, high = float(values.min()), float(values.max())
    if low == high or (low >= 0 and 0.35 < high <= 1):
        low, high = 0, 1
    return np.rint(255 * ((values - low) / (high - low)).clip(0, 1)).astype(np.uint8)


def picture(rgb: np.ndarray, title: str, longest: int = 256) -> Html:
    """Bytes [H, W, 3], shrunk to `longest` pixels a side at most."""
    image, file = Image.fromarray(rgb), io.BytesIO()
    image.thumbnail((longest, longest))
    tiny = max(image.size) <= 48  # JPEG's blocks would show once the page enlarges it.
    kind = "png" if tiny else "jpeg"
    image.save(file, kind, quality=85)
    return tag(
        "img", css="tiny" * tiny, src=_data_url(file.getvalue(), kind), alt=title, title=title
    )


def chart(png: bytes, description: str) -> Html:
    """Shown at two thirds of its pixels, so that it is sharp on dense screens."""
    width = Image.open(io.BytesIO(png)).width * 2 // 3
    return tag("img", css="chart", src=_data_url(png, "png"), alt=description, width=width)


def charts(items: Iterable[Html]) -> Html:
    return tag("div", *items, css="charts")


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def card(pictures: Sequence[Html], lines: Sequence[object], flags: Sequence[str] = ()) -> Html:
    """Pictures in a row, over the lines of a caption. Cards go in `cards`."""
    return tag(
        "figure",
        tag("div", *pictures, css="strip"),
        tag("div", *(tag("b", flag) for flag in flags), css="flags"),
        tag("figcaption", *(tag("div", line) for line in lines)),
    )


def cards(items: Iterable[Html]) -> Html:
    return tag("div", *items, css="cards")


def options_section(options: Mapping[str, object]) -> Html:
    rows = [(f"--{name.replace('_', '-')}", _spelled(value)) for name, value in options.items()]
    return tag("section", folded("Options", table(["Option", "Value"], rows, most=len(rows))))


def _spelled(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return "" if value is None else str(value)


def page(title: str, subtitle: str, *body: object) -> str:
    text = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{tag('title', title)}<style>{CSS}</style></head>\n"
        f"<body>{tag('main', tag('h1', title), note(subtitle), *body)}</body></html>\n"
    )
    return text.encode(errors="replace").decode()  # A file's name need not be valid Unicode.
