"""What a command may write over. It never replaces a run, a run's data, or a stranger's file."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from .errors import require
from .files import file_digest
from .run import CONFIG, RUN_FILES, SPLIT, TABLE_OPTIONS, TRAINED, Run


def check_output(path: Path, runs: Sequence[Run], inputs: Iterable[Path | None] = ()) -> None:
    """For a file that the user names with --output. It may replace any file but those."""
    require(not path.is_dir(), f"--output {path} is a folder: name a file")
    for name in {path, path.resolve()}:
        is_runs = any(map(name.match, (*RUN_FILES, "*.tfevents.*"))) and _is_run(name.parent)
        require(not is_runs, f"--output {path} is a file of the run in {name.parent}")
    if not path.exists():
        return
    is_input = any(path.samefile(other) for other in inputs if other and other.exists())
    require(not is_input, f"--output {path} is one of the inputs")
    for run in _with_earlier(runs):
        require(
            not _is_training_data(path, run),
            f"--output {path} is data that {run.folder} was trained on: choose another name",
        )


def require_own(path: Path, mark: str) -> None:
    """For a file in --output-dir. If it exists, its start must match `mark`, as ours does."""
    if path.exists():
        with path.open("rb") as file:
            is_ours = re.match(mark.encode(), file.read(1024), re.DOTALL)
        require(
            is_ours,
            f"{path} is not from this command, and would be lost: choose another --output-dir",
        )


def _is_run(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return {"format", "options"} <= json.loads((folder / CONFIG).read_bytes()).keys()
    return False


def _with_earlier(runs: Sequence[Run]) -> list[Run]:
    """With the runs that they started from, where those are still at hand."""
    found = list(runs)
    for run in found:  # It grows on the way.
        folder = Path(run.config["options"]["weights"]).expanduser()
        if _is_run(folder) and not any(folder.samefile(other.folder) for other in found):
            found.append(Run(folder, run.runtime))
    return found


def _is_training_data(path: Path, run: Run) -> bool:
    config, path = run.config, path.resolve()
    if "tables" in config:
        if str(path) in config["tables"] or file_digest(path) in config["tables"].values():
            return True
    else:  # Such a run has only the paths as they were typed, from a folder that it did not store.
        typed = (Path(config["options"].get(name) or "") for name in TABLE_OPTIONS)
        endings = (tuple(part for part in table.parts if part != "..") for table in typed)
        if any(ending and path.parts[-len(ending) :] == ending for ending in endings):
            return True
    splits = (m.read_json(SPLIT) for m in run.members() if (m.folder / SPLIT).is_file())
    files = [file for split in splits for part in split.values() for file in part.values()]
    files += [file for m in run.members() if m.holds(TRAINED) for file in m.read_json(TRAINED)]
    return any(image.name == path.name and image.resolve() == path for image in map(Path, files))
