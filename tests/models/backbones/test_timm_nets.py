import sys
from dataclasses import replace

import pytest
import timm
import torch
from timm.layers import BatchNormAct2d, StdConv2d
from timm.models import VisionTransformer
from torch import nn

import podium
from podium.models import weights
from podium.models.backbones import timm_nets
from podium.models.backbones.tracing import closing_chain
from podium.models.build import ModelOptions, build_model, download_weights, has_weights
from podium.models.export.formats import load_exported
from podium.models.fuse import fuse_conv_bn
from podium.models.gradcam import gradcam
from podium.models.network import drop_patches
from podium.models.registry import find_arch
from podium.utils.errors import UserError
from tests.helpers import cli

VIT = {"embed_dim": 32, "depth": 3, "num_heads": 2, "img_size": 64}
# Published families, shrunk: (timm's arguments, an image size, layout, prefix tokens, groups).
NETWORKS = {
    "test_efficientnet": ({}, (64, 75), "NCHW", 0, 6),
    "test_resnet": ({}, (64, 75), "NCHW", 0, 5),
    "test_nfnet": ({}, (64, 75), "NCHW", 0, 5),
    "vit_small_patch14_reg4_dinov2": (VIT | {"img_size": 56}, (42, 70), "NLC", 5, 4),
    "vit_base_patch16_siglip_224": (VIT, (48, 80), "NLC", 0, 4),
    "vit_tiny_r_s16_p8_224": (VIT, (64, 96), "NLC", 1, 4),
    "swin_tiny_patch4_window7_224": (
        {"embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2)},
        (224, 224),
        "NCHW",
        0,
        3,
    ),
    "eva02_tiny_patch14_224": (VIT | {"img_size": 56}, (42, 70), "NLC", 1, 1),
    "crossvit_tiny_240": (
        {"embed_dim": [12, 24], "depth": [[1, 1, 0]]},
        (240, 240),
        "NC",
        0,
        1,
    ),
}
REGISTERS, NO_CLASS_TOKEN, HYBRID, SWIN, EVA, CROSSVIT = list(NETWORKS)[3:]


@pytest.fixture(scope="module", autouse=True)
def small_networks():
    create = timm.create_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            timm,
            "create_model",
            lambda name, **given: create(name, **given, **NETWORKS[name.partition(".")[0]][0]),
        )
        timm_nets.examine.cache_clear()
        yield
    timm_nets.examine.cache_clear()


def reference_for(name):
    has_positions = name.startswith(("vit", "eva"))
    return timm.create_model(name, dynamic_img_size=has_positions or None)


def random_model(name, **options):
    return build_model(ModelOptions(f"timm:{name}", "none", **options), 2)


@pytest.mark.parametrize("name", NETWORKS)
def test_matches_timm_and_reopens_on_the_meta_device(name, ours_from, assert_same):
    _, size, layout, prefix, groups = NETWORKS[name]
    reference = reference_for(name)
    model = ours_from(reference, f"timm:{name}", size)
    assert (model.layout, model.prefix_tokens, len(model.groups) - 1) == (layout, prefix, groups)

    def features(x):
        return reference.forward_head(reference.forward_features(x), pre_logits=True)

    with torch.device("meta"):
        reopened = random_model(name, head="mlp")
    reopened.load_state_dict(model.state_dict(), assign=True)
    assert_same(reopened.eval().place("cpu"), features, size)

    x = images = torch.rand(2, 3, *size)
    for k in range(len(model.groups)):
        x = model(x, start=k, stop=k + 1)
    torch.testing.assert_close(x, model(images))


@pytest.mark.parametrize("name", NETWORKS)
def test_each_parameter_is_in_one_group_and_learns_unless_frozen(name):
    model = random_model(name)
    assert sum(len(list(group.parameters())) for group in model.groups.values()) == len(
        list(model.parameters())
    )
    model.freeze([0] + [1] * (len(model.groups) - 1))
    model.train()(torch.rand(2, 3, *NETWORKS[name][1])).sum().backward()
    frozen, *trained = model.groups.values()
    assert all(p.grad is None for p in frozen.parameters())
    assert all(p.grad is not None for group in trained for p in group.parameters())
    assert not any(layer.training for layer in frozen.modules())


def test_stored_names_and_the_runs_random_numbers_do_not_depend_on_the_examination():
    timm_nets.examine.cache_clear()
    states = []
    for _ in range(2):
        torch.manual_seed(1)
        states.append(random_model(REGISTERS).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    names = "stem.net.reg_token", "block1.blocks_0.attn.qkv.bias", "block3.norm.weight"
    assert {f"groups.{name}" for name in names} <= set(states[0])
    assert "groups.stage4.layer4_0.conv1.weight" in random_model("test_resnet").state_dict()


def test_sizes_and_statistics_come_from_the_model():
    vit, swin, cnn = (find_arch(f"timm:{n}") for n in (HYBRID, SWIN, "test_resnet.r160_in1k"))
    assert (vit.multiple, vit.fixed_size, vit.mean) == (32, False, (0.5, 0.5, 0.5))
    assert (swin.size, swin.fixed_size, swin.mean[0]) == (224, True, 0.485)
    assert (cnn.size, cnn.multiple, cnn.weights) == (160, 1, "hf:timm/test_resnet.r160_in1k")


@pytest.mark.parametrize("name", [REGISTERS, NO_CLASS_TOKEN, SWIN])
@torch.no_grad()
def test_concat_pools_the_patches_alone(name, tmp_path):
    reference, (_, size, layout, prefix, _) = reference_for(name).eval(), NETWORKS[name]
    torch.save(reference.state_dict(), path := tmp_path / "weights.pth")
    model = build_model(ModelOptions(f"timm:{name}", str(path), "concat"), 3).eval()
    images = torch.rand(2, 3, *size)
    output = reference.forward_features((images - model.mean) / model.std)
    patches = output[:, prefix:] if layout == "NLC" else output.flatten(1, 2)
    expected = torch.cat([patches.mean(1), patches.amax(1)], dim=1)
    torch.testing.assert_close(model(images, stop=-1), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("prefix", [0, 1, 5])
def test_patch_drop_keeps_the_prefix_tokens_and_favours_no_patch(prefix):
    tokens = torch.arange(prefix + 15.0).expand(200, -1)[..., None]
    kept = drop_patches(tokens, 0.5, prefix)[..., 0].long()
    assert torch.equal(kept[:, :prefix], torch.arange(prefix).expand(200, -1))
    counts = kept[:, prefix:].flatten().bincount()[prefix:]
    assert len(counts) == 15 and 30 < counts.min() <= counts.max() < 150


def test_patch_drop_reaches_the_blocks_of_a_vit_with_registers():
    model, seen = random_model(REGISTERS, patch_drop=0.5).train(), []
    model.groups["block1"].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(images := torch.rand(2, 3, 42, 70))
    assert seen[0].shape[1] == 10
    assert torch.equal(seen[0][:, :5], model(images, stop=1)[:, :5])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (EVA, {"patch_drop": 0.5}, "--patch-drop is for plain ViTs"),
        (SWIN, {"patch_drop": 0.5}, "--patch-drop is for plain ViTs"),
        (CROSSVIT, {"head": "concat"}, "--head concat needs a map"),
        (REGISTERS, {"head": "token"}, "--head token is for DINOv2"),
        ("resnet5O", {}, "unknown --arch timm:resnet5O; did you mean resnet50"),
        ("hf-hub:a/b", {}, "unknown --arch timm:hf-hub:a/b"),
        ("test_resnet.wrong", {}, "no tag wrong; test_resnet has r160_in1k"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(UserError, match=message):
        random_model(name, **options)


def test_without_timm_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm.models", None)
    with pytest.raises(UserError, match="pip install timm"):
        find_arch("timm:resnet18")


def test_tags_and_unpublished_weights(monkeypatch, tmp_path, cpu):
    monkeypatch.setattr(weights, "from_hub", lambda repo: repo)
    assert weights.find_weights("timm:resnet18.a1_in1k", "a2_in1k") == "timm/resnet18.a2_in1k"
    assert has_weights(ModelOptions("timm:test_resnet", str(tmp_path)))
    net = timm_nets.examine("test_resnet")
    unpublished = replace(net, config=timm.models.PretrainedCfg())
    monkeypatch.setattr(timm_nets, "examine", lambda name: unpublished)
    with pytest.raises(UserError, match="no weights are known for timm:test_resnet"):
        download_weights(ModelOptions("timm:test_resnet"), cpu)


def test_a_file_of_another_network_is_refused(tmp_path):
    torch.save(reference_for("test_resnet").state_dict(), path := tmp_path / "weights.pth")
    with pytest.raises(UserError, match="do not fit --arch timm:vit"):
        build_model(ModelOptions(f"timm:{REGISTERS}", str(path)), 3)


@pytest.mark.parametrize("name", ["test_efficientnet", REGISTERS, CROSSVIT])
@torch.no_grad()
def test_extra_bands_keep_the_rgb_response(name, tmp_path):
    torch.save(reference_for(name).state_dict(), path := tmp_path / "weights.pth")
    rgb, wide = (build_model(ModelOptions(f"timm:{name}", str(path)), 2, n).eval() for n in (3, 5))
    images = torch.rand(1, 5, *NETWORKS[name][1])
    expected = rgb(images[:, :3], stop=-1)
    assert (wide(images, stop=-1) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", [REGISTERS, NO_CLASS_TOKEN, SWIN, EVA, CROSSVIT])
def test_heat_maps_vary_over_the_image(name):
    size = NETWORKS[name][1]
    images = torch.rand(1, 3, *size).expand(2, -1, -1, -1)
    heat = gradcam(random_model(name), images, torch.tensor([0, 1]))
    assert heat.shape == (2, *size) and heat.max() == 1 and heat.std() > 1e-3


@pytest.mark.parametrize("name", [REGISTERS, NO_CLASS_TOKEN])
@torch.no_grad()
def test_patch_map_puts_each_token_where_its_patch_is(name):
    model, size = random_model(name), NETWORKS[name][1]
    images = torch.zeros(2, 3, *size)
    images[1, :, 20, -1] = 1
    plain, marked = model.patch_map(model(images, stop=1), size)
    assert ((marked - plain).norm(dim=0) > 1e-4).nonzero().tolist() == [[1, 4]]


@torch.no_grad()
def test_folding_keeps_timms_activation_and_leaves_standardised_convolutions():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), BatchNormAct2d(4), StdConv2d(4, 4, 3), BatchNormAct2d(4)
    )
    model(images := torch.randn(2, 3, 8, 8))
    fused = fuse_conv_bn(model)
    assert [type(layer) for layer in fused] == [nn.Conv2d, nn.ReLU, StdConv2d, BatchNormAct2d]
    torch.testing.assert_close(fused(images), model(images))


@pytest.mark.parametrize(
    ("forward", "chain"),
    [
        (lambda n, x: n.c(n.b(n.a(x))), "abc"),
        (lambda n, x: n.c(n.b(n.a(x) * 1)), "bc"),
        (lambda n, x: n.c(n.b(n.a(x)).relu_()), "c"),
        (lambda n, x: n.c(n.b(n.a(n.a(x)))), "bc"),
        (lambda n, x: n.c(n.b(n.a(x))) + x, ""),
    ],
)
def test_a_chain_ends_at_any_operation_between_layers(forward, chain):
    net = nn.ModuleDict({name: nn.Linear(2, 2) for name in "abc"})
    assert closing_chain(net, lambda x: forward(net, x), torch.rand(1, 2)) == list(chain)


def test_a_cut_that_changes_the_output_is_not_used():
    class Scaled(VisionTransformer):
        def forward(self, x):
            return 2 * super().forward(x)

    net = Scaled(num_classes=0, **VIT).eval()
    net.pretrained_cfg = {}
    with torch.no_grad():
        assert timm_nets.find_cut(net, torch.rand(1, 3, 64, 64), 64) == timm_nets.Cut(32, 32)
        net.__class__ = VisionTransformer
        assert len(timm_nets.find_cut(net, torch.rand(1, 3, 64, 64), 64).groups) == 3


def test_a_run_trains_on_cached_groups_reopens_and_exports(photos, tmp_path, capsys):
    torch.save(reference_for(REGISTERS).state_dict(), path := tmp_path / "weights.pth")
    run, model = tmp_path / "run", ("--arch", f"timm:{REGISTERS}", "--weights", path)
    flags = "--freeze", 2, "--augment", "none", "--patch-drop", 0.3, "--image-size", 28
    assert cli("--data", photos, "--output-dir", run, *model, *flags, "--epochs", 1) == 0
    assert "first 2 groups computed once" in capsys.readouterr().out
    path.unlink()
    assert cli("export", run, "--output", tmp_path / "model.pt2") == 0
    exported, metadata = load_exported(tmp_path / "model.pt2")
    images = torch.rand(3, 3, *metadata["size"])
    torch.testing.assert_close(exported(images), podium.load(run).module(images))
