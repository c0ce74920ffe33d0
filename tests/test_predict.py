"""The commands that use a stored classifier, and `inspect` and `find-lr`."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from podium.models.export import quantize
from podium.models.export.formats import load_exported
from podium.models.export.verify import read_inputs
from tests.helpers import (
    COLOURS,
    TINY,
    cli,
    held_out,
    make_classes,
    photo,
    read_csv,
    read_json,
    train,
)

CLASSES = "blue", "green", "red"


def shares(output, *arguments):
    assert cli("predict", *arguments, "--output", output, "--probabilities") == 0
    return {
        row["image"]: np.array([float(row[name]) for name in CLASSES]) for row in read_csv(output)
    }


@pytest.fixture(scope="module")
def second(photos, tmp_path_factory):
    flags = "--val-share", 0.25, "--seed", 1, "--image-size", "12x20", "--mean", 0.2, "--std", 0.7
    return train(photos, tmp_path_factory.mktemp("second"), *flags)


def test_predict_gives_validations_logits(photos, second, tmp_path):
    predicted, stored = (
        shares(tmp_path / "p.csv", second, "--data", photos),
        held_out(second),
    )
    np.testing.assert_allclose(
        [predicted[name] for name in stored.ids], stored.probabilities, atol=1e-5
    )


def test_several_runs_sum_their_logits(photos, trained, second, tmp_path):
    one, other, both = (
        shares(tmp_path / "p.csv", *runs, "--data", photos)
        for runs in ([trained], [second], [trained, second])
    )
    for name, blended in both.items():
        expected = np.sqrt(one[name] * other[name])
        np.testing.assert_allclose(blended, expected / expected.sum(), atol=1e-3)


def test_tta_keeps_every_row_in_order_with_a_short_last_batch(photos, trained, tmp_path):
    ids = [f"{name}0_{index}" for index in (9, 2, 5) for name in CLASSES] + ["blue0_9"]
    (tmp_path / "ids.txt").write_text("\n".join(ids))
    flags = trained, "--data", tmp_path / "ids.txt", "--image-dir", photos, "--batch-size", 4
    plain, viewed = (
        shares(tmp_path / "p.csv", *flags),
        shares(tmp_path / "p.csv", *flags, "--tta", 5),
    )
    rows = read_csv(tmp_path / "p.csv")
    assert [(row["image"], row["label"]) for row in rows] == [(i, i.split("0_")[0]) for i in ids]
    assert not np.array_equal(plain[ids[1]], viewed[ids[1]])


def test_a_bad_file_gets_no_label_and_the_others_keep_theirs(photos, trained, tmp_path, fails):
    shutil.copy(photos / "red/red0_0.png", tmp_path / "a.png")
    (tmp_path / "b.png").write_text("not an image")
    shutil.copy(photos / "blue/blue0_0.png", tmp_path / "c.png")
    assert "b.png" in fails("predict", trained, "--data", tmp_path, "--output", tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text().split() == [
        "image,label",
        "a.png,red",
        "b.png,",
        "c.png,blue",
    ]


def test_a_replaced_image_gets_a_new_answer(photos, trained, tmp_path):
    for name in ("red", "green"):
        shutil.copy2(photos / name / f"{name}0_0.png", tmp_path / "x.png")
        cli("predict", trained, "--data", tmp_path / "x.png", "--output", tmp_path / "p.csv")
        assert read_csv(tmp_path / "p.csv") == [{"image": "x.png", "label": name}]


def test_like_follows_the_sample_and_never_overwrites_it(photos, trained, tmp_path, fails):
    (tmp_path / "test.csv").write_text("file\nred0_1.png\nblue0_2.png\n")
    sample = tmp_path / "sample.csv"
    sample.write_text("id,colour\nblue0_2,red\nred0_1,red\n")
    flags = (
        "predict",
        trained,
        "--data",
        tmp_path / "test.csv",
        "--image-dir",
        photos,
        "--like",
        sample,
    )
    assert "one of the inputs" in fails(*flags, "--output", sample)
    assert cli(*flags, "--output", tmp_path / "out.csv") == 0
    assert (tmp_path / "out.csv").read_text().split() == ["id,colour", "blue0_2,blue", "red0_1,red"]


def test_compare_fits_a_blend_that_predict_uses(photos, trained, second, tmp_path, fails):
    blend = tmp_path / "blend.json"
    assert cli("compare", trained, second, "--output", blend) == 0
    result = read_json(blend)
    table = result["table"]
    assert table[str(trained)]["loss"] == pytest.approx(
        read_json(trained / "summary.json")["val"]["loss"]
    )
    assert table[f"{trained} + TTA"]["loss"] != table[str(trained)]["loss"]
    # Whichever line won, predict must follow the file.
    result |= {"weights": [0.3, 0.7], "temperature": 2, "tta": 2}
    blend.write_text(json.dumps(result))
    one, other = (
        shares(tmp_path / "p.csv", run, "--data", photos, "--tta", 2) for run in (trained, second)
    )
    blended = shares(tmp_path / "p.csv", second, trained, "--data", photos, "--blend", blend)
    powers = np.array(result["weights"]) / result["temperature"]
    for name, values in blended.items():
        expected = one[name] ** powers[0] * other[name] ** powers[1]
        np.testing.assert_allclose(values, expected / expected.sum(), atol=2e-3)
    assert "other runs" in fails("predict", trained, "--data", photos, "--blend", blend)


def test_compare_refuses_splits_that_would_leak(photos, trained, tmp_path, fails):
    other = train(photos, tmp_path / "other", "--val-share", 0.25, "--split-seed", 1)
    assert "would leak" in fails("compare", trained, other)
    assert cli("compare", trained, train(photos, tmp_path / "folds", "--folds", 2)) == 0


def test_compare_never_runs_refitted_weights_on_validation(photos, tmp_path):
    run = train(photos, tmp_path / "run", "--refit-epochs", 1)
    assert cli("compare", run, "--tta", 3, "--output", tmp_path / "c.json") == 0
    table = read_json(tmp_path / "c.json")["table"]
    assert table[str(run)]["loss"] == pytest.approx(
        read_json(run / "summary.json")["val_before_refit"]["loss"]
    )
    assert not any("TTA" in name for name in table)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_exported_file_and_pillow_give_predicts_answer(photos, tmp_path, suffix):
    run = train(photos, tmp_path / "run", "--image-size", 40, "--folds", 2, "--epochs", 1)
    assert cli("export", run, "--output", tmp_path / f"model{suffix}") == 0
    model, metadata = load_exported(tmp_path / f"model{suffix}")
    image = Image.fromarray(photo((90, 120, 130), np.random.default_rng(5), (50, 45)))
    image.save(tmp_path / "new.png")
    pixels = np.array(image.resize(metadata["size"][::-1], Image.Resampling.BILINEAR))
    logits = model(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    expected = shares(tmp_path / "p.csv", run, "--data", tmp_path / "new.png")["new.png"]
    assert metadata["classes"] == list(CLASSES)
    np.testing.assert_allclose(logits.softmax(1)[0], expected, atol=1e-4)


def test_inspect_lists_duplicates_and_bad_files(tmp_path, capsys):
    data = make_classes(tmp_path / "data")
    shutil.copy(data / "red/red0_0.png", data / "blue/twin.png")
    (data / "red/empty.jpg").touch()
    assert cli("inspect", "--data", data, "--output-dir", tmp_path / "out", "--no-probe") == 0
    (pair,) = read_csv(tmp_path / "out/duplicates.csv")
    assert {"red/red0_0.png", "blue/twin.png"} <= set(pair.values())
    assert "empty.jpg" in (tmp_path / "out/report.html").read_text()


def test_inspect_leaves_a_runs_report_alone(photos, trained, fails):
    assert "holds a run" in fails(
        "inspect", "--data", photos, "--output-dir", trained, "--no-probe"
    )


def test_find_lr_suggests_a_rate_that_trains(photos, tmp_path):
    assert (
        cli("find-lr", "--data", photos, *TINY, "--output-dir", tmp_path / "test", "--steps", 40)
        == 0
    )
    result = read_json(tmp_path / "test/find-lr.json")
    assert result["rates"][0] == 1e-6 and Image.open(tmp_path / "test/find-lr.png").width > 500
    run = train(photos, tmp_path / "run", "--lr", result["suggestion"], "--epochs", 6)
    assert read_json(run / "summary.json")["val"]["accuracy"] == 1


def test_a_newer_or_damaged_run_is_refused_by_name(photos, trained, tmp_path, fails):
    run = shutil.copytree(trained, tmp_path / "run")
    flags = "predict", run, "--data", photos, "--output", tmp_path / "p.csv"
    (run / "best.safetensors").write_bytes(b"\0" * 100)
    assert "best.safetensors is damaged" in fails(*flags)
    (run / "config.json").write_text(json.dumps({"format": 99}))
    assert f"{run} has run format 99" in fails(*flags)
    assert "is not a run" in fails("predict", tmp_path, "--data", photos)


def test_compare_knows_images_by_content_not_by_name(photos, trained, tmp_path, fails):
    copy = shutil.copytree(photos, tmp_path / "copy")
    rows = [f"{path.stem},{path.parent.name}" for path in copy.rglob("*.png")]
    (copy / "labels.csv").write_text("\n".join(["image,label", *rows]))
    from_table = train(copy / "labels.csv", tmp_path / "table", "--val-share", 0.25)
    assert cli("compare", trained, from_table) == 0
    for path in copy.rglob("*.png"):
        Image.open(path).transpose(Image.Transpose.ROTATE_180).save(path)
    assert "has moved or changed" in fails("compare", from_table)
    assert "would leak" in fails(
        "compare", trained, train(copy, tmp_path / "other", "--val-share", 0.25)
    )


def test_our_own_pictures_never_become_data(photos, tmp_path, monkeypatch, fails):
    monkeypatch.chdir(shutil.copytree(photos, tmp_path / "data"))
    assert cli("find-lr", "--data", ".", *TINY, "--steps", 10, "--lr-range", "1e-4,1e-2") == 0
    run = train(".", tmp_path / "run")
    assert read_json(run / "config.json")["classes"] == list(CLASSES)
    assert "one of the inputs" in fails("predict", run, "--data", ".", "--output", "red/red0_0.png")


def test_an_int8_export_has_integer_convolutions_and_the_same_labels(trained, photos, tmp_path):
    path = tmp_path / "model.onnx"
    assert cli("export", trained, "--int8", "--output", path) == 0
    graph = onnx.load(path).graph
    kernels = [tensor.data_type for tensor in graph.initializer if tuple(tensor.dims[2:]) == (3, 3)]
    assert kernels == [onnx.TensorProto.INT8] * 3
    model, metadata = load_exported(path)
    files = sorted(photos.rglob("*.png"))
    labels = [metadata["classes"][k] for k in model(read_inputs(files, metadata)).argmax(1)]
    assert labels == [file.parent.name for file in files]


def test_an_int8_export_that_changes_labels_is_not_kept(trained, tmp_path, fails, monkeypatch):
    monkeypatch.setattr(quantize, "LEVELS", 0.1)  # Every weight rounds to nothing.
    (path := tmp_path / "model.onnx").write_text("the earlier file")
    assert "was not kept" in fails("export", trained, "--int8", "--output", path)
    assert path.read_text() == "the earlier file" and list(tmp_path.iterdir()) == [path]
    assert "--int8 writes a .onnx" in fails("export", trained, "--int8", "--output", "model.pt2")


def test_a_blend_keeps_the_first_runs_metric_even_if_that_run_is_dropped(tmp_path):
    colours = dict(zip("012", COLOURS.values(), strict=True))
    data, blend = make_classes(tmp_path / "data", 12, colours=colours), tmp_path / "blend.json"
    flags = "--val-share", 0.5, "--metric"
    weak = train(data, tmp_path / "weak", *flags, "macro-f1", "--epochs", 1, "--lr", 1e-7)
    good = train(data, tmp_path / "good", *flags, "kappa", "--epochs", 10)
    assert cli("compare", weak, good, "--tta", 1, "--output", blend) == 0
    blend.write_text(json.dumps(read_json(blend) | {"weights": [0, 1]}))
    output = "--output", tmp_path / "p.csv"
    assert cli("predict", good, weak, "--blend", blend, "--data", data, *output) == 0
    assert all(row["image"][0] == row["label"] for row in read_csv(tmp_path / "p.csv"))
