"""No command replaces a run, the data that it was trained on, or a stranger's file."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import TINY, cli, read_json, train


@pytest.fixture(scope="module")
def project(photos, tmp_path_factory):
    folder = shutil.copytree(photos, tmp_path_factory.mktemp("project") / "data")
    rows = [f"{path.name},{path.parent.name}\n" for path in sorted(folder.rglob("*.png"))]
    (folder / "train.csv").write_text("image,label\n" + "".join(rows))
    return folder, train(folder / "train.csv", folder.parent / "run", "--epochs", 1)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_and_its_data_are_never_written_over(project, photos, trained, tmp_path, fails):
    data, run = project
    before, predict = contents(data.parent), ("predict", run, "--data", photos / "red", "--output")
    (tmp_path / "link.csv").symlink_to(run / "split.json")
    for target in (
        data / "train.csv",
        data / "blue/blue0_0.png",
        shutil.copy(data / "train.csv", tmp_path),
    ):
        assert "was trained on" in fails(*predict, target)
    for target in (
        run / "val.npz",
        run / "test.npz",
        trained / "report.html",
        tmp_path / "link.csv",
    ):
        assert "is a file of the run" in fails(*predict, target)
    assert "is a file of the run" in fails("compare", run, "--output", run / "config.json")
    assert before == contents(data.parent)
    for _ in range(2):
        assert cli(*predict, run / "predictions.csv") == 0


def test_the_data_of_the_run_that_a_run_started_from_is_kept(project, trained, tmp_path, fails):
    (data, earlier), run = project, shutil.copytree(trained, tmp_path / "run")
    image, predict = data / "blue/blue0_0.png", ("predict", run, "--data", data / "red", "--output")
    (run / "trained.json").write_text(json.dumps({str(image): ""}))
    assert "was trained on" in fails(*predict, image)
    config = read_json(run / "config.json")
    config["options"]["weights"] = str(earlier)
    (run / "config.json").write_text(json.dumps(config))
    assert "was trained on" in fails(*predict, data / "train.csv")


def test_a_run_that_stored_no_digests_still_guards_its_table(project, photos, tmp_path, fails):
    data, run = project[0], shutil.copytree(project[1], tmp_path / "run")
    config = read_json(run / "config.json")
    del config["tables"]
    config["options"]["data"] = "../data/train.csv"
    (run / "config.json").write_text(json.dumps(config))
    assert "was trained on" in fails(
        "predict", run, "--data", photos, "--output", data / "train.csv"
    )


@pytest.mark.parametrize(
    "command, name",
    [
        ("inspect", "report.html"),
        ("inspect", "duplicates.csv"),
        ("train", "val.npz"),
        ("find-lr", "find-lr.png"),
    ],
)
def test_a_strangers_file_in_the_output_folder_is_kept(photos, tmp_path, fails, command, name):
    (tmp_path / name).write_text("my own work")
    flags = ["--no-probe"] if command == "inspect" else TINY
    assert name in fails(command, "--data", photos, "--output-dir", tmp_path, *flags)
    assert contents(tmp_path) == {tmp_path / name: b"my own work"}


def test_inspect_writes_over_its_own_page(photos, tmp_path):
    for _ in range(2):
        assert cli("inspect", "--data", photos, "--output-dir", tmp_path, "--no-probe") == 0


def test_data_given_twice_is_refused(photos, tmp_path, fails):
    assert "--data takes one value" in fails("--data", photos, "--data", tmp_path)


def test_a_full_disk_under_tensorboard_is_one_line(photos, tmp_path, fails, monkeypatch):
    open_path = Path.open

    def full(path, *arguments, **named):
        if "tfevents" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_path(path, *arguments, **named)

    monkeypatch.setattr(Path, "open", full)
    message = fails("--data", photos, *TINY, "--output-dir", tmp_path)
    assert "tfevents" in message and "No space left" in message and message.count("\n") == 1
