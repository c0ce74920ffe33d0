"""Logits with their ids: what validation, TTA, folds, blends and reports pass around."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from .metrics import classification_scores, log_softmax


@dataclass(frozen=True)
class Predictions:
    ids: list[str]
    classes: tuple[str, ...]
    logits: np.ndarray  # [N, K]
    targets: np.ndarray | None = None  # [N]
    digests: list[str] | None = None  # of the files, in what a run stores

    @property
    def probabilities(self) -> np.ndarray:
        return np.exp(log_softmax(self.logits))

    def scores(self) -> dict[str, float]:
        assert self.targets is not None
        return classification_scores(self.logits, self.targets)

    def select(self, ids: Sequence[str]) -> Self:
        """These ids, in this order. An id that is not here gets NaN logits and the target -1."""
        position = {name: row for row, name in enumerate(self.ids)}
        rows = [position.get(name, -1) for name in ids]
        logits = np.vstack([self.logits, np.full((1, len(self.classes)), np.nan, np.float32)])
        targets = None if self.targets is None else np.append(self.targets, -1)[rows]
        return replace(self, ids=list(ids), logits=logits[rows], targets=targets, digests=None)

    def by_content(self) -> Self:
        """With ids that match between runs however the files were named or listed."""
        seen: Counter[str] = Counter()
        ids = []
        for digest in self.digests or ():
            seen[digest] += 1
            ids.append(f"{digest}-{seen[digest]}")
        return replace(self, ids=ids)

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, **vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            ids, classes, digests = (arrays[key].tolist() for key in ("ids", "classes", "digests"))
            return cls(ids, tuple(classes), arrays["logits"], arrays["targets"], digests)


def concatenate(parts: Sequence[Predictions]) -> Predictions:
    """The rows of all the parts, such as the held-out rows of each fold."""
    return Predictions(
        [name for part in parts for name in part.ids],
        parts[0].classes,
        np.vstack([part.logits for part in parts]),
        np.concatenate([part.targets for part in parts if part.targets is not None]),
        [digest for part in parts for digest in part.digests or ()],
    )


def blend(parts: Sequence[Predictions], weights: Sequence[float] | None = None) -> Predictions:
    """The weighted sum of the parts' logits, joined by id. With no weights, their mean."""
    first = parts[0]
    logits = np.stack([part.select(first.ids).logits for part in parts])  # [parts, N, K]
    shares = np.full(len(parts), 1 / len(parts)) if weights is None else np.asarray(weights)
    return replace(first, logits=np.tensordot(shares, logits, 1).astype(np.float32))
