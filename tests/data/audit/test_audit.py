import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from podium.data.audit import baselines as audit
from podium.data.audit.baselines import Colours, fit_baselines, sample_colours
from podium.data.audit.page import write_inspection
from podium.data.audit.shortcuts import find_shortcuts
from podium.data.dataset import ImageSet
from podium.data.decode import Header
from podium.data.duplicates import Pair
from podium.data.pixels import ImageHeaders, Pixels
from podium.data.splits import Split
from podium.utils.tasks import Multiclass, Multilabel, Regression

COUNT = 300
TARGETS = np.arange(COUNT) % 3
SPLIT = Split(np.arange(200), np.arange(200, 270), np.arange(270, COUNT), np.arange(270))
HEADER = Header(8, 8, 3, np.dtype("u1"))


class RowReader:
    """All that pixels decoded on the fly can do. It notes which rows were read."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.read = array, array.shape, array.dtype, set()

    def __getitem__(self, rows):
        self.read.update(rows.tolist())
        return self.array[rows]


def noise():
    return np.random.default_rng(0).integers(0, 256, (COUNT, 8, 8, 3), np.uint8)


def image_set(array, ids=None, classes=("a", "b", "c")):
    ids = ids or [f"{row}.jpg" for row in range(COUNT)]
    origins = np.where(np.arange(COUNT) < 270, "train", "test")
    pixels = Pixels(RowReader(array), np.arange(COUNT) + 1, {}, "", False)  # File 0 was unreadable.
    return ImageSet(
        ids, [*map(Path, ids)], Multiclass(classes), TARGETS.copy(), origins, None, pixels
    )


def shortcuts_of(images, headers=(HEADER,) * COUNT, pairs=()):
    found = find_shortcuts(images, headers, sample_colours(images, None), pairs)
    return [shortcut.text for shortcut in found]


def test_band_statistics_are_those_of_all_the_pixels(monkeypatch):
    monkeypatch.setattr(audit, "CHUNK_VALUES", 5000)
    array = noise() * np.array([1, 7, 200], np.uint16)
    values = array.reshape(-1, 3)
    expected = np.stack([values.mean(0), values.std(0), values.min(0), values.max(0)], axis=1)
    np.testing.assert_allclose(Colours.of(array, np.arange(COUNT)).bands(), expected)


def test_a_large_set_is_sampled_and_its_test_split_is_not_read(monkeypatch):
    monkeypatch.setattr(audit, "SAMPLED_ROWS", 40)
    monkeypatch.setattr(audit, "SCORED_ROWS", 10)
    images = image_set(noise())
    sample_colours(images, SPLIT)
    read = images.pixels.array.read
    assert 40 <= len(read) <= 50 and max(read) < 270


def test_baselines_learn_from_train_and_are_scored_on_val():
    array = noise() // 2
    array[np.arange(COUNT), :, :, TARGETS] += 100
    images, features = image_set(array), np.eye(3)[TARGETS]
    features[SPLIT.val[:7]] = np.roll(features[SPLIT.val[:7]], 1, axis=1)
    found = fit_baselines(images, SPLIT, sample_colours(images, SPLIT), features)
    assert {baseline.name: baseline.scores["accuracy"] for baseline in found} == pytest.approx(
        {"majority class": 23 / 70, "colour statistics": 1, "linear probe": 0.9}
    )


def test_grey_is_a_shortcut_only_with_enough_distinct_images():
    array = noise()
    assert shortcuts_of(image_set(array)) == []
    array[1:15:3] = array[1:15:3, :, :, :1]
    assert shortcuts_of(image_set(array)) == []
    array[1:120:3] = array[1:120:3, :, :, :1]
    assert shortcuts_of(image_set(array)) == [
        "100% of the 40 images that are grey are of class b, against 33% of all images"
    ]
    copies = [Pair(1, row, True, 0.0) for row in range(4, 120, 3)]
    assert shortcuts_of(image_set(array), pairs=copies) == []


def test_format_size_and_brightness_are_shortcuts():
    array = noise()
    array[TARGETS == 0] //= 4
    ids = [f"{row}.{['jpg', 'JPEG', 'png'][k]}" for row, k in enumerate(TARGETS)]
    headers = [HEADER._replace(width=20) if k == 1 else HEADER for k in TARGETS]
    kind, size, brightness = shortcuts_of(image_set(array, ids), headers)
    assert ".png files" in kind and "class c" in kind
    assert "20 wide and 8 high" in size and "class b" in size
    assert "mean brightness" in brightness and "class a" in brightness


@pytest.mark.parametrize("split", [SPLIT, None])
def test_inspection_writes_findings_a_page_and_a_table_of_duplicates(tmp_path, split):
    ids = ["=1+1", "<script>.jpg", *(f"{row}.jpg" for row in range(2, COUNT))]
    array = noise()
    array[..., 2] = 9
    images = image_set(array, ids, ("-1", "@猫", "$x^$"))
    survey = ImageHeaders(dict.fromkeys(range(1, COUNT + 1), HEADER))
    pairs = [Pair(0, 1, True, 0.0), Pair(2, 299, False, 0.2)]
    findings = write_inspection(tmp_path, images, survey, ["<bad> is empty"], pairs, split, None)
    assert findings[:3] == [
        "1 file(s) cannot be read",
        "2 duplicate pair(s), 1 exact and 1 near: 1 with conflicting labels, 1 across splits "
        "(see duplicates.csv)",
        "band(s) 2 hold one value throughout",
    ]
    assert ("on 70 validation images" if split else "no baselines") in findings[3]
    assert list(csv.reader((tmp_path / "duplicates.csv").read_text("utf-8").splitlines()))[1:] == [
        ["'=1+1", "<script>.jpg", "-1", "'@猫", "train", "train", "exact", "False", "True"],
        ["2.jpg", "299.jpg", "$x^$", "$x^$", "train", "test", "near", "True", "False"],
    ]
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script" not in page and "&lt;bad&gt; is empty" in page
    assert page.count("<figure>") == 2 and page.count("<img") == 2 + 3 * 10 + 2 * 2


def inspected(folder, array, task, targets, features):
    """The findings, the baselines' scores and the one duplicate pair, which is rows 0 and 1."""
    images = replace(image_set(array), task=task.measured_on(targets), targets=targets)
    headers = ImageHeaders(dict.fromkeys(range(1, COUNT + 1), HEADER))
    findings = write_inspection(folder, images, headers, [], [Pair(0, 1, True, 0)], SPLIT, features)
    baselines = fit_baselines(images, SPLIT, sample_colours(images, SPLIT), features)
    (pair,) = csv.DictReader((folder / "duplicates.csv").read_text().splitlines())
    return "\n".join(findings), {baseline.name: baseline.scores for baseline in baselines}, pair


def test_inspection_of_tags(tmp_path):
    rows, array = np.arange(COUNT), noise()
    targets = np.column_stack([rows % 2 == 0, rows % 5 == 0, rows == 299]).astype(np.uint8)
    array[::5] = array[::5, :, :, :1]
    task = Multilabel(("even", "fifth", "last"), separator=";")
    findings, scores, pair = inspected(tmp_path, array, task, targets, targets.astype(float))
    assert "images labelled fifth are grey" in findings or "grey are labelled fifth" in findings
    assert "119 image(s) have no tag" in findings and "split has no image of last" in findings
    assert "unbalanced tags: even has 150 images, and last has 1" in findings
    assert "macro f1 to beat" in findings and "linear probe 1.0000" in findings
    assert scores["majority tags"]["map"] == pytest.approx((0.5 + 0.2) / 2)
    assert (pair["first_label"], pair["second_label"]) == ("even;fifth", "")
    assert pair["labels_differ"] == "True"
    assert "<h3>with no tag</h3>" in (tmp_path / "report.html").read_text()


def test_inspection_of_numbers(tmp_path):
    targets, array = np.random.default_rng(0).random((COUNT, 2)) * [1e6, 1e-3], noise()
    targets[1, 0], targets[299, 1] = targets[0, 0], -999
    dear = targets[:, 0] > 750_000
    array[dear] = array[dear][..., :1]
    task = Regression(("price", "kg"))
    findings, scores, pair = inspected(tmp_path, array, task, targets, targets.copy())
    assert "1 value(s) of kg lie far from the rest: -999" in findings and "of price" not in findings
    assert "grey" in findings and "labelled price 7" in findings and "rmse to beat" in findings
    errors = targets[SPLIT.val] - targets[SPLIT.train].mean(0)
    assert scores["the mean"]["mae"] == pytest.approx(np.abs(errors).mean())
    assert scores["linear probe"]["r2"] > 0.99 > 0.5 > scores["colour statistics"]["r2"]
    assert pair["first_label_price"] == pair["second_label_price"]
    assert float(pair["first_label_kg"]) == targets[0, 1] and pair["labels_differ"] == "True"
