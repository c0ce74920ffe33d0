"""Which of a detection set's own splits train, validate and test, and the strata of the rest."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from ...utils.errors import require, some_of
from ...utils.options import Options, option
from .layouts import Layout
from .objects import Entry, Objects
from .roles import role_in


@dataclass(frozen=True)
class ListOptions(Options):
    train_list: str = option("train", "the list, folder or file of the data's own to train on")
    val_list: str | None = option(None, "the one to validate on (default: val, if any)")
    test_list: str | None = option(None, "the one scored once at the end (default: test, if any)")
    own_splits: bool = option(
        True, "validate on val and score test; if not, score val and hold out others", neutral=False
    )
    rare_strata: bool = option(
        True, "hold out images of each class for validation, rare ones first", neutral=False
    )


def choose_splits(
    layout: Layout, options: ListOptions, data: Path | None
) -> dict[str, list[Entry]]:
    """The entries of "train" and, where there are any, of "val" and "test". None is shared."""
    names = list(layout.splits)

    @cache
    def read(name: str) -> list[Entry]:
        require(
            name in names,
            f"{data} has no split '{name}'. Its splits are {some_of(names, 12)}: "
            "name them with --train-list, --val-list and --test-list",
        )
        return layout.splits[name]()

    def named_as(role: str | None) -> str | None:
        found = [role] if role in names else [name for name in names if role_in(name) == role]
        return found[0] if len(found) == 1 and (options.own_splits or role in names) else None

    train = options.train_list
    if train == "train":
        only = names[0] if len(names) == 1 else train
        unnamed = None if "train" in map(role_in, names) else named_as(None)
        train = named_as("train") or named_as("trainval") or unnamed or only
    require(read(train), f"the split '{train}' of {data} has no images")
    chosen = {"train": train}

    def hold_out(role: str, typed: str | None, found: str | None = None) -> None:
        """A split that was found, and not typed, is passed over if it has nothing new."""
        name = typed or found
        if name is None or role in chosen or (not typed and name in chosen.values()):
            return
        entries = read(name)
        require(entries or not typed, f"the split '{name}' of {data} has no images")
        if not typed and options.own_splits and not _is_labelled(entries):
            layout.notes.append(f"the split '{name}' is not labelled, and is not used")
            return
        for other in chosen.values():
            paths = {entry.path for entry in read(other)}
            shared = sorted(entry.id for entry in entries if entry.path in paths)
            if not typed and len(shared) == len(entries):
                layout.notes.append(f"the split '{name}' is part of '{other}', and is not used")
                return
            require(
                not shared,
                f"both lists have {some_of(shared)}: the images of '{name}' must be new, "
                f"and not in '{other}'",
            )
        chosen[role] = name

    hold_out("val", options.val_list)
    hold_out("test", options.test_list, named_as("test") if options.own_splits else None)
    if layout.val_is_test or not options.own_splits:
        hold_out("test", None, named_as("val"))
    if options.own_splits:
        hold_out("val", None, named_as("val"))
    return {role: read(chosen[role]) for role in ("train", "val", "test") if role in chosen}


def _is_labelled(entries: list[Entry]) -> bool:
    """Not so for a contest's test images, which come with no boxes or with only a few files."""
    lacking = sum(bool(entry.fault and not entry.source) for entry in entries)
    has_boxes = any(entry.boxes or (entry.fault and entry.source) for entry in entries)
    return has_boxes and 2 * lacking <= len(entries)


def find_strata(
    objects: list[Objects], origins: np.ndarray, classes: tuple[str, ...], rare: bool
) -> tuple[tuple[str, ...], np.ndarray]:
    """Names for the strata, and each image's stratum: its rarest class, or whether it has any."""
    train = origins == "train"
    if not rare:
        lacks = np.array([not len(each.named(*classes).names) for each in objects])
        kinds = ("images with the classes", "images without them")
        return kinds[: 1 + lacks[train].any()], lacks.astype(int)
    if "val" in origins:
        return ("the training split",), np.zeros(len(objects), int)
    present = [set(each.names[~each.difficult].tolist()) & set(classes) for each in objects]
    counts = Counter(name for row in np.flatnonzero(train) for name in present[row])
    rarest = [min(names, key=lambda n: (counts[n], n), default="background") for names in present]
    names, strata = np.unique(np.array(rarest)[train], return_inverse=True)
    targets = np.zeros(len(objects), int)
    targets[train] = strata
    return tuple(names.tolist()), targets
