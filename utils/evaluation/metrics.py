"""Classification scores. They agree with scikit-learn's, which takes a second to import."""

import numpy as np


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # A diverged model's infinities are reported as such.
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def confusion_matrix(targets: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts [true, predicted]."""
    cells = np.bincount(targets * classes + predicted, minlength=classes * classes)
    return cells.reshape(classes, classes)


def class_scores(targets: np.ndarray, predicted: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    """Precision, recall, F1 and support, a value for each class."""
    hits, support, called = (
        np.bincount(values, minlength=classes)
        for values in (targets[targets == predicted], targets, predicted)
    )
    return {
        "precision": hits / called.clip(1),
        "recall": hits / support.clip(1),
        "f1": 2 * hits / (support + called).clip(1),
        "support": support,
    }


def weighted_f1(targets: np.ndarray, predicted: np.ndarray, classes: int) -> float:
    scores = class_scores(targets, predicted, classes)
    return float(np.average(scores["f1"], weights=scores["support"]))


def classification_scores(logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Log loss, accuracy and weighted F1 of logits [N, K]."""
    predicted = logits.argmax(1)
    return {
        "loss": float(-log_softmax(logits)[np.arange(len(targets)), targets].mean()),
        "accuracy": float((predicted == targets).mean()),
        "f1": weighted_f1(targets, predicted, logits.shape[1]),
    }


def describe_scores(scores: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in scores.items())
