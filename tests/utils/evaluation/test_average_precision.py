import math

import numpy as np
import pytest
from sklearn.metrics import precision_recall_curve

from podium.utils.evaluation.average_precision import (
    Detections,
    Outcome,
    best_threshold,
    score_class,
)

TRUE, FALSE, IGNORED = Outcome.TRUE, Outcome.FALSE, Outcome.IGNORED
LEFT, RIGHT, CORNER = [0, 0, 0.4, 0.5], [0.6, 0, 1, 0.5], [0.9, 0.9, 1, 1]


def score(found, truth, **options):
    """`found` holds (image, score, box); `truth` holds a list of (box, difficult) an image."""
    detections = Detections(
        images=np.array([image for image, _, _ in found], int),
        classes=np.zeros(len(found), int),
        scores=np.array([value for _, value, _ in found]),
        boxes=np.array([box for _, _, box in found], np.float32).reshape(-1, 4),
    )
    boxes = [np.array([box for box, _ in image], np.float32).reshape(-1, 4) for image in truth]
    flags = [np.array([flag for _, flag in image], bool) for image in truth]
    return score_class(detections, boxes, flags, **options)


def test_a_worked_example():
    truth = [[(LEFT, False), (RIGHT, False)], [(LEFT, False), (RIGHT, False)], []]
    found = [(1, 0.6, LEFT), (0, 0.9, LEFT), (2, 0.8, LEFT), (0, 0.5, RIGHT), (0, 0.7, LEFT)]
    result = score(found, truth)
    assert result.outcomes.tolist() == [TRUE, TRUE, FALSE, TRUE, FALSE]
    assert result.thresholds.tolist() == [0.9, 0.8, 0.7, 0.6, 0.5]
    assert result.precision == pytest.approx([1, 1 / 2, 1 / 3, 2 / 4, 3 / 5])
    assert result.recall == pytest.approx([0.25, 0.25, 0.25, 0.5, 0.75])
    assert result.ap == pytest.approx(0.25 * 1 + 0.5 * 0.6)
    assert result.ap_11_point == pytest.approx((3 * 1 + 5 * 0.6) / 11)


def test_difficult_objects_are_neither_counted_nor_punished():
    truth = [[(LEFT, False), (RIGHT, True), (CORNER, True)]]
    result = score([(0, 0.9, RIGHT), (0, 0.8, RIGHT), (0, 0.7, LEFT)], truth)
    assert result.outcomes.tolist() == [IGNORED, IGNORED, TRUE]
    assert (result.objects, result.ap, result.ap_11_point) == (1, 1, 1)


def test_a_second_hit_does_not_move_on_to_a_neighbour():
    truth = [[(LEFT, False), ([0, 0, 0.5, 0.5], False)]]
    assert score([(0, 0.9, LEFT), (0, 0.8, LEFT)], truth).outcomes.tolist() == [TRUE, FALSE]


def test_an_overlap_of_exactly_the_threshold_counts():
    for start in range(0, 200, 7):
        whole, half = (np.array([start, 0, start + side, 333]) / 333 for side in (100, 50))
        assert score([(0, 1, half)], [[(whole, False)]]).ap == 1
        assert score([(0, 1, half)], [[(whole, False)]], min_iou=0.51).ap == 0


def test_a_recall_of_exactly_three_tenths_reaches_its_point():
    result = score([(image, 1, LEFT) for image in range(3)], [[(LEFT, False)]] * 10)
    assert result.ap_11_point == pytest.approx(4 / 11)


def test_nothing_found_scores_zero_and_nothing_to_find_has_no_score():
    missed, absent = score([], [[(LEFT, False)]]), score([(0, 1, LEFT)], [[]])
    assert (missed.ap, missed.ap_11_point) == (0, 0)
    assert math.isnan(absent.ap) and math.isnan(absent.ap_11_point)
    assert absent.outcomes.tolist() == [FALSE]


def test_rows_of_detections_are_selected_together():
    found = Detections(np.arange(3), np.array([0, 1, 0]), np.arange(3) / 4, np.eye(3, 4))
    chosen = found[found.classes == 0]
    assert (len(chosen), chosen.images.tolist(), chosen.scores.tolist()) == (2, [0, 2], [0, 0.5])
    assert np.array_equal(chosen.boxes, found.boxes[[0, 2]])


def random_scene(seed):
    rng = np.random.default_rng(seed)

    def box():
        low = rng.uniform(0, 0.5, 2)
        return np.concatenate([low, low + rng.uniform(0.2, 0.5, 2)])

    truth = [[(box(), rng.random() < 0.2) for _ in range(rng.integers(4))] for _ in range(30)]
    found = [(rng.integers(30), rng.random(), box()) for _ in range(40)]
    for image, objects in enumerate(truth):
        for true_box, _ in objects:
            for _ in range(rng.integers(3)):
                found.append((image, rng.random() + 0.3, true_box + rng.normal(0, 0.03, 4)))
    return found, truth


def naive_outcomes(found, truth):
    def overlap(a, b):
        width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
        shared = max(width, 0) * max(height, 0)
        return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)

    outcomes, taken = [FALSE] * len(found), set()
    for row, (image, _, box) in sorted(enumerate(found), key=lambda item: -item[1][1]):
        pairs = [(overlap(box, true), index) for index, (true, _) in enumerate(truth[image])]
        best, index = max(pairs, default=(0, None))
        if best >= 0.5 and truth[image][index][1]:
            outcomes[row] = IGNORED
        elif best >= 0.5 and (image, index) not in taken:
            outcomes[row] = TRUE
            taken.add((image, index))
    return np.array(outcomes)


@pytest.mark.parametrize("seed", range(10))
def test_agrees_with_a_naive_loop_and_scikit_learn(seed):
    found, truth = random_scene(seed)
    result, outcomes = score(found, truth), naive_outcomes(found, truth)
    assert np.array_equal(result.outcomes, outcomes)
    assert set(outcomes) == {TRUE, FALSE, IGNORED}

    counted = outcomes != IGNORED
    scores = np.array([value for _, value, _ in found])
    precision, recall, _ = precision_recall_curve(outcomes[counted], scores[counted])
    objects = sum(not difficult for image in truth for _, difficult in image)
    # scikit-learn runs backwards, adds an end point, and knows nothing of missed objects.
    precision, hits = precision[-2::-1], np.rint(recall[-2::-1] * (outcomes == TRUE).sum())
    assert result.precision == pytest.approx(precision)
    assert result.recall == pytest.approx(hits / objects)

    each_object = [precision[hits > nth].max(initial=0) for nth in range(objects)]
    each_tenth = [precision[10 * hits >= tenth * objects].max(initial=0) for tenth in range(11)]
    assert result.ap == pytest.approx(np.mean(each_object))
    assert result.ap_11_point == pytest.approx(np.mean(each_tenth))


def test_the_best_threshold_lies_below_the_last_detection_worth_keeping():
    truth = [[(LEFT, False), (RIGHT, False)]]
    one = score([(0, 0.9, LEFT), (0, 0.8, CORNER), (0, 0.6, RIGHT), (0, 0.2, CORNER)], truth)
    other = score([(0, 0.7, LEFT), (0, 0.5, CORNER)], truth[:1])
    empty = score([(0, 0.65, LEFT)], [[]])
    assert best_threshold({"one": one}) == pytest.approx((0.4, 0.8))
    both = best_threshold({"one": one, "other": other, "empty": empty})
    assert both == pytest.approx((0.55, (0.8 + 2 / 3) / 2))
    assert best_threshold({"missed": score([(0, 0.9, CORNER)], truth), "empty": empty}) is None
