"""The table of metrics, from scikit-learn and SciPy. To add one, give it a row in `METRICS`.

Both libraries take a second to import, so they are imported on first use.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..errors import require

Function = Callable[[np.ndarray, np.ndarray], float]
CLASSES, NUMBERS = ("multiclass", "multilabel"), ("regression",)


@dataclass(frozen=True)
class Metric:
    """`function` takes the targets, and either decisions of the same shape or values [N, K].

    Targets are class indices [N], tags as 0 or 1 [N, K], or numbers [N, K].
    Values are probabilities, or predicted numbers.
    """

    title: str
    function: Function
    tasks: tuple[str, ...]
    takes_decisions: bool = False
    higher_is_better: bool = True

    def __call__(self, targets: np.ndarray, guesses: np.ndarray) -> float:
        """NaN where it is undefined, as AUC is with only one class among the targets."""
        with warnings.catch_warnings(action="ignore"):
            return float(self.function(targets, guesses))


def _sklearn(name: str, targets: np.ndarray, guesses: np.ndarray, **options: Any) -> float:
    from sklearn import metrics

    return getattr(metrics, name)(targets, guesses, **options)


def _by_column(function: Function, targets: np.ndarray, guesses: np.ndarray) -> float:
    """The mean over the columns whose targets vary. Classes count one against the rest."""
    columns = [targets == k for k in range(guesses.shape[1])] if targets.ndim == 1 else targets.T
    pairs = zip(columns, guesses.T, strict=True)
    scores = [function(true, guess) for true, guess in pairs if (true != true[0]).any()]
    return float(np.mean(scores))


def _f1(targets: np.ndarray, decisions: np.ndarray, average: str) -> float:
    from scipy.sparse import csr_array

    if targets.ndim == 2 and targets.shape[1] > 1:  # Sparse tags are scored three times as fast.
        targets, decisions = csr_array(targets), csr_array(decisions)
    return _sklearn("f1_score", targets, decisions, average=average, zero_division=np.nan)


def _balanced_accuracy(targets: np.ndarray, decisions: np.ndarray) -> float:
    """The mean recall. scikit-learn's function of this name would build a K x K matrix."""
    if targets.ndim == 2:
        return _by_column(_balanced_accuracy, targets, decisions)
    return _sklearn("recall_score", targets, decisions, labels=np.unique(targets), average="macro")


def _log_loss(targets: np.ndarray, probabilities: np.ndarray) -> float:
    if targets.ndim == 2:  # the mean over tags
        return _sklearn("log_loss", targets.ravel(), probabilities.ravel(), labels=(0, 1))
    return _sklearn("log_loss", targets, probabilities, labels=np.arange(probabilities.shape[1]))


def _kappa(grades: np.ndarray, decisions: np.ndarray) -> float:
    """Every grade is named, so that one which is absent still counts in the distances."""
    labels = np.arange(max(grades.max(), decisions.max()) + 1)
    return _sklearn("cohen_kappa_score", grades, decisions, labels=labels, weights="quadratic")


def _spearman(targets: np.ndarray, values: np.ndarray) -> float:
    from scipy.stats import spearmanr

    return spearmanr(targets, values).statistic


def _error(title: str, name: str) -> Metric:
    return Metric(title, partial(_sklearn, name), NUMBERS, higher_is_better=False)


# A key is the metric's name in summary.json. --metric spells it with hyphens.
METRICS = {
    "accuracy": Metric(
        "Accuracy", partial(_sklearn, "accuracy_score"), CLASSES, takes_decisions=True
    ),
    "f1": Metric("Weighted F1", partial(_f1, average="weighted"), CLASSES, takes_decisions=True),
    "macro_f1": Metric("Macro F1", partial(_f1, average="macro"), CLASSES, takes_decisions=True),
    "balanced_accuracy": Metric(
        "Balanced accuracy", _balanced_accuracy, CLASSES, takes_decisions=True
    ),
    "auc": Metric("AUC", partial(_by_column, partial(_sklearn, "roc_auc_score")), CLASSES),
    "map": Metric(
        "mAP", partial(_by_column, partial(_sklearn, "average_precision_score")), CLASSES
    ),
    "log_loss": Metric("Log loss", _log_loss, CLASSES, higher_is_better=False),
    "kappa": Metric("Quadratic kappa", _kappa, ("multiclass", "regression"), takes_decisions=True),
    "rmse": _error("RMSE", "root_mean_squared_error"),
    "mae": _error("MAE", "mean_absolute_error"),
    "r2": Metric("R²", partial(_sklearn, "r2_score"), NUMBERS),
    "spearman": Metric("Spearman", partial(_by_column, _spearman), NUMBERS),
}


METRIC_NAMES = ", ".join(key.replace("_", "-") for key in METRICS)


def metric_key(name: str | None) -> str:
    """The key in METRICS of what was given as --metric, or "" if nothing was."""
    key = (name or "").replace("-", "_")
    require(key in ("", *METRICS), f"--metric must be one of {METRIC_NAMES}, not {name!r}")
    return key


def merit(scores: Mapping[str, float], name: str) -> tuple[float, float]:
    """A sort key on which higher is better. The loss breaks ties."""
    is_error = name == "loss" or (name in METRICS and not METRICS[name].higher_is_better)
    value = (-scores[name] if is_error else scores[name]) if name in scores else -np.inf
    return value, -scores.get("loss", 0.0)


def class_scores(targets: np.ndarray, decisions: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    """Precision, recall, F1 and support, with a value for each class or tag."""
    from sklearn.metrics import precision_recall_fscore_support

    values = precision_recall_fscore_support(
        targets, decisions, labels=np.arange(classes), average=None, zero_division=0
    )
    scores = dict(zip(("precision", "recall", "f1", "support"), values, strict=True))
    return scores | {"support": scores["support"].astype(int)}


def format_number(value: float) -> str:
    """Four decimals suit a score. Errors in the user's units may be of any size."""
    if math.isnan(value):
        return "undefined"
    if abs(value) >= 100:
        return f"{value:,.2f}"
    return f"{value:.3g}" if 0 < abs(value) < 0.001 else f"{value:.4f}"


def describe_scores(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{k.replace('_', ' ')} {format_number(v)}" for k, v in scores.items())
