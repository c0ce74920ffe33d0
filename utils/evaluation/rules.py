"""Fitting decision rules on held-out rows: a prior's strength, thresholds and cut points.

A few rows would pull a rule to wherever their noise peaks. So each fit starts from a default, and
a move away from it has to gain more than a penalty, which shrinks as the rows grow.
"""

from collections.abc import Callable

import numpy as np

MOVES = np.linspace(-1, 1, 9)
PENALTY, THRESHOLD_PENALTY = 0.25, 0.1


def search(
    start: np.ndarray, reach: np.ndarray, score: Callable[[np.ndarray], float], rows: int
) -> np.ndarray:
    """The best rule within `reach` of `start`, found by moving one value at a time."""

    def objective(moves: np.ndarray) -> float:
        penalty = PENALTY * np.square(moves).mean() / np.sqrt(rows)
        return np.nan_to_num(score(start + moves * reach)) - penalty

    best = np.zeros(len(start))
    for at in range(len(start)):
        best = max((np.r_[best[:at], move, best[at + 1 :]] for move in MOVES), key=objective)
    return start + best * reach


def f1_threshold(logits: np.ndarray, has_tag: np.ndarray) -> float:
    """The logit from which one tag is given. The default is 0, a probability of a half."""
    from sklearn.metrics import precision_recall_curve

    if not has_tag.any():
        return 0.0
    precision, recall, lowest = precision_recall_curve(has_tag, logits)
    f1 = (2 * precision * recall / (precision + recall).clip(1e-12))[:-1]
    # Any threshold from the next lower logit up to `lowest` gives that F1: take the nearest to 0.
    thresholds = np.clip(0, np.r_[-np.inf, lowest[:-1]] + 1e-6, lowest - 1e-6)
    penalty = THRESHOLD_PENALTY * np.abs(thresholds) / np.sqrt(has_tag.sum())
    return float(thresholds[np.argmax(f1 - penalty)])


def midpoints(grades: np.ndarray) -> np.ndarray:
    return (grades[1:] + grades[:-1]) / 2


def fit_cut_points(
    grades: np.ndarray, score: Callable[[np.ndarray], float], rows: int
) -> np.ndarray:
    """Each stays between its two grades, so they stay in order."""
    return search(midpoints(grades), 0.45 * np.diff(grades), score, rows)
