import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from podium.data.formats.objects import Objects, ground_truth
from podium.utils.evaluation.average_precision import Detections
from podium.utils.evaluation.coco_scores import (
    GroundTruth,
    coco_average_precision,
    detection_scores,
)


def random_case(seed, images=12, objects=90, detections=900):
    """Whole pixels and coarse scores make ties. The last class has no objects."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice([256, 512], (images, 2))
    in_image = np.sort(rng.integers(images - 1, size=objects))
    low = rng.integers(0, 100, (objects, 2))
    pixels = np.hstack([low, low + rng.choice([8, 20, 32, 60, 96, 140], (objects, 2))])
    scale = np.tile(sizes[:, ::-1], 2)
    classes, crowds = rng.integers(3, size=objects), rng.random(objects) < 0.15
    truth = GroundTruth(in_image, classes, pixels / scale[in_image], crowds, sizes, list("abcd"))

    source = rng.integers(objects, size=detections)
    source[: detections // 5] = 0  # more than are scored of one class in one image
    moved = pixels[source] + rng.integers(-3, 4, (detections, 4)) * rng.choice(
        [1, 4], (detections, 1)
    )
    moved[:, 2:] = np.maximum(moved[:, 2:], moved[:, :2] + 1)
    stray = rng.random((2, detections)) < 0.15
    found_in = np.where(stray[0], rng.integers(images, size=detections), in_image[source])
    found_as = np.where(stray[1], rng.integers(4, size=detections), classes[source])
    scores = rng.random(detections).round(2)
    return Detections(found_in, found_as, scores, moved / scale[found_in]), truth


def with_pycocotools(found, truth):
    def records(rows):
        pixels = rows.boxes * np.tile(truth.sizes[rows.images, ::-1], 2)
        boxes = np.hstack([pixels[:, :2], pixels[:, 2:] - pixels[:, :2]]).tolist()
        return [
            {"image_id": int(i), "category_id": int(k), "bbox": box, "area": box[2] * box[3]}
            for i, k, box in zip(rows.images, rows.classes, boxes, strict=True)
        ]

    coco = COCO()
    coco.dataset = {
        "images": [{"id": at} for at in range(len(truth.sizes))],
        "categories": [{"id": at} for at in range(len(truth.names))],
        "annotations": [
            record | {"id": at + 1, "iscrowd": int(truth.difficult[at])}
            for at, record in enumerate(records(truth))
        ],
    }
    coco.createIndex()
    results = [r | {"score": s} for r, s in zip(records(found), found.scores, strict=True)]
    peer = COCOeval(coco, coco.loadRes(results), "bbox")
    peer.evaluate(), peer.accumulate(), peer.summarize()
    return peer


@pytest.mark.parametrize("seed", range(4))
def test_every_class_size_and_threshold_agrees_with_pycocotools(seed):
    found, truth = random_case(seed)
    peer = with_pycocotools(found, truth)
    expected = peer.eval["precision"][..., -1].mean(1).transpose(1, 2, 0)
    expected[expected < 0] = np.nan
    np.testing.assert_allclose(coco_average_precision(found, truth), expected, atol=1e-9)
    scores = detection_scores(found, truth)
    keys = "map50_95", "map50", "map50_95_small", "map50_95_medium", "map50_95_large"
    assert [scores[key] for key in keys] == pytest.approx(peer.stats[[0, 1, 3, 4, 5]])
    assert scores["classes"]["b"]["map50_95"] == pytest.approx(expected[1, 0].mean())
    assert 0 < scores["map50_95"] < scores["map50"] < 1 and scores["classes"]["d"] == {}


def test_scores_of_perfect_and_of_no_detections():
    boxes = np.float32([[0, 0, 0.1, 0.1], [0.5, 0.5, 1, 1]])
    pets = Objects(boxes, np.array(["dog", "cat"]), np.zeros(2, bool), (100, 100))
    truth = ground_truth([pets.named(), pets], ["cat"])
    found = Detections(np.array([1]), np.array([0]), np.array([0.9]), boxes[1:])
    keys = "ap50", "ap50_11_point", "map50", "map50_95", "map50_95_medium"
    for detections, value in ((found, 1), (found[:0], 0)):
        means = dict.fromkeys(keys, value)
        assert detection_scores(detections, truth) == means | {"classes": {"cat": means}}
    assert detection_scores(found[:0], ground_truth([pets], ["fox"])) == {"classes": {"fox": {}}}


@pytest.mark.parametrize(("crowds", "ap50"), [(True, 2 / 3), (False, 2 / 5)])
def test_a_box_inside_a_crowd_is_no_false_alarm_but_one_inside_a_difficult_object_is(crowds, ap50):
    boxes = np.float32([[0, 0, 0.5, 1], [0.1, 0.1, 0.2, 0.2], [0.8, 0.8, 0.9, 0.9]])
    people = Objects(boxes, np.array(["person"] * 3), np.arange(3) == 0, (100, 100), crowds)
    members, stray = [[0.1, 0.5, 0.2, 0.6], [0.3, 0.5, 0.4, 0.6]], [0.6, 0.1, 0.7, 0.2]
    guesses = np.float32([*members, stray, *boxes[1:]])
    found = Detections(np.zeros(5, int), np.zeros(5, int), np.linspace(0.9, 0.5, 5), guesses)
    scores = detection_scores(found, ground_truth([people], ["person"]))
    assert (scores["ap50"], scores["map50"]) == pytest.approx((ap50, 2 / 3))
