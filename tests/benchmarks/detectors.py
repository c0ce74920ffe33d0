"""Seconds an image of `detect`, from files to table, for a detector and, if given, for CatNet.

python -m tests.benchmarks.detectors DETECTOR_RUN [CATNET_RUN] FOLDER_OF_PHOTOS
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from tests.helpers import cli


def seconds_an_image(run, photos, *flags):
    """With a cold cache, so that decoding and proposals count. Python's imports do not."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PODIUM_CACHE"] = folder
        for name, paths in (("warm-up", photos[:1]), ("timed", photos)):
            (data := Path(folder, name)).mkdir()
            for path in paths:
                (data / path.name).symlink_to(path.resolve())
            start = time.perf_counter()
            assert not cli("detect", run, "--data", data, "--output-dir", folder, *flags)
        return (time.perf_counter() - start) / len(photos)


if __name__ == "__main__":
    detector, *catnets, folder = sys.argv[1:]
    photos = sorted(Path(folder).glob("*.jpg"))
    ours = seconds_an_image(detector, photos[:100], "--no-pictures")
    print(f"{detector}: {ours:.3f} s")
    for catnet in catnets:
        flags = "--no-pictures", "--search", "thorough", "--proposals", 2000
        theirs = seconds_an_image(catnet, photos[:8], *flags)
        print(f"{catnet}: {theirs:.2f} s, which is {theirs / ours:.0f} times as long")
