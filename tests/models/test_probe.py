import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from podium.models import probe
from podium.utils.training.losses import classification_loss
from tests.helpers import cli, history, make_classes, read_json, train


def test_it_is_scikit_learns_logistic_regression(monkeypatch):
    monkeypatch.setattr(probe, "CHUNK_ROWS", 16)
    targets = torch.arange(60) % 3
    features = 5 + 3 * (torch.randn(60, 8) + torch.eye(3, 8)[targets])
    weight, bias = probe.solve(features, targets, 3, classification_loss, decay=10)
    scaled = (features / features.var(0, correction=0).mean().sqrt()).double()
    expected = LogisticRegression(alpha=10, tol=1e-8, max_iter=999).fit(scaled, targets)
    found = (features @ weight.T + bias).softmax(1)
    np.testing.assert_allclose(found, expected.predict_proba(scaled), atol=2e-3)


def test_calibration_follows_many_rows_and_not_a_few():
    logits = torch.randn(4000, 3)
    targets = torch.multinomial((3 * logits).softmax(1), 1)[:, 0]

    def scale(logits, targets):
        return probe.calibrate(lambda s: classification_loss(s * logits, targets)["loss"].sum(), 1)

    assert scale(logits, targets) == pytest.approx(3, rel=0.1)
    assert 1 < scale(logits[:3], logits[:3].argmax(1)) < 1.6


def test_the_refit_solves_on_validation_too_and_says_so(pretrained, tmp_path):
    data = make_classes(tmp_path / "data", 3)
    run = train(data, tmp_path / "run", *pretrained, "--epochs", 0, "--probe", "all")
    assert [record["stage"] for record in history(run)] == ["probe", "refit"]
    summary = read_json(run / "summary.json")
    assert "val" not in summary and summary["val_before_refit"]["accuracy"] == 1
    assert len(read_json(run / "trained.json")) == 9 and cli("compare", run) == 0
