import io

import numpy as np
import pytest
from PIL import Image

from podium.utils.evaluation.predictions import Predictions
from podium.utils.report import curves, figures, score_figures
from podium.utils.tasks import Multiclass, Regression

pytestmark = pytest.mark.filterwarnings("error")


def predictions_of(classes, targets, predicted):
    logits = 5 * np.eye(len(classes), dtype=np.float32)[predicted]
    return Predictions(
        [str(i) for i in targets], Multiclass(tuple(classes)), logits, np.array(targets)
    )


def labels_of(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


def test_confusion_has_true_classes_in_rows_and_keeps_names_as_text():
    classes = ["$\\bad{$", "_a", "猫", "the start of a very long name"]
    figure = score_figures.confusion_figure(predictions_of(classes, [0, 0, 0, 2], [0, 1, 1, 2]))
    axes = figure.axes[0]
    cells = {(int(t.get_position()[1]), int(t.get_position()[0])): t.get_text() for t in axes.texts}
    assert cells == {(0, 0): "1", (0, 1): "2", (2, 2): "1"}
    assert labels_of(axes) == ["$\\bad{$", "_a", "#3", "the start… long name"]
    assert figures.keyed_name(classes, 2) == "猫 (#3)"
    assert len(Image.open(io.BytesIO(figures.figure_png(figure))).getcolors(2**24)) > 10


def test_confusion_of_many_classes_shows_the_most_confused():
    targets, predicted = [700] * 3 + list(range(50)), [900] * 3 + list(range(1, 51))
    figure = score_figures.confusion_figure(
        predictions_of([*map(str, range(1000))], targets, predicted)
    )
    labels = labels_of(figure.axes[0])
    assert len(labels) == figures.NAMED_CLASSES and labels[-2:] == ["700", "900"]


def test_calibration_error_weighs_each_bin_by_its_rows():
    logits = np.log([[0.95, 0.05]] * 4 + [[0.35, 0.65]])
    predictions = Predictions(
        list("abcde"), Multiclass(("x", "y")), logits, np.array([0, 0, 0, 1, 1])
    )
    fractions, confidence, accuracy, error = score_figures.reliability(predictions)
    found = np.stack([fractions, confidence, accuracy])[:, [6, 9]]
    np.testing.assert_allclose(found, [[0.2, 0.8], [0.65, 0.95], [1, 0.75]])
    assert error == pytest.approx(0.8 * 0.2 + 0.2 * 0.35)


def test_curves_take_any_metric_and_mark_stages_and_the_best_epoch():
    history = [
        {"stage": "head", "lr": 0.1, "train_box_loss": 3.0, "val_ap": 0.5},
        {"stage": "head", "lr": 0.0, "train_box_loss": 2.0, "val_ap": 0.7},
        {"stage": "refit", "lr": 1e-5, "train_box_loss": 1.0},
    ]
    assert curves.logged_metrics([history]) == ["box_loss", "ap"]
    axes = curves.curve_figure([history], "ap", [2]).axes[0]
    *_, curve, ring = axes.lines
    np.testing.assert_array_equal(curve.get_ydata(), [0.5, 0.7, np.nan])
    assert ring.get_xydata().tolist() == [[2, 0.7]]
    assert {text.get_text() for text in axes.texts} == {"head", "refit", "val"}
    lrs = curves.lr_figure([history])
    assert lrs.axes[0].get_yscale() == "log" and figures.figure_png(lrs)[1:4] == b"PNG"


def test_range_figure_marks_the_suggestion_and_cuts_off_a_blow_up():
    losses = [2.0] * 5 + [1.0, 500.0, float("nan")]
    figure = figures.range_figure(np.geomspace(1e-6, 1, 8), losses, losses, 3e-3)
    assert figure.axes[0].lines[-1].get_xdata()[0] == 3e-3
    assert figure.axes[0].get_ylim() == (0, 4)
    assert figures.figure_png(figure)[1:4] == b"PNG"


def test_numbers_are_plotted_against_the_truth_and_grades_are_counted():
    task = Regression(("$grade$",), std=(1,), grades=(0, 0.5, 2))
    predicted, true = np.array([[0.1], [0.4], [1.2], [1.3]]), np.array([[0], [0], [2], [2.0]])
    predictions = Predictions(list("abcd"), task, predicted, true)
    dots = score_figures.scatter_figure(predictions, 0).axes[0].lines[0]
    np.testing.assert_array_equal(dots.get_xydata(), np.hstack([true, predicted]))
    axes = score_figures.confusion_figure(predictions).axes[0]
    cells = {(int(t.get_position()[1]), int(t.get_position()[0])) for t in axes.texts}
    assert cells == {(0, 0), (0, 1), (2, 1), (2, 2)} and labels_of(axes) == ["0", "0.5", "2"]
