from functools import partial

import numpy as np
import pytest
import torch

from podium.data.dataset import PixelOptions
from podium.data.detection.dataset import DetectionSet
from podium.data.formats.annotations import AnnotationOptions, read_annotations
from podium.data.formats.objects import Objects
from podium.data.splits import SplitOptions
from podium.models.detection import regions
from podium.models.detection.base import DetectorConfig
from podium.models.detection.catnet import samples as catnet
from podium.models.detection.postprocess import nms_by_score_and_area, select_detections
from podium.utils.box_ops import DELTA_SCALE, decode, roi_align


@pytest.fixture
def data(voc, cpu):
    options = (
        read_annotations(AnnotationOptions(data=voc, classes=("box",))),
        PixelOptions(),
        SplitOptions(),
    )
    return DetectionSet.load(*options, (72, 96), cpu)


def test_boxes_follow_their_objects_into_every_view(data, cpu):
    detector = regions.RegionDetector(DetectorConfig.of({"arch": "tiny_cnn", "views": 6}), cpu)
    loader, (stage,) = detector.plan(data, detector.build(2, 2, 3, (72, 96)), (72, 96))
    torch.manual_seed(0)
    images, targets, (boxes,), *_ = loader.batch(stage.rows, False)
    sure = targets[..., 0] > 0.5
    inside = roi_align(images, decode(boxes, targets[..., -5:-1] / DELTA_SCALE), (6, 6))
    spread = inside.std((3, 4)).amax(1)[sure]  # A box is one flat colour, and the rest is noise.
    assert sure.sum() > 300 and spread.quantile(0.95) < 0.06
    assert not set(stage.rows % len(data.images)) & {*data.split.val, *data.split.test}


def test_difficult_objects_are_neither_positives_nor_negatives():
    boxes = torch.tensor([[[0, 0, 0.4, 0.4], [0.5, 0.5, 1, 1], [0, 0.6, 0.3, 1]]])
    difficult, classes = torch.tensor([[False, True]]), torch.zeros(1, 2).long()
    targets = regions.region_targets(boxes, boxes[:, :2], classes, difficult, 1)
    assert targets[0, :, 0].tolist() == [1, -1, 0] and targets[0, :, -1].tolist() == [1, 0, 0]
    objects = Objects(boxes[0, :2].numpy(), np.array(["cat", "cat"]), difficult[0].numpy())
    samples = catnet.image_samples(objects, boxes[0].numpy(), ("cat",), np.random.default_rng(0))
    assert [(box[3], kind) for box, _, _, kind in samples] == [
        (np.float32(0.4), catnet.WANTED)
    ] * 2 + [(1, catnet.BACKGROUND)]


def test_catnets_second_pass_drops_a_part_inside_a_larger_box():
    boxes = torch.tensor(
        [[[0.1, 0.1, 0.3, 0.3], [0, 0, 0.8, 0.8], [0, 0, 0.7, 0.8], [0.85, 0.85, 1, 1]]]
    )
    found = select_detections(
        boxes,
        torch.tensor([[[0.99], [0.9], [0.8], [0.7]]]),
        0.75,
        partial(nms_by_score_and_area, confident=0.75),
    )
    assert found.scores.tolist() == pytest.approx([0.9])
