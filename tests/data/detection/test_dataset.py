import numpy as np
import pytest
from PIL import Image, ImageDraw

from podium.data.dataset import PixelOptions
from podium.data.detection.dataset import DetectionSet, small_objects_differ
from podium.data.formats.annotations import AnnotationOptions, read_annotations
from podium.data.formats.objects import Objects
from podium.data.splits import SplitOptions
from podium.utils.errors import UserError

SMALL, LARGE = (0.1, 0.2, 0.15, 0.24), (0.3, 0.3, 0.8, 0.9)


def objects(*boxes):
    count = len(boxes)
    return Objects(np.float32(boxes).reshape(-1, 4), np.full(count, "a"), np.zeros(count, bool))


@pytest.mark.parametrize(
    ("others", "differ"),
    [
        ([SMALL, LARGE], False),
        ([(0.76, 0.1, 0.8, 0.15)], False),  # turned by a quarter; a large box is not compared
        ([(0.5, 0.5, 0.55, 0.54), LARGE], True),
        ([], True),
    ],
)
def test_small_objects_are_compared_in_every_orientation(others, differ):
    assert small_objects_differ(objects(SMALL, LARGE), objects(*others)) == differ


def test_frames_of_a_fixed_camera_stay_in_training(tmp_path, cpu):
    noise = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    for index, split in enumerate(["train"] * 6 + ["val"] * 2):
        frame, x = Image.fromarray(noise).resize((256, 256), Image.BICUBIC), 10 + 13 * index
        ImageDraw.Draw(frame).rectangle((x, 50, x + 2, 52), "grey")
        (tmp_path / split).mkdir(exist_ok=True)
        frame.save(tmp_path / f"{split}/{index}.png")
        (tmp_path / f"{split}/{index}.txt").write_text(f"0 {(x + 1.5) / 256} 0.2 0.012 0.012")
    (tmp_path / "data.yaml").write_text("train: train\nval: val\nnames: [fly]")
    given = read_annotations(AnnotationOptions(data=tmp_path)), PixelOptions(), SplitOptions()
    assert len(DetectionSet.load(*given, (256, 256), cpu).split.train) == 6
    with pytest.raises(UserError, match="left to train on"):
        DetectionSet.load(*given, (256, 256), cpu, compare_boxes=False)
