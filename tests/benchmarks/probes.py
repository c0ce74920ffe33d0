"""`train` with default options beside a frozen probe, on cuts of a folder of classes.

python -m tests.benchmarks.probes FOLDER IMAGES_A_CLASS ... [--cuts 3] [--scored 400]

The probe is logistic regression on DINOv2-small's standardised class token and mean patch, at 224
pixels. Both sides are scored on the same other images of the folder.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import podium
from podium.data.decode import read_image
from podium.data.formats.base import DataOptions
from podium.data.formats.sources import find_splits
from podium.models.build import ModelOptions, build_model
from podium.utils.devices import half_precision
from podium.utils.memory import keep_freed_memory
from tests.benchmarks.harness import write_table

SIZE, BATCH_SIZE, PROBE_C = (224, 224), 16, 0.03


@torch.no_grad()
def features(network, paths):
    parts = []
    for batch in np.array_split(paths, -(-len(paths) // BATCH_SIZE)):
        pixels = torch.from_numpy(np.stack([read_image(path, SIZE) for path in batch]))
        with torch.autocast("cpu", *half_precision(torch.device("cpu"))):
            parts.append(network(pixels.permute(0, 3, 1, 2) / 255, stop=-1).float())
    return torch.cat(parts).numpy()


def scores(probabilities, classes, truth):
    """The accuracy and the mean confidence, in percent."""
    is_right = np.array(classes)[probabilities.argmax(1)] == truth
    return 100 * is_right.mean(), 100 * probabilities.max(1).mean()


def compare(folder, counts, cuts, scored):
    source = find_splits(DataOptions(folder))["train"]
    paths, labels = np.array(source.paths), np.array(source.labels)
    order = np.random.default_rng(0).permutation(len(paths))
    held, rest = order[:scored], order[scored:]
    network = build_model(ModelOptions(), 2).eval()
    held_features = features(network, paths[held])

    def both(count, seed, scratch):
        pool = np.random.default_rng(seed).permutation(rest)
        rows = np.concatenate([pool[labels[pool] == name][:count] for name in np.unique(labels)])
        table = write_table(scratch / "cut.csv", zip(paths[rows], labels[rows], strict=True))
        model = podium.train(data=table, output_dir=scratch / "run", device="cpu", verbose=False)
        ours = model.predict(paths[held].tolist()).probabilities
        probe = make_pipeline(
            StandardScaler(), LogisticRegression(alpha=1 / PROBE_C, max_iter=1000)
        )
        theirs = probe.fit(features(network, paths[rows]), labels[rows]).predict_proba(
            held_features
        )
        return scores(ours, model.classes, labels[held]) + scores(
            theirs, probe.classes_, labels[held]
        )

    print("| Images a class | Accuracy | Confidence | The probe's accuracy | Its confidence |")
    for count in counts:
        results = []
        for seed in range(cuts):
            with tempfile.TemporaryDirectory() as scratch:
                results.append(both(count, seed, Path(scratch)))
        means = " | ".join(f"{value:.1f}" for value in np.mean(results, axis=0))
        leads = ", ".join(f"{result[0] - result[2]:+.1f}" for result in results)
        print(f"| {count} | {means} | the lead in each cut: {leads}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("counts", type=int, nargs="+")
    parser.add_argument("--cuts", type=int, default=3)
    parser.add_argument("--scored", type=int, default=400)
    keep_freed_memory()
    warnings.simplefilter("ignore")
    compare(**vars(parser.parse_args()))
