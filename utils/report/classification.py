"""A run's report.html: how training went, how good the model is, and where it goes wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..evaluation.metrics import class_scores
from ..evaluation.predictions import Predictions
from . import figures, html
from .figures import History, figure_png, measure_title
from .html import Html, chart, note, section, table, tag

SHOWN_MISTAKES = 16
LABEL_ERROR_MARGIN = 0.9  # the prediction's probability less the label's
HEAT_COLOURS = np.array(
    [(10, 10, 60), (110, 30, 130), (225, 70, 60), (250, 170, 20), (255, 255, 170)]
)


@dataclass(frozen=True)
class Mistake:
    id: str
    target: int
    probabilities: np.ndarray  # [K]
    image: np.ndarray  # [H, W, C]
    heat: np.ndarray  # [H, W], from 0 to 1

    @property
    def margin(self) -> float:
        return float(self.probabilities.max() - self.probabilities[self.target])


def worst_rows(predictions: Predictions, count: int = 12) -> np.ndarray:
    """Positions of wrong predictions. The surest come first: there the label is most in doubt."""
    assert predictions.targets is not None
    targets, probabilities = predictions.targets, predictions.probabilities
    margins = probabilities.max(1) - probabilities[np.arange(len(targets)), targets]
    wrong = np.flatnonzero((probabilities.argmax(1) != targets) & np.isfinite(margins))
    return wrong[np.argsort(-margins[wrong], kind="stable")[:count]]


def classification_report(
    name: str,
    config: dict[str, Any],
    summary: dict[str, Any],
    histories: list[list[dict[str, Any]]],
    counts: dict[str, np.ndarray],
    split: str,
    predictions: Predictions | None,
    mistakes: list[Mistake],
) -> str:
    """`histories` has one for each fold. `predictions` and `mistakes` are those of `split`."""
    classes, folds = config["classes"], config.get("folds") or 0
    data = _data_section(classes, counts, "Data: the first fold" if folds else "Data")
    evidence = [data]
    if predictions is not None and predictions.ids:
        title = _split_title(split, folds)
        evidence = [
            html.columns(
                _confusion_section(predictions, title), _class_section(predictions, title)
            ),
            _mistakes_section(mistakes, predictions),
            html.columns(data, _calibration_section(predictions, title)),
        ]
    return html.page(
        name,
        _describe(config, histories),
        _headline(summary, folds),
        training_section(histories, summary),
        *evidence,
        _folds_section(summary.get("folds") or []),
        html.options_section(config["options"]),
    )


def _describe(config: dict[str, Any], histories: Sequence[History]) -> str:
    facts = [
        config["options"].get("arch"),
        f"{len(config['classes']):,} classes",
        "x".join(map(str, config["size"])) + " pixels",
        config.get("folds") and f"{config['folds']} folds",
        f"{max(map(len, histories), default=0)} epoch(s)",
    ]
    return " · ".join(filter(None, facts))


def _split_title(split: str, folds: int) -> str:
    held_out = "out of fold" if folds else "validation"
    titles = {"train": "training", "val": held_out, "val_before_refit": f"{held_out}, before refit"}
    return titles.get(split, split)


def _scores(summary: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    splits = ("val", "val_before_refit", "test", "train")
    return {split: summary[split] for split in splits if summary.get(split)}


def _headline(summary: dict[str, Any], folds: int) -> Html:
    scores = _scores(summary)
    parts = [
        html.tiles(
            (
                f"Accuracy: {_split_title(split, folds)}",
                f"{values['accuracy']:.2%}",
                f"weighted F1 {values['f1']:.4f} · loss {values['loss']:.4f}",
            )
            for split, values in scores.items()
        )
    ]
    if "val_before_refit" in scores:
        parts.append(
            note(
                "Validation scored the weights from before the refit stage. The saved weights "
                "then trained on the validation images too, so only a test split can score them."
            )
        )
    if not scores.keys() - {"train"}:
        parts.append(
            note("No images were held out, so nothing here measures the model on new ones.")
        )
    return html.join(*parts)


def training_section(histories: Sequence[History], summary: Mapping[str, Any]) -> Html:
    """The curves of whatever was logged, and the rate schedule. It suits any kind of run."""
    if not any(histories):
        return Html()
    best = [part.get("best_epoch") for part in summary.get("folds") or [summary]]
    charts = [
        chart(figure_png(figures.curve_figure(histories, measure, best)), f"{measure} by epoch")
        for measure in figures.measures_of(histories)
    ]
    charts.append(chart(figure_png(figures.rate_figure(histories)), "learning rate by epoch"))
    remarks = [
        len(histories) > 1 and "Each fold has a line, and the stages are those of the first.",
        any(_was_validated(*pair) for pair in zip(histories, best, strict=False))
        and "A ring marks the epoch whose weights were kept.",
        "Training measures include any augmentation.",
    ]
    return section(
        "Training", tag("div", *charts, css="charts"), note(" ".join(r for r in remarks if r))
    )


def _was_validated(history: History, epoch: int | None) -> bool:
    return any(k.startswith("val_") for r in history if r["epoch"] == epoch for k in r)


def _confusion_section(predictions: Predictions, title: str) -> Html:
    png = figure_png(figures.confusion_figure(predictions))
    return section(f"Confusion matrix: {title}", chart(png, "confusion matrix"))


def _class_section(predictions: Predictions, title: str) -> Html:
    assert predictions.targets is not None
    classes = predictions.classes
    scores = class_scores(predictions.targets, predictions.decisions, len(classes))
    rows = []
    for k in np.lexsort((scores["f1"], scores["support"] == 0)):
        values = [
            scores[key][k] if scores["support"][k] else "" for key in ("precision", "recall", "f1")
        ]
        rows.append((figures.keyed_name(classes, k), *values, scores["support"][k]))
    return section(
        f"Scores per class: {title}",
        table(["Class, weakest first", "Precision", "Recall", "F1", "Images"], rows, most=15),
    )


def _calibration_section(predictions: Predictions, title: str) -> Html:
    return section(
        f"Calibration: {title}",
        chart(figure_png(figures.calibration_figure(predictions)), "reliability diagram"),
        note(
            "Below the diagonal, the model is surer than it should be. The expected calibration "
            "error (ECE) is the mean gap between confidence and accuracy."
        ),
    )


def _data_section(classes: Sequence[str], counts: dict[str, np.ndarray], title: str) -> Html:
    rows = [(s, c.sum(), np.count_nonzero(c), c.min(), c.max()) for s, c in counts.items()]
    return section(
        title,
        table(["Split", "Images", "Classes", "Smallest class", "Largest class"], rows),
        chart(figure_png(figures.labels_figure(classes, counts)), "labels per split"),
    )


def _folds_section(folds: Sequence[Mapping[str, Any]]) -> Html:
    if not folds:
        return Html()
    shown = [(split, key) for split in _scores(folds[0]) for key in ("accuracy", "f1", "loss")]
    header = [f"{measure_title(key)}: {_split_title(split, 0)}" for split, key in shown]
    rows = [
        (str(n), *(fold[split][key] for split, key in shown)) for n, fold in enumerate(folds, 1)
    ]
    return section("Folds", table(["Fold", *header], rows))


def _mistakes_section(mistakes: list[Mistake], predictions: Predictions) -> Html:
    wrong = np.count_nonzero(predictions.decisions != predictions.targets)
    text = f"{wrong:,} of {len(predictions.ids):,} images were classified wrongly."
    worst = sorted(mistakes, key=lambda mistake: -mistake.margin)[:SHOWN_MISTAKES]
    if worst:
        text += (
            " The surest mistakes come first, each beside a map of where the model looked. Where"
            f" the prediction beats the label by {LABEL_ERROR_MARGIN:.0%} or more, check the label."
        )
    cards = html.cards(_mistake_card(mistake, predictions.classes) for mistake in worst)
    return section("Worst mistakes", note(text), cards)


def _mistake_card(mistake: Mistake, classes: Sequence[str]) -> Html:
    def line(role: str, index: int) -> Html:
        return html.join(role, tag("b", classes[index]), f" ({mistake.probabilities[index]:.0%})")

    rgb = html.to_rgb(mistake.image)
    return html.card(
        [html.picture(rgb, mistake.id), html.picture(_overlay(rgb, mistake.heat), "heat map")],
        [
            line("labelled ", mistake.target),
            line("predicted ", int(mistake.probabilities.argmax())),
            tag("span", mistake.id, css="note"),
        ],
        ["likely label error"] if mistake.margin >= LABEL_ERROR_MARGIN else [],
    )


def _overlay(rgb: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """The heat in colour over the picture in grey, so that the two cannot be confused."""
    stops, heat = np.linspace(0, 1, len(HEAT_COLOURS)), np.nan_to_num(heat)
    colours = np.dstack([np.interp(heat, stops, channel) for channel in HEAT_COLOURS.T])
    return (0.55 * colours + 0.45 * rgb.mean(2, keepdims=True)).astype(np.uint8)
