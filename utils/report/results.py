"""What a finished classifier leaves: predictions, summary.json, report.html and final scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ..evaluation.metrics import describe_scores
from ..evaluation.predictions import Predictions, blend, concatenate
from ..run import REPORT, SUMMARY, Run
from ..training.state import Record, TrainState
from ..training.tensorboard import TensorBoardLogger
from .classification import Mistake, classification_report
from .figures import confusion_figure


@dataclass
class Results:
    histories: list[list[Record]]  # one for each fold
    counts: dict[str, np.ndarray]  # of each class, by split
    facts: dict[str, Any]
    predictions: dict[str, Predictions] = field(default_factory=dict)
    mistakes: list[Mistake] = field(default_factory=list)

    @classmethod
    def of(
        cls, progress: TrainState, classes: Sequence[str], targets: dict[str, np.ndarray]
    ) -> Self:
        counts = {name: np.bincount(part, minlength=len(classes)) for name, part in targets.items()}
        facts = {"best_epoch": progress.best_epoch, "steps": progress.total_steps}
        return cls([progress.history], counts, facts)

    @property
    def shown(self) -> str:
        """The split that the report looks into, if any is held out."""
        return next((s for s in ("val", "val_before_refit", "test") if s in self.predictions), "")

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        return {split: predictions.scores() for split, predictions in self.predictions.items()}

    def save(self, run: Run) -> None:
        for split, predictions in self.predictions.items():
            run.save_predictions(split, predictions)
        run.write_json(SUMMARY, self.scores | self.facts)


def merge_folds(folds: Sequence[Results]) -> Results:
    """Validation is out of fold: each row by the one model that did not see it. Test is by all."""
    predictions = {"val": concatenate([fold.predictions["val"] for fold in folds])}
    if "test" in folds[0].predictions:
        predictions["test"] = blend([fold.predictions["test"] for fold in folds])
    return Results(
        [fold.histories[0] for fold in folds],
        folds[0].counts,
        {"folds": [fold.scores | fold.facts for fold in folds]},
        predictions,
        [mistake for fold in folds for mistake in fold.mistakes],
    )


def publish(results: Results, run: Run) -> None:
    """The report comes last: with it, the run is finished."""
    if not run.runtime.is_main:
        return
    config, scores = run.config, results.scores
    results.save(run)
    with TensorBoardLogger(run, results.facts.get("steps", 0)) as board:
        board.hyperparameters(config["options"], scores)
        for split, predictions in results.predictions.items():
            board.figure(f"confusion/{split}", confusion_figure(predictions))
    page = classification_report(
        run.folder.resolve().name,
        config,
        scores | results.facts,
        results.histories,
        results.counts,
        results.shown,
        results.predictions.get(results.shown),
        results.mistakes,
    )
    run.write(REPORT, page)
    for split, values in scores.items():
        run.runtime.log(f"{split}: {describe_scores(values)}")
    run.runtime.log(f"report: {run.folder / REPORT}")
