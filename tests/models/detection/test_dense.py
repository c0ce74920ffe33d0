"""The dense detector's parts: its size, views, targets, NMS and backbones."""

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms, generalized_box_iou

from podium.data.detection.dataset import DetectionSet
from podium.data.detection.loaders import objects_in
from podium.data.formats.annotations import AnnotationOptions, read_annotations
from podium.data.formats.objects import Objects
from podium.models.detection import postprocess
from podium.models.detection.base import DetectorConfig
from podium.models.detection.dense.detector import DenseDetector
from podium.models.detection.dense.loss import (
    assign,
    box_loss,
    class_weights,
    dense_loss,
    nearby_cells,
)
from podium.models.detection.dense.pyramid import Pyramid, cell_boxes
from podium.models.detection.dense.recipes import RECIPES, choose_size
from podium.models.detection.regions import RegionDetector
from podium.models.detection.registry import resolve_detector
from podium.utils.box_ops import area, iou, paired_giou, paired_iou, roi_align

SIZE = 128, 192
CELLS = cell_boxes(SIZE)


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
        ((1000, 1000), {"a": [0.01]}, (704, 704)),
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
    objects = Objects(boxes, names, np.zeros(len(names), bool), image)
    assert choose_size([objects], "ab", RECIPES["quick"]) == size


def test_more_effort_trains_longer_and_what_is_typed_wins(voc, cpu):
    annotations = read_annotations(AnnotationOptions(data=voc))

    def resolved(**typed):
        return resolve_detector(typed, cpu, annotations).config.values()

    recipes = [resolved(effort=effort) for effort in RECIPES]
    quick, standard, best = (each["epochs"] * each["views"] for each in recipes)
    assert quick < standard < best and recipes[2]["arch"] == "dinov2_base"
    typed = {"arch": "resnet18", "epochs": 2, "views": 3, "batch_size": 5, "max_detections": 7}
    assert typed.items() <= resolved(effort="best", **typed).items()
    assert resolved(effort="best", weights="small.safetensors")["arch"] == "dinov2_small"


@pytest.mark.parametrize("augmented", [False, True])
def test_boxes_follow_the_pixels_through_views_and_windows(voc, cpu, augmented):
    typed = {"data": voc, "arch": "tiny_cnn", "views": 3}
    detector, size = resolve_detector(typed, cpu), (64, 96)
    config = detector.config
    data = DetectionSet.load(read_annotations(config.data), config.pixel, config.split, size, cpu)
    loader, (stage,) = detector.plan(data, detector.build(2, 2, 3, size), size)
    torch.manual_seed(0)
    batch = loader.batch(stage.rows, augmented)
    (images, windows, flips), table = batch.context, batch.targets
    is_box = (table[..., 4] == 0) & (table[..., 5] == 0) & (area(table[..., :4]) > 0)
    inside = roi_align(images, table[..., :4], (8, 8)).permute(0, 2, 1, 3, 4)[is_box]
    is_red = inside[:, 0] > inside[:, 2] + 0.25
    assert len(inside) > 20 and is_red.float().mean((1, 2)).min() > 0.7
    across, down = (windows[:, :2] > windows[:, 2:]).T
    mirrored = torch.from_numpy(stage.rows // len(data.images) == 1)
    assert torch.equal(flips @ torch.arange(1.0, 8), across + 2 * down + 4.0 * mirrored)
    if augmented:  # The head's warp of what the backbone saw must match its own pixels.
        warped = roi_align(batch.inputs, windows[:, None], size)[:, :, 0]
        torch.testing.assert_close(warped, images)


def test_an_object_that_is_mostly_out_of_view_is_ignored():
    table = torch.tensor([[[0.0, 0, 0.4, 1, 1, 0], [0.5, 0, 0.8, 1, 2, 0]]])
    seen = objects_in(table, torch.tensor([[0.8, 0, 0.3, 1]]))  # mirrored
    torch.testing.assert_close(seen[0], torch.tensor([[0.8, 0, 1, 1, 1, 1], [0, 0, 0.6, 1, 2, 0]]))


def test_the_head_warps_the_backbones_map_to_the_window():
    pyramid, x, images = (
        Pyramid(8, 3, True).eval(),
        torch.randn(1, 8, 4, 6),
        torch.zeros(1, 3, 64, 96),
    )
    seen = []
    pyramid.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    pyramid(x, images, None)
    pyramid(x, images, torch.tensor([[1.0, 0, 0, 1]]))
    torch.testing.assert_close(seen[1], seen[0].flip(3), atol=1e-5, rtol=0)


def test_each_object_gets_cells_of_a_level_that_suits_it():
    objects = torch.tensor([[[0.5, 0.5, 0.505, 0.505], [0, 0, 1, 1], [0.1, 0.1, 0.4, 0.5]]])
    near, prior = nearby_cells(objects, SIZE)
    overlaps = paired_iou(CELLS[near], objects[:, :, None])
    quality = assign(near, torch.ones_like(overlaps), overlaps, prior, len(CELLS))
    taken = [cells[mine > 0] for cells, mine in zip(near[0], quality[0], strict=True)]
    strides = [set(((CELLS[c, 2] - CELLS[c, 0]) * 192).round().tolist()) for c in taken]
    assert strides[:2] == [{8}, {32}] and strides[2] and strides[2] <= {8, 16}
    assert len(taken[0]) >= 2 and quality[0, 0].max() == 0.5  # however poor its boxes still are
    assert len(torch.cat(taken).unique()) == sum(map(len, taken))


def gradients(boxes, table):
    """Of the loss, for cells that all score 0.5 and predict `boxes`, and for one region."""
    starts = torch.cat([CELLS, torch.tensor([[0.2, 0.2, 0.6, 0.6]])])
    boxes = torch.cat([boxes, starts[-1:]])
    outputs = torch.cat([torch.zeros(len(boxes), 1), boxes, starts], 1)[None].requires_grad_()
    dense_loss(outputs, torch.tensor([table]).float(), SIZE, torch.ones(1))["loss"].sum().backward()
    assert outputs.grad.isfinite().all()
    return outputs.grad[0]


def test_a_cell_is_background_unless_it_is_on_an_ignored_object():
    assert (gradients(CELLS, [[0] * 6])[:, 0] > 0).all()
    pulls = gradients(CELLS, [[0.2, 0.2, 0.6, 0.6, 0, 1]])
    centres = (CELLS[:, :2] + CELLS[:, 2:]) / 2
    outside = ((centres < 0.2) | (centres > 0.6)).any(1)
    assert torch.equal(pulls[:-1, 0] > 0, outside) and pulls[-1, 0] == 0 and not pulls[:, 1:].any()


def test_a_region_inside_a_crowd_is_not_background():
    assert gradients(CELLS, [[0, 0, 1, 1, 0, 1]])[-1, 0] == 0


def test_a_box_that_is_far_too_large_is_still_pulled_in():
    growth, target = (
        torch.zeros((), requires_grad=True),
        torch.tensor([[[-0.01, -0.01, 0.01, 0.01]]]),
    )
    boxes = 8 * growth.exp() * target
    (by_giou,) = torch.autograd.grad(1 - paired_giou(boxes, target), growth, retain_graph=True)
    (pull,) = torch.autograd.grad(box_loss(boxes, target, torch.ones(1, 1)), growth)
    assert pull > 10 * by_giou > 0


def test_rare_classes_weigh_more_within_bounds_and_only_if_reported():
    weights = class_weights(np.array([400, 100, 1, 0, 1]), reported=4)
    np.testing.assert_allclose(weights / weights[0], [1, 2, 4, 4, 1], rtol=1e-6)


def test_a_crowd_of_clear_objects_leaves_room_for_a_faint_one(cpu):
    typed = {"arch": "tiny_cnn", "max_detections": 150}
    head = resolve_detector(typed, cpu).build(2, 2, 3, SIZE).groups["head"]
    scores = torch.full((1, len(CELLS), 2), 0.01)
    scores[0, :288, 0] = 0.8 + 0.1 * torch.rand(288)  # more cells than are read again
    scores[0, 350, 0], scores[0, 370, 1] = 0.4, 0.1
    chosen = head.best_cells(scores)[0].tolist()
    assert len(chosen) == 150 and {350, 370} <= set(chosen)


def test_the_second_look_sees_the_same_boxes_in_an_image_turned_round(cpu):
    head = resolve_detector({"arch": "tiny_cnn"}, cpu).build(2, 2, 3, SIZE).groups["head"].eval()
    x, images = torch.randn(1, 1 + 8 * 12, head.scene[1].in_features), torch.rand(1, 3, *SIZE)
    turned_x = torch.cat([x[:, :1], x[:, 1:].flip(1)], 1)
    for layer in head.pyramid.project[1:]:  # A turn of its input then turns its output.
        layer.weight.data[96:], layer.bias.data[96:] = 0, 0
    with torch.no_grad():
        found, turned = head(x, images)[0, :3], head(turned_x, images.flip(2, 3))[0, :3]
    torch.testing.assert_close(found[:, :4], 1 - turned[:, :4].roll(2, 1), atol=1e-4, rtol=0)


def test_giou_is_torchvisions():
    boxes, others = random_boxes(2, 50)
    torch.testing.assert_close(
        paired_giou(boxes, others), generalized_box_iou(boxes, others).diag()
    )


def test_batched_nms_keeps_what_torchvision_keeps():
    boxes, classes = random_boxes(2, 250), torch.arange(250) % 2
    scores = torch.randperm(500).view(2, 250) / 500 + 0.001
    table = torch.nn.functional.one_hot(classes) * scores[..., None]
    outputs = postprocess.batched_nms_with_voting(boxes, table, 300)
    found = postprocess.as_detections(outputs, 0)
    for image in range(2):
        kept = batched_nms(boxes[image], scores[image], classes, postprocess.DENSE_SUPPRESSED_IOU)
        mine = found[found.images == image]
        assert len(kept) < 200 and mine.scores.tolist() == scores[image, kept].tolist()
        assert mine.classes.tolist() == classes[kept].tolist()
        assert iou(torch.from_numpy(mine.boxes), boxes[image, kept]).diag().min() > 0.7
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(postprocess.batched_nms_with_voting(boxes, table, 300), outputs)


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


def test_the_first_head_gives_the_boxes_that_it_gave_when_it_was_released(cpu):
    """Never compute these numbers anew: they stand for the runs that users keep."""
    stored = DetectorConfig.stored({"detector": "dense", "arch": "tiny_cnn"}).values()
    model = resolve_detector(stored, cpu).build(2, 3, 3, (64, 96)).eval()
    for name, weight in model.named_parameters():
        values = np.random.default_rng(list(name.encode())).normal(size=weight.shape)
        weight.data = torch.tensor(values / weight[0].numel() ** 0.5).float()
    with torch.no_grad():
        found = model(torch.tensor(np.random.default_rng(0).random((1, 3, 64, 96))).float())[0]
    assert len(model.state_dict()) == 84 and (found[:, 4] > 0).sum() == 9
    expected = [
        [0.68859, 0.05651, 1.0, 0.99146, 0.62776, 0.0],
        [0.0222, 0.03303, 0.06251, 1.0, 0.62608, 0.0],
        [0.41441, 0.0, 0.76548, 1.0, 0.61017, 0.0],
    ]
    torch.testing.assert_close(found[:3], torch.tensor(expected), atol=1e-4, rtol=0)
