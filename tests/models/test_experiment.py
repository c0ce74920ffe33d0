"""From typed options to a config, splits and a first model, without the report's cost."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from podium.engine import fit
from podium.models.experiment import Experiment
from podium.models.stages import classifier_stages
from podium.utils.errors import UserError
from podium.utils.run import Run
from tests.helpers import COLOURS, cli, make_classes, read_json, train, weights

TINY = {"arch": "tiny_cnn", "batch_size": 8, "epochs": 3, "val_share": 0.25, "best_by": "last"}


@pytest.fixture
def prepare(cpu):
    return lambda data, **typed: Experiment.prepare(
        {"data": data, "arch": "tiny_cnn", **typed}, cpu
    )


def stages_of(experiment, model):
    config, images, size = experiment.config, experiment.images, experiment.loader.size
    return classifier_stages(config, images, experiment.splits[0], size, len(model.groups))


def ids(experiment, part, index=0):
    return {experiment.images.ids[row] for row in getattr(experiment.splits[index], part)}


def test_every_option_changes_the_weights(photos, pretrained, prepare, cpu, tmp_path):
    """Each is tried alone, on top of the options that it needs, and no two may give one result."""
    changes = [
        {},
        *({"optimizer": name} for name in ("adam", "sgd", "rmsprop")),
        *(
            {"schedule": name}
            for name in ("stepped", "cosine", "restarts", "exponential", "constant")
        ),
        {"schedule": "restarts", "period": 1},
        {"schedule": "restarts", "period": 1, "period_growth": 1},
        {"schedule": "exponential", "lr_factor": 0.5},
        *({"sampler": name} for name in ("balanced", "curriculum")),
        {"sampler": "curriculum", "easy_share": 0.1},
        {"sampler": "top-up", "top_up": 20},
        *({"sampler": "hard"}, {"sampler": "hard", "hard_share": 0.8}),
        *({"probe": "train"}, {"probe": "all"}, {"probe": "train", "probe_decay": 1}),
        *({"augment": name} for name in ("none", "aerial", "strong")),
        *({"head": name} for name in ("zeroed", "mlp", "concat")),
        *({name: 0.1} for name in ("clip", "label_smoothing", "dropout", "weight_decay", "lr")),
        *({name: 0.5} for name in ("ema", "resize_from", "layer_decay", "warmup", "momentum")),
        *({name: 2} for name in ("accumulate", "freeze", "head_boost", "seed", "head_epochs")),
        *({name: 1} for name in ("refit_epochs", "settle_epochs", "cutout", "mixup", "cutmix")),
        *({"min_lr": 0.005}, {"layer_rates": (0.1, 1)}, {"batch_size": 4}),
    ]
    results = {}
    for index, change in enumerate(changes):
        experiment = prepare(photos, **TINY | {"weights": pretrained[1]} | change)
        model, run = experiment.new_model(0), Run(tmp_path / str(index), cpu)
        run.folder.mkdir()
        fit(model, stages_of(experiment, model), experiment.loader, run, experiment.config.run.seed)
        twin = results.setdefault((run.folder / "best.safetensors").read_bytes(), change)
        assert twin is change, f"{change} trains as {twin} does"


def test_a_typed_lr_leaves_the_default_heads_lr_alone(photos, prepare, dinov2):
    for typed, expected in (({}, 4e-5), ({"lr": 1e-3}, 1e-3), ({"lr": 1e-6}, 1e-6)):
        config = prepare(photos, arch="dinov2_small", **typed).config.train
        assert (config.lr, config.lr * config.head_boost) == pytest.approx((expected, 2e-3))


def test_a_setting_that_does_nothing_keeps_the_feature_cache(photos, pretrained, prepare):
    typed = {
        "weights": pretrained[1],
        "freeze": 2,
        "augment": "none",
        "cutout_size": 4,
        "reflect": True,
    }
    for more, cached in (({}, 2), ({"cutout": 0.5}, 0)):
        experiment = prepare(photos, **typed, **more)
        assert stages_of(experiment, experiment.new_model(0))[0].cached_groups == cached
        assert ("augmentation: none" in experiment.describe()) == bool(cached)


def test_turned_copies_and_an_exports_siblings_stay_on_one_side(photos, prepare, tmp_path):
    generator = np.random.default_rng(0)
    for path in photos.rglob("*_[0-7].png"):
        (folder := tmp_path / path.parent.name).mkdir(exist_ok=True)
        pixels = np.array(
            Image.open(path).resize((8, 8)).resize((32, 32), Image.Resampling.BICUBIC)
        )
        noise = generator.integers(256, size=pixels.shape, dtype=np.uint8)
        views = {".rf.a": pixels, ".rf.b": noise, " m": pixels[:, ::-1], " t": np.rot90(pixels)}
        for ending, view in views.items():
            Image.fromarray(view).save(folder / f"{path.stem}{ending}.png")
    experiment = prepare(tmp_path, val_share=0.5)
    train, val = (
        {name[:-4].split(".")[0].split()[0] for name in ids(experiment, p)}
        for p in ("train", "val")
    )
    assert len(val) == 12 and not train & val


@pytest.fixture
def fold_table(photos, tmp_path):
    rows = [
        f"{p.name},{p.parent.name},{int(p.stem.split('_')[1]) % 4 - 1}"
        for p in photos.rglob("*.png")
    ]
    (tmp_path / "folds.csv").write_text("\n".join(["image,label,fold", *rows]))
    return tmp_path / "folds.csv"


def test_a_tables_own_folds_are_used(photos, fold_table, prepare):
    def numbers(experiment, index):
        return {int(name.split("_")[1][:-4]) % 4 - 1 for name in ids(experiment, "val", index)}

    every = prepare(fold_table, image_dir=photos)
    assert [numbers(every, index) for index in range(3)] == [{0}, {1}, {2}]
    assert every.stored_config()["folds"] == 3 and len(ids(every, "train")) == 36
    for typed, fold in (({"fold": 2}, 2), ({"folds": 0}, 0)):
        alone = prepare(fold_table, image_dir=photos, **typed)
        assert len(alone.splits) == 1 and numbers(alone, 0) == {fold}
        assert alone.stored_config()["folds"] == 0
    with pytest.raises(UserError, match="the table has 3 folds of its own"):
        prepare(fold_table, image_dir=photos, folds=5)


def test_one_fold_alone_is_that_fold_of_the_whole_run(photos, prepare):
    assert ids(prepare(photos, folds=3, fold=2), "val") == ids(prepare(photos, folds=3), "val", 1)
    with pytest.raises(UserError, match="--fold must be one of 1, 2, 3"):
        prepare(photos, folds=3, fold=0)


def test_extra_rows_are_trained_on_and_never_validated_on(photos, prepare, tmp_path):
    extra = make_classes(tmp_path / "extra", 3, seed=1)
    shutil.copy(photos / "red/red0_0.png", extra / "red/twin.png")
    experiment = prepare(photos, extra_data=extra, folds=2)
    new = {f"{path.parent.name}/{path.name}" for path in extra.rglob("*1_*.png")}
    for index in range(2):
        train, val = ids(experiment, "train", index), ids(experiment, "val", index)
        assert new <= train and len(val) == 24
        assert ("red/twin.png" in train) == ("red/red0_0.png" in train)
    with pytest.raises(UserError, match="have labels already"):
        prepare(photos, extra_data=photos)


def test_predicts_output_is_taken_above_a_confidence(photos, prepare, tmp_path):
    make_classes(tmp_path / "new", 1, seed=1)
    (tmp_path / "p.csv").write_text(
        "image,label,blue,green,red\nblue/blue1_0.png,blue,0.95,0.05,0\n"
        "green/green1_0.png,red,0.1,0.3,0.6\nred/red1_0.png,,,,\n"
    )
    images = prepare(photos, extra_data=tmp_path / "p.csv", min_confidence=0.9).images
    (row,) = images.rows_from("extra")
    assert images.paths[row] == tmp_path / "new/blue/blue1_0.png" and images.targets[row] == 0


def test_an_earlier_runs_head_carries_over_by_class_name(trained, cpu, tmp_path):
    colours = {"amber": (230, 160, 0), "red": COLOURS["red"], "blue": COLOURS["blue"]}
    data = make_classes(tmp_path, 4, seed=1, colours=colours)
    experiment = Experiment.prepare({"data": data, "weights": trained, "image_size": 16}, cpu)
    before, now = weights(trained), experiment.new_model(0).state_dict()
    assert experiment.config.model.arch == "tiny_cnn" and len(ids(experiment, "val")) == 3
    for name, tensor in before.items():
        is_output = "head.out" in name
        assert torch.equal(
            now[name][1:] if is_output else now[name], tensor[[0, 2]] if is_output else tensor
        )


def test_images_that_an_earlier_run_saw_never_pass_for_held_out(photos, trained, prepare, tmp_path):
    held = set(read_json(trained / "split.json")["val"])
    assert ids(prepare(photos, weights=trained, split_seed=5), "val") < held
    assert ids(prepare(photos, weights=trained, val_share=0.5), "val") == held
    for path in photos.rglob("*.png"):  # The same pictures, in other files.
        (folder := tmp_path / "copy" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(folder / f"{path.stem}.bmp")
    copied = prepare(
        make_classes(tmp_path / "new", 2, seed=1), weights=trained, test_data=tmp_path / "copy"
    )
    assert {name.replace(".bmp", ".png") for name in ids(copied, "test")} == held
    # The second run saw none of them, but its weights have.
    second = train(tmp_path / "new", tmp_path / "second", "--weights", trained, "--epochs", 1)
    assert ids(prepare(photos, weights=second, val_share=0.5), "val") == held


def test_each_fold_starts_from_its_own(photos, prepare, tmp_path):
    earlier = train(photos, tmp_path, "--folds", 2, "--epochs", 1)
    experiment = prepare(photos, weights=earlier, folds=2)
    for index in range(2):
        fold = earlier / f"fold-{index + 1}"
        assert ids(experiment, "val", index) == set(read_json(fold / "split.json")["val"])
        torch.testing.assert_close(dict(experiment.new_model(index).state_dict()), weights(fold))
    with pytest.raises(UserError, match="has 2 folds: pass --folds 2"):
        prepare(photos, weights=earlier)


def test_an_earlier_runs_images_are_known_after_they_move(photos, prepare, tmp_path):
    earlier = train(shutil.copytree(photos, tmp_path / "a"), tmp_path / "run", "--epochs", 1)
    for path in list((tmp_path / "a").rglob("*.png")):
        path.rename(path.with_name(f"new {path.name}"))
    experiment = prepare((tmp_path / "a").rename(tmp_path / "b"), weights=earlier, val_share=0.5)
    held = set(read_json(earlier / "split.json")["val"])
    assert {name.replace("new ", "") for name in ids(experiment, "val")} == held


def test_predicts_own_output_is_read_when_the_classes_are_numbers(prepare, tmp_path):
    colours = {"0": COLOURS["blue"], "1": COLOURS["red"], "2": COLOURS["green"]}
    data, new = (make_classes(tmp_path / str(s), 4, s, colours) for s in (10, 11))
    run, table = train(data, tmp_path / "run", "--epochs", 8), tmp_path / "p.csv"
    assert cli("predict", run, "--data", new, "--probabilities", "--output", table) == 0
    images = prepare(data, extra_data=table, extra_image_dir=new, min_confidence=0.4).images
    rows = images.rows_from("extra")
    assert len(rows) == 12
    assert [str(images.targets[row]) for row in rows] == [images.paths[r].parent.name for r in rows]


def test_extra_numbers_change_neither_the_split_nor_the_grades(photos, prepare, tmp_path):
    new = make_classes(tmp_path / "new", 9, seed=1)
    for name, folder, grade in (("a", photos, lambda at: at % 4), ("b", new, lambda at: at / 7)):
        rows = [f"{path.name},{grade(at)}" for at, path in enumerate(sorted(folder.rglob("*.png")))]
        (tmp_path / f"{name}.csv").write_text("\n".join(["image,grade", *rows]))
    typed = {"image_dir": photos, "task": "regression", "metric": "kappa"}
    plain = prepare(tmp_path / "a.csv", **typed)
    more = prepare(tmp_path / "a.csv", extra_data=tmp_path / "b.csv", extra_image_dir=new, **typed)
    assert ids(plain, "val") == ids(more, "val") and more.task.grades == (0, 1, 2, 3)


def test_the_prior_is_what_the_sampler_shows(prepare, tmp_path):
    make_classes(tmp_path, 24, colours={"common": COLOURS["red"]})
    make_classes(tmp_path, 4, colours={"rare": COLOURS["blue"]})
    for typed, rare in (
        ({}, 1 / 7),
        ({"sampler": "balanced"}, 0.5),
        ({"sampler": "top-up", "top_up": 8}, 0.25),
    ):
        assert prepare(tmp_path, **typed).task.prior == pytest.approx((1 - rare, rare))


def test_one_rare_image_does_not_choose_the_default_recipes_epoch(photos, prepare, dinov2):
    def best_by(**typed):
        return prepare(photos, arch="dinov2_small", **typed).config.train.best_by

    assert best_by(metric="macro-f1") == "last" and best_by(metric="auc") == "metric"
    assert best_by(metric="macro-f1", val_share=0.5) == "metric"


def test_the_default_recipe_gives_a_small_class_a_margin(prepare, dinov2, tmp_path):
    make_classes(tmp_path, 40, colours={"common": COLOURS["red"]})
    make_classes(tmp_path, 4, colours={"rare": COLOURS["blue"]})
    tuned, small = (
        prepare(tmp_path, arch=a, metric="macro-f1").task for a in ("dinov2_small", "tiny_cnn")
    )
    np.testing.assert_allclose(tuned.bias() - small.bias(), np.log([2, 11]))
    logits = np.array([[2.0, 0.0]])
    assert (tuned.decide(logits)[0], small.decide(logits)[0]) == (1, 0)
