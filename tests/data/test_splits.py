import shutil

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from podium.data.splits import assign_folds, hold_out
from tests.helpers import read_json, train

seeded = settings(derandomize=True, deadline=None)
class_sizes = st.lists(st.integers(1, 60), min_size=2, max_size=5)
seeds = st.integers(0, 99)


@seeded
@given(class_sizes, seeds, st.floats(0.05, 0.5))
def test_a_hold_out_is_stratified_whatever_the_classes_are_called(sizes, seed, share):
    targets = np.repeat(range(len(sizes)), sizes)
    alone, wanted = np.arange(len(targets)), (np.array(sizes) * share).astype(int)
    held = hold_out(targets, alone, wanted, seed)
    assert np.array_equal(np.bincount(targets[held], minlength=len(sizes)), wanted)
    assert np.array_equal(held, hold_out(len(sizes) - 1 - targets, alone, wanted[::-1], seed))


@seeded
@given(class_sizes, seeds, st.integers(1, 50))
def test_families_stay_together_and_every_class_is_trained_on(sizes, seed, count):
    targets = np.repeat(range(len(sizes)), sizes)
    families = np.random.default_rng(seed).integers(count, size=len(targets))
    held = hold_out(targets, families, np.array(sizes) // 3, seed)
    assert not set(families[held]) & set(families[~held])
    assert set(targets[~held]) == set(targets)
    folds = assign_folds(targets, families, 4, seed)
    assert len(set(zip(families, folds, strict=True))) == len(set(families))


@seeded
@given(class_sizes, seeds, st.integers(2, 6))
def test_folds_share_each_class_evenly(sizes, seed, folds):
    targets = np.repeat(range(len(sizes)), sizes)
    fold_of = assign_folds(targets, np.arange(len(targets)), folds, seed)
    assert all(
        np.ptp(np.bincount(fold_of[targets == k], minlength=folds)) <= 1 for k in set(targets)
    )


def test_copies_and_groups_stay_on_one_side(photos, tmp_path):
    data, rows = shutil.copytree(photos, tmp_path / "data"), ["file,label,patient"]
    for path in sorted(data.rglob("*.png")):
        Image.open(path).save(path.with_name(f"{path.stem}.copy.bmp"))
        patient = int(path.stem.split("_")[1]) // 2
        rows += [f"{path.name},{path.parent.name},p{patient}"]
    (data / "labels.csv").write_text("\n".join(rows))
    copies = read_json(train(data, tmp_path / "copies", "--val-share", 0.3) / "split.json")
    train_side, val_side = (
        {name.split(".")[0] for name in copies[split]} for split in ("train", "val")
    )
    assert len(val_side) == 15 and not train_side & val_side
    flags = "--group-column", "patient", "--label-column", "label", "--val-share", 0.25
    groups = read_json(train(data / "labels.csv", tmp_path / "groups", *flags) / "split.json")
    train_side, val_side = (
        {int(name[:-4].split("_")[1]) // 2 for name in groups[s]} for s in ("train", "val")
    )
    assert len(val_side) == 2 and not train_side & val_side
