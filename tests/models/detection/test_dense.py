"""The dense detector's parts: its size, views, targets, NMS and backbones."""

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms, generalized_box_iou

from podium.data.detection.dataset import DetectionSet
from podium.data.detection.loaders import objects_in
from podium.data.formats.annotations import read_annotations
from podium.data.formats.objects import Objects
from podium.models.detection import postprocess
from podium.models.detection.base import DetectorConfig
from podium.models.detection.dense.detector import DenseDetector, choose_size
from podium.models.detection.dense.loss import assign, centre_prior, dense_loss
from podium.models.detection.dense.network import Pyramid, cell_boxes
from podium.models.detection.regions import RegionDetector
from podium.models.detection.registry import resolve_detector
from podium.utils.box_ops import area, iou, paired_giou, roi_align

CELLS = cell_boxes((128, 192))


def random_boxes(*shape):
    generator = torch.Generator().manual_seed(0)
    low = 0.6 * torch.rand(*shape, 2, generator=generator)
    return torch.cat([low, low + 0.1 + 0.3 * torch.rand(*shape, 2, generator=generator)], -1)


def test_search_options_and_released_runs_choose_the_region_detector(cpu):
    assert isinstance(resolve_detector({}, cpu), DenseDetector)
    for typed in {"search": "fast"}, {"proposals": 9}, DetectorConfig.stored({}).values():
        assert isinstance(resolve_detector(typed, cpu), RegionDetector)
    assert isinstance(
        resolve_detector(resolve_detector({}, cpu).config.values(), cpu), DenseDetector
    )


@pytest.mark.parametrize(
    ("image", "sides", "size"),
    [
        ((1000, 1000), {"a": [0.5]}, (256, 256)),
        ((1000, 1000), {"a": [0.01]}, (576, 576)),
        ((500, 2000), {"a": [0.5]}, (128, 512)),
        ((64, 64), {"a": [0.01]}, (128, 128)),
        ((1000, 1000), {"a": [0.5] * 99, "b": [0.05]}, (448, 448)),  # a rare class counts
        ((1000, 1000), {"a": [0.5] * 99 + [0.05]}, (256, 256)),  # a stray box does not
        ((1000, 1000), {"a": [0.5], "unwanted": [0.01]}, (256, 256)),
    ],
)
def test_the_size_suits_the_images_and_their_objects(image, sides, size):
    boxes = np.float32([(0, 0, side, side) for each in sides.values() for side in each])
    names = np.array([name for name, each in sides.items() for _ in each])
    assert choose_size([Objects(boxes, names, np.zeros(len(names), bool), image)], "ab") == size


@pytest.mark.parametrize("augmented", [False, True])
def test_boxes_follow_the_pixels_through_views_and_windows(voc, cpu, augmented):
    typed = {"data": voc, "arch": "tiny_cnn", "views": 3}
    detector, size = resolve_detector(typed, cpu), (64, 96)
    config = detector.config
    data = DetectionSet.load(read_annotations(config.data), config.pixel, config.split, size, cpu)
    loader, (stage,) = detector.plan(data, detector.build(2, 2, 3, size), size)
    torch.manual_seed(0)
    batch = loader.batch(stage.rows, augmented)
    images, table = batch.inputs if augmented else batch.context[0], batch.targets
    is_box = (table[..., 4] == 0) & (table[..., 5] == 0) & (area(table[..., :4]) > 0)
    inside = roi_align(images, table[..., :4], (8, 8)).permute(0, 2, 1, 3, 4)[is_box]
    is_red = inside[:, 0] > inside[:, 2] + 0.25
    assert len(inside) > 20 and is_red.float().mean((1, 2)).min() > 0.7


def test_an_object_that_is_mostly_out_of_view_is_ignored():
    table = torch.tensor([[[0.0, 0, 0.4, 1, 1, 0], [0.5, 0, 0.8, 1, 2, 0]]])
    seen = objects_in(table, torch.tensor([[0.8, 0, 0.3, 1]]))  # mirrored
    torch.testing.assert_close(seen[0], torch.tensor([[0.8, 0, 1, 1, 1, 1], [0, 0, 0.6, 1, 2, 0]]))


def test_the_head_warps_the_backbones_map_to_the_window():
    pyramid, x, images = Pyramid(8, 3).eval(), torch.randn(1, 8, 4, 6), torch.zeros(1, 3, 64, 96)
    seen = []
    pyramid.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    pyramid(x, images, None)
    pyramid(x, images, torch.tensor([[1.0, 0, 0, 1]]))
    torch.testing.assert_close(seen[1], seen[0].flip(3), atol=1e-5, rtol=0)


def test_each_object_gets_cells_of_a_level_that_suits_it():
    objects = torch.tensor([[[0.5, 0.5, 0.505, 0.505], [0, 0, 1, 1], [0.1, 0.1, 0.4, 0.5]]])
    overlaps = iou(objects, CELLS[None])
    owners, quality = assign(torch.ones_like(overlaps), overlaps, centre_prior(CELLS, objects))
    sides = ((CELLS[:, 2] - CELLS[:, 0]) * 192).round()
    strides = [set(sides[(owners[0] == index) & (quality[0] > 0)].tolist()) for index in range(3)]
    assert strides[:2] == [{8}, {32}] and strides[2] and strides[2] <= {8, 16}


@pytest.mark.parametrize(("row", "pushed"), [([0] * 6, True), ([0.2, 0.2, 0.6, 0.6, 0, 1], False)])
def test_a_box_is_background_unless_it_is_on_an_ignored_object(row, pushed):
    boxes = torch.tensor([0.2, 0.2, 0.6, 0.6]).expand(len(CELLS) + 1, 4)
    starts = torch.cat([CELLS, boxes[:1]])
    outputs = torch.cat([torch.zeros(len(boxes), 1), boxes, starts], 1)[None].requires_grad_()
    losses = dense_loss(outputs, torch.tensor([[row]]).float(), len(CELLS))
    losses["loss"].sum().backward()
    assert losses["box_loss"] == 0 and outputs.grad.isfinite().all()
    assert ((outputs.grad[..., 0] > 0) == pushed).all()


def test_giou_is_torchvisions():
    boxes, others = random_boxes(2, 50)
    torch.testing.assert_close(
        paired_giou(boxes, others), generalized_box_iou(boxes, others).diag()
    )


def test_batched_nms_keeps_what_torchvision_keeps():
    boxes, classes = random_boxes(2, 250), torch.arange(250) % 2
    scores = torch.randperm(500).view(2, 250) / 500 + 0.001
    table = torch.nn.functional.one_hot(classes) * scores[..., None]
    outputs = postprocess.batched_nms_with_voting(boxes, table)
    found = postprocess.as_detections(outputs, 0)
    for image in range(2):
        kept = batched_nms(boxes[image], scores[image], classes, postprocess.DENSE_SUPPRESSED_IOU)
        mine = found[found.images == image]
        assert len(kept) < 200 and mine.scores.tolist() == scores[image, kept].tolist()
        assert mine.classes.tolist() == classes[kept].tolist()
        assert iou(torch.from_numpy(mine.boxes), boxes[image, kept]).diag().min() > 0.7
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(postprocess.batched_nms_with_voting(boxes, table), outputs)


@pytest.mark.parametrize(
    ("arch", "channels"), [("dinov2_small", 4 * 384), ("resnet18", 960), ("swin_t", 1440)]
)
def test_cached_features_give_the_same_detections_as_images(cpu, arch, channels):
    detector = resolve_detector({"arch": arch, "weights": "none"}, cpu)
    model, images = detector.build(1, 2, 3, (64, 96)).eval(), torch.rand(1, 3, 64, 96)
    with torch.no_grad():
        features, found = model(images, stop=model.depth), model(images)
        assert features.shape == (1, 1 + 4 * 6, channels)
        assert torch.equal(model(features, images, start=model.depth), found)
    assert (found[..., 5] == 0).all()  # The second class is learned, and not reported.
