import pytest
import torch
import torch.nn.functional as F

from podium.models.build import ModelOptions, build_model
from podium.models.gradcam import gradcam


@pytest.mark.parametrize("outputs", [1, 2])
def test_heat_lies_on_the_evidence_for_the_class_asked(outputs):
    model = build_model(ModelOptions("tiny_cnn"), outputs)
    optimiser = torch.optim.AdamW(model.parameters(), 0.01)
    targets = torch.arange(8) % 2
    for _ in range(30):  # class 0 has a red square, class 1 a green one
        images = 0.2 * torch.rand(8, 3, 32, 32)
        images[torch.arange(8), targets, 10:22, 10:22] = 1
        optimiser.zero_grad()
        F.cross_entropy(F.pad(model(images), (2 - outputs, 0)), targets).backward()
        optimiser.step()
    both = 0.2 * torch.rand(1, 3, 32, 96)
    both[0, 0, 10:22, 10:22] = both[0, 1, 10:22, 74:86] = 1
    red, green = gradcam(model, both.repeat(2, 1, 1, 1), torch.tensor([0, 1]))
    assert red[10:22, 10:22].mean() > 3 * red[10:22, 74:86].mean()
    assert green[10:22, 74:86].mean() > 3 * green[10:22, 10:22].mean()


def test_a_transformers_patches_land_in_their_places():
    model = build_model(ModelOptions(weights="none"), 3)
    model.groups["stem"].positions.data.zero_()  # so that only one patch differs from the others
    image = torch.zeros(1, 3, 42, 70)
    image[:, :, 14:28, 42:56] = torch.rand(3, 14, 14)
    patches = gradcam(model, image, torch.tensor([1]))[0, 7::14, 7::14]
    assert (patches - patches.median()).abs().argmax() == 1 * 5 + 3


@pytest.mark.parametrize("arch", ["resnet18", "dinov2_small"])
def test_frozen_or_not_the_model_is_left_as_it_was(arch):
    model = build_model(ModelOptions(arch, "none", "concat"), 3)
    images, classes = torch.rand(2, 3, 42, 70), torch.tensor([0, 2])
    heat = gradcam(model, images, classes)
    assert heat.shape == (2, 42, 70) and heat.min() >= 0 and heat.max() == 1
    assert model.training and all(parameter.grad is None for parameter in model.parameters())
    model.freeze([0] * len(model.groups))
    with torch.inference_mode():
        torch.testing.assert_close(gradcam(model, images.clone(), classes.clone()), heat)


def test_a_tags_heat_does_not_depend_on_the_other_tags():
    model, images = build_model(ModelOptions("tiny_cnn"), 3), torch.rand(2, 3, 32, 32)
    weight, first = model.get_parameter("groups.head.out.weight").data, torch.tensor([0, 0])
    weight.abs_()
    before = gradcam(model, images, first, exclusive=False)
    weight[1:] *= 50
    torch.testing.assert_close(gradcam(model, images, first, exclusive=False), before)
    assert before.max() == 1 and not torch.allclose(gradcam(model, images, first), before)


def test_the_mean_patch_adds_no_heat():
    model, images = build_model(ModelOptions(weights="none"), 3), torch.rand(1, 3, 28, 42)
    before = gradcam(model, images, torch.tensor([0]))
    model.get_parameter("groups.head.out.weight").data[:, 384:] *= 50
    torch.testing.assert_close(gradcam(model, images, torch.tensor([0])), before)
