"""The report's sections on how good the predictions are: for each class, tag or column."""

import numpy as np

from ..errors import some_of
from ..evaluation.metrics import METRICS, class_scores
from ..evaluation.predictions import Predictions
from ..tasks import Multilabel, Regression
from . import html
from .figures import figure_png, keyed_name
from .html import Html, chart, note, section, table
from .score_figures import calibration_figure, score_charts, weakest_first

# What to try when a run with one of these metrics never finds a rare class.
FAIRER_METRICS = {
    "accuracy": "balanced-accuracy or macro-f1",
    "f1": "balanced-accuracy or macro-f1",
    "macro_f1": "balanced-accuracy",
}


def describe_missed(predictions: Predictions, split: str) -> str:
    """Names the classes or tags that have images in the split, and are never found. Or ""."""
    assert predictions.targets is not None
    task = predictions.task
    if isinstance(task, Regression):
        return ""
    scores = class_scores(predictions.targets, predictions.decisions, len(task.classes))
    missed = np.flatnonzero((scores["support"] > 0) & (scores["recall"] == 0))
    if not len(missed):
        return ""
    missed = missed[np.argsort(-scores["support"][missed], kind="stable")]
    named = some_of([f"{task.classes[k]} (0 of {scores['support'][k]:,})" for k in missed], 10)
    text = f"{'the test split' if split == 'test' else 'validation'} never gets {named} right"
    if task.metric in FAIRER_METRICS:
        text += f". If rare {task.noun} matter, train with --metric {FAIRER_METRICS[task.metric]}"
    return text


def score_sections(predictions: Predictions, split_title: str) -> Html:
    task = predictions.task
    charts = {name: chart(png, name) for name, png in score_charts(predictions).items()}
    confusion = Html()
    if "confusion" in charts:
        confusion = section(f"Confusion matrix: {split_title}", charts.pop("confusion"))
    if isinstance(task, Regression):
        title, scores = f"Predicted against true: {split_title}", _column_table(predictions)
        return html.columns(section(title, html.charts(charts.values()), scores), confusion)
    if isinstance(task, Multilabel):
        remark = note(
            "A tag is given when its probability is over the threshold. Validation scores each "
            "fifth of its images with thresholds that were fitted on the other four."
        )
        scores = section(f"Scores per tag: {split_title}", _class_table(predictions), remark)
        return html.columns(scores, section(f"Precision and recall: {split_title}", charts["tags"]))
    scores = section(f"Scores per class: {split_title}", _class_table(predictions))
    return html.columns(confusion, scores)


def _class_table(predictions: Predictions) -> Html:
    assert predictions.targets is not None
    task, targets = predictions.task, predictions.targets
    scores = class_scores(targets, predictions.decisions, len(task.classes))
    columns = {"Precision": scores["precision"], "Recall": scores["recall"], "F1": scores["f1"]}
    settings = {}
    if isinstance(task, Multilabel):
        pairs = zip(targets.T[..., None], predictions.logits.T[..., None], strict=True)
        columns["AP"] = np.array([METRICS["map"](*pair) for pair in pairs])
        settings["Threshold"] = task.values(task.thresholds())
    rows = [
        (
            keyed_name(task.classes, k),
            *(values[k] if scores["support"][k] else "" for values in columns.values()),
            *(values[k] for values in settings.values()),
            scores["support"][k],
        )
        for k in weakest_first(scores)
    ]
    first = f"{'Tag' if settings else 'Class'}, weakest first"
    return table([first, *columns, *settings, "Images"], rows, most=20)


def _column_table(predictions: Predictions) -> Html:
    """Empty for a single column, whose scores are the headline's."""
    assert predictions.targets is not None
    task, targets = predictions.task, predictions.targets
    if len(task.classes) == 1:
        return Html()
    metrics = [METRICS[name] for name in task.reported]
    rows = [
        (
            keyed_name(task.classes, k),
            *(metric(targets[:, [k]], predictions.logits[:, [k]]) for metric in metrics),
        )
        for k in range(len(task.classes))
    ]
    return table(["Column", *(metric.title for metric in metrics)], rows)


def calibration_section(predictions: Predictions, split_title: str) -> Html:
    return section(
        f"Calibration: {split_title}",
        chart(figure_png(calibration_figure(predictions)), "reliability diagram"),
        note(
            "Below the diagonal, the model is surer than it should be. The expected calibration "
            "error (ECE) is the mean gap between confidence and accuracy."
        ),
    )
