"""Each task's metrics against scikit-learn and SciPy, and its decision rule."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from scipy.stats import spearmanr
from sklearn import metrics

from podium.utils.errors import UserError
from podium.utils.evaluation.blends import fit_weights
from podium.utils.evaluation.metrics import merit
from podium.utils.evaluation.predictions import Predictions, blend
from podium.utils.tasks import Multiclass, Multilabel, Regression


def predictions(task, logits, targets):
    return Predictions(
        list(map(str, range(len(logits)))), task.measured_on(targets), logits, targets
    )


def calibrated(prior, count, seed=0, signal=1.5):
    """Targets, and the logits of a model that knows their posterior exactly."""
    generator = np.random.default_rng(seed)
    targets = generator.choice(len(prior), count, p=prior)
    evidence = generator.normal(size=(count, len(prior))) + signal * np.eye(len(prior))[targets]
    return signal * evidence + np.log(prior), targets


def test_metrics_of_classes():
    logits, targets = calibrated([0.5, 0.3, 0.2], 300)
    found, values = predictions(Multiclass(("a", "b", "c")), logits, targets), softmax(logits, 1)
    assert found.score("auc") == pytest.approx(
        metrics.roc_auc_score(targets, values, multi_class="ovr")
    )
    assert found.score("map") == pytest.approx(metrics.average_precision_score(targets, values))
    assert found.score("log_loss") == pytest.approx(found.scores()["loss"])


def test_metrics_of_tags_leave_out_a_tag_that_is_absent():
    generator = np.random.default_rng(0)
    targets = (generator.random((200, 4)) < [0.5, 0.2, 0.1, 0]).astype(np.uint8)
    logits = generator.normal(size=targets.shape) + 2.0 * targets - [1, 1, 1, 9]
    scores = predictions(Multilabel(tuple("abcd"), "auc"), logits, targets).scores()
    true, guessed = targets[:, :3], logits[:, :3]
    assert scores["map"] == pytest.approx(metrics.average_precision_score(true, guessed))
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(true, guessed))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(true, guessed > 0, average="macro"))
    assert scores["loss"] / 4 == pytest.approx(
        metrics.log_loss(targets.ravel(), expit(logits).ravel())
    )


def test_numbers_keep_their_units_at_any_scale():
    generator = np.random.default_rng(0)
    targets = generator.normal((3e9, 2e-6), (10, 1e-6), (100, 2))
    task = Regression(("price", "mass")).measured_on(targets)
    outputs = task.training_targets(targets) + generator.normal(0, 0.1, targets.shape).astype("f4")
    values = task.logits(torch.from_numpy(outputs)).numpy()
    assert np.abs(values - targets).mean(0) == pytest.approx([0.8, 8e-8], rel=0.2)
    scores = predictions(task, values, targets).scores()
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(targets, values))
    assert scores["r2"] == pytest.approx(0.99, abs=0.005) and "kappa" not in scores
    ranks = [spearmanr(targets[:, at], values[:, at]).statistic for at in range(2)]
    assert scores["spearman"] == pytest.approx(np.mean(ranks))


@pytest.mark.parametrize("metric, gain", [("balanced_accuracy", 0.1), ("macro_f1", 0.015)])
def test_a_metric_that_counts_rare_classes_finds_them(metric, gain):
    logits, targets = calibrated([0.98, 0.02], 6000, signal=1.0)
    plain = predictions(Multiclass(("common", "rare")), logits, targets)
    ruled = predictions(Multiclass(("common", "rare"), metric), logits, targets).with_fitted_rule()
    assert ruled.score(metric) > plain.score(metric) + gain


def test_thresholds_make_up_for_a_shifted_tag_and_leave_a_good_one_alone():
    logits, targets = calibrated([0.5, 0.5], 1000, signal=2)
    margin = logits[:, 1] - logits[:, 0]
    tags = np.column_stack([targets, targets]).astype(np.uint8)
    found = predictions(Multilabel(("good", "shy")), np.column_stack([margin, margin - 4]), tags)
    fitted = found.with_fitted_rule()
    assert fitted.task.rule == pytest.approx((0, -4), abs=0.8)
    assert fitted.score("macro_f1") > found.score("macro_f1") + 0.05


def test_cut_points_undo_the_shrinking_of_grades():
    generator = np.random.default_rng(0)
    grades = generator.choice([0.0, 1, 2, 3], (600, 1))
    values = 1.5 + 0.5 * (grades - 1.5) + generator.normal(0, 0.2, grades.shape)
    found = predictions(Regression(("grade",), "kappa"), values, grades)
    fitted = found.with_fitted_rule()
    assert set(fitted.labels) == {0, 1, 2, 3} and fitted.score("kappa") > found.score("kappa") + 0.1
    expected = metrics.cohen_kappa_score(grades[:, 0], fitted.labels, weights="quadratic")
    assert fitted.score("kappa") == pytest.approx(expected)


def test_kappa_orders_classes_by_their_numbers():
    task = Multiclass(("0.5", "0.25", "1"), "kappa")
    assert task.labels(task.decide(np.log([[1e-9, 0.5, 0.5]]))) == ["0.5"]
    with pytest.raises(UserError, match="needs the order of mild, none, severe"):
        Multiclass(("mild", "none", "severe"), "kappa")
    with pytest.raises(UserError, match="--metric auc is not for regression: take kappa, rmse"):
        Regression(("age",), "auc")


def test_no_row_is_scored_by_a_rule_that_it_helped_to_fit():
    """On noise, thresholds that are scored on their own rows would look better than chance."""
    generator = np.random.default_rng(0)
    targets = (generator.random((40, 60)) < 0.2).astype(np.uint8)
    found = predictions(
        Multilabel(tuple(map(str, range(60)))), generator.normal(size=(40, 60)), targets
    )
    fitted = found.with_fitted_rule()
    assert fitted.score("macro_f1") < found.ruled_by(fitted.task).score("macro_f1") - 0.05
    targets[0] = 1 - targets[0]
    assert np.array_equal(found.with_fitted_rule().decisions[0], fitted.decisions[0])


def test_a_blend_of_numbers_is_a_weighted_mean():
    generator = np.random.default_rng(0)
    targets = generator.normal(1000, 50, (400, 1))
    noisy = [targets + generator.normal(0, sigma, targets.shape) for sigma in (20, 40)]
    weights = fit_weights([predictions(Regression(("x",)), values, targets) for values in noisy])
    assert weights.sum() == pytest.approx(1) and weights[0] == pytest.approx(0.8, abs=0.06)


def test_lower_is_better_for_errors():
    assert merit({"rmse": 1}, "rmse") > merit({"rmse": 2}, "rmse")
    assert merit({"auc": 0.9, "loss": 0.1}, "auc") > merit({"auc": 0.9, "loss": 0.2}, "auc")
    assert merit({"auc": 0.9, "loss": 9}, "auc") > merit({"auc": 0.8, "loss": 0.1}, "auc")


def test_the_priors_strength_is_fitted_where_its_default_is_wrong():
    logits, targets = calibrated([0.9, 0.1], 4000)
    overdone = logits + 0.5 * np.log([0.9, 0.1])
    found = predictions(Multiclass(("a", "b"), "balanced_accuracy"), overdone, targets)
    assert found.with_fitted_rule().task.rule == pytest.approx((1.5,), abs=0.26)


def test_a_blend_takes_off_each_runs_own_prior_in_either_order():
    logits, targets = calibrated([0.9, 0.1], 500)
    plain = predictions(Multiclass(("a", "b"), "balanced_accuracy"), logits, targets)
    even = replace(plain.task, prior=(0.5, 0.5))
    balanced = replace(plain, task=even, logits=logits - np.log(plain.task.prior))
    for parts in ([plain, balanced], [balanced, plain]):
        assert np.array_equal(blend(parts).decisions, plain.decisions)
