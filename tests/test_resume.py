"""Interrupted runs end bit for bit as uninterrupted ones. KILLS=20 makes that test a long one."""

import contextlib
import errno
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from podium.models import recipes, sizes
from podium.utils.interrupts import interrupts
from podium.utils.training.optim import Optimizer
from tests.helpers import (
    TINY,
    assert_same_run,
    cli,
    finish,
    free_port,
    make_classes,
    read_json,
    start,
    train,
)
from tests.test_detect import CATNET, DENSE, SHARED

KILLS = int(os.environ.get("KILLS", 2))
# Three stages, with every kind of state: a cached prefix, restarts, a curriculum, an average.
STAGES = (
    *("--head-epochs", 3, "--refit-epochs", 2, "--epochs", 4, "--patience", 1000, "--ema", 0.9),
    *("--schedule", "restarts", "--sampler", "curriculum", "--augment", "strong", "--dropout", 0.2),
    *("--accumulate", 2, "--batch-size", 3, "--resume"),
)


def wait_for(process, text):
    """Whether the text came before the output's end."""
    return any(text in line for line in process.stdout)


def kill(process):
    """torchrun starts each rank in a session of its own, so they are found through it."""
    children = Path(f"/proc/{process.pid}/task").glob("*/children")
    for pid in [*(int(pid) for file in children for pid in file.read_text().split()), process.pid]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.communicate()


def run_with_signals(monkeypatch, every, *arguments):
    """Run in this process, with a signal during every n-th step, until the run ends."""
    step, stops = Optimizer.step, 0

    def signalled_step(optimizer):
        step(optimizer)
        if optimizer.steps % every == 0:
            interrupts.requested = True

    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "step", signalled_step)
        while status := cli(*arguments):
            assert status == 130
            stops += 1
    assert stops > 1


@pytest.mark.parametrize("more", [(), ("--amp", "--schedule", "plateau", "--plateau-epochs", 1)])
def test_signals_within_epochs_change_nothing(photos, pretrained, tmp_path, monkeypatch, more):
    flags = "--data", photos, *TINY, *pretrained, *STAGES, *more, "--output-dir"
    assert cli(*flags, tmp_path / "whole") == 0
    run_with_signals(monkeypatch, 4, *flags, tmp_path / "stopped")
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")


@pytest.mark.parametrize(
    "detector",
    [
        (*DENSE, "--epochs", 2),
        (*SHARED, "--epochs", 2),
        (*CATNET, "--epochs", 1, "--box-epochs", 2, "--augment-crops"),
    ],
)
def test_detectors_resume_too(voc, tmp_path, monkeypatch, detector):
    flags = (
        "train-detector",
        "--data",
        voc,
        *detector,
        "--device",
        "cpu",
        "--resume",
        "--output-dir",
    )
    assert cli(*flags, tmp_path / "whole") == 0
    run_with_signals(monkeypatch, 5, *flags, tmp_path / "stopped")
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")


@pytest.mark.skipif(not Path("/proc").exists(), reason="finds the ranks through /proc")
@pytest.mark.parametrize("ranks", [0, 2])
def test_sigkill_at_random_moments_changes_nothing(photos, pretrained, tmp_path, ranks):
    length = "--epochs", 8 * KILLS, "--head-epochs", 6 * KILLS, "--refit-epochs", 4 * KILLS
    flags = "--data", photos, *TINY, *pretrained, *STAGES, *length, "--output-dir"
    whole = start(*flags, tmp_path / "whole", ranks=ranks)
    assert wait_for(whole, "head 1/")
    began = time.monotonic()
    assert wait_for(whole, f"refit {4 * KILLS}/")
    epoch_seconds = (time.monotonic() - began) / (18 * KILLS)
    finish(whole)
    generator = random.Random(0)
    for _ in range(KILLS):
        process = start(*flags, tmp_path / "killed", ranks=ranks)
        # Counted in epochs, since the machine's load may differ from that of the timed run.
        assert all(wait_for(process, "images/s") for _ in range(generator.randint(1, 14)))
        time.sleep(generator.uniform(0, epoch_seconds))
        kill(process)
    assert "continuing after" in finish(start(*flags, tmp_path / "killed", ranks=ranks))
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


@pytest.mark.parametrize("ranks, number", [(0, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_saves_and_says_how_to_continue(photos, tmp_path, ranks, number):
    process = start(
        "--data", photos, *TINY, "--epochs", 10000, "--output-dir", tmp_path, ranks=ranks
    )
    assert wait_for(process, "main 3/")
    os.killpg(process.pid, number)
    assert f"--output-dir {tmp_path} --resume" in process.communicate(timeout=30)[0]
    saved = torch.load(tmp_path / "last.pt", weights_only=True)["progress"]
    assert len(saved["history"]) == len((tmp_path / "metrics.jsonl").read_text().splitlines()) >= 3


@pytest.mark.skipif(not Path("/proc").exists(), reason="finds the ranks through /proc")
def test_two_machines_resume_after_one_is_killed_even_in_swapped_roles(photos, tmp_path):
    flags = "--data", photos, *TINY, "--epochs", 40, "--resume", "--output-dir"

    def agents(*folders):
        meeting = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
        return [
            start(
                *flags,
                tmp_path / name,
                ranks=1,
                launcher=[*meeting, f"--node-rank={node}"],
                env={"PODIUM_CACHE": str(tmp_path / f"cache-{name}")},
            )
            for node, name in enumerate(folders)
        ]

    finish(start(*flags, tmp_path / "whole", ranks=2))
    first, second = agents("a", "b")
    assert wait_for(first, "main 3/")
    kill(second)
    first.communicate(timeout=60)
    assert first.returncode and not (tmp_path / "a/summary.json").exists()
    said, _ = map(finish, agents("b", "a"))
    assert "continuing after" in said
    assert_same_run(tmp_path / "whole", tmp_path / "b")


def test_a_used_folder_or_another_job_is_refused_and_nothing_is_touched(
    photos, trained, tmp_path, fails
):
    run = shutil.copytree(trained, tmp_path / "run")
    before = {path.name: path.read_bytes() for path in run.iterdir()}
    flags = "--data", photos, *TINY, "--epochs", 3, "--val-share", 0.25, "--output-dir", run
    assert "already holds a run" in fails(*flags)
    assert "--epochs was 3 and is now 4" in fails(*flags, "--resume", "--epochs", 4)
    other = make_classes(tmp_path / "other", seed=1)
    assert "the images, labels or split differ" in fails(*flags[2:], "--resume", "--data", other)
    assert cli(*flags[2:], "--resume", "--data", shutil.copytree(photos, tmp_path / "moved")) == 0
    assert before == {path.name: path.read_bytes() for path in run.iterdir()}


def test_a_full_disk_leaves_the_earlier_checkpoint(photos, trained, tmp_path, fails, monkeypatch):
    save = torch.save

    class FullDisk:
        def write(self, *data):
            raise OSError(errno.ENOSPC, "No space left on device")

        flush = write

    def save_once(state, file):
        save(state, FullDisk() if (tmp_path / "last.pt").exists() else file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_once)
        message = fails(
            "--data", photos, *TINY, "--epochs", 3, "--val-share", 0.25, "--output-dir", tmp_path
        )
    assert "last.pt: No space left" in message
    assert_same_run(trained, train(photos, tmp_path, "--val-share", 0.25, "--resume"))


def test_a_checkpoint_that_holds_code_is_not_run(photos, trained, tmp_path, fails):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    run = shutil.copytree(trained, tmp_path / "run")
    (run / "report.html").unlink()
    torch.save(Payload(), run / "last.pt")
    flags = "--data", photos, *TINY, "--epochs", 3, "--val-share", 0.25, "--output-dir", run
    assert "more than tensors" in fails(*flags, "--resume")
    assert not (tmp_path / "ran").exists()


def test_a_later_change_of_defaults_refuses_no_run(photos, trained, tmp_path, monkeypatch, fails):
    flags = "--data", photos, *TINY, "--epochs", 3, "--val-share", 0.25, "--output-dir", tmp_path
    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "check", lambda *_: setattr(interrupts, "requested", True) or 0.0)
        assert cli(*flags) == 130
    config = read_json(tmp_path / "config.json")
    del config["options"]["group_augmented"]  # as in a run from before that option
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "--group-augmented was False" in fails(*flags, "--resume", "--group-augmented")
    monkeypatch.setattr(recipes, "default_recipe", lambda *_: {"lr": 0.5, "augment": "strong"})
    monkeypatch.setattr(sizes, "SMALLEST_SIDE", 99)
    assert cli(*flags, "--resume") == 0
    assert_same_run(trained, tmp_path)
