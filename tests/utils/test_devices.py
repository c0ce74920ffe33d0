import pytest
import torch

import podium
from podium.models.config import TrainConfig
from podium.utils.devices import find_device
from podium.utils.distributed import Runtime
from podium.utils.errors import UserError
from podium.utils.run import Run, with_effort


@pytest.fixture
def card(monkeypatch):
    """One card, whose first kernel fails with the given words."""

    def install(words):
        def kernel(*_, **__):
            raise RuntimeError(words)

        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
        monkeypatch.setattr(torch, "ones", kernel)

    return install


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("The NVIDIA driver on your system is too old (found version 12020).", "NVIDIA driver for"),
        ("CUDA error: no kernel image is available for execution on the device\nmore", "sm_61"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "free and working"),
    ],
)
def test_a_card_that_torch_cannot_use_stops_with_the_remedy(card, words, remedy):
    card(words)
    with pytest.raises(UserError, match=f"{remedy}.*--device cpu"):
        find_device(None)
    assert find_device("cpu").type == "cpu"


def test_more_ranks_than_cards_are_refused(card):
    card("")
    with pytest.raises(UserError, match=r"2 GPU\(s\) needed and 1 found"):
        find_device(None, 0, 2)


def test_mps_is_taken_only_when_it_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (find_device(None).type, find_device("mps").type) == ("cpu", "mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="Mac"):
        find_device("mps")


@pytest.fixture
def bf16(monkeypatch):
    """Says whether this CPU has bf16."""
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    return lambda has: monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has)


def test_a_run_keeps_to_float32_if_it_was_trained_in_it(bf16, photos, trained, tmp_path):
    def precision(run, amp=None):
        return podium.load(run, "cpu", amp).runtime.amp

    bf16(True)
    podium.train(data=photos, output_dir=tmp_path, arch="tiny_cnn", epochs=1, device="cpu")
    assert (precision(tmp_path), precision(tmp_path, amp=False)) == (torch.bfloat16, None)
    assert (precision(trained), precision(trained, amp=True)) == (None, torch.bfloat16)
    bf16(False)
    assert precision(tmp_path) is None


def test_the_effort_suits_the_device_unless_it_is_typed_or_stored(trained):
    cpu, cuda = (Runtime(torch.device(name)) for name in ("cpu", "cuda"))
    assert [with_effort({}, runtime)["effort"] for runtime in (cpu, cuda)] == ["quick", "standard"]
    assert with_effort({"effort": "best"}, cuda)["effort"] == "best"
    assert Run(trained, cuda).resumed({}, TrainConfig, "classification")["effort"] == "quick"
