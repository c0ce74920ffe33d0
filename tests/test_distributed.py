"""Two ranks under torchrun, on CPUs."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import (
    ROOT,
    TINY,
    assert_same_run,
    finish,
    held_out,
    make_classes,
    read_csv,
    read_json,
    start,
    train,
    weights,
)
from tests.test_detect import DENSE


def test_two_ranks_take_the_steps_of_one_with_twice_the_batch(photos, pretrained, tmp_path):
    # Without BatchNorm in training mode the gradient is the same. 43 images split unevenly.
    flags = (
        *pretrained,
        "--freeze",
        3,
        "--head-epochs",
        1,
        "--augment",
        "none",
        "--optimizer",
        "sgd",
        "--best-by",
        "last",
    )
    flags += "--sampler", "balanced", "--epochs", 2
    one = train(photos, tmp_path / "one", *flags, "--batch-size", 16)
    finish(start("--data", photos, *TINY, *flags, "--output-dir", tmp_path / "two", ranks=2))
    torch.testing.assert_close(weights(tmp_path / "two"), weights(one), atol=1e-3, rtol=0)


def test_layers_unfrozen_later_stay_in_step_and_scores_do_not_depend_on_ranks(
    photos, pretrained, tmp_path
):
    flags = *pretrained, "--head-epochs", 1, "--epochs", 2, "--batch-size", 2, "--best-by", "last"
    run = tmp_path / "run"
    finish(start("--data", photos, *TINY, *flags, "--output-dir", run, ranks=2))
    # The second rank scored a share of validation, so this holds only if its weights were equal.
    (tmp_path / "val.txt").write_text("\n".join(read_json(run / "split.json")["val"]))
    predict = (
        "predict",
        run,
        "--data",
        tmp_path / "val.txt",
        "--image-dir",
        photos,
        "--batch-size",
        2,
    )
    predict += "--probabilities", "--device", "cpu", "--output"
    finish(start(*predict, tmp_path / "one.csv"))
    finish(start(*predict, tmp_path / "two.csv", ranks=2))
    assert (tmp_path / "one.csv").read_bytes() == (tmp_path / "two.csv").read_bytes()
    stored = held_out(run)
    shares = [
        [float(row[name]) for name in stored.classes] for row in read_csv(tmp_path / "one.csv")
    ]
    np.testing.assert_allclose(shares, stored.probabilities, atol=1e-5)


def test_too_few_images_for_the_ranks_is_said_once(tmp_path):
    data = make_classes(tmp_path / "data", 1)
    process = start(
        "--data", data, *TINY, "--val-share", 0, "--output-dir", tmp_path / "run", ranks=2
    )
    assert process.communicate(timeout=120)[0].count("3 training image(s) are too few") == 1


def test_a_detector_trains_on_two_ranks(voc, tmp_path):
    flags = "--data", voc, *DENSE, "--epochs", 24, "--batch-size", 2, "--device", "cpu"
    finish(start("train-detector", *flags, "--output-dir", tmp_path, ranks=2))
    assert read_json(tmp_path / "summary.json")["test"]["ap50"] > 0.8


@pytest.mark.skipif(not Path("/proc").exists(), reason="lists the threads through /proc")
def test_no_thread_of_the_process_group_outlives_a_command(photos, tmp_path):
    """One that does may abort the process while Python exits, after a run has succeeded."""
    (script := tmp_path / "threads.py").write_text(
        "import pathlib, sys, main\n"
        "assert main.main(sys.argv[1:]) == 0\n"
        "names = [p.read_text() for p in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "assert names and not any('gloo' in name for name in names), names\n"
    )
    flags = "--data", photos, *TINY, "--epochs", 1, "--output-dir", tmp_path / "run"
    finish(start(*flags, ranks=2, script=script, env={"PYTHONPATH": str(ROOT)}))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_script_trains_twice_through_ddp(photos, tmp_path, ranks):
    (script := tmp_path / "twice.py").write_text(
        "import sys, torch, main, podium\n"
        "kinds, hook = set(), torch.nn.modules.module.register_module_forward_pre_hook\n"
        "hook(lambda module, _: kinds.add(type(module)))\n"
        "for name in 'ab':\n"
        "    options = dict(arch='tiny_cnn', epochs=1, batch_size=8, device='cpu')\n"
        "    model = podium.train(data=sys.argv[1], output_dir=sys.argv[2] + name, **options)\n"
        "    assert len(model.predict(sys.argv[1]).ids) == 48\n"
        "assert torch.nn.parallel.DistributedDataParallel in kinds\n"
    )
    finish(
        start(photos, tmp_path / "run-", ranks=ranks, script=script, env={"PYTHONPATH": str(ROOT)})
    )
    assert_same_run(tmp_path / "run-a", tmp_path / "run-b")
