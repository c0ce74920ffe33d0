"""What a finished classifier leaves: predictions, scores, label issues and its report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..evaluation.metrics import describe_scores
from ..evaluation.predictions import Predictions, blend, concatenate
from ..run import LABEL_ISSUES, REPORT, SUMMARY, Run
from ..spreadsheet import write_csv
from ..training.state import Record, TrainState
from ..training.tensorboard import TensorBoardLogger
from .classification import classification_report
from .label_issues import label_issues
from .mistakes import Mistake
from .score_figures import score_charts
from .scores import describe_missed

VALIDATION = ("val", "val_before_refit")


@dataclass
class Results:
    histories: list[list[Record]]  # one for each fold
    targets: dict[str, np.ndarray]  # by split; with folds, those of the first
    metadata: dict[str, Any]
    predictions: dict[str, Predictions]  # by split
    mistakes: list[Mistake] = field(default_factory=list)

    def __post_init__(self) -> None:
        """The decision rule is fitted on validation, and then holds for every split."""
        for name in self.predictions.keys() & VALIDATION:
            fitted = self.predictions[name].with_fitted_rule()
            ruled = {split: part.ruled_by(fitted.task) for split, part in self.predictions.items()}
            self.predictions = ruled | {name: fitted}
            if fitted.task.rule:
                self.metadata = self.metadata | {"rule": fitted.task.rule}

    @classmethod
    def of(
        cls,
        state: TrainState,
        targets: dict[str, np.ndarray],
        predictions: dict[str, Predictions],
    ) -> Self:
        metadata = {"best_epoch": state.best_epoch, "steps": state.total_steps}
        return cls([state.history], targets, metadata, predictions)

    @property
    def shown(self) -> str:
        """The split that the report details, or "" if none is held out."""
        return next((s for s in (*VALIDATION, "test") if s in self.predictions), "")

    @property
    def held_out(self) -> dict[str, Predictions]:
        """The splits that were predicted by weights which had not trained on them."""
        parts = self.predictions.items()
        return {"val" if s in VALIDATION else s: part for s, part in parts if s != "train"}

    @cached_property
    def scores(self) -> dict[str, dict[str, float]]:
        return {split: predictions.scores() for split, predictions in self.predictions.items()}

    def save(self, run: Run) -> None:
        for split, predictions in self.predictions.items():
            run.save_predictions(split, predictions)
        run.write_json(SUMMARY, self.scores | self.metadata)


def merge_folds(folds: Sequence[Results]) -> Results:
    """Validation is out of fold: each row by the one model that did not see it. Test is by all."""
    predictions = {"val": concatenate([fold.predictions["val"] for fold in folds])}
    if "test" in folds[0].predictions:
        predictions["test"] = blend([fold.predictions["test"] for fold in folds])
    return Results(
        [fold.histories[0] for fold in folds],
        folds[0].targets,
        {"folds": [fold.scores | fold.metadata for fold in folds]},
        predictions,
        [mistake for fold in folds for mistake in fold.mistakes],
    )


def write_results(results: Results, run: Run) -> None:
    """The report is written last, since it marks the run as finished."""
    if not run.runtime.is_main:
        return
    config, scores = run.config, results.scores
    results.save(run)
    logger = TensorBoardLogger(run, results.metadata.get("steps", 0))
    logger.hyperparameters(config["options"], scores)
    for split, predictions in results.predictions.items():
        for name, png in score_charts(predictions).items():
            logger.png(f"{name}/{split}", png)
    shown = results.predictions.get(results.shown)
    if shown:
        write_csv(run.folder / LABEL_ISSUES, label_issues(results.held_out))
    page = classification_report(
        run.folder.resolve().name,
        config,
        run.task,
        scores | results.metadata,
        results.histories,
        results.targets,
        results.shown,
        shown,
        results.mistakes,
    )
    run.write(REPORT, page)
    for split, values in scores.items():
        run.runtime.log(f"{split}: {describe_scores(values)}")
    if shown and (missed := describe_missed(shown, results.shown)):
        run.runtime.log(f"note: {missed}")
    if shown:
        run.runtime.log(f"labels to check first: {run.folder / LABEL_ISSUES}")
    run.runtime.log(f"report: {run.folder / REPORT}")
