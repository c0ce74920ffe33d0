from itertools import combinations

import numpy as np
import pytest
import torch
from PIL import Image

from podium.data.detection.selective_search import (
    SEARCHES,
    Mix,
    describe_regions,
    group_regions,
    rank_boxes,
    selective_search,
)
from podium.utils.box_ops import iou

OBJECTS = np.float32([[0.1, 0.2, 0.4, 0.9], [0.6, 0.1, 0.9, 0.3]])


def scene(height=200, width=300):
    """On a mottled wall, an object of two colours and a plain one."""
    mottle = np.random.default_rng(0).integers(90, 150, (24, 24, 3), np.uint8)
    image = np.array(Image.fromarray(mottle).resize((width, height), Image.Resampling.NEAREST))
    tall, wide = (OBJECTS * [width, height, width, height]).round().astype(int)
    image[tall[1] : tall[3], tall[0] : tall[2]] = (230, 30, 30)
    image[height // 2 : tall[3], tall[0] : tall[2]] = (230, 70, 30)
    image[wide[1] : wide[3], wide[0] : wide[2]] = (20, 40, 230)
    return image


@pytest.mark.parametrize(
    ("setting", "size"), [("fast", (200, 300)), ("fast", (224, 224)), ("thorough", (300, 200))]
)
def test_proposals_are_distinct_boxes_that_cover_the_objects(setting, size):
    boxes = selective_search(scene(*size), setting)
    assert boxes.dtype == np.float32
    assert 50 < len(np.unique(boxes, axis=0)) == len(boxes) <= SEARCHES[setting].most_boxes
    assert boxes.min() >= 0 and boxes.max() <= 1 and (boxes[:, 2:] > boxes[:, :2]).all()
    assert iou(torch.tensor(OBJECTS), torch.tensor(boxes)).amax(dim=1).min() > 0.8


def test_the_same_image_gives_the_same_boxes():
    assert np.array_equal(selective_search(scene(), "fast"), selective_search(scene(), "fast"))


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (64, 64)])
@pytest.mark.parametrize("grey", [0, 255])
def test_a_blank_image_gives_one_box(size, grey):
    assert selective_search(np.full((*size, 3), grey, np.uint8), "fast").tolist() == [[0, 0, 1, 1]]


def test_regions_know_their_box_size_and_neighbours():
    labels = np.array([[0, 0, 1, 2], [0, 0, 1, 3]])
    regions = describe_regions(np.zeros((2, 4, 3)), labels)
    boxes = [[0, 0, 0.5, 1], [0.5, 0, 0.75, 1], [0.75, 0, 1, 0.5], [0.75, 0.5, 1, 1]]
    assert regions.boxes.tolist() == boxes
    assert regions.sizes.tolist() == [0.5, 0.25, 0.125, 0.125]
    assert np.argwhere(np.triu(regions.touching)).tolist() == [[0, 1], [1, 2], [1, 3], [2, 3]]


def test_texture_tells_apart_stripes_of_the_same_colours():
    pixels = np.zeros((16, 48, 3))
    pixels[:, :16][:, np.arange(16) % 4 < 2] = 0.2
    pixels[np.arange(16) % 4 < 2, 16:] = 0.2
    regions = describe_regions(pixels, np.tile(np.arange(48) // 16, (16, 1)))
    assert np.allclose(regions.colour[0], regions.colour[1])
    assert group_regions(regions, Mix())[3] == pytest.approx([1 / 3, 0, 1, 1])


def naive_merges(pixels, labels, mix):
    """The paper's algorithm, with every region measured again from its pixels at every step."""
    merges = []
    while labels.max():
        regions, options = describe_regions(pixels, labels), []
        for a, b in combinations(range(labels.max() + 1), 2):
            if regions.touching[a, b]:
                rows, columns = np.isin(labels, (a, b)).nonzero()
                box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                size, box_size = len(rows) / labels.size, np.prod(box[2:] - box[:2]) / labels.size
                colour = np.minimum(regions.colour[a], regions.colour[b]).sum()
                texture = np.minimum(regions.texture[a], regions.texture[b]).sum()
                cues = [colour, texture, 1 - size, 1 - (box_size - size)]
                options.append((np.dot(mix, cues), a, b, box / len(labels)))
        _, a, b, box = max(options)
        merges.append(box)
        labels = np.where(labels == b, a, labels)
        labels = labels - (labels > b)
    return np.array(merges)


@pytest.mark.parametrize("mix", SEARCHES["thorough"].mixes)
def test_grouping_agrees_with_a_naive_version(mix):
    rng = np.random.default_rng(1)
    grid = np.indices((32, 32)).transpose(1, 2, 0)
    labels = np.linalg.norm(grid[:, :, None] - rng.uniform(0, 32, (16, 2)), axis=3).argmin(axis=2)
    pixels = rng.uniform(0, 0.6, (16, 3))[labels] + rng.uniform(0, 0.4, (32, 32, 3))
    boxes = group_regions(describe_regions(pixels, labels), mix)
    assert boxes[16:] == pytest.approx(naive_merges(pixels, labels, mix))


def test_late_merges_tend_to_rank_first():
    steps = np.repeat(np.arange(200.0)[:, None], 4, axis=1)
    ranked = rank_boxes([steps, steps])[:, 0]
    assert sorted(ranked) == list(range(200))
    assert ranked[:50].mean() > ranked[-50:].mean() + 50
