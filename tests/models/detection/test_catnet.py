import re

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from podium.data.dataset import PixelOptions
from podium.data.detection.dataset import DetectionSet
from podium.data.detection.proposals import Proposals, SearchOptions
from podium.data.formats.annotations import AnnotationOptions, read_annotations
from podium.data.splits import SplitOptions
from podium.models.detection.base import DetectorOptions
from podium.models.detection.catnet.samples import (
    BACKGROUND,
    FAR,
    NEAR,
    OTHER,
    WANTED,
    Crops,
    false_positive_rate,
)
from podium.models.detection.catnet.stages import catnet_stages
from podium.utils.box_ops import iou
from tests.helpers import cli, make_voc, read_csv, read_json, write_voc
from tests.test_detect import CATNET, train_detector

POSITION = 0.0, np.empty(0), np.random.default_rng(0)


@pytest.fixture
def data(voc, cpu):
    annotations = read_annotations(AnnotationOptions(data=voc, classes=("box",)))
    return DetectionSet.load(annotations, PixelOptions(), SplitOptions(), (72, 96), cpu)


@pytest.fixture
def crops(data, cpu):
    proposals = Proposals.search(data.images.pixels, data.images.paths, SearchOptions(), cpu)
    return Crops.of(data, proposals, (16, 16), 8, 0)


def last_are_hardest(rows, wrong):
    outputs = torch.zeros(len(rows), 6)
    outputs[:, 1] = torch.arange(len(rows)) - len(rows) + wrong + 0.5
    return outputs


def test_each_kind_of_crop_overlaps_what_it_should(data, crops):
    owners, boxes = crops.loader.owners, torch.from_numpy(crops.loader.boxes)
    assert set(owners[crops.is_val]) == set(data.split.val)
    for row, kind in enumerate(crops.kinds):
        objects = data.objects[owners[row]]
        objects = objects if kind == BACKGROUND else objects.named("box")
        best = iou(boxes[[row]], torch.from_numpy(objects.boxes)).numpy().max(initial=0)
        assert (best >= 0.5) == (kind in (WANTED, NEAR))
        assert best < 0.3 or kind not in (BACKGROUND, FAR)
    for stage in catnet_stages(crops, DetectorOptions()):
        assert crops.is_val[stage.val_rows].all() and not crops.is_val[stage.rows].any()


def test_the_reports_periods_have_its_mixtures(crops):
    first, mining, _, boxes = catnet_stages(crops, DetectorOptions(catnet_recipe="report"))
    kinds = np.bincount(crops.kinds[first.sampler(first.rows, *POSITION)])
    assert kinds / kinds.sum() == pytest.approx([0.5, 0.25, 0.25], abs=0.01)
    mined, negatives = mining.mine(last_are_hardest(mining.rows, 9)), crops.train(OTHER, BACKGROUND)
    assert set(mined) == {*crops.train(WANTED), *negatives[-(kinds[0] // 2) :]}
    assert (crops.kinds[mining.sampler(mined, *POSITION)] > 0).mean() == pytest.approx(2 / 3)
    assert set(boxes.rows) == set(crops.train(WANTED))


def test_revised_mining_keeps_the_first_negatives_beside_the_hard_proposals(crops):
    first, mining, _, boxes = catnet_stages(crops, DetectorOptions())
    outputs = last_are_hardest(mining.rows, 100)
    outputs[crops.kinds[mining.rows] == WANTED, 1] = 0
    mined = mining.mine(outputs)
    assert set(mined) == {*first.rows, *crops.train(FAR)[-100:]}
    outputs[:, 1] -= 1000  # Now it calls nothing an object, and ranks as before.
    assert (mining.mine(outputs) == mined).all()
    kinds = np.bincount(crops.kinds[mining.sampler(mined, *POSITION)])
    assert kinds[WANTED] == kinds[OTHER] + kinds[BACKGROUND] == kinds[FAR]
    assert set(boxes.rows) == set(crops.train(NEAR))


def test_the_false_positive_rate_ignores_a_shift_of_every_score():
    positives, negatives = np.arange(11.0), np.array([-3, 1.5, 2, 7])
    for shift in (0, -20):
        assert false_positive_rate(positives + shift, negatives + shift) == 0.5


def make_discs(folder):
    """The boxes become decoys: as blue as the discs, and not annotated."""
    voc = make_voc(folder)
    for path in voc.glob("JPEGImages/*"):
        pixels = np.array(Image.open(path))
        pixels[(pixels[..., 0] > 200) & (pixels[..., 1:].max(2) < 60)] = 0, 0, 255
        Image.fromarray(pixels).save(path, quality=95)
    for path in voc.glob("Annotations/*"):
        path.write_text(re.sub("<object><name>box<.*?</object>", "", path.read_text()))
    return voc


def test_mining_cuts_false_positives_and_the_regressor_raises_iou(tmp_path):
    voc, run = make_discs(tmp_path / "voc"), tmp_path / "run"
    flags = "--proposals", 100, "--val-share", 0.3, "--epochs", 2, "--box-epochs", 15, "--lr", 5e-4
    summary = read_json(train_detector(voc, run, *CATNET, *flags) / "summary.json")
    assert list(summary["stages"]) == ["balanced", "mining 1", "mining 2", "boxes"]
    first, _, mined, boxes = summary["stages"].values()
    assert mined["val_fpr_at_80_recall"] < 0.6 * first["val_fpr_at_80_recall"]
    assert boxes["val_iou_after"] > boxes["val_iou_before"] + 0.02
    assert summary["test"]["ap50"] > 0.8
    assert cli("detect", run, "--data", voc / "JPEGImages/021.jpg", "--output-dir", tmp_path) == 0
    rows = read_csv(tmp_path / "detections.csv")
    assert rows and all(float(row["score"]) >= summary["threshold"] for row in rows)


def cluttered_scene(generator):
    """Two blue discs to find, one blue square as a rare hard negative, and 13 easy shapes."""
    image, discs = Image.new("RGB", (96, 96), "grey"), []
    pen, others = ImageDraw.Draw(image), ["red", "green", "yellow", "white", "black"]
    for at, cell in enumerate(generator.permutation(16)):
        x, y = (24 * place + generator.integers(1, 5) for place in (cell % 4, cell // 4))
        corners, colour = (x, y, x + 17, y + 17), "blue" if at < 3 else generator.choice(others)
        (pen.ellipse if at < 2 or at % 2 else pen.rectangle)(corners, colour)
        if at < 2:
            discs.append(("disc", corners))
    return image, discs


def test_hard_negatives_cut_more_false_positives_than_random_ones(tmp_path, monkeypatch):
    generator = np.random.default_rng(0)
    voc = write_voc(tmp_path / "voc", [cluttered_scene(generator) for _ in range(62)], 60)
    flags = "--proposals", 100, "--val-share", 0.6, "--lr", 5e-4
    flags += "--epochs", 4, "--mining-rounds", 1, "--box-epochs", 1

    def rate(name):
        summary = read_json(train_detector(voc, tmp_path / name, *CATNET, *flags) / "summary.json")
        return summary["stages"]["mining 1"]["val_fpr_at_80_recall"]

    mined = rate("mined")
    # The control has the same steps and schedule, but is blind to which negatives are hard.
    monkeypatch.setattr(
        "podium.models.detection.catnet.stages.margins",
        lambda outputs: np.random.default_rng(0).normal(size=len(outputs)),
    )
    assert mined < 0.75 * rate("blind")


def test_a_regressor_that_overfits_is_kept_at_its_best_epoch(tmp_path, monkeypatch):
    ious = iter([0.7, 0.8, 0.6])
    monkeypatch.setattr(Crops, "box_scores", lambda *_: {"iou_after": next(ious)})
    flags = "--epochs", 1, "--mining-rounds", 0, "--box-epochs", 3
    run = train_detector(make_voc(tmp_path / "voc"), tmp_path / "run", *CATNET, *flags)
    boxes = read_json(run / "summary.json")["stages"]["boxes"]
    assert (boxes["epoch"], boxes["val_iou_after"]) == (3, 0.8)
