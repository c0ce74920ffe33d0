import re

import pytest
import timm
import torch
import torch.nn.functional as F

from podium.models.backbones import separable
from podium.models.build import ModelOptions, build_model
from podium.models.registry import find_arch
from podium.models.weights import WeightsUnavailable, find_weights, read_state


@pytest.mark.parametrize(
    ("arch", "sizes"),
    [
        ("pnasnet5large", [(64, 64), (75, 102), (32, 32)]),
        ("nasnetalarge", [(64, 64), (75, 102)]),
        ("inception_resnet_v2", [(107, 107), (75, 120)]),
        ("efficientnet_b3", [(64, 64), (75, 102)]),
    ],
)
def test_cnn_computes_what_timm_does(arch, sizes, ours_from, assert_same):
    reference = timm.create_model(arch)
    model = ours_from(reference, arch, sizes[0])
    for size in sizes:
        assert_same(model, reference, size)


@pytest.mark.parametrize("arch", ["resnext50_32x4d", "densenet121", "inception_v3", "vgg11_bn"])
def test_timms_copy_of_torchvisions_weights_fits(arch):
    with torch.device("meta"):
        state, ours = timm.create_model(f"{arch}.tv_in1k").state_dict(), find_arch(arch).builder()
    shapes = [
        {k: v.shape for k, v in s.items()}
        for s in (ours.convert(state), ours.layers().state_dict())
    ]
    assert shapes[0] == shapes[1]


def class_and_mean(vit):
    def features(images):
        tokens = vit.forward_features(images)
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)

    return features


def as_transformers(state):
    """The same tensors under the keys of facebook/dinov2-*."""
    names = {
        "^cls_token": "embeddings.cls_token",
        "^pos_embed": "embeddings.position_embeddings",
        "^patch_embed.proj": "embeddings.patch_embeddings.projection",
        "^blocks": "encoder.layer",
        "^norm": "layernorm",
        "attn.proj": "attention.output.dense",
        r"ls(\d).gamma": r"layer_scale\1.lambda1",
    }
    renamed = {"embeddings.mask_token": torch.zeros(1, 384)}
    for key, tensor in state.items():
        for old, new in names.items():
            key = re.sub(old, new, key)
        if "qkv" not in key:
            renamed[key] = tensor
            continue
        for part, third in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
            renamed[key.replace("attn.qkv", f"attention.attention.{part}")] = third.clone()
    return renamed


@pytest.mark.parametrize("layout", [dict, as_transformers])
def test_dinov2_computes_what_timm_does(layout, ours_from, assert_same):
    reference = timm.create_model(
        "vit_small_patch14_dinov2", dynamic_img_size=True, weight_init="skip"
    )
    torch.nn.init.normal_(reference.pos_embed, std=0.3)
    torch.nn.init.normal_(reference.cls_token, std=0.3)
    model = ours_from(reference, "dinov2_small", (56, 56), layout)
    for size in [(56, 56), (42, 98)]:
        assert_same(model, class_and_mean(reference), size)


@pytest.mark.parametrize(
    "name",
    [
        "pnasnet5large",
        "nasnetalarge",
        "inception_resnet_v2",
        "resnet18",
        "resnet50",
        "efficientnet_b3",
    ],
)
def test_table_agrees_with_timm(name):
    arch, published = find_arch(name), timm.get_pretrained_cfg(name)
    assert (3, arch.size, arch.size) == published.input_size
    assert (arch.mean, arch.std) == (published.mean, published.std)
    assert f"timm/{name}.{arch.weights}" == published.hf_hub_id


@pytest.mark.parametrize("arch", ["resnet18", "efficientnet_b3", "inception_resnet_v2"])
def test_real_weights_give_timms_logits(arch, assert_same):
    try:
        model = build_model(ModelOptions(arch, head="mlp"), 2).eval()
    except WeightsUnavailable as error:
        pytest.skip(str(error))
    with torch.device("meta"):
        reference = timm.create_model(arch).eval()
    state = read_state(find_weights(arch, find_arch(arch).weights).path)
    reference.load_state_dict(state, assign=True)
    assert_same(model, reference, (96, 128))


def test_real_dinov2_tells_textures_apart():
    try:
        model = build_model(ModelOptions(), 2).eval()
    except WeightsUnavailable as error:
        pytest.skip(str(error))
    stripes = (torch.arange(80) // 5 % 2).float().expand(3, 56, -1)
    images = torch.stack([stripes[..., :56], stripes[..., 5:61], stripes[..., :56].mT])
    upright, shifted, level = F.normalize(model(images, stop=-1))
    assert upright @ shifted > upright @ level + 0.03


@pytest.mark.parametrize("size", [(1, 1), (1, 3), (2, 2), (3, 4), (4, 4)])
@pytest.mark.parametrize("stride", [1, 2])
def test_small_maps_get_the_gradients_of_the_convolutions(size, stride, monkeypatch):
    layers = torch.nn.Sequential(separable.Depthwise(6, 5, stride), separable.Pointwise(6, 4))
    x = torch.randn(3, 6, *size, requires_grad=True)

    def results():
        y = layers(x)
        return y, *torch.autograd.grad(y.square().sum(), [x, *layers.parameters()])

    by_matrices = results()
    monkeypatch.setattr(separable, "SMALL_MAP", 0)
    torch.testing.assert_close(by_matrices, results())
