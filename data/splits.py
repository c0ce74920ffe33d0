"""Seeded, stratified splits and folds that keep related images on one side."""

from dataclasses import dataclass

import numpy as np

from ..utils.errors import require, some_of
from ..utils.options import Options, option
from .dataset import ImageSet
from .duplicates import Pair, find_duplicates, link_rows, sibling_pairs


@dataclass(frozen=True)
class SplitOptions(Options):
    val_share: float = option(0.1, "fraction held out for validation, when none is given", 0, 0.9)
    val_per_class: int = option(0, "hold out this many images of each class instead", 0)
    folds: int = option(0, "train this many models, each validated on its own part", 0)
    split_seed: int = option(0, "seeds the split, so that runs with other --seed share it", 0)
    group_duplicates: bool = option(True, "keep copies of one picture on one side of the split")
    group_augmented: bool = option(
        True, "mirrored, turned and exported copies count as duplicates too", neutral=False
    )


@dataclass(frozen=True)
class Split:
    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    refit: np.ndarray  # all that may be trained on once validation is over

    def identity(self) -> list[list[int]]:
        return [rows.tolist() for rows in vars(self).values()]

    def named(self) -> dict[str, np.ndarray]:
        parts = {"train": self.train, "val": self.val, "test": self.test}
        return {name: rows for name, rows in parts.items() if len(rows)}


def find_families(images: ImageSet, options: SplitOptions) -> np.ndarray:
    turned = options.group_duplicates and options.group_augmented
    pairs = find_duplicates(images.pixels.array, turned) if options.group_duplicates else []
    return link_families(images, pairs, siblings=turned)


def link_families(images: ImageSet, pairs: list[Pair], siblings: bool = True) -> np.ndarray:
    """A number for each row, shared by duplicates and by the rows of one group."""
    links = [(pair.first, pair.second) for pair in pairs]
    links += sibling_pairs(images.paths) if siblings else []
    first_row: dict[str, int] = {}
    links += [(first_row.setdefault(g, row), row) for row, g in enumerate(images.groups or []) if g]
    return link_rows(len(images), links)


def _shuffled_families(families: np.ndarray, seed: int) -> list[np.ndarray]:
    """The positions of each family's members."""
    order = np.argsort(families, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(families[order])) + 1)
    # A draw for each row, so that one more link between two rows moves no others.
    draws = np.random.default_rng(seed).random(len(families))
    return sorted(members, key=lambda positions: draws[positions[0]])


def hold_out(
    targets: np.ndarray, families: np.ndarray, wanted: np.ndarray, seed: int
) -> np.ndarray:
    """A mask with about `wanted[k]` images of class k. It never takes a class's last image."""
    held, missing, left = np.zeros(len(targets), bool), wanted.copy(), np.bincount(targets)
    shuffled = _shuffled_families(families, seed)
    # The second pass takes a family that is too large for a class that got no image at all.
    for lenient in (False, True):
        for members in shuffled:
            classes, counts = np.unique(targets[members], return_counts=True)
            helps = counts @ (2 * missing[classes] - counts) > 0  # the squared shortfall falls
            needed = lenient and ((missing == wanted) & (wanted > 0))[classes].all()
            if (helps or needed) and (counts < left[classes]).all():
                held[members] = True
                missing[classes] -= counts
                left[classes] -= counts
        if ((missing < wanted) | (wanted == 0)).all():
            break
    return held


def assign_folds(targets: np.ndarray, families: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Large families first, each to the fold that has least of its classes."""
    fold_of = np.zeros(len(targets), int)
    counts = np.zeros((folds, targets.max() + 1), int)
    sizes = np.zeros(folds, int)
    for members in sorted(_shuffled_families(families, seed), key=len, reverse=True):
        fold = np.lexsort((sizes, counts[:, targets[members]].sum(1)))[0]
        fold_of[members] = fold
        np.add.at(counts[fold], targets[members], 1)
        sizes[fold] += len(members)
    return fold_of


def _validation_masks(
    targets: np.ndarray, families: np.ndarray, options: SplitOptions
) -> list[np.ndarray]:
    if options.folds:
        fold_of = assign_folds(targets, families, options.folds, options.split_seed)
        return [fold_of == fold for fold in range(options.folds)]
    counts = np.bincount(targets)
    wanted = np.round(counts * options.val_share).astype(int).clip(int(options.val_share > 0))
    if options.val_per_class:
        require(
            counts.max() > options.val_per_class,
            f"--val-per-class is too high: the largest class has {counts.max()} images",
        )
        wanted = np.where(counts > options.val_per_class, options.val_per_class, counts // 2)
    return [hold_out(targets, families, wanted * (counts > 1), options.split_seed)]


def make_splits(images: ImageSet, families: np.ndarray, options: SplitOptions) -> list[Split]:
    """One split, or one a fold. Relatives of the user's held-out images are not trained on."""
    require(options.folds != 1, "--folds must be at least 2")
    train, val, test = (images.rows_from(origin) for origin in ("train", "val", "test"))

    def apart_from(rows: np.ndarray, held: np.ndarray) -> np.ndarray:
        return rows[~np.isin(families[rows], families[held])]

    refit = apart_from(np.concatenate([train, val]), test)
    given_val = len(val) and not options.folds
    pool = apart_from(train, np.concatenate([val, test])) if given_val else refit
    related = "duplicates and groups stay on one side (see --no-group-duplicates)"
    absent = [
        images.classes[k] for k in np.flatnonzero(images.task.counts(images.targets[pool]) == 0)
    ]
    require(
        not absent,
        f"no image of {some_of(absent)} is left to train on: unreadable files are skipped, "
        f"and {related}",
    )
    if given_val:
        return [Split(pool, val, test, refit)]
    masks = _validation_masks(images.strata[pool], families[pool], options)
    require(
        all(mask.any() for mask in masks) or not (options.folds or options.val_share),
        f"{len(pool)} images in {len(set(families[pool]))} independent groups are too few to "
        f"validate on; {related}, and --val-share 0 with no --folds skips validation",
    )
    return [Split(pool[~mask], pool[mask], test, refit) for mask in masks]


def describe_splits(images: ImageSet, splits: list[Split]) -> str:
    sizes = splits[0].named()
    text = ", ".join(f"{name} {len(rows)}" for name, rows in sizes.items())
    if len(splits) > 1:
        text += f" (the first of {len(splits)} folds)"
    if unused := len(images) - sum(map(len, sizes.values())):
        text += f"; {unused} left out, as duplicates or group mates of held-out images"
    return text
