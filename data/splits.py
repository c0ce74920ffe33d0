"""Seeded, stratified splits and folds that keep related images on one side."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..utils.distributed import Runtime
from ..utils.errors import require, some_of
from ..utils.options import Options, option
from .dataset import ImageSet
from .duplicates import Pair, find_duplicates, link_rows, sibling_pairs
from .fingerprints import shared_fingerprints


@dataclass(frozen=True)
class SplitOptions(Options):
    val_share: float = option(0.1, "fraction held out for validation, when none is given", 0, 0.9)
    val_per_class: int = option(0, "hold out this many images of each class instead", 0)
    folds: int = option(0, "train this many models, each validated on its own part", 0)
    fold: str | None = option(None, "train only this fold: from 1, or as the table names it")
    split_seed: int = option(0, "seeds the split, so that runs with other --seed share it", 0)
    group_duplicates: bool = option(True, "keep copies of one picture on one side of the split")
    group_augmented: bool = option(
        True, "mirrored, turned and exported copies count as duplicates too", neutral=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.folds != 1, "--folds must be at least 2")

    @property
    def by_folds(self) -> bool:
        return self.folds > 0 or self.fold is not None

    @property
    def all_folds(self) -> int:
        """How many folds the run holds. A fold that is trained alone is an ordinary run."""
        return self.folds if self.fold is None else 0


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


def find_families(
    images: ImageSet,
    options: SplitOptions,
    runtime: Runtime,
    is_copy: Callable[[Pair], bool] | None = None,
) -> np.ndarray:
    """Every rank must call this. `is_copy` may overrule the pixels."""
    turned, pairs = options.group_duplicates and options.group_augmented, []
    if options.group_duplicates:
        prints = shared_fingerprints(images.pixels, turned, runtime)
        pairs = runtime.once_here(lambda: find_duplicates(images.pixels.array, turned, prints))
        runtime.barrier()
    return link_families(images, list(filter(is_copy, pairs)), siblings=turned)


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
    # Each row gets a random key, so linking two more rows does not move any others.
    keys = np.random.default_rng(seed).random(len(families))
    return sorted(members, key=lambda positions: keys[positions[0]])


def hold_out(
    targets: np.ndarray,
    families: np.ndarray,
    wanted: np.ndarray,
    seed: int,
    pinned: np.ndarray | None = None,
) -> np.ndarray:
    """A mask with about `wanted[k]` images of class k, but no class's last and no `pinned` one."""
    held, missing, left = np.zeros(len(targets), bool), wanted.copy(), np.bincount(targets)
    shuffled = _shuffled_families(families, seed)
    shuffled = [members for members in shuffled if pinned is None or not pinned[members].any()]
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


def fold_names(images: ImageSet, options: SplitOptions) -> list[str]:
    return images.fold_names or [str(number) for number in range(1, options.folds + 1)]


def chosen_folds(images: ImageSet, options: SplitOptions) -> list[int]:
    """The index of each fold to train. Without folds there is one split, of index 0."""
    if not options.by_folds:
        return [0]
    names = fold_names(images, options)
    require(names, "--fold needs --folds, or a table with a column of folds")
    require(
        options.folds in (0, len(names)),
        f"--folds {options.folds}: the table has {len(names)} folds of its own. "
        "To set them aside, pass --fold-column none",
    )
    require(options.fold in (None, *names), f"--fold must be one of {some_of(names, 10)}")
    return [index for index, name in enumerate(names) if options.fold in (None, name)]


def _validation_mask(
    images: ImageSet,
    pool: np.ndarray,
    families: np.ndarray,
    pinned: np.ndarray,
    options: SplitOptions,
    fold: int,
) -> np.ndarray:
    """Over the rows in `pool`."""
    strata, families, pinned = (
        images.task.strata(images.targets[pool]),
        families[pool],
        pinned[pool],
    )
    if options.by_folds and images.fold_names:
        return (np.array(images.folds)[pool] == images.fold_names[fold]) & ~pinned
    if options.folds:
        return (assign_folds(strata, families, options.folds, options.split_seed) == fold) & ~pinned
    counts = np.bincount(strata)
    wanted = np.round(counts * options.val_share).astype(int).clip(int(options.val_share > 0))
    if options.val_per_class:
        require(
            counts.max() > options.val_per_class,
            f"--val-per-class is too high: the largest class has {counts.max()} images",
        )
        wanted = np.where(counts > options.val_per_class, options.val_per_class, counts // 2)
    return hold_out(strata, families, wanted * (counts > 1), options.split_seed, pinned)


def make_split(
    images: ImageSet,
    families: np.ndarray,
    options: SplitOptions,
    fold: int = 0,
    seen: np.ndarray | None = None,
) -> Split:
    """Relatives of held-out images are not trained on.

    `seen` marks the images that the starting weights were trained on. They are never held out.
    """
    pinned = np.isin(families, [] if seen is None else families[seen])
    origins = np.where(pinned & (images.origins != "extra"), "train", images.origins)
    train, val, test, extra = (
        np.flatnonzero(origins == origin) for origin in ("train", "val", "test", "extra")
    )

    def apart_from(rows: np.ndarray, *held: np.ndarray) -> np.ndarray:
        return rows[~np.isin(families[rows], families[np.concatenate(held)])]

    pool = apart_from(np.concatenate([train, val]), test)
    related = "duplicates and groups stay on one side (see --no-group-duplicates)"
    if chooses_val := options.by_folds or not len(val):
        held = _validation_mask(images, pool, families, pinned, options, fold)
        train, val = pool[~held], pool[held]
        if pinned.any():
            related = "images that the run in --weights was trained on stay in training"
        require(
            len(val) or not (options.by_folds or options.val_share),
            f"{len(pool)} images in {len(set(families[pool]))} independent groups are too few to "
            f"validate on; {related}, and --val-share 0 with no --folds skips validation",
        )
    train = apart_from(np.concatenate([train, extra]), val, test)
    # A class with a single image is missing from one fold, which does no harm to the others.
    counts = images.task.counts(images.targets[pool if chooses_val else train])
    absent = [images.classes[k] for k in np.flatnonzero(counts == 0)]
    require(
        not absent,
        f"no image of {some_of(absent)} is left to train on: unreadable files are skipped, "
        f"and {related}",
    )
    return Split(train, val, test, np.concatenate([pool, apart_from(extra, test)]))


def describe_splits(images: ImageSet, splits: list[Split]) -> str:
    sizes = splits[0].named()
    text = ", ".join(f"{name} {len(rows)}" for name, rows in sizes.items())
    if len(splits) > 1:
        text += f" (the first of {len(splits)} folds)"
    if unused := len(images) - sum(map(len, sizes.values())):
        text += f"; {unused} left out, as duplicates or group mates of held-out images"
    return text
