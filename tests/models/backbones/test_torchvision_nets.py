import re

import pytest
import torch
from torchvision import models

from podium.models.build import ModelOptions, build_model
from podium.models.registry import ARCHS


def old_keys(state):
    """Keys as torchvision's published files have them."""
    rules = {
        r"(denselayer\d+\.(?:norm|conv))([12])": r"\1.\2",
        r"(encoder_layer_\d+\.mlp)\.0": r"\1.linear_1",
        r"(encoder_layer_\d+\.mlp)\.3": r"\1.linear_2",
    }
    for old, new in rules.items():
        state = {re.sub(old, new, key): tensor for key, tensor in state.items()}
    return {key: tensor for key, tensor in state.items() if "num_batches" not in key}


@pytest.fixture
def quick_init(monkeypatch):
    """The truncated normal takes seconds, and any random values serve a comparison."""
    monkeypatch.setattr(
        torch.nn.init, "trunc_normal_", lambda x, std, **_: x.data.uniform_(-2 * std, 2 * std)
    )


@pytest.mark.parametrize(
    "arch",
    [
        "alexnet",
        "convnext_tiny",
        "densenet121",
        "efficientnet_b0",
        "maxvit_t",
        "mnasnet0_5",
        "mobilenet_v2",
        "mobilenet_v3_small",
        "regnet_y_400mf",
        "resnet18",
        "shufflenet_v2_x0_5",
        "squeezenet1_1",
        "swin_v2_t",
        "vit_b_32",
    ],
)
def test_family_computes_what_torchvision_does(arch, ours_from, assert_same, quick_init):
    size = (224, 224) if ARCHS[arch].fixed_size else (64, 75)
    reference = models.get_model(arch)
    model = ours_from(reference, arch, size, old_keys)
    assert_same(model, reference, size)
    with torch.no_grad():
        x = model(torch.rand(1, 3, *size), stop=1)
        for group in list(model.groups.values())[1:]:
            before, output = x.clone(), group(x)
            assert torch.equal(x, before), "a cached input would be spoilt"
            x = output


@pytest.mark.parametrize("arch", ["googlenet", "inception_v3"])
def test_inceptions_drop_their_aux_heads_and_keep_their_scaling(arch, ours_from, assert_same):
    reference = models.get_model(arch, transform_input=True, init_weights=False)
    model = ours_from(reference, arch, (107, 107))
    imagenet = build_model(ModelOptions("squeezenet1_1", "none"), 2)
    assert_same(model, lambda x: reference((x / 2 + 0.5 - imagenet.mean) / imagenet.std), (75, 96))


def test_every_torchvision_classifier_has_a_true_row():
    for name in models.list_models(models):
        arch = ARCHS[name]
        if arch.weights.isupper():
            preset = models.get_model_weights(name)[arch.weights].transforms()
            assert [arch.size] == preset.crop_size, name
            if name not in ("googlenet", "inception_v3"):
                assert (list(arch.mean), list(arch.std)) == (preset.mean, preset.std), name


@pytest.mark.parametrize("head", ["linear", "concat"])
@pytest.mark.parametrize(
    "arch", ["vgg11_bn", "squeezenet1_0", "mobilenet_v3_large", "convnext_tiny", "swin_t"]
)
def test_heads_fit_the_unusual_endings(arch, head):
    with torch.device("meta"):
        model = build_model(ModelOptions(arch, "none", head), 7, bands=4).eval()
        assert model(torch.empty(2, 4, 32, 64)).shape == (2, 7)
