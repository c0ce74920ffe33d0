"""Runs of every released format open whole: they predict, compare, export and resume."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT, cli, make_classes, make_voc, read_csv, read_json

FORMAT_1 = "7b236af"  # the commit that released it
COMMANDS = {
    "dinov2": "train --data photos --image-size 42 --epochs 2 --batch-size 8",
    "folds": "train --data photos --arch tiny_cnn --batch-size 4 --epochs 2 --folds 2",
    "regions": "train-detector --data voc --arch tiny_cnn --image-size 48 --proposals 60 "
    "--lr 3e-3 --epochs 8",
    "catnet": "train-detector --data voc --arch catnet --image-size 32 --search fast "
    "--proposals 40 --batch-size 32 --epochs 3 --classes box --mining-rounds 1 --box-epochs 1 "
    "--lr 5e-4",
}


@pytest.fixture(scope="module")
def released(tmp_path_factory, dinov2):
    """A folder with a finished and a stopped run of each kind, made by the released code."""
    code, folder = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "-C", ROOT, "archive", FORMAT_1], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    make_classes(folder / "photos", 12)
    make_voc(folder / "voc", 12, 4)
    commands = [f"{name}={command} --device cpu" for name, command in COMMANDS.items()]
    script = ROOT / "tests/stored_runs/make_runs.py"
    env = os.environ | {"PYTHONPATH": str(code), "PODIUM_CACHE": str(code / "cache")}
    subprocess.run([sys.executable, script, folder, *commands], env=env, check=True)
    return folder


def assert_same_table(path, expected_path, tolerance):
    rows, expected = read_csv(Path(path)), read_csv(Path(expected_path))
    assert expected and [list(row.values())[:2] for row in rows] == [
        list(row.values())[:2] for row in expected
    ]
    numbers = [np.array([list(r.values())[2:] for r in table], float) for table in (rows, expected)]
    np.testing.assert_allclose(*numbers, atol=tolerance)


def assert_same_scores(run, expected_run, split):
    scores, expected = (read_json(Path(r, "summary.json"))[split] for r in (run, expected_run))
    for name, value in expected.items():
        assert name == "classes" or scores[name] == pytest.approx(value, rel=0.01, abs=1e-4)


@pytest.mark.parametrize("name", ["dinov2", "folds"])
def test_a_released_classifier_opens_whole(released, monkeypatch, name):
    monkeypatch.chdir(released)
    run, on_cpu = f"{name}/finished", ("--device", "cpu")
    flags = "--data", "photos", "--probabilities", "--output", f"{name}/now.csv"
    assert cli("predict", run, *flags, *on_cpu) == 0
    assert_same_table(f"{name}/now.csv", f"{name}/expected.csv", 1e-4)
    assert cli("compare", run, *on_cpu) == 0
    assert cli("export", run) == 0
    resume = "--output-dir", f"{name}/stopped", "--resume"
    assert cli(*COMMANDS[name].split(), *on_cpu, *resume) == 0
    assert_same_scores(f"{name}/stopped", run, "val")


@pytest.mark.parametrize("name", ["regions", "catnet"])
def test_a_released_detector_opens_whole(released, monkeypatch, name):
    monkeypatch.chdir(released)
    run, on_cpu = f"{name}/finished", ("--device", "cpu")
    flags = "--data", "voc/JPEGImages", "--output-dir", f"{name}/now"
    flags += ("--threshold", 0.005) if name == "regions" else ()  # the boxes that AP counts
    assert cli("detect", run, *flags, *on_cpu) == 0
    assert_same_table(f"{name}/now/detections.csv", f"{name}/expected/detections.csv", 0.11)
    resume = "--output-dir", f"{name}/stopped", "--resume"
    assert cli(*COMMANDS[name].split(), *on_cpu, *resume) == 0
    assert_same_scores(f"{name}/stopped", run, "test")


def test_the_kept_files_of_format_1_open_whole(tmp_path, monkeypatch):
    """Never make these files anew: they stand for the runs that users keep."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored_runs/format-1", tmp_path / "stored"))
    flags = "--data", "images", "--probabilities", "--device", "cpu"
    assert cli("predict", "finished", *flags) == 0
    assert_same_table("predictions.csv", "expected.csv", 1e-4)
    assert cli("compare", "finished", "--tta", 1) == 0
    flags = Path("command.txt").read_text().split()
    assert cli(*flags, "--output-dir", "stopped", "--resume") == 0
    assert_same_scores("stopped", "finished", "val")
