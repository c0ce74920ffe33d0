"""A figure for each row of some predictions.

Rows are taken in chunks, since with thousands of classes a copy of all the logits takes gigabytes.
"""

from collections.abc import Callable

import numpy as np

from ..evaluation.predictions import CHUNK_ROWS, Predictions


def _in_chunks(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    starts = range(0, len(arrays[0]), CHUNK_ROWS)
    return np.concatenate([function(*(a[at : at + CHUNK_ROWS] for a in arrays)) for at in starts])


def doubts(predictions: Predictions) -> np.ndarray:
    """How strongly the model contradicts each label [N]."""
    assert predictions.targets is not None
    return _in_chunks(predictions.task.doubt, predictions.logits, predictions.targets)


def confidences(predictions: Predictions) -> np.ndarray:
    """The probability of each row's predicted class [N]."""

    def of_chunk(logits: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        return predictions.task.values(logits)[np.arange(len(logits)), decisions]

    return _in_chunks(of_chunk, predictions.logits, predictions.decisions)


def is_wrong(predictions: Predictions) -> np.ndarray:
    """[N]. One wrong tag or number makes its row wrong."""
    return (predictions.decisions != predictions.targets).reshape(len(predictions.ids), -1).any(1)
