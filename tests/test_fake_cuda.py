"""The commands on a CUDA device with no card. It cannot run backward, NCCL or any real kernel."""

from collections import Counter
from itertools import pairwise

import pytest
import torch

from podium.models.build import ModelOptions, build_model
from podium.utils.training.meter import Meter
from tests.fake_cuda import fake_card
from tests.helpers import TINY_CNN, cli, history, make_voc, read_json
from tests.test_detect import CATNET, DENSE, SHARED

pytestmark = [
    pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch"),
    pytest.mark.skipif(torch.__version__ < "2.10", reason="its fake tensors need a driver"),
    pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor"),
]
CUDA, GIB = ("--device", "cuda"), 2**30
SHIPS = (
    "--head mlp --augment none --flip 0.5 --brightness 0.1 --contrast 0.1 --saturation 0.1 "
    "--hue 0.1 --rotate 15 --shift 0.3 --scale 0.5,1.5 --optimizer adam --sampler curriculum"
)


@pytest.fixture
def card(tmp_path, monkeypatch):
    monkeypatch.setenv("PODIUM_CACHE", str(tmp_path / "cache"))  # Its features are not real.
    with fake_card() as fake:
        yield fake


@pytest.fixture
def steps(card, tmp_path, monkeypatch):
    """Runs a training command. No step may wait for the card, or launch more than `most`."""

    def run(*arguments, most):
        marks, step = [], Meter.step

        def marked(meter):
            step(meter)
            marks.append((meter.state.step, card.launches.total(), len(card.waits)))

        monkeypatch.setattr(Meter, "step", marked)
        assert cli(*arguments, *CUDA, "--output-dir", tmp_path / "run") == 0
        within_epochs = [(a, b) for a, b in pairwise(marks) if b[0] > 1]
        assert within_epochs
        for before, after in within_epochs:
            assert not card.waits[before[2] : after[2]]
            assert after[1] - before[1] <= most
        return tmp_path / "run"

    return run


def test_the_fake_card_notices_a_device_mix_and_a_wait(card):
    values = torch.ones(3, device="cuda:0")
    with pytest.raises(RuntimeError, match=r"(?i)device"):
        values + torch.ones(3)
    assert values.sum() > 0 and values.cpu().is_cpu and torch.ones(3).to("cuda:0").is_cuda
    assert card.waits == ["item", "copy to the host", "blocking copy to the card"]


@pytest.mark.parametrize(
    ("flags", "most"),
    [
        (SHIPS, 170),
        ("--augment strong --ema 0.9 --clip 1 --optimizer sgd --checkpoint-activations", 260),
        ("--augment aerial --sampler top-up --accumulate 2 --optimizer rmsprop --no-amp", 400),
    ],
)
def test_train(photos, steps, flags, most):
    steps("--data", photos, *TINY_CNN, "--epochs", 1, "--batch-size", 11, *flags.split(), most=most)


@pytest.mark.parametrize(
    ("flags", "effort", "most"),
    [("", "standard", 530), ("--effort quick --token-merge 0.6", "quick", 173)],
)
def test_the_default_recipes(photos, dinov2, steps, flags, effort, most):
    run = steps("--data", photos, "--image-size", 42, "--epochs", 1, *flags.split(), most=most)
    assert read_json(run / "config.json")["options"]["effort"] == effort
    assert [record["stage"] for record in history(run)] == ["main", "probe", "refit"]


@pytest.mark.parametrize(
    ("flags", "most"),
    [
        (DENSE, 2014),
        ((*SHARED, "--proposals", 8), 205),
        ((*CATNET, "--proposals", 8, "--box-epochs", 1, "--mining-rounds", 1), 189),
        ((*CATNET, "--proposals", 8, "--box-epochs", 1, "--augment-crops"), 229),
    ],
)
def test_detectors(steps, tmp_path, flags, most):
    voc = make_voc(tmp_path / "voc", 6, 2)
    flags = *flags, "--epochs", 1, "--batch-size", 2 if flags == DENSE else 8
    run = steps("train-detector", "--data", voc, *flags, most=most)
    images = voc / "JPEGImages" / "000.jpg"
    assert cli("detect", run, "--data", images, *CUDA, "--output-dir", tmp_path / "found") == 0


def test_the_commands_that_do_not_train(photos, trained, card, tmp_path):
    for arguments in (
        ("predict", trained, "--data", photos, "--tta", 3, "--output", tmp_path / "labels.csv"),
        ("compare", trained, "--tta", 2),
        ("find-lr", "--data", photos, *TINY_CNN, "--steps", 10, "--output-dir", tmp_path / "lr"),
    ):
        card.launches.clear()
        assert cli(*arguments, *CUDA) == 0 and card.launches["convolution"]


def test_inspect_probes_on_the_card(photos, dinov2, card, tmp_path):
    assert cli("inspect", "--data", photos, *CUDA, "--output-dir", tmp_path / "page") == 0
    assert card.launches["convolution"]


def test_a_busy_large_card_still_takes_a_small_network(photos, card, tmp_path, monkeypatch):
    free, empty = 2 * GIB, torch.empty

    def limited(*size, **options):
        if (tensor := empty(*size, **options)).nbytes > free:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return tensor

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 80 * GIB))
    monkeypatch.setattr(torch, "empty", limited)
    flags = *TINY_CNN, *CUDA, "--epochs", 1, "--batch-size", 48, "--val-share", 0
    assert cli("--data", photos, *flags, "--output-dir", tmp_path / "run") == 0


def test_every_pass_of_an_epoch_has_one_shape(photos, card, tmp_path):
    shapes = Counter()

    def note(layer, inputs):
        if layer.training and getattr(layer, "in_channels", 0) == 3:
            shapes[len(inputs[0])] += 1

    flags = *TINY_CNN, *CUDA, "--epochs", 1, "--val-share", 0, "--batch-size", 10
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        assert cli("--data", photos, *flags, "--output-dir", tmp_path / "run") == 0
    assert shapes == {10: 1 + 5}  # the trial, and 48 images in five steps


@pytest.mark.parametrize(("recompute", "budget"), [(False, 13.5), (True, 1)])
def test_pnasnets_saved_activations(card, recompute, budget):
    with torch.device("meta"):
        model = build_model(ModelOptions("pnasnet5large", "none"), 5)
    model = model.place(torch.device("meta")).to_empty(device="cuda:0")
    model.recompute, saved = recompute, {}

    def keep(tensor):
        saved[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with hooks, torch.autocast("cuda", torch.bfloat16):
        logits = model(torch.empty(32, 3, 331, 331, device="cuda:0"))
    assert logits.dtype == torch.float32
    assert budget / 2 < sum(saved.values()) / GIB < budget
