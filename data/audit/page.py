"""What `inspect` writes: a page about the data with its findings first, and duplicates.csv."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...utils.errors import require, some_of
from ...utils.files import write_text
from ...utils.options import Options, option
from ...utils.outputs import require_own
from ...utils.report import html
from ...utils.report.classification import describe_outputs, format_score
from ...utils.report.curves import metric_title
from ...utils.report.figures import figure_png, sizes_figure
from ...utils.report.html import Html, chart, note, section, table, tag
from ...utils.report.label_issues import label_cells, label_titles
from ...utils.run import CONFIG
from ...utils.spreadsheet import write_csv
from ...utils.tasks import Task
from ..dataset import ImageSet
from ..decode import Header
from ..duplicates import Pair
from ..pixels import ImageHeaders
from ..splits import Split
from .baselines import Baseline, Colours, fit_baselines, sample, sample_colours
from .groups import label_groups
from .labels import describe_labels, label_section
from .shortcuts import Shortcut, find_shortcuts

PAGE, DUPLICATES = "report.html", "duplicates.csv"
SHEET_CLASSES, SHEET_IMAGES, SHOWN_PAIRS, THUMBNAIL = 30, 10, 24, 160


@dataclass(frozen=True)
class InspectOptions(Options):
    output_dir: Path | None = option(None, "gets the page and duplicates.csv (default: in runs/)")
    metric: str | None = option(None, "the score of the baselines, as in train")
    probe: bool = option(True, "also score a linear probe on DINOv2's features, which is slower")

    def check_output(self) -> None:
        if folder := self.output_dir:
            require(
                not (folder / CONFIG).exists(), f"{folder} holds a run: choose another --output-dir"
            )
            require_own(folder / PAGE, "<!doctype html>.*<title>Inspection of the data</title>")
            require_own(folder / DUPLICATES, "first_id,second_id,")


def write_inspection(
    folder: Path,
    images: ImageSet,
    scanned: ImageHeaders,
    problems: list[str],
    pairs: list[Pair],
    split: Split | None,
    features: np.ndarray | None,
) -> list[str]:
    """Write both files, and return the findings. `features` has a row for every image."""
    headers = [scanned.headers[file] for file in images.pixels.files.tolist()]
    task, origins = images.task, ("train", "val", "test")
    targets = {o: images.targets[rows] for o in origins if len(rows := images.rows_from(o))}
    colours = sample_colours(images, split)
    shortcuts = find_shortcuts(images, headers, colours, pairs)
    baselines = fit_baselines(images, split, colours, features)
    flat = np.flatnonzero(colours.low.min(0) == colours.high.max(0)).tolist()
    findings = [
        *([f"{len(problems):,} file(s) cannot be read"] if problems else []),
        describe_duplicates(images, pairs),
        *(f"possible shortcut: {shortcut.text}" for shortcut in shortcuts),
        *describe_labels(task, targets),
        *([f"band(s) {some_of(flat)} hold one value throughout"] if flat else []),
        _describe_baselines(task, baselines),
    ]
    height, width = scanned.size
    page = html.page(
        "Inspection of the data",
        f"{len(images):,} images · {describe_outputs(task)} · typically {width} wide and "
        f"{height} high · {images.channels} bands of {images.pixels.array.dtype}",
        section("Findings", tag("ul", *(tag("li", line) for line in findings))),
        _shortcut_section(images, shortcuts),
        html.columns(label_section(task, targets), size_section(headers)),
        _baseline_section(baselines),
        _band_section(colours),
        _sample_section(images),
        duplicate_section(images, pairs),
        section("Unreadable files", table(["File and cause"], zip(problems))) if problems else "",
    )
    write_duplicates(folder, images, pairs)
    write_text(folder / PAGE, page)
    return findings


def _faults(images: ImageSet, pair: Pair) -> tuple[bool, bool]:
    """Whether the pair crosses the user's splits, and whether its labels differ."""
    return (
        bool(images.origins[pair.first] != images.origins[pair.second]),
        not np.array_equal(images.targets[pair.first], images.targets[pair.second]),
    )


def describe_duplicates(images: ImageSet, pairs: Sequence[Pair]) -> str:
    if not pairs:
        return "no duplicates"
    exact = sum(pair.exact for pair in pairs)
    crossing, conflicting = np.sum([_faults(images, pair) for pair in pairs], axis=0)
    return (
        f"{len(pairs):,} duplicate pair(s), {exact:,} exact and {len(pairs) - exact:,} near: "
        f"{conflicting:,} with conflicting labels, {crossing:,} across splits (see {DUPLICATES})"
    )


def _describe_baselines(task: Task, baselines: Sequence[Baseline]) -> str:
    if not baselines:
        return "no baselines, since there is no validation split"
    metric = task.metric
    scores = ", ".join(f"{b.name} {format_score(metric, b.scores[metric])}" for b in baselines)
    name = metric.replace("_", " ")
    return f"{name} to beat, on {baselines[0].scored:,} validation images: {scores}"


def write_duplicates(folder: Path, images: ImageSet, pairs: Sequence[Pair]) -> None:
    task = images.task
    labels = [*label_titles(task, "first_label"), *label_titles(task, "second_label")]
    header = ["first_id", "second_id", *labels, "first_origin", "second_origin"]
    lines: list[list[object]] = [[*header, "kind", "crosses_splits", "labels_differ"]]
    for pair in pairs:
        rows, kind = [pair.first, pair.second], "exact" if pair.exact else "near"
        first, second = label_cells(task, images.targets[rows])
        ids = [images.ids[row] for row in rows]
        lines.append([*ids, *first, *second, *images.origins[rows], kind, *_faults(images, pair)])
    write_csv(folder / DUPLICATES, lines)


def _pictures(images: ImageSet, groups: Sequence[np.ndarray]) -> list[list[Html]]:
    """A picture for each row of each group, all on one scale so that they can be compared."""
    step = max(1, max(images.stored_size) // THUMBNAIL)
    shrunk = [images.pixels.array[rows][:, ::step, ::step, :3].copy() for rows in groups]
    shown = iter(html.to_rgb(np.concatenate(shrunk)))
    return [
        [html.picture(next(shown), images.ids[row], THUMBNAIL) for row in rows] for rows in groups
    ]


def _sheets(images: ImageSet, titled: Sequence[tuple[str, np.ndarray]]) -> Html:
    pictures = _pictures(images, [sample(rows, SHEET_IMAGES) for _, rows in titled])
    parts: list[Html] = []
    for (title, _), row in zip(titled, pictures, strict=True):
        parts += tag("h3", title), tag("div", *row, css="sheet")
    return html.join(*parts)


def _shortcut_section(images: ImageSet, shortcuts: Sequence[Shortcut]) -> Html:
    if not shortcuts:
        return Html()
    return section(
        "Possible shortcuts",
        note("A network may learn these instead of the subject, and fail where they do not hold."),
        _sheets(images, [(shortcut.text, shortcut.rows) for shortcut in shortcuts]),
    )


def _sample_section(images: ImageSet) -> Html:
    groups = label_groups(images.task, images.targets)
    present = np.flatnonzero(groups.members.sum(0))
    shown = sample(present, SHEET_CLASSES)
    titled = [(groups.names[k], groups.rows(k)) for k in shown]
    title = f"Samples of {len(shown)} of the labels" if len(shown) < len(present) else "Samples"
    bands = note("The first three bands are shown as red, green and blue: see --bands.")
    return section(title, bands if images.channels > 3 else "", _sheets(images, titled))


def size_section(headers: Sequence[Header]) -> Html:
    sizes = [(header.height, header.width) for header in headers]
    counts = Counter(sizes)
    return section(
        f"Sizes: {len(counts):,} distinct",
        chart(figure_png(sizes_figure(np.array(sizes))), "height against width"),
        table(["Width", "Height", "Images"], [(w, h, n) for (h, w), n in counts.most_common(4)]),
    )


def _band_section(colours: Colours) -> Html:
    rows = [(str(band), *values) for band, values in enumerate(colours.bands())]
    return section(
        "Bands",
        table(["Band", "Mean", "Deviation", "Lowest", "Highest"], rows, most=16, digits=".5g"),
        note(
            f"From a grid of pixels in {len(colours.rows):,} images, of which "
            f"{colours.grey.sum():,} are grey. Shortcuts are sought in the same images."
        ),
    )


def _baseline_section(baselines: Sequence[Baseline]) -> Html:
    if not baselines:
        return Html()
    rows = [(baseline.name, *baseline.scores.values()) for baseline in baselines]
    return section(
        "Baselines",
        table(["Method", *map(metric_title, baselines[0].scores)], rows),
        note(
            f"Fitted on {baselines[0].fitted:,} training images, and scored on "
            f"{baselines[0].scored:,} validation images. Colour statistics are each band's mean, "
            "deviation and extremes, given to a logistic regression or, for numbers, a ridge."
        ),
    )


def duplicate_section(images: ImageSet, pairs: Sequence[Pair]) -> Html:
    if not pairs:
        return Html()
    shown = sorted(pairs, key=lambda pair: _faults(images, pair)[::-1], reverse=True)[:SHOWN_PAIRS]
    cards = []
    for pair, pictures in zip(
        shown, _pictures(images, [np.array(p[:2]) for p in shown]), strict=True
    ):
        lines = [
            html.join(
                tag("b", some_of(label_cells(images.task, images.targets[[row]])[0]) or "no tag"),
                tag("span", f" {images.origins[row]} · {images.ids[row]}", css="note"),
            )
            for row in pair[:2]
        ]
        faults = zip(("crosses splits", "labels differ"), _faults(images, pair), strict=True)
        kind = "exact copy" if pair.exact else "near copy"
        cards.append(html.card(pictures, [kind, *lines], [name for name, holds in faults if holds]))
    text = f"{len(shown)} of {len(pairs):,} pair(s), the worst first. {DUPLICATES} has all."
    return section("Duplicates", note(text), html.cards(cards))
