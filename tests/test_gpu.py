"""What only a GPU can show. Run with `bash run_scripts/test.sh -m gpu`."""

import numpy as np
import pytest
import torch

from podium.data.loader import DeviceArray
from podium.utils.distributed import Runtime
from podium.utils.training.optim import Optimizer
from tests.helpers import TINY, cli, finish, read_csv, read_json, start, train
from tests.test_detect import CATNET, SHARED, train_detector

pytestmark = pytest.mark.gpu
ON_GPU = "--device", "cuda", "--epochs", 6, "--val-share", 0.25


@pytest.mark.parametrize("bf16", [True, False])
def test_amp_learns_without_waiting_for_the_device(photos, tmp_path, monkeypatch, bf16):
    begin, step = Optimizer.begin, Optimizer.step

    def strict_begin(optimizer, *arguments):
        torch.cuda.set_sync_debug_mode("error" if optimizer.steps > 1 else "default")
        begin(optimizer, *arguments)

    def strict_step(optimizer):
        step(optimizer)
        torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Optimizer, "begin", strict_begin)
    monkeypatch.setattr(Optimizer, "step", strict_step)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: bf16)
    try:
        run = train(photos, tmp_path, *ON_GPU, "--augment", "strong", "--clip", 1, "--ema", 0.99)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert read_json(run / "summary.json")["val"]["accuracy"] > 0.9


def test_the_default_network_learns_through_its_class_token(photos, tmp_path):
    flags = "--arch", "dinov2_small", "--weights", "none", "--head", "token", "--patch-drop", 0.5
    run = train(photos, tmp_path, *ON_GPU, *flags, "--settle-epochs", 2, "--lr", 1e-4)
    assert read_json(run / "summary.json")["val"]["accuracy"] > 0.9


def test_a_compiled_step_learns(photos, tmp_path):
    run = train(photos, tmp_path, *ON_GPU, "--compile")
    assert read_json(run / "summary.json")["val"]["accuracy"] > 0.9


def test_torchrun_trains_on_every_gpu_and_a_cpu_opens_the_run(photos, pretrained, tmp_path):
    flags = "--data", photos, *TINY, *ON_GPU, *pretrained, "--head-epochs", 2, "--batch-size", 2
    finish(start(*flags, "--output-dir", tmp_path, ranks=torch.cuda.device_count()))
    assert (
        cli(
            "predict", tmp_path, "--data", photos, "--device", "cpu", "--output", tmp_path / "p.csv"
        )
        == 0
    )
    assert all(row["image"].startswith(row["label"]) for row in read_csv(tmp_path / "p.csv"))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_a_resident_store_reads_as_the_map_does(dtype):
    array, rows = (
        (np.random.default_rng(0).random((9, 4, 5, 3)) * 255).astype(dtype),
        np.array([7, 0, 7]),
    )
    read = DeviceArray(array, Runtime(torch.device("cuda", 0))).read(rows)
    assert np.array_equal(read.permute(0, 2, 3, 1).cpu().numpy(), array[rows])


@pytest.mark.parametrize(
    "flags", [(*SHARED, "--epochs", 14), (*CATNET, "--epochs", 3, "--lr", 5e-4)]
)
def test_detectors_learn(voc, tmp_path, flags):
    run = train_detector(voc, tmp_path, *flags, "--classes", "box", "--device", "cuda")
    assert read_json(run / "summary.json")["test"]["ap50"] > 0.5
