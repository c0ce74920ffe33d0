"""Tags and numbers, from a table to the report, the exported file and the inspection."""

import csv

import numpy as np
import pytest

import podium
from podium.models.export.decisions import decide
from podium.models.export.formats import load_exported
from podium.models.export.verify import read_inputs
from tests.helpers import cli, train

LABELS = {
    "multilabel": {"blue": "cold|dark", "green": "cold", "red": "warm"},
    "regression": {"blue": 1000, "green": 2000, "red": 4000},
}


@pytest.mark.parametrize(
    ("task", "metric", "heading"),
    [("multilabel", "macro-f1", "Scores per tag"), ("regression", "kappa", "Confusion matrix")],
)
def test_a_planted_error_leads_and_the_export_agrees(photos, tmp_path, task, metric, heading):
    files, labels = sorted(photos.rglob("*.png")), LABELS[task]
    rows = [f"{file},{labels[file.parent.name]}" for file in files]
    rows[0] = f"{files[0]},{labels['red']}"
    (table := tmp_path / "labels.csv").write_text("\n".join(["image,label", *rows]))
    flags = "--task", task, "--metric", metric, "--folds", 2, "--epochs", 8
    run = train(table, tmp_path / "run", *flags)
    issues = list(csv.DictReader((run / "label_issues.csv").read_text().splitlines()))
    assert len(issues) == len(files) and issues[0]["id"] == str(files[0])
    page = (run / "report.html").read_text()
    assert f"{heading}: out of fold" in page and f'alt="{files[0]}"' in page

    assert cli("export", run) == 0
    model, metadata = load_exported(run / "model.pt2")
    outputs, expected = model(read_inputs(files, metadata)).numpy(), podium.load(run).predict(files)
    np.testing.assert_allclose(outputs, expected.logits, rtol=1e-4, atol=1e-4)
    assert metadata["task"] == task and decide(outputs, metadata) == expected.labels

    look = tmp_path / "look"
    assert cli("inspect", "--data", table, "--task", task, "--no-probe", "--output-dir", look) == 0
    assert "colour statistics" in (look / "report.html").read_text()
