"""Fitting a step to the memory, on a CPU whose network fails as a small card would."""

import pytest
import torch

from podium.models import fitting
from podium.models.build import ModelOptions, build_model
from podium.models.network import Network
from podium.utils.interrupts import interrupts
from podium.utils.training.optim import Optimizer
from tests.helpers import TINY, assert_same_run, cli, history, train, weights


@pytest.fixture
def card(monkeypatch):
    """Sets how many images fit in a training pass, and gives the sizes of those that did."""
    forward = Network.forward

    def limit(most):
        sizes = []

        def limited(model, images, *context, **groups):
            outputs = forward(model, images, *context, **groups)  # BatchNorm has moved by now.
            if model.training:
                if len(images) > most:
                    raise torch.OutOfMemoryError("CUDA out of memory")
                sizes.append(len(images))
            return outputs

        monkeypatch.setattr(fitting, "TRIED_ON", ("cpu",))
        monkeypatch.setattr(Network, "forward", limited)
        return sizes

    return limit


def test_trying_a_step_changes_nothing(photos, trained, tmp_path, card):
    card(8)
    assert_same_run(train(photos, tmp_path, "--val-share", 0.25), trained)


def test_split_batches_give_the_same_updates(photos, pretrained, tmp_path, card, capsys):
    # BatchNorm is frozen, since it alone depends on which images share a pass.
    flags = *pretrained, "--freeze", 3, "--optimizer", "sgd", "--batch-size", 11, "--mixup", 0.5
    flags += "--accumulate", 2, "--best-by", "last"
    whole = train(photos, tmp_path / "whole", *flags)
    sizes = card(4)
    split = train(photos, tmp_path / "split", *flags)
    assert set(sizes) == {3} and "parts of up to 3" in capsys.readouterr().out
    torch.testing.assert_close(weights(split), weights(whole), atol=1e-5, rtol=0)
    assert history(split) == [pytest.approx(record, abs=1e-5) for record in history(whole)]


def test_a_resumed_run_keeps_its_parts_on_a_larger_card(photos, tmp_path, card, monkeypatch):
    card(4)
    whole = train(photos, tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "check", lambda *_: setattr(interrupts, "requested", True) or 0.0)
        assert cli("--data", photos, *TINY, "--epochs", 3, "--output-dir", tmp_path / "run") == 130
    card(100)
    assert_same_run(train(photos, tmp_path / "run", "--resume"), whole)


def test_a_card_that_fits_nothing_names_the_options(photos, tmp_path, card, fails):
    card(1)
    assert "--image-size" in fails("--data", photos, *TINY, "--output-dir", tmp_path)


@pytest.mark.parametrize("head", ["linear", "mlp", "concat"])
def test_logits_stay_in_float32_under_amp(head):
    model = build_model(ModelOptions("tiny_cnn", head=head), 50).eval()
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(torch.rand(2, 3, 8, 8))
    assert logits.dtype == torch.float32 and (logits != logits.bfloat16()).any()
