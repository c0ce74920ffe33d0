"""Drawn JPEGs in the size and the layout of the ships, for a machine that has no data."""

import csv

import numpy as np
from PIL import Image

SIZE, CLASSES = (210, 140), 5


def draw_ships(datasets, count=2000):
    """Smooth noise with a tint for each class, which compresses about as a photo does."""
    folder, generator = datasets / "ships/train", np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    tints = generator.uniform(70, 190, (CLASSES, 3))
    rows = [(f"{index}.jpg", index % CLASSES) for index in range(count)]
    for name, label in rows:
        coarse = generator.normal(tints[label], 45, (24, 36, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(coarse).resize(SIZE).save(folder / "images" / name)
    with (folder / "train.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "category"), *rows])
    return datasets
