"""The options that say how to read a data set, and what every reader returns."""

from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, Literal

from ...utils.options import Options, option

_ROW_FIELDS = ("ids", "paths", "labels", "groups", "roles", "folds")

TaskName = Literal["multiclass", "multilabel", "regression"]


@dataclass(frozen=True)
class DataOptions(Options):
    data: Path | None = option(None, "a folder or a table; to predict on, also one image")
    val_data: Path | None = option(None, "validation images: a folder of classes, or a table")
    test_data: Path | None = option(None, "labelled test images, scored once at the end")
    image_dir: Path | None = option(None, "where a table's images are, if not under its folder")
    id_column: str | None = option(None, "the column of image ids: its title, or number from 1")
    label_column: str | None = option(
        None, "the column of labels: its title, or number from 1; or several, with commas between"
    )
    task: TaskName | None = option(
        None,
        "one class an image, any number of tags, or numbers (default: as the table shows)",
        neutral="multiclass",
    )
    group_column: str | None = option(
        None, "a column, such as the patient, whose groups stay on one side of a split"
    )
    group_patients: bool = option(
        True, "without --group-column, group by a patient, subject or lesion id", neutral=False
    )
    split_column: str | None = option(
        None, "the column that says train, val or test, or none (default: found)", neutral="plain"
    )
    fold_column: str | None = option(
        None, "the column of folds, or none (default: one titled fold)", neutral="none"
    )
    class_level: int | None = option(
        None,
        "which level of folders holds the classes, counted from 1 without split folders; 0 is the "
        "first, with no file left out",
        0,
        neutral=0,
    )
    label_pattern: str | None = option(
        None, "take each label from its file's name: the first group of this regular expression"
    )
    encoding: str | None = option(None, "a table's encoding, if not UTF-8, UTF-16 or cp1252")
    bands: tuple[int, ...] | None = option(
        None, "the bands to use, in order and counted from 0, such as 3,2,1,7", low=0
    )
    skip_bad: bool = option(False, "carry on without images that are unreadable or missing")


@dataclass(frozen=True)
class Source:
    """`ids` are as a table spells them, or are paths relative to the folder that was given."""

    ids: list[str]
    paths: list[Path]
    labels: list[Any] | None = None  # by task: a class, a tuple of tags, or a tuple of numbers
    groups: list[str] | None = None
    roles: list[str] | None = None  # train, val or test, from a table's column of splits
    notes: list[str] = field(default_factory=list)  # what the reader chose, to tell the user
    task: TaskName = "multiclass"
    titles: tuple[str, ...] = ()  # of the columns of numbers, or of the 0-or-1 columns of tags
    separator: str = " "  # how the user writes a list of tags; see `utils.tags`
    folds: list[str] | None = None  # from a table's column of folds

    def select(self, kept: list[bool]) -> "Source":
        """The rows marked in `kept`."""
        columns: dict[str, Any] = {}
        for name in _ROW_FIELDS:
            columns[name] = (cells := getattr(self, name)) and list(compress(cells, kept))
        return replace(self, **columns)

    def by_role(self) -> dict[str, "Source"]:
        """Every part carries all the notes."""
        if not self.roles:
            return {"train": self}
        return {role: self.select([r == role for r in self.roles]) for role in set(self.roles)}
