import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import box_iou, nms

from podium.utils.box_ops import (
    covered_fraction,
    decode,
    encode,
    greedy_nms,
    iou,
    roi_align,
    seen_through,
)

GRID = 32  # a power of two, so that areas are exact
seeded = settings(derandomize=True, deadline=None, max_examples=30, database=None)
spans = st.lists(st.integers(0, GRID), min_size=2, max_size=2, unique=True).map(sorted)
corners = st.builds(lambda x, y: [x[0], y[0], x[1], y[1]], spans, spans)
box_sets = st.lists(corners, min_size=1, max_size=8).map(lambda rows: torch.tensor(rows) / GRID)


def painted(box):
    xmin, ymin, xmax, ymax = (box * GRID).int().tolist()
    mask = torch.zeros(GRID, GRID, dtype=torch.bool)
    mask[ymin:ymax, xmin:xmax] = True
    return mask


@seeded
@given(box_sets, box_sets)
def test_overlaps_agree_with_counted_pixels(boxes, others):
    first = torch.stack([painted(box) for box in boxes]).flatten(1)[:, None]
    second = torch.stack([painted(box) for box in others]).flatten(1)[None]
    shared = (first & second).sum(2)
    assert_close(iou(boxes, others), shared / (first | second).sum(2))
    assert_close(iou(boxes, others), box_iou(boxes, others))
    assert_close(covered_fraction(boxes, others), shared / first.sum(2))


@seeded
@given(box_sets, box_sets)
def test_decode_undoes_encode_for_every_pair(boxes, targets):
    deltas = encode(boxes[:, None], targets[None])
    assert_close(decode(boxes[:, None], deltas), targets.expand(len(boxes), -1, -1))


@seeded
@given(box_sets, st.lists(st.floats(-1e6, 1e6), min_size=4, max_size=4))
def test_any_deltas_give_a_box_inside_the_image(boxes, deltas):
    moved = decode(boxes, torch.tensor(deltas))
    assert ((moved >= 0) & (moved <= 1)).all()
    assert (moved[:, 2:] >= moved[:, :2]).all()


@seeded
@given(box_sets)
def test_mirror_follows_the_flipped_picture(boxes):
    for box, mirrored in zip(boxes, seen_through(boxes, torch.tensor([1.0, 0, 0, 1])), strict=True):
        assert torch.equal(painted(mirrored), painted(box).flip(1))


@seeded
@given(box_sets, st.sampled_from([0.0, 0.25, 0.5, 1.0]))
def test_suppression_by_iou_agrees_with_torchvision(boxes, threshold):
    scores = torch.randperm(len(boxes), generator=torch.Generator().manual_seed(0)).float()
    kept = greedy_nms(boxes, scores.argsort(descending=True), threshold)
    assert kept.tolist() == nms(boxes, scores, threshold).tolist()


def test_deltas_are_centre_shift_and_log_scale():
    deltas = encode(torch.tensor([0.2, 0.2, 0.4, 0.6]), torch.tensor([0.2, 0.2, 0.6, 0.4]))
    assert_close(deltas, torch.tensor([0.5, -0.25, math.log(2), -math.log(2)]))


def test_decode_keeps_full_precision_under_half_precision_deltas():
    box = torch.tensor([0.123, 0.234, 0.567, 0.891])
    deltas = torch.tensor([0.1, 0.1, -0.3, -0.3]).bfloat16()
    assert torch.equal(decode(box, deltas), decode(box, deltas.float()))


def test_own_area_drops_a_part_after_its_whole_but_not_a_whole_after_its_part():
    boxes = torch.tensor([[0.4, 0.4, 0.5, 0.5], [0.1, 0.1, 0.9, 0.9]])
    part_first, whole_first = torch.tensor([0, 1]), torch.tensor([1, 0])
    assert greedy_nms(boxes, part_first, 0.3, covered_fraction).tolist() == [0, 1]
    assert greedy_nms(boxes, whole_first, 0.5, covered_fraction).tolist() == [1]
    assert greedy_nms(boxes, whole_first, 0.5, iou).tolist() == [1, 0]


def test_a_dropped_box_drops_no_other():
    chain = torch.tensor([[0.0, 0, 0.4, 1], [0.2, 0, 0.6, 1], [0.4, 0, 0.8, 1]])
    assert greedy_nms(chain, torch.arange(3), 0.3).tolist() == [0, 2]
    assert greedy_nms(chain, torch.tensor([1, 2]), 0.3).tolist() == [1]


@pytest.mark.parametrize("overlap", [iou, covered_fraction])
def test_empty_boxes_and_empty_sets(overlap):
    point, nothing = torch.full((1, 4), 0.5), torch.zeros(0, 4)
    assert overlap(point, point).item() == 0
    assert overlap(nothing, point).shape == (0, 1)
    assert encode(point, point).isfinite().all()
    assert greedy_nms(nothing, torch.arange(0), 0.5, overlap).tolist() == []


def test_overlaps_broadcast_over_a_batch():
    low = torch.rand(2, 5, 2, generator=torch.Generator().manual_seed(0)) / 2
    boxes = torch.cat([low, low + 0.4], dim=-1)
    assert_close(iou(boxes, boxes[:, :3]), torch.stack([iou(one, one[:3]) for one in boxes]))


def test_roi_align_is_torchvisions_with_one_sample_a_cell():
    from torchvision import ops

    maps = torch.rand(2, 3, 20, 30, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([[[0.1, 0.2, 0.7, 0.9]], [[0.3, 0.1, 0.5, 0.4]]])
    in_pixels = list(boxes * torch.tensor([30, 20, 30, 20]))
    expected = ops.roi_align(maps, in_pixels, (4, 5), sampling_ratio=1, aligned=True)
    torch.testing.assert_close(roi_align(maps, boxes, (4, 5))[:, :, 0], expected)
