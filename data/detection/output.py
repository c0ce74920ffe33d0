"""What `detect` leaves on disk: its table, its pictures, and COCO's or YOLO's files."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...utils.errors import require
from ...utils.evaluation.average_precision import Detections
from ...utils.options import Options, option
from ...utils.outputs import require_own
from ...utils.report.figures import GREEN
from ...utils.threads import thread_map
from ..decode import probe
from ..formats.coco import coco_files, load_coco
from ..formats.layouts import Tree
from . import writers
from .pictures import detection_marks, draw, is_signed, save_signed
from .selective_search import Setting

LONGEST_SIDE = 1280
ENDING = ".detected.jpg"


@dataclass(frozen=True)
class DetectOptions(Options):
    output_dir: Path = option(Path("detections"), "gets detections.csv and pictures/")
    threshold: float | None = option(
        None, "the lowest score kept (default: the one with the best F1 on validation)", 0, 1
    )
    pictures: bool = option(True, "draw the boxes on copies of the images")
    coco: bool = option(False, "also write COCO JSON")
    yolo: bool = option(False, "also write YOLO labels")
    ids_from: Path | None = option(
        None, "the COCO file whose ids --coco uses (default: the only one under --data)"
    )
    batch_size: int = option(
        0, "images a batch (default: by the device); for CatNet, crops (16; on a GPU, 128)", 0
    )
    search: Setting | None = option(None, "Selective Search's setting (default: the run's)")
    proposals: int | None = option(None, "how many proposals to use (default: the run's)", 1)

    def check_output(self, paths: Sequence[Path]) -> None:
        folder = self.output_dir
        require_own(folder / writers.TABLE, ",".join(writers.COLUMNS) + "\n")
        pictures = (folder / "pictures").resolve()
        inside = [path for path in paths if path.resolve().parent == pictures]
        require(not inside, f"{pictures} holds some of the images: choose another --output-dir")
        if self.pictures:
            _require_own_pictures(folder / "pictures", paths)
        if self.coco:
            writers.require_own_coco(folder)
        if self.yolo:
            writers.require_own_yolo(folder)
            writers.label_files(paths)

    def id_source(self, data: Path | None) -> dict[str, Any] | None:
        """The content of the COCO file that lends its ids, if there is one."""
        require(self.coco or not self.ids_from, "--ids-from needs --coco")
        if self.ids_from:
            return load_coco(self.ids_from)
        found = coco_files(Tree(data)) if self.coco and data and data.is_dir() else []
        return load_coco(found[0]) if len(found) == 1 else None


def write_detections(
    options: DetectOptions,
    ids: Sequence[str],
    paths: Sequence[Path],
    config: dict[str, Any],
    found: Detections,
    id_source: dict[str, Any] | None,
) -> None:
    """`config` is the run's, and `found` is sorted by image."""
    folder = options.output_dir
    for stale in filter(is_signed, folder.glob(f"pictures/*{ENDING}")):
        stale.unlink()
    sizes = np.array([header[:2] for header in thread_map(probe, paths)]).reshape(-1, 2)
    class_ids = config.get("class_ids", {})
    findings = writers.Findings(found, ids, paths, sizes, config["classes"], class_ids)
    if options.pictures:
        _write_pictures(folder / "pictures", findings)
    writers.write_table(folder, findings)
    if options.coco:
        writers.write_coco(folder, findings, id_source)
    if options.yolo:
        writers.write_yolo(folder, findings)


def _require_own_pictures(folder: Path, paths: Sequence[Path]) -> None:
    """Only a file whose name a new picture may take is in danger."""
    stems = {path.stem.casefold() for path in paths}
    for file in folder.glob("*"):
        name = file.name.casefold()
        stem = name.removesuffix(ENDING)
        if name.endswith(ENDING) and {stem, stem.rpartition("~")[0]} & stems:
            require(
                is_signed(file),
                f"{file} is not as `detect` wrote it, and would be lost: "
                "move it, or choose another --output-dir",
            )


def _write_pictures(folder: Path, findings: writers.Findings) -> None:
    stems = [path.stem for path in findings.paths]
    repeats = Counter(stem.casefold() for stem in stems)
    by_image = findings.found.by_image(len(stems))

    def write_one(image: int) -> None:
        found = by_image[image]
        name = stems[image] + (f"~{image + 1}" if repeats[stems[image].casefold()] > 1 else "")
        marks = detection_marks(found, findings.classes, [GREEN] * len(found))
        save_signed(draw(findings.paths[image], marks, LONGEST_SIDE), folder / (name + ENDING))

    thread_map(write_one, range(len(stems)))
