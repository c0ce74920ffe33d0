"""Augmented images a second, from decoded pixels to a float batch, with every core at work.

The peers run in a process for each core, as loader workers would, but send nothing back. They
change colours before the enlargement, as we do, since that is their faster order too.
"""

import multiprocessing
import os
import random
import time
import warnings

import numpy as np
import torch
from PIL import Image, ImageFilter
from torchvision.transforms import v2

from podium.data.transforms.pipeline import augment
from podium.data.transforms.presets import Augmentation
from podium.utils.memory import keep_freed_memory
from tests.benchmarks.harness import report
from tests.benchmarks.peers.plain_loop import ships_transform

BATCH_SIZE, SECONDS, ROUNDS = 32, 1, 5  # The sides take turns, and the median round counts.
JITTER = {"brightness": 0.1, "contrast": 0.1, "saturation": 0.1, "hue": 0.1}
SOMETIMES = {"distort": 0.2, "noise": 0.4, "blur": 0.3, "tone": 0.3, "hsv": 0.3, "cutout": 0.5}
RECIPES = {  # the files, their stored size, the model's size and our options
    "ships": (
        "ships/train",
        (140, 210),
        (331, 331),
        Augmentation(flip=0.5, rotate=15, shift=0.3, scale=(0.5, 1.5), **JITTER),
    ),
    "scenes": (
        "scenes/seg_train",
        (150, 150),
        (224, 224),
        Augmentation(flip=0.5, rotate=25, reflect=True, **SOMETIMES),
    ),
}


def podium(recipe, images):
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    return lambda: augment(pixels, *RECIPES[recipe][2:])


def pillow(recipe, images):
    """torchvision has no CLAHE, motion blur or distortions, so its nearest ones stand in."""
    size, blurs = RECIPES[recipe][2], (ImageFilter.MedianFilter(3), *[ImageFilter.BoxBlur(1)] * 2)

    def holes(image):
        for _ in range(20):
            y, x = map(random.randrange, size)
            image[:, y : y + 16, x : x + 16] = 0
        return image

    def sometimes(name, *choices):
        return v2.RandomApply([v2.RandomChoice(choices)], SOMETIMES[name])

    to_float = [v2.ToImage(), v2.ToDtype(torch.float32, True)]
    scenes = [
        sometimes("tone", v2.RandomEqualize(1), v2.ColorJitter(0.2), v2.ColorJitter(0, 0.2)),
        sometimes("hsv", v2.ColorJitter(0.08, 0, 0.12, 0.11)),
        sometimes("blur", lambda image: image.filter(random.choice(blurs))),
        v2.RandomHorizontalFlip(),
        v2.Resize(size),
        v2.RandomRotation(25, v2.InterpolationMode.BILINEAR),
        sometimes("distort", v2.RandomPerspective(0.2, 1)),
        *to_float,
        sometimes("noise", v2.GaussianNoise(0, 0.03)),
        sometimes("cutout", holes),
    ]
    transform = v2.Compose(scenes if recipe == "scenes" else ships_transform(size) + to_float)
    return lambda: torch.stack([transform(image) for image in images])


def albumentations(recipe, images, piecewise=False):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A
    import cv2

    cv2.setNumThreads(1)
    enlarge, arrays = (
        [A.HorizontalFlip(), A.Resize(*RECIPES[recipe][2])],
        list(map(np.array, images)),
    )
    ships = [
        A.ColorJitter(**JITTER, p=1),
        *enlarge,
        A.Affine((0.5, 1.5), (-0.3, 0.3), rotate=(-15, 15), keep_ratio=True, p=1),
    ]
    tones = [A.CLAHE(2), A.RandomBrightnessContrast(0.2, 0), A.RandomBrightnessContrast(0, 0.2)]
    distortions = [A.OpticalDistortion(), A.GridDistortion(), A.PiecewiseAffine(p=0.5)]
    scenes = [
        A.OneOf(tones, p=SOMETIMES["tone"]),
        A.HueSaturationValue(p=SOMETIMES["hsv"]),
        A.GaussNoise((0.01, 0.05), p=SOMETIMES["noise"]),
        A.OneOf([A.MotionBlur((3, 7)), A.MedianBlur((3, 3)), A.Blur((3, 3))], p=SOMETIMES["blur"]),
        *enlarge,
        A.Rotate(25, border_mode=cv2.BORDER_REFLECT, p=1),
        A.OneOf(distortions[: 2 + piecewise], p=SOMETIMES["distort"]),
        A.CoarseDropout((20, 20), (16, 16), (16, 16), p=SOMETIMES["cutout"]),
    ]
    steps = A.Compose([*(scenes if recipe == "scenes" else ships), A.ToFloat(), A.ToTensorV2()])
    return lambda: torch.stack([steps(image=array)["image"] for array in arrays])


def albumentations_whole(recipe, images):
    """With the scenes recipe's piecewise-affine distortion, which is far slower than the rest."""
    return albumentations(recipe, images, piecewise=True)


def rate(library, recipe, images, threads):
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    keep_freed_memory()  # for the peers too, since it is no part of augmenting
    (batch := library(recipe, images))()
    count, started = 0, time.perf_counter()
    while time.perf_counter() < started + SECONDS:
        count += len(batch())
    return count / (time.perf_counter() - started)


def augmentation(bench):
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        for recipe, (folder, stored, _, _) in RECIPES.items():
            files = random.Random(0).sample(
                sorted((bench.datasets / folder).rglob("*.jpg")), BATCH_SIZE
            )
            images = [Image.open(file).convert("RGB").resize(stored[::-1]) for file in files]
            peers = [pillow, albumentations, *[albumentations_whole] * (recipe == "scenes")]
            sides = [[(podium, recipe, images, cores)]]
            sides += [[(peer, recipe, images, 1)] * cores for peer in peers]
            rounds = [[sum(pool.starmap(rate, side, 1)) for side in sides] for _ in range(ROUNDS)]
            ours, *others = np.median(rounds, axis=0)
            for peer, theirs in zip(peers, others, strict=True):
                cells = f"{ours:.0f} images/s", f"{peer.__name__}: {theirs:.0f} images/s"
                report(f"augmentation, {recipe}", *cells, ours / theirs)
