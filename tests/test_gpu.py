"""What only a GPU can show. `bash run_scripts/gpu.sh` runs these, and a benchmark."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import podium
from podium.data.loader import DeviceArray
from podium.models.backbones.base import rename
from podium.models.build import ModelOptions, build_model
from podium.models.registry import find_arch
from podium.models.sizes import fit_size
from podium.utils.distributed import Runtime
from podium.utils.training.graphs import Graphed
from podium.utils.training.optim import Optimizer
from tests.helpers import (
    TINY_CNN,
    cli,
    finish,
    history,
    make_classes,
    read_csv,
    read_json,
    start,
    train,
    weights,
)
from tests.test_detect import CATNET, DENSE, SHARED, train_detector
from tests.test_resume import run_with_signals

pytestmark = pytest.mark.gpu
ON_GPU = "--device", "cuda", "--amp", "--epochs", 6, "--val-share", 0.25
FAMILIES = (
    *("tiny_cnn", "dinov2_small", "pnasnet5large", "nasnetalarge", "inception_resnet_v2"),
    *("resnet18", "densenet121", "efficientnet_b0", "mobilenet_v3_small"),
    *("convnext_tiny", "inception_v3", "maxvit_t", "swin_t", "vit_b_32", "rivers_cnn"),
    *("alexnet", "squeezenet1_1", "googlenet", "mnasnet0_5", "shufflenet_v2_x0_5"),
    "regnet_y_400mf",
)


@pytest.fixture(scope="module")
def random_dinov2(tmp_path_factory):
    """Flags that get the recipes for a pretrained DINOv2, with nothing to download."""
    path = tmp_path_factory.mktemp("weights") / "dinov2.safetensors"
    torch.manual_seed(0)
    state = find_arch("dinov2_small").builder().layers().state_dict()
    state = rename(state, {r"^block12\.norm\.": "norm.", r"\.block\.": "."})
    save_file(state, path)
    return "--weights", path, "--image-size", 56, "--epochs", 5, "--val-share", 0.25


@pytest.fixture
def replays(monkeypatch):
    """Gains an item whenever a CUDA graph is replayed."""
    replay, calls = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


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


def test_the_default_recipe_learns_under_torchrun(photos, random_dinov2, tmp_path):
    flags = "--data", photos, *random_dinov2, "--output-dir", tmp_path
    assert "effort standard" in finish(start(*flags, ranks=torch.cuda.device_count()))
    assert [record["stage"] for record in history(tmp_path)][-2:] == ["main", "probe"]
    assert read_json(tmp_path / "summary.json")["val"]["accuracy"] > 0.9


def test_merged_tokens_learn_from_cached_features(photos, random_dinov2, tmp_path, replays):
    flags = "--effort", "quick", "--token-merge", 0.5, "--cuda-graphs", "--output-dir", tmp_path
    assert cli("--data", photos, *random_dinov2, *flags) == 0 and replays
    assert read_json(tmp_path / "summary.json")["val"]["accuracy"] > 0.9


def test_the_default_network_learns_through_its_class_token(photos, tmp_path):
    flags = "--arch", "dinov2_small", "--weights", "none", "--head", "token", "--patch-drop", 0.5
    run = train(photos, tmp_path, *ON_GPU, *flags, "--settle-epochs", 2, "--lr", 1e-4)
    assert read_json(run / "summary.json")["val"]["accuracy"] > 0.9


@pytest.mark.parametrize("arch", FAMILIES)
def test_cuda_gives_the_cpus_gradients(arch, monkeypatch):
    """In float64 and without dropout, so that any difference is a wrong kernel."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # Earlier commands turn it on.
    model, gradients = build_model(ModelOptions(arch, "none"), 3).double().eval(), []
    images = torch.rand(2, 3, *fit_size(find_arch(arch), (84, 84))).double()
    for device in map(torch.device, ("cpu", "cuda")):
        placed = copy.deepcopy(model).place(device)
        placed(images.to(device)).square().sum().backward()
        gradients.append([group_gradient(group) for group in placed.groups.values()])
    for expected, found in zip(*gradients, strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()


def group_gradient(group):
    return torch.cat([p.grad.flatten().cpu() for p in group.parameters()])


def test_pnasnet_trains_under_torchrun_at_its_own_size(tmp_path):
    data, ranks = make_classes(tmp_path / "data", 32), torch.cuda.device_count()
    flags = "--arch", "pnasnet5large", "--weights", "none", "--image-size", 331, "--epochs", 2
    output = finish(start("--data", data, *flags, "--output-dir", tmp_path / "run", ranks=ranks))
    assert f"{ranks} x {torch.cuda.get_device_name()}" in output
    assert np.isfinite([record["val_loss"] for record in history(tmp_path / "run")]).sum() == 2


def test_the_ships_recipes_step_fits_in_8_gb(tmp_path, capsys):
    data = make_classes(tmp_path / "data", 24)
    flags = "--arch", "pnasnet5large", "--weights", "none", "--image-size", 331, "--head", "mlp"
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    # An 8 GB card has about 7 GB left beside a desktop and CUDA's own context.
    torch.cuda.set_per_process_memory_fraction(min(1.0, 7e9 / total))
    try:
        train(data, tmp_path / "run", *ON_GPU, *flags, "--batch-size", 32, "--epochs", 1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "runs in parts" in capsys.readouterr().out


def test_a_stopped_run_resumes_and_predicts_as_a_cpu_does(photos, tmp_path, monkeypatch):
    run = tmp_path / "run"
    flags = "--data", photos, *TINY_CNN, *ON_GPU, "--checkpoint-activations", "--output-dir", run
    run_with_signals(monkeypatch, 7, *flags, "--resume")
    assert len(history(run)) == 6 and read_json(run / "summary.json")["val"]["accuracy"] > 0.9
    on_gpu, on_cpu = (podium.load(run, device).predict(photos) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu.probabilities, on_cpu.probabilities, atol=0.05)


@pytest.mark.parametrize(
    "flags",
    [
        "--dropout 0.3 --accumulate 2",
        "--head mlp --resize-from 0.5 --batch-size 2 --lr 1e-3 --clip 1",
    ],
)
def test_replayed_graphs_train_as_plain_passes_do(photos, tmp_path, monkeypatch, replays, flags):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    flags = *ON_GPU, "--batch-size", 3, "--optimizer", "sgd", "--best-by", "last", *flags.split()
    plain = weights(train(photos, tmp_path / "plain", *flags))
    assert not replays
    graphed = weights(train(photos, tmp_path / "graphed", *flags, "--cuda-graphs"))
    torch.testing.assert_close(graphed, plain)
    assert len(replays) > 40


@pytest.mark.parametrize(
    "scale", [lambda x: float(x.detach().max()), lambda _: float(torch.rand(()))]
)
def test_a_network_that_asks_the_host_is_not_recorded(scale):
    class Asking(torch.nn.Linear):
        def forward(self, x, start):
            return super().forward(x) * scale(x)

    graphed = Graphed(Asking(2, 2).cuda(), warm_up=2)
    for _ in range(4):
        graphed(torch.rand(3, 2, device="cuda"), start=0).sum().backward()
    assert graphed.recording is None


def test_a_compiled_step_learns(photos, tmp_path):
    run = train(photos, tmp_path, *ON_GPU, "--compile")
    assert read_json(run / "summary.json")["val"]["accuracy"] > 0.9


def test_torchrun_trains_on_every_gpu_and_a_cpu_opens_the_run(photos, pretrained, tmp_path):
    flags = "--data", photos, *TINY_CNN, *ON_GPU, *pretrained, "--head-epochs", 2, "--batch-size", 2
    flags += ("--cuda-graphs",)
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
    "flags",
    [
        (*DENSE, "--epochs", 24),
        (*DENSE, "--epochs", 24, "--cuda-graphs"),
        (*SHARED, "--epochs", 14),
        (*CATNET, "--epochs", 3, "--lr", 5e-4, "--augment-crops"),
    ],
)
def test_detectors_learn(voc, tmp_path, replays, flags):
    run = train_detector(voc, tmp_path, *flags, "--classes", "box", "--device", "cuda", "--amp")
    assert bool(replays) == ("--cuda-graphs" in flags)
    assert read_json(run / "summary.json")["test"]["ap50"] > 0.5
    assert cli("detect", run, "--data", voc / "JPEGImages", "--output-dir", run / "found") == 0
    assert read_csv(run / "found/detections.csv")
