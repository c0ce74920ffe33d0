"""What detectors leave on disk: `detect`'s table and pictures, and a run's results page."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ...utils.errors import require
from ...utils.evaluation.average_precision import ClassScore, Detections, Outcome, mean_scores
from ...utils.evaluation.metrics import describe_scores
from ...utils.files import atomic_write, write_text
from ...utils.options import Options, option
from ...utils.outputs import require_own
from ...utils.report import html
from ...utils.report.classification import training_section
from ...utils.report.figures import BLUE, GREEN, figure_png, precision_recall_figure
from ...utils.run import REPORT, SUMMARY, Run
from ...utils.training.state import TrainState
from ...utils.training.tensorboard import TensorBoardLogger
from ..decode import probe, read_image
from ..pixels import THREADS
from .dataset import DetectionSet
from .selective_search import Setting

RED = "#dc2626"
LONGEST_SIDE, PAGE_SIDE, PAGE_PICTURES = 1280, 400, 8
Mark = tuple[np.ndarray, str, str]  # a box, its caption and its colour


@dataclass(frozen=True)
class DetectOptions(Options):
    output_dir: Path = option(Path("detections"), "gets detections.csv and pictures/")
    threshold: float | None = option(
        None, "the lowest score kept (default: 0.5; CatNet 0.75)", 0, 1
    )
    pictures: bool = option(True, "draw the boxes on copies of the images")
    batch_size: int = option(0, "images a batch (8); for CatNet, crops (16)", 0)
    search: Setting | None = option(None, "Selective Search's setting (default: the run's)")
    proposals: int | None = option(None, "how many proposals to use (default: the run's)", 1)

    def check_output(self, paths: Sequence[Path]) -> None:
        require_own(self.output_dir / "detections.csv", "image,label,score,xmin,ymin,xmax,ymax\n")
        pictures = (self.output_dir / "pictures").resolve()
        inside = [path for path in paths if path.resolve().parent == pictures]
        require(not inside, f"{pictures} holds some of the images: choose another --output-dir")


def draw(path: Path, marks: Sequence[Mark], longest: int) -> Image.Image:
    header = probe(path)
    shrink = min(1, longest / max(header.height, header.width))
    size = max(1, round(header.height * shrink)), max(1, round(header.width * shrink))
    image = Image.fromarray(html.to_rgb(read_image(path, size)))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(max(13, max(size) // 45))
    for box, caption, colour in marks:
        corners = (box * (image.size * 2)).tolist()
        pen.rectangle(corners, outline=colour, width=max(2, max(size) // 250))
        if caption:
            pen.rectangle(pen.textbbox(corners[:2], f" {caption} ", font, "lt"), colour)
            pen.text(corners[:2], f" {caption} ", "white", font, "lt")
    return image


def _marks(found: Detections, classes: Sequence[str], colours: Sequence[str]) -> list[Mark]:
    """The best comes last, and so lies on top."""
    rows = zip(found.boxes, found.classes, found.scores, colours, strict=True)
    return [(box, f"{classes[k]} {score:.2f}", colour) for box, k, score, colour in rows][::-1]


def write_detections(
    options: DetectOptions,
    ids: Sequence[str],
    paths: Sequence[Path],
    classes: Sequence[str],
    found: Detections,
) -> None:
    for stale in options.output_dir.glob("pictures/*.detected.jpg"):
        stale.unlink()
    stems = [PureWindowsPath(name).stem for name in ids]  # takes both kinds of slash
    repeats = Counter(stem.casefold() for stem in stems)
    edges = np.searchsorted(found.images, range(len(ids) + 1))

    def write_one(image: int) -> list[list[Any]]:
        mine, header = found[edges[image] : edges[image + 1]], probe(paths[image])
        if options.pictures:
            name = stems[image] + (f"~{image + 1}" if repeats[stems[image].casefold()] > 1 else "")
            picture = draw(paths[image], _marks(mine, classes, [GREEN] * len(mine)), LONGEST_SIDE)
            with atomic_write(
                options.output_dir / "pictures" / f"{name}.detected.jpg"
            ) as temporary:
                picture.save(temporary, quality=85)
        pixels = mine.boxes * ((header.width, header.height) * 2)
        return [
            [ids[image], classes[k], f"{score:.4f}", *(f"{side:.1f}" for side in box)]
            for k, score, box in zip(mine.classes, mine.scores, pixels, strict=True)
        ]

    table = csv.writer(text := io.StringIO(), lineterminator="\n")
    table.writerow(["image", "label", "score", "xmin", "ymin", "xmax", "ymax"])
    with ThreadPoolExecutor(THREADS) as pool:
        table.writerows(row for rows in pool.map(write_one, range(len(ids))) for row in rows)
    write_text(options.output_dir / "detections.csv", text.getvalue())


def _pictures(
    data: DetectionSet,
    rows: np.ndarray,
    found: Detections,
    scores: dict[str, ClassScore],
    threshold: float,
) -> html.Html:
    """Images ranked by their false alarms and misses, and then by how sure the hits are."""
    outcomes = np.zeros(len(found), int)
    for index, score in enumerate(scores.values()):
        outcomes[found.classes == index] = score.outcomes
    shown = (found.scores >= threshold) & (outcomes != Outcome.IGNORED)
    found, is_hit = found[shown], outcomes[shown] == Outcome.TRUE
    truth = [data.objects[row].named(*data.classes) for row in rows]
    hits, alarms = (np.bincount(found.images[m], minlength=len(rows)) for m in (is_hit, ~is_hit))
    misses = np.array([(~objects.difficult).sum() for objects in truth]) - hits
    certainty = np.bincount(found.images, found.scores * is_hit, len(rows))
    order = np.lexsort((-certainty, alarms + misses))
    faulty = (alarms + misses)[order] > 0

    def card(image: int) -> html.Html:
        mine, name = found.images == image, data.images.ids[rows[image]]
        marks: list[Mark] = [(box, "", BLUE) for box in truth[image].boxes]
        marks += _marks(found[mine], data.classes, np.where(is_hit[mine], GREEN, RED).tolist())
        picture = np.asarray(draw(data.images.paths[rows[image]], marks, PAGE_SIDE))
        counts = f"{hits[image]} found, {misses[image]} missed, {alarms[image]} false"
        return html.card([html.picture(picture, name, PAGE_SIDE)], [name, counts])

    key = html.note(
        f"Blue: annotated. Green: found. Red: a false alarm. Scores from {threshold:g}."
    )
    best, worst = order[~faulty][:PAGE_PICTURES], order[faulty][::-1][:PAGE_PICTURES]
    return html.join(
        html.section("Best pictures", key, html.cards(map(card, best))),
        html.section("Worst pictures", key, html.cards(map(card, worst))),
    )


def write_detector_results(
    run: Run,
    data: DetectionSet,
    state: TrainState,
    found: dict[str, Detections],
    threshold: float,
) -> None:
    """summary.json, and then the page, which looks into the last of the splits in `found`."""
    if not run.runtime.is_main:
        return
    config = run.config
    rows = data.held_out(config["options"]["scored_images"])
    scores = {split: data.score(detections, rows[split]) for split, detections in found.items()}
    means = {split: mean_scores(classes) for split, classes in scores.items()}
    summary: dict[str, Any] = {
        split: means[split] | {"classes": {k: mean_scores({k: s}) for k, s in classes.items()}}
        for split, classes in scores.items()
    }
    stages = {record["stage"]: record for record in state.history}  # each stage's last epoch
    run.write_json(SUMMARY, summary | {"stages": stages})
    tiles = [
        (f"{s} AP50", f"{m['ap50']:.3f}", f"{len(rows[s])} images") for s, m in means.items() if m
    ]
    body = [html.tiles(tiles), training_section([state.history], {})]
    logger = TensorBoardLogger(run, state.total_steps)
    logger.hyperparameters(config["options"], means)
    for split in list(found)[-1:]:
        figure = precision_recall_figure(scores[split])
        logger.png(f"precision_recall/{split}", figure_png(figure))
        lines = [(name, s.objects, s.ap, s.ap_11_point) for name, s in scores[split].items()]
        table = html.table(["Class", "Objects", "AP50", "AP50, 11-point"], lines)
        chart = html.chart(figure_png(figure), "precision against recall")
        body.append(
            html.section(
                f"Scores on {split}",
                html.columns(html.tag("div", chart), html.tag("div", table)),
            )
        )
        body.append(_pictures(data, rows[split], found[split], scores[split], threshold))
    title = run.folder.resolve().name, f"{config['options']['arch']} detector"
    run.write(REPORT, html.page(*title, *body, html.options_section(config["options"])))
    for split, values in means.items():
        run.runtime.log(f"{split}: {describe_scores(values) or 'no objects to find'}")
    run.runtime.log(f"report: {run.folder / REPORT}")
