import pytest
import torch

from podium.models.backbones.dinov2 import Block, dinov2, merge_tokens
from podium.models.backbones.merging import Merge
from podium.models.build import ModelOptions, build_model
from podium.models.export.formats import export_model, load_exported
from podium.models.gradcam import gradcam
from podium.utils.errors import UserError


@torch.no_grad()
@pytest.mark.parametrize(("amp", "tolerance"), [(False, 1e-5), (True, 0.02)])
def test_merging_copies_of_a_token_changes_nothing(amp, tolerance):
    """That holds only if attention and later merges count each token's size."""
    first, second, tokens = Block(64), Block(64), torch.randn(2, 5, 64)
    tokens = tokens[:, [0, 1, 1, 1, 1, 2, 3, 4]]
    expected = second(first(tokens))[:, [0, 1, 5, 6, 7]]
    first.merge, second.merge = Merge(0.3), Merge(0.2)
    with torch.autocast("cpu", torch.bfloat16, enabled=amp):
        merged = second(first(tokens))
    assert merged[..., -1].tolist() == [[1, 4, 1, 1, 1]] * 2
    torch.testing.assert_close(merged[..., :-1], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_merging_is_exported_for_any_batch(tmp_path, suffix):
    model = torch.nn.Sequential(*dinov2(width=64, depth=3).groups.values()).eval()
    merge_tokens([layer for layer in model.modules() if isinstance(layer, Block)], 0.5)
    export_model(model, (56, 70), {"channels": 3}, path := tmp_path / f"model.{suffix}")
    images = torch.rand(3, 3, 56, 70)
    expected = model(images)
    assert expected.shape[1] < 1 + 20
    torch.testing.assert_close(load_exported(path)[0](images), expected, atol=1e-4, rtol=1e-4)


def test_heat_finds_its_way_back_to_the_patches():
    model = build_model(ModelOptions(weights="none", token_merge=0.5), 3)
    model.groups["stem"].positions.data.zero_()  # so that only one patch differs from the others
    image = torch.zeros(1, 3, 42, 70)
    image[:, :, 14:28, 42:56] = torch.rand(3, 14, 14)
    patches = gradcam(model, image, torch.tensor([1]))[0, 7::14, 7::14]
    assert (patches - patches.median()).abs().argmax() == 1 * 5 + 3
    merged = model.digest(10)
    model.groups["block4"].merge.fraction /= 2
    assert model.digest(10) != merged


def test_other_networks_refuse_it():
    with pytest.raises(UserError, match="--token-merge is for DINOv2"):
        build_model(ModelOptions("tiny_cnn", token_merge=0.5), 3)
