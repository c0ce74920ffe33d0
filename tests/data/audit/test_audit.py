import csv
from pathlib import Path

import numpy as np
import pytest

from podium.data.audit import baselines as audit
from podium.data.audit.baselines import Colours, fit_baselines, measure_colours
from podium.data.audit.page import write_inspection
from podium.data.audit.shortcuts import find_shortcuts
from podium.data.dataset import ImageSet
from podium.data.decode import Header
from podium.data.duplicates import Pair
from podium.data.pixels import ImageHeaders, Pixels
from podium.data.splits import Split
from podium.utils.tasks import Multiclass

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
    found = find_shortcuts(images, headers, measure_colours(images, None), pairs)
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
    measure_colours(images, SPLIT)
    read = images.pixels.array.read
    assert 40 <= len(read) <= 50 and max(read) < 270


def test_baselines_learn_from_train_and_are_scored_on_val():
    array = noise() // 2
    array[np.arange(COUNT), :, :, TARGETS] += 100
    images, features = image_set(array), np.eye(3)[TARGETS]
    features[SPLIT.val[:7]] = np.roll(features[SPLIT.val[:7]], 1, axis=1)
    found = fit_baselines(images, SPLIT, measure_colours(images, SPLIT), features)
    assert {baseline.name: baseline.accuracy for baseline in found} == pytest.approx(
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
