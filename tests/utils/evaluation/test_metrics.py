from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

from podium.utils.evaluation.blends import cross_fitted_blend, fit_weights
from podium.utils.evaluation.compare import CompareOptions, compare_runs, score_table
from podium.utils.evaluation.predictions import Predictions
from podium.utils.tasks import Multiclass
from podium.utils.training.losses import classification_loss


def noisy(signal, seed, count=3000, scale=1.0):
    """Calibrated logits, times `scale`."""
    targets = np.arange(count) % 3
    evidence = np.random.default_rng(seed).normal(size=(count, 3)) + signal * np.eye(3)[targets]
    return Predictions(
        list(map(str, range(count))),
        Multiclass(("a", "b", "c")),
        evidence * signal * scale,
        targets,
    )


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_scores_are_scikit_learns_even_with_an_absent_class():
    generator = np.random.default_rng(0)
    logits, targets = generator.normal(size=(200, 5)), generator.integers(4, size=200)
    shares = torch.from_numpy(logits).softmax(1).numpy()
    assert Predictions([], Multiclass(tuple("abcde")), logits, targets).scores() == pytest.approx(
        {
            "loss": metrics.log_loss(targets, shares, labels=range(5)),
            "accuracy": metrics.accuracy_score(targets, logits.argmax(1)),
            "f1": metrics.f1_score(targets, logits.argmax(1), average="weighted"),
            "macro_f1": metrics.f1_score(targets, logits.argmax(1), average="macro"),
            "balanced_accuracy": metrics.balanced_accuracy_score(targets, logits.argmax(1)),
        }
    )


def test_one_logit_is_bce_with_logits():
    logits, targets = torch.linspace(-9, 9, 8)[:, None], torch.arange(8) % 2
    expected = F.binary_cross_entropy_with_logits(logits[:, 0], targets.float(), reduction="none")
    torch.testing.assert_close(classification_loss(logits, targets)["loss"], expected)


def test_fitted_weights_undo_a_temperature_and_ignore_noise():
    useless = noisy(0.001, 1, scale=1000)
    overconfident, noise = fit_weights([noisy(1.5, 0, scale=4), useless])
    assert overconfident == pytest.approx(0.25, abs=0.02) and noise < 0.1


def test_a_rows_own_label_never_reaches_its_blend():
    parts = [noisy(1, 0, 30), noisy(1, 1, 30)]
    before = cross_fitted_blend(parts).logits
    for part in parts:
        part.targets[0] = 2
    after = cross_fitted_blend(parts).logits
    assert np.array_equal(before[0], after[0]) and not np.array_equal(before, after)


def test_the_paired_interval_tells_a_real_gain_from_noise():
    table = score_table({"base": noisy(1, 0), "twin": noisy(1, 1), "better": noisy(1.3, 2)}, "base")
    assert table["twin"]["gain_interval"][0] < 0 < table["twin"]["gain_interval"][1]
    assert table["better"]["gain_interval"][0] > 0 and table["base"]["gain_interval"] == [0, 0]


def test_compare_chooses_a_single_run_that_beats_every_blend():
    good = noisy(1.5, 0, 600)
    overconfident_and_wrong = replace(good, logits=-50 * good.logits)
    runs = {}
    for name, found in {"bad": overconfident_and_wrong, "good": good}.items():
        found = replace(found, digests=found.ids)
        runs[name] = SimpleNamespace(
            folder=name,
            task=found.task,
            config={"name": name},
            read_json=str,
            validated_split=lambda: "val",
            predictions=lambda split, found=found: found,
        )
    result = compare_runs(runs, CompareOptions(tta=1), None)
    assert result["table"]["mean of logits"]["f1"] < 0.2 < result["table"]["good"]["f1"]
    assert result["table"][result["chosen"]]["f1"] >= result["table"]["good"]["f1"]
    assert result["chosen"] == "good" and result["weights"] == [0, 1]
