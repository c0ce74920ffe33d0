"""The report's pictures of the worst mistakes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import some_of
from ..evaluation.metrics import format_number
from ..evaluation.predictions import Predictions
from ..run import LABEL_ISSUES
from ..tasks import Multilabel, Regression
from . import html
from .html import Html, note, section, tag
from .rows import doubts, is_wrong

SHOWN_MISTAKES, SHOWN_LINES = 16, 4
LABEL_ERROR_MARGIN = 0.9  # the prediction's probability less the label's
HEAT_COLOURS = np.array(
    [(10, 10, 60), (110, 30, 130), (225, 70, 60), (250, 170, 20), (255, 255, 170)]
)


@dataclass(frozen=True)
class Mistake:
    """Only the pictures. With folds, the final decision is made later, by the rule of all folds."""

    id: str
    image: np.ndarray  # [H, W, C]
    heat: np.ndarray | None = None  # [H, W], from 0 to 1
    heat_of: str = ""  # the class or tag whose evidence it shows


def worst_rows(predictions: Predictions) -> np.ndarray:
    """The positions of all wrong predictions, with the label most in doubt first."""
    doubt = doubts(predictions)
    wrong = np.flatnonzero(is_wrong(predictions) & np.isfinite(doubt))
    return wrong[np.argsort(-doubt[wrong], kind="stable")]


def wrong_outputs(predictions: Predictions, row: int) -> np.ndarray:
    """One row's predicted class, or its wrong tags or numbers with the worst first."""
    assert predictions.targets is not None
    task, logits = predictions.task, predictions.logits[row]
    target, decision = predictions.targets[row], predictions.decisions[row]
    if isinstance(task, Regression):
        errors = np.abs(logits - target) / task.std
    elif isinstance(task, Multilabel):
        errors = np.where(target > 0, -logits, logits)
    else:
        return np.array([decision])
    order = np.argsort(-errors, kind="stable")
    return order[(decision != target)[order]]


def mistakes_section(mistakes: Sequence[Mistake], predictions: Predictions) -> Html:
    pictured, ids = {mistake.id: mistake for mistake in mistakes}, predictions.ids
    rows = [row for row in worst_rows(predictions) if ids[row] in pictured][:SHOWN_MISTAKES]
    if not rows:
        return Html()
    if isinstance(predictions.task, Regression):
        title, text = "Worst errors", "The largest errors, in standard deviations, come first."
    else:
        fault, subject = "the wrong class", "the predicted class"
        if isinstance(predictions.task, Multilabel):
            fault, subject = "a wrong tag", "the first wrong tag"
        title = "Worst mistakes"
        text = (
            f"{is_wrong(predictions).sum():,} of {len(ids):,} images got {fault}. The surest "
            f"mistakes come first, each beside a map of the evidence for {subject}. Where the "
            f"prediction beats the label by {LABEL_ERROR_MARGIN:.0%} or more, check the label."
        )
    cards = html.cards(_card(pictured[ids[row]], predictions, row) for row in rows)
    return section(title, note(f"{text} {LABEL_ISSUES} ranks every held-out image."), cards)


def _card(mistake: Mistake, predictions: Predictions, row: int) -> Html:
    rgb = html.to_rgb(mistake.image)
    pictures = [html.picture(rgb, mistake.id)]
    if mistake.heat is not None:
        pictures.append(html.picture(_overlay(rgb, mistake.heat), f"heat map of {mistake.heat_of}"))
    lines, margin = _caption(predictions, row)
    flags = ["likely label error"] if margin >= LABEL_ERROR_MARGIN else []
    return html.card(pictures, [*lines, tag("span", mistake.id, css="note")], flags)


def _caption(predictions: Predictions, row: int) -> tuple[list[Html], float]:
    """The lines, and by how much the prediction's probability beats the label's."""
    assert predictions.targets is not None
    task, target = predictions.task, predictions.targets[row]
    values = task.values(predictions.logits[[row]])[0]
    wrong = wrong_outputs(predictions, row)[:SHOWN_LINES]

    def line(role: str, k: int) -> Html:
        return html.join(role, tag("b", task.classes[k]), f" ({values[k]:.0%})")

    if isinstance(task, Regression):
        texts = {k: f" is {target[k]:,.7g}, predicted {format_number(values[k])}" for k in wrong}
        return [html.join(tag("b", task.classes[k]), text) for k, text in texts.items()], 0
    if isinstance(task, Multilabel):
        tags = some_of(task.labels(target[None])[0], 8) or "no tag"
        lines = [line("missed " if target[k] else "added ", k) for k in wrong]
        margin = 2 * abs(values[wrong[0]] - target[wrong[0]]) - 1
        return [html.join("labelled ", tag("b", tags)), *lines], margin
    lines = [line("labelled ", target), line("predicted ", wrong[0])]
    return lines, values[wrong[0]] - values[target]


def _overlay(rgb: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """The heat in colour over the picture in grey, so that the two cannot be confused."""
    stops, heat = np.linspace(0, 1, len(HEAT_COLOURS)), np.nan_to_num(heat)
    colours = np.dstack([np.interp(heat, stops, channel) for channel in HEAT_COLOURS.T])
    return (0.55 * colours + 0.45 * rgb.mean(2, keepdims=True)).astype(np.uint8)
