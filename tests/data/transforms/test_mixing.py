import pytest
import torch
from torch.testing import assert_close

from podium.data.transforms.pipeline import augment, mix
from podium.data.transforms.presets import Augmentation


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_hole_is_a_square_clipped_at_the_border():
    cutout = Augmentation(cutout=1, cutout_holes=1, cutout_size=6)
    holes = augment(torch.ones(100, 2, 10, 15), (20, 30), cutout) == 0
    heights, widths = holes.any(3).sum(2), holes.any(2).sum(2)
    assert torch.equal(holes[:, 0], holes[:, 1])
    assert torch.equal(holes.sum((2, 3)), heights * widths)
    assert set(heights.flatten().tolist()) == set(widths.flatten().tolist()) == {3, 4, 5, 6}


def test_cutout_makes_its_number_of_holes_in_its_share_of_images():
    cutout = Augmentation(cutout=0.5, cutout_holes=5, cutout_size=1)
    counts = (augment(torch.ones(200, 1, 40, 40), (40, 40), cutout) == 0).sum((1, 2, 3))
    assert 75 < (counts == 0).sum() < 125 and counts.max() == 5


def test_mix_returns_its_inputs_when_off():
    images, targets = torch.rand(2, 3, 4, 4), torch.tensor([0, 1])
    mixed, soft = mix(images, targets, 2, Augmentation(flip=1))
    assert mixed is images and soft is targets


@pytest.mark.parametrize(("mixup", "cutmix", "blended"), [(2, 0, 1), (0, 2, 0), (2, 2, 0.5)])
def test_soft_targets_are_each_classes_share_of_the_pixels(mixup, cutmix, blended):
    targets = torch.arange(200) % 4
    images = torch.eye(4)[targets][..., None, None].repeat(1, 1, 14, 21)  # a band a class
    original = images.clone()
    mixed, soft = mix(images, targets, 4, Augmentation(mixup=mixup, cutmix=cutmix))
    assert_close(soft, mixed.mean((2, 3)))
    assert_close(soft.sum(1), torch.ones(200))
    assert len(soft.amax(1).unique()) > 30 and torch.equal(images, original)
    assert (mixed % 1).flatten(1).any(1).float().mean() == pytest.approx(blended, abs=0.1)


@pytest.mark.parametrize("alpha", [0.01, 0.2, 1.0])
def test_mixup_draws_from_the_beta_distribution(alpha):
    targets = torch.arange(4000) % 2
    _, soft = mix(torch.zeros(4000, 1, 1, 1), targets, 2, Augmentation(mixup=alpha))
    assert soft[:, 0].var() == pytest.approx(1 / (8 * alpha + 4), rel=0.06)
