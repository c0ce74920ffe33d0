"""What `inspect` writes for detection data: boxes drawn, their sizes, balance and duplicates."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...utils.distributed import Runtime
from ...utils.errors import some_of
from ...utils.evaluation.coco_scores import AREAS, GroundTruth
from ...utils.files import write_text
from ...utils.report import html
from ...utils.report.figures import BLUE, GREEN, MUTED, figure_png, sizes_figure
from ...utils.report.html import Html, chart, note, section, table, tag
from ...utils.run import new_folder
from ...utils.tasks import Multiclass
from ..dataset import ImageSet, PixelOptions
from ..detection.dataset import decode_annotated
from ..detection.pictures import draw
from ..duplicates import find_duplicates, sibling_pairs
from ..formats.annotations import AnnotationOptions, BoxOptions, is_detection_data, read_annotations
from ..formats.base import DataOptions
from ..formats.objects import Objects, ground_truth
from ..pixels import ImageHeaders
from . import page
from .baselines import sample
from .labels import balance_section, describe_balance

COMPARED_SIZE = 224, 224  # at which duplicates are sought
SHOWN_CLASSES, SHOWN_IMAGES, PLOTTED_BOXES, SIDE = 20, 4, 2000, 400
THIN = 4  # pixels


def has_boxes(data: DataOptions) -> bool:
    """Class folders may hold annotations too. An option about labels asks for the classes."""
    labels = data.class_level, data.label_pattern, data.label_column, data.val_data, data.test_data
    return all(each is None for each in labels) and bool(data.data and is_detection_data(data.data))


def inspect_boxes(
    data: DataOptions, boxes: BoxOptions, pixel: PixelOptions, folder: Path | None, runtime: Runtime
) -> list[str]:
    """Write the page and duplicates.csv, and return the findings."""
    annotations = read_annotations(
        AnnotationOptions.of(vars(data) | vars(boxes) | {"skip_bad": True})
    )
    images, objects = decode_annotated(annotations, pixel, COMPARED_SIZE, runtime)
    if not runtime.is_main:
        return []
    names = sorted({str(name) for each in objects for name in each.names})
    truth, images = ground_truth(objects, names), _labelled_by_content(images, objects)
    counts = {
        origin: np.bincount(truth.classes[np.isin(truth.images, rows)], minlength=len(names))
        for origin in ("train", "val", "test")
        if len(rows := images.rows_from(origin))
    }
    sides = (truth.boxes[:, 2:] - truth.boxes[:, :2])[:, ::-1] * truth.sizes[truth.images]  # [M, 2]
    pairs = find_duplicates(images.pixels.array, turned=True)
    problems = [*annotations.unreadable, *images.pixels.problems.values()]
    findings = [
        *([f"{len(problems):,} file(s) cannot be read"] if problems else []),
        page.describe_duplicates(images, pairs),
        *_oddities(images, truth, counts, sides),
    ]
    headers = list(ImageHeaders.of(images.paths).headers.values())
    splits = ", ".join(f"{origin} {len(images.rows_from(origin)):,}" for origin in counts)
    text = html.page(
        "Inspection of the data",
        f"{len(images):,} images ({splits}) · {len(sides):,} objects · {len(names):,} classes",
        section("Findings", tag("ul", *(tag("li", line) for line in findings + annotations.notes))),
        html.columns(balance_section(names, counts, "objects"), _box_section(truth, sides)),
        html.columns(page.size_section(headers), _count_section(objects)),
        _sample_section(images, objects, truth),
        page.duplicate_section(images, pairs),
        section("Unreadable files", table(["File and cause"], zip(problems))) if problems else "",
    )
    folder = folder or new_folder("inspect")
    page.write_duplicates(folder, images, pairs)
    write_text(folder / page.PAGE, text)
    runtime.log("\n".join([*findings, f"page: {folder / page.PAGE}"]))
    return findings + annotations.notes


def _content(objects: Objects) -> str:
    counts = sorted(Counter(objects.names.tolist()).items())
    return ", ".join(f"{count} {name}" for name, count in counts) or "no objects"


def _labelled_by_content(images: ImageSet, objects: list[Objects]) -> ImageSet:
    """Labels such as "2 cat, 1 dog", so that copies which are annotated differently stand out."""
    labels, targets = np.unique([_content(each) for each in objects], return_inverse=True)
    return replace(images, task=Multiclass(tuple(labels.tolist())), targets=targets)


def _oddities(
    images: ImageSet, truth: GroundTruth, counts: dict[str, np.ndarray], sides: np.ndarray
) -> list[str]:
    def in_images(rows: np.ndarray) -> str:
        return some_of([images.ids[image] for image in np.unique(truth.images[rows])], 3)

    found = describe_balance(truth.names, counts, "object")
    origins = images.origins
    if crossing := [a for a, b in sibling_pairs(images.paths) if origins[a] != origins[b]]:
        found.append(f"{len(set(crossing)):,} photo(s) have exported copies in several splits")
    if empty := len(images) - len(np.unique(truth.images)):
        found.append(f"{empty:,} image(s) have no objects, and count as background")
    if difficult := truth.difficult.sum():
        found.append(f"{difficult:,} object(s) are difficult or crowds, and are not scored")
    if (thin := sides.min(1).round(2) < THIN).any():
        found.append(f"{thin.sum():,} box(es) are under {THIN} pixels across: {in_images(thin)}")
    keys = np.column_stack([truth.images, truth.boxes])
    repeated = np.setdiff1d(np.arange(len(keys)), np.unique(keys, axis=0, return_index=True)[1])
    if len(repeated):
        found.append(f"{len(repeated):,} box(es) lie exactly on another: {in_images(repeated)}")
    return found


def _box_section(truth: GroundTruth, sides: np.ndarray) -> Html:
    areas = sides.prod(1).round(2)
    kinds = np.digitize(areas, [AREAS["small"][1], AREAS["medium"][1]])
    rows = [
        (name, *np.bincount(kinds[mine], minlength=3), np.median(np.sqrt(areas[mine])))
        for k, name in enumerate(truth.names)
        for mine in [truth.classes == k]
    ]
    plotted = sides[sample(np.arange(len(sides)), PLOTTED_BOXES)].round()
    return section(
        "Sizes of the objects",
        chart(figure_png(sizes_figure(plotted)), "height against width"),
        table(["Class", "Small", "Medium", "Large", "Typical side"], rows, most=10, digits=".0f"),
        note("As in COCO, small is under 32x32 pixels in area, and large is from 96x96."),
    )


def _count_section(objects: list[Objects]) -> Html:
    counts, edges = np.array([len(each.names) for each in objects]), [1, 2, 6, 21, 101]
    titles = "0", "1", "2 to 5", "6 to 20", "21 to 100", "over 100"
    rows = zip(titles, np.bincount(np.digitize(counts, edges), minlength=len(titles)), strict=True)
    return section(
        "Objects in an image",
        table(["Objects", "Images"], rows),
        note(f"{counts.mean():.1f} on average, and {counts.max():,} at most."),
    )


def _sample_section(images: ImageSet, objects: list[Objects], truth: GroundTruth) -> Html:
    def card(row: int, name: str) -> Html:
        mine = objects[row]
        colours = np.where(mine.difficult, MUTED, np.where(mine.names == name, GREEN, BLUE))
        captions = np.where(mine.names == name, "", mine.names)
        marks = list(zip(mine.boxes, captions.tolist(), colours.tolist(), strict=True))
        marks.sort(key=lambda mark: mark[2] == GREEN)  # on top
        picture = np.asarray(draw(images.paths[row], marks, SIDE, enlarge=True))
        lines = [f"{images.origins[row]} · {images.ids[row]}", _content(mine)]
        return html.card([html.picture(picture, images.ids[row], SIDE)], lines)

    shown = sample(np.arange(len(truth.names)), SHOWN_CLASSES)
    groups = [(truth.names[k], np.unique(truth.images[truth.classes == k])) for k in shown]
    groups.append(("No objects", np.setdiff1d(np.arange(len(images)), truth.images)))
    parts = [
        html.join(tag("h3", name), html.cards(card(r, name) for r in sample(rows, SHOWN_IMAGES)))
        for name, rows in groups
        if len(rows)
    ]
    title = "Samples" if len(shown) == len(truth.names) else f"Samples of {len(shown)} classes"
    key = note("Green: the class of the heading. Blue: another. Grey: difficult, or a crowd.")
    return section(title, key, *parts)
