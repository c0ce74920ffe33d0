import onnx
import pytest
import torch
from torch import nn

from podium.models.backbones.dinov2 import dinov2
from podium.models.build import ModelOptions, build_model
from podium.models.export import formats as export
from podium.models.export.formats import export_model, load_exported
from podium.models.export.quantize import LEVELS, round_convolutions
from podium.models.fuse import fuse_conv_bn
from podium.models.network import Network
from podium.utils.errors import UserError


def small_cnn():
    return nn.Sequential(build_model(ModelOptions("tiny_cnn", head="concat"), 3, 4), nn.Softmax(1))


def small_vit():
    backbone = dinov2(width=64, depth=1)
    head = nn.Sequential(backbone.pool, nn.Linear(backbone.features, 3))
    return Network(backbone.groups | {"head": head}, [0.5] * 3, [0.2] * 3)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize(("build", "channels"), [(small_cnn, 4), (small_vit, 3)])
def test_one_file_gives_the_models_answers_at_any_batch(build, channels, suffix, tmp_path):
    model = build().to(memory_format=torch.channels_last)
    path, metadata = tmp_path / f"model{suffix}", {"channels": channels, "classes": ["Croisière"]}
    export_model(model, (28, 42), metadata, path)
    assert model.training and list(tmp_path.iterdir()) == [path]
    run, stored = load_exported(path)
    assert stored == metadata
    for batch in (1, 5):
        images = torch.rand(batch, channels, 28, 42)
        torch.testing.assert_close(run(images), model.eval()(images), atol=1e-4, rtol=1e-4)


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"\.pt2 or \.onnx"):
        export_model(small_cnn(), (8, 8), {"channels": 4}, tmp_path / "model.pt")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="the onnx extra"):
        export_model(small_cnn(), (8, 8), {"channels": 4}, tmp_path / "model.onnx")


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
def test_a_missing_or_damaged_file_is_named(name, tmp_path):
    with pytest.raises(UserError, match=f"{name}: no such file"):
        load_exported(tmp_path / name)
    (tmp_path / name).write_text("not a model")
    with pytest.raises(UserError, match=f"{name} is damaged"):
        load_exported(tmp_path / name)


def test_an_int8_transformer_multiplies_integers_and_stays_close(tmp_path):
    model, images, metadata = small_vit().eval(), torch.rand(6, 3, 28, 42), {"channels": 3}
    export_model(model, (28, 42), metadata, path := tmp_path / "model.onnx", int8=images)
    assert sum(node.op_type == "MatMulInteger" for node in onnx.load(path).graph.node) == 5
    run, stored = load_exported(path)
    assert stored == metadata
    torch.testing.assert_close(run(images), model(images), atol=0.03, rtol=0)


@torch.no_grad()
def test_rounding_keeps_to_the_grid_and_to_each_channels_mean():
    conv, images = nn.Conv2d(8, 4, 3, bias=False), torch.rand(5, 8, 1, 1).expand(-1, -1, 6, 6)
    before = conv(images).mean((0, 2, 3))
    round_convolutions(conv, images)
    steps = conv.weight / conv.weight.abs().amax((1, 2, 3), keepdim=True) * LEVELS
    torch.testing.assert_close(steps, steps.round(), atol=1e-4, rtol=0)
    torch.testing.assert_close(conv(images).mean((0, 2, 3)), before)


def test_folding_removes_the_norms_and_leaves_the_model_alone():
    model = build_model(ModelOptions("tiny_cnn"), 3)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fuse_conv_bn(model).modules())
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)
