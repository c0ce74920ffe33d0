"""The options that say how to read a data set, and what every reader returns."""

from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from ...utils.options import Options, option


@dataclass(frozen=True)
class DataOptions(Options):
    data: Path | None = option(None, "a folder or a table; to predict on, also one image")
    val_data: Path | None = option(None, "validation images: a folder of classes, or a table")
    test_data: Path | None = option(None, "labelled test images, scored once at the end")
    image_dir: Path | None = option(None, "where a table's images are, if not under its folder")
    id_column: str | None = option(None, "the column of image ids: its title, or number from 1")
    label_column: str | None = option(None, "the column of labels: its title, or number from 1")
    group_column: str | None = option(
        None, "a column, such as the patient, whose groups stay on one side of a split"
    )
    class_level: int | None = option(
        None, "which level of folders holds the classes, counted from 1", 1, neutral=1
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
    labels: list[str] | None = None
    groups: list[str] | None = None
    roles: list[str] | None = None  # train, val or test, from a table's column of splits

    def by_role(self) -> dict[str, "Source"]:
        def part(role: str) -> Source:
            kept = [each == role for each in self.roles or ()]
            columns = (column and list(compress(column, kept)) for column in vars(self).values())
            return Source(*columns)

        return {role: part(role) for role in set(self.roles)} if self.roles else {"train": self}
