"""Extra training rows, such as pseudo-labels or outside data. They are never validated on."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..utils.errors import require, some_of
from ..utils.options import Options, option
from ..utils.tasks import Task
from .formats.base import DataOptions, Source
from .formats.extra_rows import from_extra_table, known_targets
from .formats.folders import list_images
from .formats.split_folders import from_held_out_folder


@dataclass(frozen=True)
class ExtraOptions(Options):
    extra_data: Path | None = option(
        None, "images to train and never validate on: a folder, a table, or predict's output"
    )
    extra_image_dir: Path | None = option(
        None, "where that table's images are, if not under its folder"
    )
    min_confidence: float = option(0.0, "of predict's rows, take those at least this sure", 0, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        has_settings = self.min_confidence or self.extra_image_dir
        require(
            self.extra_data or not has_settings,
            "--min-confidence and --extra-image-dir need --extra-data",
        )


def read_extra(
    extra: ExtraOptions, options: DataOptions, splits: dict[str, Source], task: Task
) -> Source:
    path = extra.extra_data
    assert path
    require(path.exists(), f"--extra-data {path} does not exist")
    options = replace(options, image_dir=extra.extra_image_dir)
    if path.is_dir():
        require(
            not extra.min_confidence, f"--min-confidence is for a table, and {path} is a folder"
        )
        require(task.name == "multiclass", f"for {task.name}, --extra-data must be a table")
        source = from_held_out_folder(list_images(path), splits["train"], options)
        known_targets(source, task, path)
    else:
        source = from_extra_table(path, options, task, extra.min_confidence)
    labelled = {file.resolve() for split in splits.values() for file in split.paths}
    both = [file for file in source.paths if file.resolve() in labelled]
    require(
        not both,
        f"{path} names images that have labels already: {some_of(both, 3)}. "
        "If it means others of the same names, pass --extra-image-dir",
    )
    return source
