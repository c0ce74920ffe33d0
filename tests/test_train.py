"""`train`, end to end on small files."""

import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageDraw
from sklearn.linear_model import LogisticRegression
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import podium
from podium import engine
from podium.models import build
from podium.models.export.verify import read_inputs
from podium.models.weights import WeightsUnavailable
from podium.utils.files import held_folder
from podium.utils.run import new_folder
from tests.helpers import (
    COLOURS,
    TINY,
    assert_same_run,
    cli,
    held_out,
    history,
    make_classes,
    read_csv,
    read_json,
    train,
    weights,
)

TWO_COLOURS = {name: COLOURS[name] for name in ("blue", "red")}


def test_a_run_learns_and_describes_itself(trained):
    assert read_json(trained / "summary.json")["val"]["accuracy"] == 1
    assert read_json(trained / "config.json")["classes"] == ["blue", "green", "red"]
    assert [record["epoch"] for record in history(trained)] == [1, 2, 3]
    assert "Confusion matrix" in (trained / "report.html").read_text()


def test_tensorboard_has_everything(trained):
    tags = EventAccumulator(str(trained)).Reload().Tags()
    scalars = {"loss/train", "loss/val", "accuracy/val", "f1/val", "lr/stem", "lr/head"}
    assert scalars | {"speed/images_per_second", "final/val_f1"} <= set(tags["scalars"])
    assert set(tags["images"]) == {"samples/main", "confusion/val"}
    assert not [path for path in trained.iterdir() if path.is_dir()]


def test_the_seed_repeats_a_run_and_another_seed_does_not(photos, trained, tmp_path):
    assert_same_run(trained, train(photos, tmp_path / "same", "--val-share", 0.25))
    other = train(photos, tmp_path / "other", "--val-share", 0.25, "--seed", 1)
    assert history(other) != history(trained)
    assert read_json(other / "split.json") == read_json(trained / "split.json")


def test_a_table_gives_the_folders_run_however_it_is_spelled(photos, trained, tmp_path):
    files = sorted(photos.rglob("*.png"), reverse=True)
    table = tmp_path / "labels.csv"
    table.write_text("id;label\n" + "".join(f"{p.stem};{p.parent.name}\n" for p in files))
    assert_same_run(
        trained, train(table, tmp_path / "run", "--image-dir", photos, "--val-share", 0.25)
    )


def test_frozen_groups_keep_their_weights_and_statistics(photos, trained, pretrained, tmp_path):
    before, after = weights(trained), weights(train(photos, tmp_path, *pretrained, "--freeze", 2))
    moved = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"stage2", "head"}


def test_a_cached_prefix_trains_as_the_frozen_layers_do(
    photos, pretrained, tmp_path, monkeypatch, capsys
):
    flags = *pretrained, "--freeze", 1, "--head-epochs", 2, "--augment", "none"
    cached = train(photos, tmp_path / "cached", *flags)
    assert "note:" not in capsys.readouterr().out
    monkeypatch.setenv("PODIUM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PODIUM_CACHE_GB", "0")
    uncached = train(photos, tmp_path / "uncached", *flags)
    said = capsys.readouterr().out
    assert "decoding on the fly" in said and "running the frozen layers at every step" in said
    losses = [[record["train_loss"] for record in history(run)] for run in (cached, uncached)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert [record["stage"] for record in history(cached)] == ["head"] * 2 + ["main"] * 3


def test_a_random_start_freezes_nothing(photos, tmp_path):
    options = read_json(train(photos, tmp_path, "--freeze", 2, "--head-epochs", 1) / "config.json")[
        "options"
    ]
    assert (options["freeze"], options["head_epochs"]) == (0, 0)


def test_accumulation_equals_a_larger_batch(photos, pretrained, tmp_path):
    head_only = (
        *pretrained,
        "--freeze",
        3,
        "--augment",
        "none",
        "--optimizer",
        "sgd",
        "--best-by",
        "last",
    )
    large = weights(train(photos, tmp_path / "large", *head_only, "--batch-size", 16))
    small = weights(
        train(photos, tmp_path / "small", *head_only, "--batch-size", 4, "--accumulate", 4)
    )
    torch.testing.assert_close(small, large, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer sgd --clip 1 --schedule stepped --sampler curriculum --head mlp",
        "--optimizer rmsprop --lr 0.003 --schedule plateau --sampler top-up --head concat",
        "--schedule cosine --augment strong --label-smoothing 0.1 --ema 0.99 --resize-from 0.5",
        "--amp",
    ],
)
def test_the_options_learn_together(photos, tmp_path, flags):
    """That each one has an effect is tested in models/test_experiment.py."""
    run = train(photos, tmp_path, "--epochs", 6, "--val-share", 0.25, *flags.split())
    assert read_json(run / "summary.json")["val"]["accuracy"] > 0.9


def test_the_best_epoch_is_kept_and_early_stopping_stops(photos, tmp_path):
    flags = "--epochs", 40, "--patience", 2, "--best-by", "loss", "--schedule", "constant"
    run = train(photos, tmp_path, *flags, "--label-smoothing", 0.3, "--lr", 0.05)
    losses = [record["val_loss"] for record in history(run)]
    assert len(losses) == np.argmin(losses) + 3 < 40
    assert read_json(run / "summary.json")["val"]["loss"] == pytest.approx(min(losses))


def test_averaged_weights_do_not_lag_on_a_short_run(photos, tmp_path):
    flags = "--epochs", 34, "--best-by", "last", "--label-smoothing", 0.1  # 204 steps
    raw, averaged = (
        read_json(train(photos, tmp_path / str(ema), *flags, "--ema", ema) / "summary.json")["val"]
        for ema in (0, 0.9999)
    )
    assert averaged["loss"] != raw["loss"] and averaged["loss"] < 1.1 * raw["loss"]


def test_a_refit_trains_on_validation_and_claims_no_score_for_it(photos, trained, tmp_path):
    test = make_classes(tmp_path / "test", 3, seed=1)
    run = train(
        photos, tmp_path / "run", "--val-share", 0.25, "--refit-epochs", 1, "--test-data", test
    )
    summary, plain = read_json(run / "summary.json"), read_json(trained / "summary.json")
    assert "val" not in summary and summary["test"]["accuracy"] == 1
    assert summary["val_before_refit"] == plain["val"]
    assert summary["steps"] - plain["steps"] == 48 / 8
    assert "val_loss" not in history(run)[-1] and not any("test" in key for key in history(run)[0])


def test_folds_predict_every_row_once_out_of_fold(photos, tmp_path):
    run = train(photos, tmp_path / "run", "--folds", 3)
    predictions = held_out(run)
    assert sorted(predictions.ids) == sorted(
        f"{p.parent.name}/{p.name}" for p in photos.rglob("*.png")
    )
    assert read_json(run / "summary.json")["val"] == predictions.scores()
    shares = []
    for member in (run, *(run / f"fold-{n}" for n in (1, 2, 3))):
        cli("predict", member, "--data", photos, "--output", tmp_path / "p.csv", "--probabilities")
        row = read_csv(tmp_path / "p.csv")[0]
        shares.append(np.log(float(row["blue"]) / float(row["red"])))
    assert shares[0] == pytest.approx(np.mean(shares[1:]), abs=0.01)


def test_a_class_seen_only_in_the_fourth_band_is_learned(pretrained, tmp_path, fails):
    generator = np.random.default_rng(0)
    for name, infrared in {"forest": 2400, "river": 1800}.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(24):
            bands = generator.normal((900, 1000, 1100, 500, infrared), 150, (16, 16, 5))
            path = tmp_path / "data" / name / f"{index}.tif"
            tifffile.imwrite(
                path, bands.astype(np.uint16), photometric="minisblack", planarconfig="contig"
            )
    flags = *pretrained, "--loss", "bce", "--val-share", 0.5, "--epochs", 10, "--best-by", "last"
    four, three = (
        train(tmp_path / "data", tmp_path / bands, *flags, "--bands", bands)
        for bands in ("2,1,0,4", "2,1,0")
    )
    assert read_json(four / "summary.json")["val"]["accuracy"] == 1
    assert read_json(three / "summary.json")["val"]["accuracy"] < 0.8
    frozen = (
        "--data",
        tmp_path / "data",
        *TINY,
        *flags,
        "--freeze",
        1,
        "--output-dir",
        tmp_path / "x",
    )
    assert "only 3 of the 5 bands" in fails(*frozen)
    assert weights(four)["groups.head.out.bias"].shape == (1,)
    assert weights(four)["mean"].flatten() * 65535 == pytest.approx(
        [1100, 1000, 900, 2100], rel=0.02
    )


def test_awkward_sizes_train(tmp_path):
    data = make_classes(tmp_path / "data", 32, colours=TWO_COLOURS)
    make_classes(data, 1, colours={"lonely": (0, 0, 0)})
    run = train(data, tmp_path / "run", "--val-share", 0, "--batch-size", 64, "--head", "mlp")
    assert read_json(run / "summary.json")["steps"] == 6


def test_bad_files_are_all_named_first_or_skipped(photos, tmp_path, fails):
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "red/empty.jpg").touch()
    (data / "blue/cut.png").write_bytes((data / "blue/blue0_0.png").read_bytes()[:900])
    tifffile.imwrite(
        data / "red/wide.tif",
        np.ones((8, 8, 5), np.uint8),
        planarconfig="contig",
        photometric="minisblack",
    )
    message = fails("--data", data, "--output-dir", tmp_path / "run", *TINY)
    assert all(
        text in message for text in ("empty.jpg", "cut.png", "wide.tif", "5 bands", "--skip-bad")
    )
    assert not (tmp_path / "run").exists()
    listed = read_json(train(data, tmp_path / "run", "--skip-bad") / "split.json")
    assert len(listed["train"]) + len(listed["val"]) == 48


def test_duplicates_of_held_out_images_are_not_trained_on(photos, tmp_path):
    val = make_classes(tmp_path / "val", 2, seed=1)
    Image.open(photos / "red/red0_3.png").save(val / "red/copy.bmp")
    listed = read_json(train(photos, tmp_path / "run", "--val-data", val) / "split.json")
    assert "red/copy.bmp" in listed["val"]
    assert len(listed["train"]) == 47 and "red/red0_3.png" not in listed["train"]


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--arch resnet5", "did you mean"),
        ("--batch-size 0", "--batch-size must be at least 1"),
        ("--epoch 3", "unrecognized arguments"),
        ("--image-size 2", "at least 8"),
        ("--loss bce", "needs 2 classes"),
        ("--mean 0.5", "--mean and --std"),
        ("--epochs 0", "nothing to train"),
        ("--folds 100", "too few"),
        ("--lr 1e30 --optimizer sgd", "lower --lr"),
        ("--lr 1e30 --optimizer sgd --amp --epochs 20", "--no-amp"),
        ("--batch-size 1 --head mlp", "at least 2"),
    ],
)
def test_a_mistake_gets_one_line(photos, tmp_path, fails, flags, words):
    message = fails("--data", photos, "--output-dir", tmp_path, *TINY, *flags.split())
    assert words in message and message.count("\n") == 1


def test_out_of_memory_names_the_options(photos, tmp_path, fails, monkeypatch):
    monkeypatch.setattr(engine, "train_one_epoch", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    message = fails("--data", photos, "--output-dir", tmp_path, *TINY)
    assert "--batch-size" in message and "--accumulate" in message


def test_only_the_demo_does_without_its_weights(photos, tmp_path, fails, monkeypatch, capsys):
    def offline(arch, choice):
        raise WeightsUnavailable(choice, OSError("no network"))

    monkeypatch.setattr(build, "find_weights", offline)
    monkeypatch.chdir(tmp_path)
    assert "--weights" in fails("--data", photos, "--arch", "resnet18")
    assert cli("--arch", "resnet18", "--epochs", 1, "--image-size", 32) == 0
    said = capsys.readouterr().out
    assert "digits" in said and "starts at random" in said and "augmentation: none" in said
    (run,) = (tmp_path / "runs").glob("resnet18-*")
    assert read_json(run / "config.json")["classes"] == list("0123456789")


def test_floats_on_another_scale_are_named_not_misread(photos, trained, tmp_path, fails):
    pixels = np.array(Image.open(photos / "red/red0_0.png"), np.float32)
    tifffile.imwrite(tmp_path / "raw.tif", pixels, photometric="rgb")
    tifffile.imwrite(tmp_path / "unit.tif", pixels / 255, photometric="rgb")
    message = fails("predict", trained, "--data", tmp_path, "--output", tmp_path / "p.csv")
    assert "raw.tif has float pixels from 0 to 255" in message
    assert [row["label"] for row in read_csv(tmp_path / "p.csv")] == ["", "red"]


def test_groups_of_a_given_validation_table_are_not_trained_on(photos, tmp_path):
    rows = [
        f"{p.name},{p.parent.name},p{p.stem.split('_')[1]}" for p in sorted(photos.rglob("*.png"))
    ]
    for name, part in {"val": rows[:2], "train": rows[2:]}.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(["image,label,patient", *part]))
    flags = "--val-data", tmp_path / "val.csv", "--image-dir", photos, "--group-column", "patient"
    listed = read_json(train(tmp_path / "train.csv", tmp_path / "run", *flags) / "split.json")
    assert len(listed["train"]) == 48 - 2 * 3


def test_two_runs_never_share_a_folder(photos, tmp_path, fails, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({new_folder("net") for _ in range(3)}) == 3
    with held_folder(tmp_path / "run"):
        assert "another process" in fails("--data", photos, *TINY, "--output-dir", tmp_path / "run")


def test_a_column_of_splits_is_followed(photos, tmp_path):
    roles = dict.fromkeys("12", "valid") | {"3": "test"}
    files = sorted(photos.rglob("*.png"))
    rows = [f"{p.name},{p.parent.name},{roles.get(p.stem.split('_')[1], 'train')}" for p in files]
    (tmp_path / "all.csv").write_text("\n".join(["image,label,split", *rows]))
    listed = read_json(
        train(tmp_path / "all.csv", tmp_path / "run", "--image-dir", photos) / "split.json"
    )
    assert list(listed["test"]) == ["blue0_3.png", "green0_3.png", "red0_3.png"]
    assert (len(listed["train"]), len(listed["val"])) == (39, 6)


def test_settling_reaches_scikit_learns_logistic_regression(photos, pretrained, tmp_path):
    flags = "--settle-epochs", 300, "--settle-decay", 50, "--best-by", "last", "--val-share", 0
    run = train(photos, tmp_path, *pretrained, "--head-epochs", 1, "--epochs", 0, *flags)
    model, files = podium.load(run, "cpu").networks[0], sorted(photos.rglob("*.png"))
    size = read_json(run / "config.json")["size"]
    with torch.no_grad():
        features = model(
            read_inputs(files, {"size": size, "bands": None, "fill_nodata": True}), stop=-1
        )
    fitted = LogisticRegression(alpha=50).fit(features, [file.parent.name for file in files])
    ours = model.groups["head"].out.weight.detach().numpy()
    assert np.linalg.norm(ours - fitted.coef_) < 0.35 * np.linalg.norm(fitted.coef_)


def test_the_default_recipe_learns_shapes_that_colour_cannot_tell(dinov2, tmp_path, capsys):
    generator = np.random.default_rng(0)
    for name in ("disc", "square", "cross"):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(12):
            back, fore = generator.permutation(
                [generator.integers(low, low + 90, 3) for low in (0, 160)]
            )
            image = Image.new("RGB", (70, 70), tuple(back.tolist()))
            pen, (x, y) = ImageDraw.Draw(image), generator.integers(4, 26, 2).tolist()
            boxes = [(x, y + 15, x + 40, y + 25), (x + 15, y, x + 25, y + 40)]
            for box in boxes if name == "cross" else [(x, y, x + 40, y + 40)]:
                (pen.ellipse if name == "disc" else pen.rectangle)(box, tuple(fore.tolist()))
            image.save(tmp_path / "data" / name / f"{index}.png")
    flags = "--data", tmp_path / "data", "--image-size", 70, "--val-share", 0.33, "--device", "cpu"
    flags += "--token-merge", 0.3
    run = tmp_path / "run"
    assert cli(*flags, "--no-amp", "--output-dir", run) == 0
    assert "first 10 groups computed once" in capsys.readouterr().out
    assert [record["stage"] for record in history(run)] == ["main"] * 10 + ["probe"]
    assert read_json(run / "summary.json")["val"]["accuracy"] >= 11 / 12
    stored = held_out(run)
    predicted = podium.load(run, "cpu").predict([tmp_path / "data" / name for name in stored.ids])
    np.testing.assert_allclose(predicted.probabilities, stored.probabilities, atol=5e-3)
