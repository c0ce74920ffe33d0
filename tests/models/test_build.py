import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torchvision.models import resnet18

from podium.models.build import ModelOptions, build_model, has_weights
from podium.models.registry import find_arch
from podium.utils.errors import UserError


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "resnet18.pth"
    torch.save(resnet18().state_dict(), path)
    return ModelOptions("resnet18", str(path))


@pytest.mark.parametrize(
    ("arch", "head", "features"),
    [
        ("tiny_cnn", "linear", 64),
        ("tiny_cnn", "mlp", 64),
        ("rivers_cnn", "concat", 64),
        ("resnet18", "mlp", 1000),
        ("dinov2_small", "concat", 768),
        ("pnasnet5large", "linear", 4320),
    ],
)
@torch.no_grad()
def test_runs_from_any_group_at_the_smallest_size(arch, head, features):
    model = build_model(ModelOptions(arch, "none", head), 5).eval()
    side = find_arch(arch).min_size
    images = torch.rand(2, 3, side, 2 * side)
    logits = model(images)
    assert logits.shape == (2, 5)
    assert model(images, stop=-1).shape == (2, features)
    for k in range(1, len(model.groups)):
        cached = model(images, stop=k)
        before = cached.clone()
        torch.testing.assert_close(model(cached, start=k), logits)
        assert torch.equal(cached, before)


def test_stored_names():
    model = build_model(ModelOptions("resnet18", "none"), 5)
    assert list(model.groups) == ["stem", "layer1", "layer2", "layer3", "layer4", "head"]
    keys = {"mean", "groups.stem.conv.weight", "groups.layer4.1.bn2.bias", "groups.head.out.bias"}
    assert keys <= set(model.state_dict())


@pytest.mark.parametrize("head", ["linear", "mlp", "concat"])
def test_a_stored_model_reopens_without_its_weights(head, pretrained):
    options = replace(pretrained, head=head)
    model = build_model(options, 3, 4, ([0.1] * 4, [0.3] * 4)).eval()
    reopened = build_model(replace(options, weights="none"), 3, 4).eval()
    reopened.load_state_dict(model.state_dict())
    images = torch.rand(2, 4, 32, 32)
    assert torch.equal(reopened(images), model(images))
    model(images).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_extra_bands_keep_the_rgb_response_and_can_be_learned(pretrained):
    rgb, wide = (build_model(pretrained, 2, bands).eval() for bands in (3, 6))
    images = torch.rand(2, 6, 32, 32)
    torch.testing.assert_close(wide(images, stop=-1), rgb(images[:, :3], stop=-1))
    wide(images).sum().backward()
    assert wide.groups["stem"].conv.weight.grad[:, 3:].any()


@pytest.mark.parametrize("bands", [1, 2])
def test_fewer_bands_keep_the_response_to_grey(bands, pretrained):
    rgb, narrow = (build_model(pretrained, 2, n, ([0.4] * n, [0.2] * n)) for n in (3, bands))
    grey = torch.rand(2, 1, 32, 32)
    expected = rgb.eval()(grey.repeat(1, 3, 1, 1), stop=1)
    actual = narrow.eval()(grey.repeat(1, bands, 1, 1), stop=1)
    torch.testing.assert_close(actual, expected)
    assert build_model(pretrained, 2, bands).mean.shape == (bands, 1, 1)


def test_rivers_cnn_learns_a_faint_fourth_band_at_the_recipes_lr():
    model = build_model(ModelOptions("rivers_cnn"), 1, bands=4)
    optimiser = torch.optim.AdamW(model.parameters(), 0.01)

    def batch():
        images, targets = 0.04 * torch.rand(16, 4, 64, 64), torch.arange(16.0) % 2
        images[1::2, 3, :, 24:40] = 0
        return images, targets

    for _ in range(130):  # BatchNorm needs this long to forget its first variance of 1
        images, targets = batch()
        optimiser.zero_grad()
        F.binary_cross_entropy_with_logits(model(images)[:, 0], targets).backward()
        optimiser.step()
    images, targets = batch()
    assert torch.equal(model.eval()(images)[:, 0] > 0, targets > 0)


def test_has_weights():
    assert has_weights(ModelOptions())
    assert has_weights(ModelOptions("tiny_cnn", "file.pth"))
    assert not has_weights(ModelOptions("tiny_cnn"))
    assert not has_weights(ModelOptions(weights="none"))


@pytest.mark.parametrize(
    ("name", "hint"),
    [("resnet5O", "mean resnet50"), ("PNASNet", "mean pnasnet5large"), ("?", "choose from")],
)
def test_unknown_arch_gets_a_hint(name, hint):
    with pytest.raises(UserError, match=hint):
        find_arch(name)


def test_slow_libraries_load_only_when_needed():
    code = (
        "import sys, main; from podium.models.build import *;"
        "build_model(ModelOptions('tiny_cnn'), 2);"
        "assert not {'torchvision', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
