import numpy as np
import pytest
import torch

from podium.data.dataset import PixelOptions
from podium.data.detection.dataset import DetectionSet
from podium.data.detection.results import write_detector_results
from podium.data.formats.annotations import AnnotationOptions, read_annotations
from podium.data.splits import SplitOptions
from podium.utils.evaluation.average_precision import Detections
from podium.utils.run import FORMAT, Run
from podium.utils.training.state import TrainState
from tests.helpers import read_json


@pytest.mark.parametrize("finds_some", [True, False])
def test_the_threshold_comes_from_validation_and_no_section_is_empty(
    voc, cpu, tmp_path, finds_some
):
    annotations = read_annotations(AnnotationOptions(data=voc))
    data = DetectionSet.load(annotations, PixelOptions(), SplitOptions(), (72, 96), cpu)
    found = {}
    for split, (hit, alarm) in {"val": (0.4, 0.2), "test": (0.9, 0.8)}.items():
        truth = data.truth(data.held_out(0)[split])
        # Every object is found twice, so no picture is free of false alarms at the lower score.
        scores = np.tile([hit, alarm], len(truth.boxes))
        images, classes, boxes = (
            a.repeat(2, 0) for a in (truth.images, truth.classes, truth.boxes)
        )
        found[split] = Detections(images, classes, scores, boxes)[: None if finds_some else 0]
    run = Run(tmp_path, cpu)
    run.write_json("config.json", {"format": FORMAT, "options": {"scored_images": 0, "arch": "a"}})
    state = TrainState(
        0, torch.zeros(0), history=[{"stage": "main", "epoch": 1, "train_loss": 1.0, "lr": 0.1}]
    )
    write_detector_results(run, data, state, found, threshold=0.5, lowest_score=0.005)
    assert read_json(tmp_path / "summary.json")["threshold"] == pytest.approx(
        0.3 if finds_some else 0.5
    )
    page = (tmp_path / "report.html").read_text()
    assert ("Best pictures" in page) == finds_some and "Worst pictures" in page
    assert '<div class="cards"></div>' not in page
