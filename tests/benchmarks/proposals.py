"""Our Selective Search beside OpenCV's fast one, on the same full-size photos, one thread each.

python -m tests.benchmarks.proposals VOC_ROOT [--images N] [--split val] [--classes cat]
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from threadpoolctl import threadpool_limits

from podium.data.detection.selective_search import selective_search
from podium.data.formats.annotations import AnnotationOptions, read_annotations
from podium.utils.box_ops import iou
from podium.utils.errors import UserError, require


def opencv_fast(image):
    import cv2

    cv2.setNumThreads(1)
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(np.ascontiguousarray(image[..., ::-1]))
    search.switchToSelectiveSearchFast()
    x, y, w, h = search.process().T
    height, width = image.shape[:2]
    return np.stack([x, y, x + w, y + h], axis=1) / [width, height, width, height]


METHODS = {
    "fast": partial(selective_search, setting="fast"),
    "thorough": partial(selective_search, setting="thorough"),
    "opencv": opencv_fast,
}


def photos_with(classes, root, split):
    """The path and boxes of each photo that holds such an object, difficult ones aside."""
    voc = read_annotations(AnnotationOptions(data=root, train_list=split))
    wanted = [objects.named(*classes) for objects in voc.objects]
    boxes = [objects.boxes[~objects.difficult] for objects in wanted]
    rows = zip(voc.files.paths, boxes, voc.files.origins, strict=True)
    photos = [(path, true) for path, true, origin in rows if len(true) and origin == "train"]
    require(photos, f"no image of '{split}' holds any of: {', '.join(classes)}")
    return photos


def measure(method, path, true_boxes):
    """CPU seconds, the number of proposals, and each true box's best IoU."""
    with Image.open(path) as photo:
        image = np.asarray(ImageOps.exif_transpose(photo).convert("RGB"))
    start = time.process_time()
    boxes = method(image)
    seconds = time.process_time() - start
    return seconds, len(boxes), iou(torch.tensor(true_boxes), torch.tensor(boxes)).amax(dim=1)


def compare(photos, methods):
    for name in methods:  # imports and first calls are not timed
        METHODS[name](np.zeros((64, 64, 3), np.uint8))
    # The methods take turns, so that a busy spell slows them alike.
    results = [[measure(METHODS[name], *photo) for name in methods] for photo in photos]
    print(f"{len(photos)} images, {sum(len(boxes) for _, boxes in photos)} objects")
    print(f"{'method':<10}{'CPU s/image':>12}{'boxes':>8}{'recall@0.5':>12}{'mean best IoU':>15}")
    for name, rows in zip(methods, zip(*results, strict=True), strict=True):
        seconds, counts, overlaps = zip(*rows, strict=True)
        best = torch.cat(overlaps).numpy()
        print(
            f"{name:<10}{np.mean(seconds):>12.3f}{np.mean(counts):>8.0f}"
            f"{np.mean(best >= 0.5):>12.1%}{best.mean():>15.3f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path, metavar="VOC_ROOT")
    parser.add_argument("--split", default="val")
    parser.add_argument("--classes", default="cat", help="the objects to cover, comma-separated")
    parser.add_argument("--images", type=int, help="only the first N images with such an object")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    if args.images is not None and args.images < 1:
        parser.error("--images must be at least 1")
    try:
        photos = photos_with(args.classes.split(","), args.root, args.split)
    except UserError as error:
        parser.error(str(error))
    with threadpool_limits(1):
        compare(photos[: args.images], args.methods)


if __name__ == "__main__":
    main()
