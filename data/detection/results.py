"""A trained detector's scores, its threshold, and its best and worst pictures."""

import numpy as np

from ...utils.evaluation.average_precision import ClassScore, Detections, Outcome, best_threshold
from ...utils.evaluation.coco_scores import detection_scores
from ...utils.report.detection import PICTURE_SIDE, RED, DetectorResults, Example, write_report
from ...utils.report.figures import BLUE, GREEN
from ...utils.run import Run
from ...utils.training.state import TrainState
from .dataset import DetectionSet
from .pictures import Mark, detection_marks, draw

EXAMPLES = 8


def write_detector_results(
    run: Run,
    data: DetectionSet,
    state: TrainState,
    found: dict[str, Detections],
    threshold: float,
    lowest_score: float,
) -> None:
    """`found` has each held-out split's boxes from `lowest_score`.

    `threshold` is kept only if validation cannot choose a better one.
    """
    if not run.runtime.is_main:
        return
    rows = data.held_out(run.config["options"]["scored_images"])
    curves = {split: data.score(found[split], rows[split]) for split in found}
    tuned = best_threshold(curves["val"]) if "val" in curves else None
    threshold = max(tuned[0], lowest_score) if tuned else threshold
    best: list[Example] = []
    worst: list[Example] = []
    for split in list(found)[-1:]:
        best, worst = _examples(data, rows[split], found[split], curves[split], threshold)
    results = DetectorResults(
        {split: detection_scores(found[split], data.truth(rows[split])) for split in found},
        curves,
        {split: len(rows[split]) for split in found},
        threshold,
        tuned[1] if tuned else None,
        best,
        worst,
    )
    write_report(results, state, run)


def _examples(
    data: DetectionSet,
    rows: np.ndarray,
    found: Detections,
    scores: dict[str, ClassScore],
    threshold: float,
) -> tuple[list[Example], list[Example]]:
    """The best and the worst images, by their own F1. Mistakes and then certainty break ties."""
    outcomes = np.zeros(len(found), int)
    for index, score in enumerate(scores.values()):
        outcomes[found.classes == index] = score.outcomes
    shown = (found.scores >= threshold) & (outcomes != Outcome.IGNORED)
    found, is_hit = found[shown], outcomes[shown] == Outcome.TRUE
    truth = [data.objects[row].named(*data.classes) for row in rows]
    hits, alarms = (np.bincount(found.images[m], minlength=len(rows)) for m in (is_hit, ~is_hit))
    misses = np.array([(~objects.difficult).sum() for objects in truth]) - hits
    mistakes, certainty = (
        alarms + misses,
        np.bincount(found.images, found.scores * is_hit, len(rows)),
    )
    order = np.lexsort((-certainty, mistakes, -2 * hits / (2 * hits + mistakes).clip(1)))

    def example(image: int) -> Example:
        mine = found.images == image
        colours = np.where(is_hit[mine], GREEN, RED).tolist()
        marks: list[Mark] = [(box, "", BLUE) for box in truth[image].boxes]
        marks += detection_marks(found[mine], data.classes, colours)
        picture = np.asarray(
            draw(data.images.paths[rows[image]], marks, PICTURE_SIDE, enlarge=True)
        )
        name = data.images.ids[rows[image]]
        return Example(name, picture, int(hits[image]), misses[image], int(alarms[image]))

    best = order[hits[order] > 0][: min(EXAMPLES, (len(rows) + 1) // 2)]
    worst = [image for image in order[::-1] if mistakes[image] and image not in best][:EXAMPLES]
    return list(map(example, best)), list(map(example, worst))
