import pytest
import torch

from podium.utils.devices import find_device
from podium.utils.errors import UserError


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
