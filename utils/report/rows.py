"""A figure for each row of some predictions.

Rows are taken in chunks, since with thousands of classes a copy of all the logits takes gigabytes.
"""

from collections.abc import Callable

import numpy as np

from ..evaluation.predictions import Predictions

CHUNK_VALUES = 2**19


def _in_chunks(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """The result is allocated first: a small array kept from each chunk would fragment the heap."""
    result, step = np.empty(len(arrays[0])), max(1, CHUNK_VALUES // arrays[0].shape[1])
    for at in range(0, len(result), step):
        result[at : at + step] = function(*(array[at : at + step] for array in arrays))
    return result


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
