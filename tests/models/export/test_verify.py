import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import podium
from podium.data.formats.base import Source
from podium.models.export.decisions import decide, output_metadata
from podium.models.export.verify import check_export, check_int8
from podium.utils.errors import UserError
from podium.utils.evaluation.predictions import Predictions
from podium.utils.tasks import Multiclass, Multilabel, Regression
from tests.helpers import ROOT, cli

READING, DECIDING = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)[
    :2
]
NAMES, PRIOR = ("grade 10", "grade 2", "grade 7"), (0.9, 0.09, 0.01)
TAGS = Multilabel(NAMES, rule=(-1, 0.5, 2))
PRICES = Regression(("price", "kg"), mean=(2e5, 0), std=(1e5, 1e-3))
RULED = [
    Multiclass(NAMES),
    Multiclass(NAMES, "balanced_accuracy", prior=PRIOR),
    Multiclass(NAMES, "macro_f1", (0.75,), PRIOR),
    Multiclass(NAMES, "kappa"),
    Multiclass(NAMES, "kappa", (0.2, 1.9)),
    TAGS,
    Multilabel(NAMES, "balanced_accuracy", prior=PRIOR),
    Regression(("grade",), "kappa", grades=(-1, 0, 3)),
    Regression(("grade",), "kappa", (-0.9, 0.4), grades=(-1, 0, 3)),
    PRICES,
]


@pytest.mark.parametrize("task", RULED)
def test_the_metadata_and_the_documented_code_give_the_tasks_labels(task):
    logits = np.random.default_rng(0).normal(0, 2, (200, len(task.classes))).astype(np.float32)
    metadata, labels = (
        json.loads(json.dumps(output_metadata(task))),
        task.labels(task.decide(logits)),
    )
    assert decide(logits, metadata) == labels
    for output, label in zip(logits, labels, strict=True):
        exec(DECIDING, names := {"np": np, "metadata": metadata, "output": output})
        assert label == (list(names["label"].values()) if task is PRICES else names["label"])


def test_the_documented_recipe_reads_files_as_predict_does(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("export", trained, "--output", "model.onnx") == 0
    noise = np.random.default_rng(0).integers(0, 256, (101, 150, 4), np.uint8)
    large, model = Image.fromarray(noise).resize((1203, 811), Image.NEAREST), podium.load(trained)
    for kind, mode, orientation in (("jpeg", "RGB", 6), ("jpeg", "L", 1), ("png", "RGBA", 3)):
        (exif := Image.Exif())[0x0112] = orientation
        large.convert(mode).save("ship.jpg", kind, exif=exif)
        exec(READING + DECIDING, names := {})
        expected = model.predict("ship.jpg")
        seen = model.decode([Path("ship.jpg")]).array[0]
        np.testing.assert_array_equal(np.rint(names["pixels"] * 255), seen)
        np.testing.assert_allclose(names["output"], expected.logits[0], atol=1e-4)
        assert [names["label"]] == expected.labels


@pytest.fixture
def check(photos):
    """Run a check on a model that gives `outputs`, where `predict` gave `logits`."""
    paths = sorted(photos.rglob("*.png"))[:2]
    reading = {"size": [8, 8], "bands": None, "fill_nodata": True}

    def run(function, task, logits, outputs, exported=None, token_merge=0):
        source = Source(["a", "b"], paths)
        expected = Predictions(source.ids, task, np.array(logits, float))
        metadata = output_metadata(exported or task) | reading | {"token_merge": token_merge}
        return function(lambda _: torch.tensor(outputs).double(), metadata, source, expected)

    return run


def test_the_checks_compare_decisions_and_refuse_another_rule(check):
    logits, tipped = [[0, 0, 1], [0, 0.5001, 0]], [[0, 0, 1], [0, 0.4999, 0]]
    for function in (check_export, check_int8):
        assert "1 of 2 as predict" in check(function, TAGS, logits, tipped)
        with pytest.raises(UserError, match="decision rule"):
            check(function, TAGS, logits, logits, exported=replace(TAGS, rule=()))


def test_only_a_network_that_merges_tokens_may_move_a_few_images_a_little(check):
    task, logits = Multiclass(NAMES), np.zeros((2, 3))
    one, both = 0.03 * np.eye(2, 3) * [[1], [0]], 0.03 * np.eye(2, 3)
    assert "within 0.03" in check(check_export, task, logits, one, token_merge=0.5)
    for outputs, token_merge in ((one, 0), (both, 0.5), (10 * one, 0.5)):
        with pytest.raises(UserError, match="was not kept"):
            check(check_export, task, logits, outputs, token_merge=token_merge)


def test_numbers_are_checked_in_each_columns_own_deviation(check):
    numbers = np.array([[1e5, 0.001], [3e5, 0.002]])
    assert "within 0.0001 standard" in check(
        check_export, PRICES, numbers, np.add(numbers, [10, 0])
    )
    assert "moved by 0.050" in check(check_int8, PRICES, numbers, np.add(numbers, [5000, 0]))
    for function in (check_export, check_int8):
        with pytest.raises(UserError, match="was not kept"):
            check(function, PRICES, numbers, np.add(numbers, [0, 0.0002]))


def test_one_spoiled_tag_among_many_fails_the_int8_check(check):
    task, logits = Multilabel(tuple(map(str, range(50)))), np.full((2, 50), -9.0)
    assert "2 of 2" in check(check_int8, task, logits, logits + 1)
    with pytest.raises(UserError, match="too far off"):
        check(check_int8, task, logits, logits + 9 * np.eye(2, 50))
