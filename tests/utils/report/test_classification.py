import re

import numpy as np
import pytest

from podium.utils.evaluation.predictions import Predictions
from podium.utils.report.classification import Mistake, classification_report, worst_rows
from podium.utils.tasks import Multiclass

pytestmark = pytest.mark.filterwarnings("error")
CLASSES = ("<script>", "猫")
SCORES = {"loss": 0.25, "accuracy": 0.875, "f1": 0.8125}
TRAINED = {"epoch": 1, "stage": "head", "lr": 0.01, "train_loss": 1.0}
PREDICTIONS = Predictions(
    ["unsure.jpg", "right.jpg", "<sure>.jpg"],
    Multiclass(CLASSES),
    np.log([[0.4, 0.6], [0.9, 0.1], [0.98, 0.02]]),
    np.array([0, 0, 1]),
)


def report(summary, histories, predictions=None, mistakes=(), split="val", classes=CLASSES):
    folds = len(summary.get("folds", []))
    config = {"classes": classes, "size": [8, 8], "folds": folds, "options": {"batch_size": 4}}
    counts = {"train": np.full(len(classes), 600)}
    return classification_report(
        "run", config, summary, histories, counts, split, predictions, list(mistakes)
    )


def text_of(page):
    return " ".join(re.sub("<[^>]*>", " ", page.partition("<body>")[2]).split())


def test_worst_rows_are_the_wrong_ones_with_the_surest_first():
    assert worst_rows(PREDICTIONS).tolist() == [2, 0]
    assert worst_rows(PREDICTIONS, 1).tolist() == [2]
    assert worst_rows(PREDICTIONS.select(np.array([1]))).tolist() == []


def test_report_of_folds_sorts_mistakes_and_stands_alone():
    image, heat = np.random.default_rng(0).random((8, 8, 5)) / 50, np.eye(8)
    rows = zip(PREDICTIONS.ids, PREDICTIONS.targets, PREDICTIONS.probabilities, strict=True)
    mistakes = [Mistake(*row, image, heat) for row in rows if row[0] != "right.jpg"]
    summary = {"val": SCORES, "folds": [{"val": SCORES, "best_epoch": 1}] * 2}
    page = report(summary, [[TRAINED | {"val_loss": 0.5}]] * 2, PREDICTIONS, mistakes)
    text = text_of(page)
    assert "out of fold 87.50% weighted F1 0.8125" in text
    assert "&lt;script&gt; 0.5000 0.5000 0.5000 2" in text
    assert "train 1,200 2 600 600" in text and "--batch-size 4" in text
    assert "2 of 3 images" in text and text.count("likely label error") == 1
    assert text.index("likely label error") < text.index("&lt;sure&gt;") < text.index("unsure.jpg")
    assert "<script" not in page and "http://" not in page and "https://" not in page
    assert re.findall('src="(.{11})', page) == ["data:image/"] * 9  # 5 charts, 2 mistakes twice


def test_report_with_nothing_held_out_says_so():
    text = text_of(report({"train": SCORES, "best_epoch": 1}, [[TRAINED]], split="train"))
    assert "No images were held out" in text
    assert "Confusion" not in text and "A ring" not in text


def test_report_of_a_refit_with_many_classes_and_no_mistake():
    classes = tuple(f"class {k}" for k in range(1000))
    perfect = Predictions(list(classes), Multiclass(classes), 20 * np.eye(1000), np.arange(1000))
    split = "val_before_refit"
    page = report({split: SCORES}, [[TRAINED]], perfect, split=split, classes=classes)
    text = text_of(page)
    assert "weights from before the refit stage" in text and "0 of 1,000 images" in text
    assert "class 999 1.0000 1.0000 1.0000 1" in text and len(page) < 500_000
