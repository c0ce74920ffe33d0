"""What --data holds for a detector: files, their objects, and their splits."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...utils.errors import UserError, require, some_of
from ...utils.options import Options, option
from ..dataset import Files
from .voc import Objects, has_split, read_voc


@dataclass(frozen=True)
class AnnotationOptions(Options):
    data: Path | None = option(None, "a folder in the PASCAL VOC layout, or one above it")
    classes: tuple[str, ...] | None = option(None, "what to detect (default: every class)")
    train_list: str = option("train", "the list in ImageSets/Main to train and validate on")
    test_list: str | None = option(None, "the list scored once at the end (default: val, if any)")
    skip_bad: bool = option(False, "carry on without images that are unreadable")


def list_annotated_files(
    options: AnnotationOptions,
) -> tuple[Files, list[Objects], tuple[str, ...], list[str]]:
    if options.data is None:
        raise UserError("pass --data: a folder in the PASCAL VOC layout")
    train = read_voc(options.data, options.train_list)
    parts = {"train": train}
    if options.test_list or has_split(options.data, "val"):
        test = read_voc(options.data, options.test_list or "val")
        shared = sorted(set(train.ids) & set(test.ids))
        if options.test_list or len(shared) < len(test):  # `trainval` leaves nothing to test on
            require(not shared, f"both lists have {some_of(shared)}: a test image must be new")
            parts["test"] = test
    classes = tuple(dict.fromkeys(options.classes or train.class_names))
    require(classes, f"the list '{options.train_list}' has no annotated objects")
    for name in classes:
        require(
            any((~objects.named(name).difficult).any() for objects in train.objects)
            or not options.classes,
            f"the list '{options.train_list}' has no {name}, only {some_of(train.class_names, 20)}",
        )
    unreadable = [reason for part in parts.values() for reason in part.skipped]
    objects = [each for part in parts.values() for each in part.objects]
    # The split is stratified by whether an image holds any of the classes.
    holds = np.array([len(each.named(*classes).names) > 0 for each in objects])
    kinds = ("images with the classes", "images without them")[
        : 1 + (not holds[: len(train)].all())
    ]
    files = Files(
        [name for part in parts.values() for name in part.ids],
        [path for part in parts.values() for path in part.paths],
        kinds,
        (~holds).astype(int),
        np.array([origin for origin, part in parts.items() for _ in part.ids]),
        None,
    )
    return files, objects, classes, unreadable
