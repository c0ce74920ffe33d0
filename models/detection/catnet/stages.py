"""CatNet's training: a balanced period, periods on hard negatives, and then the regressor."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from ....data.samplers import balanced, shuffle
from ....utils.training.optim import OptimOptions
from ....utils.training.schedules import Schedule
from ....utils.training.stage import Stage
from ..base import DetectorOptions
from .network import crop_box_loss, crop_class_loss
from .samples import BACKGROUND, FAR, NEAR, OTHER, WANTED, Crops, margins, recall_threshold

# At the report's rate, most of the regressor's first layer dies.
BOX_LR, REPORT_BOX_LR = 1e-4, 1e-3
COSINE = Schedule(schedule="cosine")


def catnet_stages(crops: Crops, options: DetectorOptions) -> list[Stage]:
    """The layer groups are two of convolutions, the classifier and the regressor."""
    first = Stage(
        "balanced",
        options.epochs,
        (options.lr, options.lr, options.lr, 0),
        crop_class_loss,
        crops.train(WANTED, OTHER, BACKGROUND),
        balanced(crops.kinds, (0.5, 0.25, 0.25), 2 * len(crops.train(WANTED))),
        crops.val(WANTED, OTHER, BACKGROUND, FAR),
        crops.class_scores,
        Schedule(schedule="constant"),
        OptimOptions(optimizer="rmsprop", weight_decay=0),
        augmented=options.augment_crops,
    )
    revised = options.catnet_recipe == "revised"
    mining = mining_stage(first, crops, revised)
    return [
        first,
        *(replace(mining, name=f"mining {n + 1}") for n in range(options.mining_rounds)),
        box_stage(replace(first, epochs=options.box_epochs), crops, revised),
    ]


def mining_stage(first: Stage, crops: Crops, revised: bool) -> Stage:
    """Two negatives to each positive. The report's are all hard ones; revised, half are.

    Hard negatives look more like the object than many positives do. Trained on them alone, a weak
    net learns to reverse its ranking, and the next round reverses it again.
    """
    positives = crops.train(WANTED)
    kept = first.rows if revised else positives
    rows = np.concatenate([first.rows, crops.train(FAR)]) if revised else first.rows
    is_mined = ~np.isin(rows, kept)

    def mine(outputs: Tensor) -> np.ndarray:
        """A handful would only be memorised, so the next hardest make up half the positives."""
        margin, threshold = margins(outputs), 0.0
        if revised:  # A round lowers every score, which must not hide the next one's negatives.
            threshold = min(threshold, recall_threshold(margin[crops.kinds[rows] == WANTED]))
        hardness = margin[is_mined]
        count = max(int((hardness > threshold).sum()), len(positives) // 2)
        return np.concatenate([kept, rows[is_mined][np.argsort(-hardness, kind="stable")[:count]]])

    groups = (crops.kinds != WANTED).astype(int) + (crops.kinds == FAR)
    sampler = balanced(groups, (1, 1, 1) if revised else (1, 2), 3 * len(positives))
    schedule = COSINE if revised else first.schedule
    return replace(first, rows=rows, sampler=sampler, schedule=schedule, mine=mine)


def box_stage(first: Stage, crops: Crops, revised: bool) -> Stage:
    """The regressor alone. Either way, an epoch has as many crops as the classifier's positives.

    The report's regressor memorises those few, and their true boxes teach it to move nothing.
    """
    positives, near = crops.train(WANTED), crops.train(NEAR)
    stage = replace(
        first,
        name="boxes",
        base_lrs=(0, 0, 0, REPORT_BOX_LR),
        criterion=crop_box_loss,
        rows=positives,
        sampler=shuffle,
        val_rows=crops.val(NEAR),
        score=crops.box_scores,
        optim=OptimOptions(optimizer="adam", weight_decay=0),
    )
    if not revised:
        return stage
    return replace(
        stage,
        base_lrs=(0, 0, 0, BOX_LR),
        rows=near if len(near) else positives,
        sampler=balanced(np.zeros_like(crops.kinds), length=len(positives)),
        schedule=COSINE,
        # On large crops of few objects, the regressor overfits within a few epochs.
        best_by="iou_after" if len(stage.val_rows) else None,
    )
