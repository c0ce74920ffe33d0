import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from podium.utils.evaluation.predictions import Predictions
from podium.utils.report.classification import classification_report
from podium.utils.report.label_issues import label_issues
from podium.utils.report.mistakes import Mistake, worst_rows
from podium.utils.report.scores import describe_missed
from podium.utils.tasks import Multiclass, Multilabel, Regression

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
TAGS = Predictions(
    ["right.jpg", "added.jpg", "missed.jpg"],
    Multilabel(("sea", "sun", "absent"), rule=(0, np.log(3), 0), separator="|"),
    np.array([[3.0, 1, -9], [2, -2, -9], [4, -5, -9]]),
    np.array([[1, 0, 0], [0, 0, 0], [1, 1, 0]], np.uint8),
)
NUMBERS = Predictions(
    ["near.jpg", "cheap.jpg", "heavy.jpg"],
    Regression(("price", "kg"), mean=(0, 0), std=(1e5, 1e-4)),
    np.array([[101000, 1e-4], [250000, 2e-4], [300000, 6e-4]]),
    np.array([[100000, 1e-4], [200000, 2e-4], [300000, 3e-4]]),
)


def report(summary, predictions=PREDICTIONS, mistakes=(), split="val", history=(TRAINED,)):
    folds = len(summary.get("folds", []))
    config = {"size": [8, 8], "folds": folds, "options": {"batch_size": 4}}
    targets, shown = {"train": predictions.targets.repeat(400, 0)}, split and predictions
    histories = [history] * max(folds, 1)
    page = classification_report(
        "run", config, predictions.task, summary, histories, targets, split, shown or None, mistakes
    )
    assert not re.search("</h2></section>|<div class=.(cards|tiles|charts).></div>", page)
    return page


def pictures_of(predictions, heat=None):
    image = np.random.default_rng(0).random((8, 8, 5)) / 50
    return [Mistake(name, image, heat) for name in predictions.ids]


def text_of(page):
    return " ".join(re.sub("<[^>]*>", " ", page.partition("<body>")[2]).split())


def test_worst_rows_are_the_wrong_decisions_with_the_surest_first():
    assert worst_rows(PREDICTIONS).tolist() == [2, 0]
    assert worst_rows(PREDICTIONS.select(np.array([1]))).tolist() == []
    ruled = Multiclass(CLASSES, "balanced_accuracy", prior=(0.999, 0.001))
    assert worst_rows(PREDICTIONS.ruled_by(ruled)).tolist() == [0, 1]


def test_report_of_folds_sorts_mistakes_and_stands_alone():
    summary = {"val": SCORES, "folds": [{"val": SCORES, "best_epoch": 1}] * 2}
    mistakes = pictures_of(PREDICTIONS, np.eye(8))
    page = report(summary, mistakes=mistakes, history=[TRAINED | {"val_loss": 0.5}])
    text = text_of(page)
    assert "Weighted F1: out of fold 0.8125 Accuracy 87.50% · Loss 0.2500" in text
    assert "&lt;script&gt; 0.5000 0.5000 0.5000 2" in text and "2 validation 0.8125" in text
    assert "train 1,200 2 400 800" in text and "--batch-size 4" in text
    assert "2 of 3 images" in text and text.count("likely label error") == 1
    assert "Validation never gets 猫 (0 of 1) right" in text
    assert text.index("likely label error") < text.index("&lt;sure&gt;") < text.index("unsure.jpg")
    assert "<script" not in page and "http://" not in page and "https://" not in page
    assert re.findall('src="(.{11})', page) == ["data:image/"] * 9  # 5 charts, 2 mistakes twice


def test_report_with_nothing_held_out_says_so():
    text = text_of(report({"train": SCORES, "best_epoch": 1}, split=""))
    assert "No images were held out" in text
    assert "Confusion" not in text and "A ring" not in text


def test_a_metric_that_is_undefined_on_a_split_is_said_to_be():
    one_class = PREDICTIONS.ruled_by(Multiclass(CLASSES, "auc")).select(np.arange(2))
    assert "AUC: validation undefined" in text_of(report({"val": one_class.scores()}, one_class))


def test_report_of_a_refit_with_many_classes_copies_no_logits():
    report({"val": SCORES})  # The first page also imports matplotlib.
    classes = tuple(f"class {k}" for k in range(1000))
    targets = np.arange(10_000) % 1000
    logits = 20 * np.eye(1000, dtype=np.float32)[targets]
    perfect = Predictions(list(map(str, range(10_000))), Multiclass(classes), logits, targets)
    split = "val_before_refit"
    tracemalloc.start()
    try:
        label_issues({"val": perfect})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    page = report({split: SCORES}, perfect, split=split)
    assert peak < logits.nbytes / 2 and "values" not in vars(perfect)
    text = text_of(page)
    assert "weights from before the refit stage" in text
    assert "Worst mistakes" not in text and "never gets" not in text
    assert "class 999 1.0000 1.0000 1.0000 10" in text and len(page) < 500_000


def test_report_of_tags():
    text = text_of(report({"val": TAGS.scores()}, TAGS, pictures_of(TAGS, np.eye(8))))
    assert "Macro F1: validation 0.4000 mAP 0.6667" in text
    assert (
        "sun 0.0000 0.0000 0.0000 0.3333 0.7500 1 sea 0.6667 1.0000 0.8000 1.0000 0.5000 2" in text
    )
    assert "likely label error labelled sea, sun missed sun (1%) missed.jpg" in text
    assert "missed.jpg labelled no tag added sea (88%) added.jpg" in text
    assert "right.jpg" not in text and "Confusion" not in text and "Calibration" not in text


def test_report_of_numbers_at_any_scale():
    text = text_of(report({"val": NUMBERS.scores()}, NUMBERS, pictures_of(NUMBERS)))
    assert "RMSE: validation 14,436.64" in text and "Confusion" not in text
    assert "price 28,873.29 17,000.00" in text and "kg 0.000173 0.0001" in text
    assert "kg is 0.0003, predicted 0.0006 heavy.jpg price is 200,000, predicted 250,000" in text


def test_a_class_or_tag_that_is_never_found_is_named_with_advice_that_fits():
    assert describe_missed(PREDICTIONS, "val").endswith("--metric balanced-accuracy or macro-f1")
    by_auc = PREDICTIONS.ruled_by(Multiclass(CLASSES, "auc"))
    assert describe_missed(by_auc, "test") == "the test split never gets 猫 (0 of 1) right"
    assert describe_missed(TAGS, "val") == (
        "validation never gets sun (0 of 1) right. "
        "If rare tags matter, train with --metric balanced-accuracy"
    )
    assert describe_missed(PREDICTIONS.select(np.arange(2)), "val") == ""


def test_label_issues_are_written_as_the_user_writes_labels():
    assert label_issues({"val": TAGS})[:3] == [
        ["id", "split", "label", "prediction", "score"],
        ["missed.jpg", "val", "sea|sun", "sea", "5.0000"],
        ["added.jpg", "val", "", "sea", "2.0000"],
    ]
    assert label_issues({"test": NUMBERS})[:2] == [
        ["id", "split", "label_price", "label_kg", "prediction_price", "prediction_kg", "score"],
        ["heavy.jpg", "test", 300000, 3e-4, 300000, 6e-4, "3.0000"],
    ]


def test_planted_errors_lead_across_splits_where_probabilities_would_tie():
    rng = np.random.default_rng(0)
    targets = rng.integers(0, 2, 1200)
    logits = (200 * np.eye(2)[targets] + rng.normal(0, 9, (1200, 2))).astype(np.float32)
    planted = rng.choice(1200, 24, replace=False)
    targets[planted] ^= 1
    every = replace(PREDICTIONS, ids=list(map(str, range(1200))), logits=logits, targets=targets)
    parts = {"val": every.select(np.arange(900)), "test": every.select(np.arange(900, 1200))}
    _, *rows = label_issues(parts)
    assert len(rows) == 1200 and {int(row[0]) for row in rows[:24]} == set(planted)
    assert all((row[1] == "test") == (int(row[0]) >= 900) for row in rows)
    assert len({row[-1] for row in rows[:24]}) == 24
