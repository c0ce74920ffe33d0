"""Each run script, from data to its final table, at a tiny size."""

import os
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest

from tests.helpers import COLOURS, ROOT, make_classes, read_csv, read_json


def script(name, *arguments, **variables):
    env = {"PYTHON": sys.executable, "WEIGHTS": "none", "EPOCHS": 2, "SIZE": 32, **variables}
    return subprocess.run(
        ["bash", ROOT / "run_scripts" / name, *map(str, arguments)],
        env=os.environ | {key: str(value) for key, value in env.items()},
        capture_output=True,
        text=True,
    )


def succeeds(*arguments, **variables):
    done = script(*arguments, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cells(row):
    return [cell.strip() for cell in row.split("|")[1:-1]]


@pytest.fixture
def contest(photos, tmp_path):
    """The ships contest's layout, with classes coded from 1."""
    folder, codes = tmp_path / "a contest", {name: code for code, name in enumerate(COLOURS, 1)}
    (folder / "train/images").mkdir(parents=True)
    rows = []
    for path in sorted(photos.rglob("*.png")):
        shutil.copy(path, folder / "train/images")
        rows.append((path.name, codes[path.parent.name]))
    test = rows[::8]
    (folder / "train/train.csv").write_text(
        "image,category\n" + "".join(f"{i},{c}\n" for i, c in rows if (i, c) not in test)
    )
    (folder / "test_x.csv").write_text("image\n" + "".join(f"{i}\n" for i, _ in test))
    (folder / "sample_submission_x.csv").write_text(
        "image,category\n" + "".join(f"{i},1\n" for i, _ in test[::-1])
    )
    return folder, [{"image": name, "category": str(code)} for name, code in test[::-1]]


def test_ships_writes_a_submission_and_a_rerun_trains_nothing(contest, tmp_path):
    folder, answers = contest
    variables = {
        "DATA": folder,
        "OUT": tmp_path / "out",
        "ARCHS": "tiny_cnn",
        "LR": 0.01,
        "EPOCHS": 12,
    }
    assert "refit 3/3" in succeeds("ships.sh", "--batch-size", 8, "--hue", 0, **variables)
    assert read_csv(tmp_path / "out/submission.csv") == answers
    assert "finished already" in succeeds("ships.sh", "--batch-size", 8, "--hue", 0, **variables)


def test_compete_writes_a_submission(contest, tmp_path):
    folder, answers = contest
    files = {"DATA": "train/train.csv", "TEST": "test_x.csv", "SAMPLE": "sample_submission_x.csv"}
    variables = {name: folder / file for name, file in files.items()}
    said = succeeds(
        "compete.sh", "--batch-size", 8, **variables, OUT=tmp_path, ARCHS="tiny_cnn", EPOCHS=5
    )
    assert "fitted blend" in said and read_csv(tmp_path / "submission.csv") == answers


def test_scenes_climbs_the_ladder(photos, tmp_path):
    shutil.copytree(photos, tmp_path / "data/seg_train/seg_train")
    make_classes(tmp_path / "data/seg_test/seg_test", 3, seed=1)
    succeeds(
        "scenes.sh", DATA=tmp_path / "data", OUT=tmp_path, ARCHS="tiny_cnn rivers_cnn", EPOCHS=1
    )
    rows = (tmp_path / "table.md").read_text().splitlines()[2:]
    assert len(rows) == 7 and all(row.count("%") == 3 for row in rows)
    runs = "head", "layers", "augmentation", "cutout", "restarts-rivers_cnn"
    for row, run in zip(rows, runs, strict=False):
        summary = read_json(tmp_path / run / "summary.json")
        assert cells(row)[2:4] == [f"{summary[split]['accuracy']:.2%}" for split in ("val", "test")]
    options = [read_json(tmp_path / run / "config.json")["options"] for run in runs]
    added = [(o["rotate"], o["cutout"], o["schedule"] == "restarts") for o in options[1:]]
    assert added == [(0, 0, False), (25, 0, False), (25, 0.5, False), (25, 0.5, True)]
    assert cells(rows[-1])[:2] == ["TTA", "tiny_cnn rivers_cnn"]


def test_scenes_shortens_the_head_stage_but_not_the_head_rung(tmp_path):
    # Random weights get no head stage, so this reads the commands and does not run them.
    said = succeeds(
        "scenes.sh",
        PYTHON="echo",
        DATA=tmp_path,
        OUT=tmp_path,
        ARCHS="a b",
        EPOCHS=6,
        HEAD_EPOCHS=1,
    )
    commands = [line.split() for line in said.splitlines() if "main.py train" in line]
    typed = [dict(pairwise(words)) for words in commands]  # The last of an option counts.
    assert [(o["--head-epochs"], o["--epochs"]) for o in typed] == [("6", "0")] + [("1", "6")] * 4


def test_rivers_runs_twice(tmp_path):
    two = {"Forest": COLOURS["green"], "River": COLOURS["blue"]}
    make_classes(tmp_path / "data/train", colours=two)
    make_classes(tmp_path / "data/val", 3, seed=1, colours=two)
    succeeds("rivers.sh", DATA=tmp_path / "data", OUT=tmp_path, NPROC=1)
    rows = (tmp_path / "table.md").read_text().splitlines()[2:]
    assert len(rows) == 6
    for run, split, loss, accuracy, _ in map(cells, rows):
        scores = read_json(tmp_path / run / "summary.json")[split]
        assert float(loss) == pytest.approx(scores["loss"], abs=1e-4)
        assert accuracy == f"{scores['accuracy']:.2%}"


def test_cats_prints_every_stage(voc, tmp_path):
    flags = (
        "--classes",
        "box",
        "--search",
        "fast",
        "--proposals",
        40,
        "--box-epochs",
        1,
        "--device",
        "cpu",
    )
    succeeds("cats.sh", *flags, DATA=voc, OUT=tmp_path, EPOCHS=1, NPROC=2)
    rows = (tmp_path / "catnet.md").read_text().splitlines()[2:]
    shown = {name: float(value) for name, value in map(cells, rows)}
    summary = read_json(tmp_path / "catnet/summary.json")
    stages = summary["stages"]
    assert len(shown) == 13 and shown["AP50 on test"] == round(summary["test"]["ap50"], 4)
    assert shown["missed cat crops after mining 2"] == stages["mining 2"]["val_misses"]
    assert 0.5 <= shown["IoU before regression"] == round(stages["boxes"]["val_iou_before"], 4)


@pytest.mark.parametrize("name", ["ships.sh", "scenes.sh", "rivers.sh", "cats.sh", "compete.sh"])
def test_without_data_a_script_says_what_it_needs(name, tmp_path):
    done = script(name, DATA=tmp_path / "nothing")
    assert done.returncode == 1 and "There is no data at" in done.stderr
    assert len(done.stderr.splitlines()) > 2


def test_an_argument_overrides_the_scripts_own_data():
    code = f'source "{ROOT}/run_scripts/env.sh"; OUT=o; launch train r --data a --lr 1 --data "b c"'
    said = subprocess.check_output(
        ["bash", "-c", code], env=os.environ | {"PYTHON": "echo"}, text=True
    )
    assert said.split("--resume ")[1] == "--lr 1 --data b c\n"


@pytest.mark.parametrize("metric", ["macro-f1", "rmse"])
def test_compete_submits_tags_and_numbers(contest, tmp_path, metric):
    folder, answers = contest
    tags = metric == "macro-f1"
    labels = (
        {"1": "cold sea", "2": "cold", "3": "warm"}
        if tags
        else {"1": 100.5, "2": 300.5, "3": 500.5}
    )
    for name in ("train/train.csv", "sample_submission_x.csv"):
        rows = [f"{row['image']},{labels[row['category']]}" for row in read_csv(folder / name)]
        (folder / name).write_text("\n".join(["image,answer", *rows]))
    files = {"DATA": "train/train.csv", "TEST": "test_x.csv", "SAMPLE": "sample_submission_x.csv"}
    variables = {name: folder / file for name, file in files.items()}
    variables |= {"METRIC": metric, "OUT": tmp_path, "ARCHS": "tiny_cnn", "EPOCHS": 15}
    succeeds("compete.sh", "--batch-size", 8, **variables, TASK="multilabel" if tags else "")
    rows, expected = read_csv(tmp_path / "submission.csv"), [labels[a["category"]] for a in answers]
    assert [row["image"] for row in rows] == [answer["image"] for answer in answers]
    found = [row["answer"] if tags else float(row["answer"]) for row in rows]
    assert found == (expected if tags else pytest.approx(expected, abs=60))
