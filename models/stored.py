"""What stored classifiers and detectors share: their weights, and how they read new images."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.dataset import PixelOptions
from ..data.decode import ImageLike
from ..data.formats.base import DataOptions, Source
from ..data.formats.sources import find_images
from ..data.pixels import Decoder, Pixels, Problems, load_pixels
from ..utils.distributed import Runtime
from ..utils.errors import UserError, require
from ..utils.options import Size
from ..utils.run import SUMMARY, WEIGHTS, Run
from .fuse import fuse_conv_bn
from .network import Network

OneImage = str | PathLike[str] | Image.Image | np.ndarray
Images = OneImage | Sequence[OneImage]
UNCACHED_IMAGES = 64  # So few are decoded into memory, and leave nothing on the disk.


class StoredModel:
    """A run, with its weights in memory."""

    networks: list[Network]  # one for each fold

    def __init__(self, run: Run) -> None:
        self.run, self.config, self.runtime = run, run.config, run.runtime
        self.classes: list[str] = self.config["classes"]
        self.size: Size = tuple(self.config["size"])
        self.data = DataOptions.stored(self.config["options"])
        self.summary: dict[str, Any] = run.read_json(SUMMARY) if run.holds(SUMMARY) else {}
        if not run.holds(SUMMARY) and all(member.holds(WEIGHTS) for member in run.members()):
            run.runtime.warn(
                f"{run.folder} has not finished training, so these are its best weights so far "
                "(see --resume)"
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.run.folder)!r})"

    def read(self, images: Images) -> tuple[list[str], list[Any], Pixels]:
        """The ids, the files or pictures, and their pixels. An unreadable one is an error."""
        if isinstance(images, str | PathLike):
            source = find_inputs(DataOptions(Path(images)), self.runtime)
            ids, listed = source.ids, list[Any](source.paths)
        else:
            is_one = isinstance(images, Image.Image) or getattr(images, "ndim", 4) < 4
            given: Any = [images] if is_one else images
            listed = [Path(each) if isinstance(each, str | PathLike) else each for each in given]
            ids = [str(each if isinstance(each, Path) else at) for at, each in enumerate(listed)]
        require(listed, "there are no images to predict on")
        pixels = self.decode(listed)
        require_readable(pixels.problems, "so nothing was predicted")
        return ids, listed, pixels

    def decode(self, images: Sequence[ImageLike]) -> Pixels:
        options = self.config["options"]
        # A 16-bit run that stored no "peaks" is judged by its mean, unless that was typed.
        mean = () if options.get("mean") else self.networks[0].mean.flatten().tolist()
        nodata = PixelOptions.stored(options).mask_nodata
        decoder = Decoder.for_run(self.config, images, self.data.bands, nodata, mean)
        if len(images) > UNCACHED_IMAGES:
            return load_pixels(decoder, self.runtime)
        array, problems = decoder.decode(np.arange(len(images)))
        readable = np.array([row for row in range(len(images)) if row not in problems], int)
        return Pixels(array, readable, problems, "", decoder.any_range, nodata=nodata)


def find_inputs(options: DataOptions, runtime: Runtime) -> Source:
    """Missing files keep their rows, and are named along with the unreadable ones."""
    if options.data is None:
        raise UserError("pass --data: a folder of images, a list of ids, or one image")
    source = find_images(options.data, replace(options, skip_bad=True))
    for note in source.notes:
        runtime.warn(note)
    return source


def restore(model: Network, run: Run) -> Network:
    """The model with the run's weights, ready for inference."""
    try:
        model.load_state_dict(run.weights(), assign=True)
    except RuntimeError as error:
        raise UserError(f"{run.folder / WEIGHTS} does not fit the run's model") from error
    return fuse_conv_bn(model).place(run.runtime.device)


def require_readable(problems: Problems, consequence: str) -> None:
    named = "".join(f"\n  {problem}" for _, problem in sorted(problems.items()))
    require(not problems, f"{len(problems)} file(s) cannot be read, {consequence}:{named}")
