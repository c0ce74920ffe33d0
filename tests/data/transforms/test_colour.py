import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from skimage.color import hsv2rgb, rgb2hsv
from skimage.exposure import equalize_adapthist
from torch.testing import assert_close
from torchvision.transforms.v2 import functional as reference

from podium.data.transforms import colour


@pytest.fixture
def images():
    return torch.rand(2, 3, 12, 16, generator=torch.Generator().manual_seed(0))


def jitter(images, **given):
    neutral = {"brightness": [1, 1], "contrast": [1, 1], "saturation": [1, 1], "hue": [0, 0]}
    return colour.jitter(images, **{k: torch.tensor(v) * 1.0 for k, v in (neutral | given).items()})


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_jitter_matches_torchvision(images, name, bands):
    images, factors = images[:, :bands], [0.6, 1.3]
    ours = jitter(images, **{name: factors}).clamp(0, 1)
    for image, result, factor in zip(images, ours, factors, strict=True):
        assert_close(result, getattr(reference, f"adjust_{name}")(image, factor), atol=1e-3, rtol=0)


def test_jitter_composes_as_the_steps_would(images):
    steps = {"brightness": [0.7, 1.2], "contrast": [1.3, 0.8], "saturation": [0.5, 1.4]}
    steps["hue"] = [0.1, -0.2]
    expected = images
    for name, values in steps.items():
        expected = jitter(expected, **{name: values})
    assert_close(jitter(images, **steps), expected)


def test_hue_jitter_turns_hue_and_keeps_luma(images):
    images = 0.4 + 0.2 * images
    turned = jitter(images, hue=[0.1, -0.25])
    assert_close(colour.luma(turned), colour.luma(images))
    before, after = (rgb2hsv(x.permute(0, 2, 3, 1).numpy())[..., 0] for x in (images, turned))
    change = (after - before + 0.5) % 1 - 0.5
    assert np.abs(change - np.array([0.1, -0.25])[:, None, None]).max() < 0.01


def test_further_bands_keep_out_of_colour_changes(images):
    wide = torch.cat([images, images], dim=1)
    assert_close(jitter(wide, saturation=[0, 2], hue=[0.2, 0.1])[:, 3:], images)
    assert_close(colour.shift_hsv(wide, *torch.full((3, 2), 0.1))[:, 3:], images)


def test_hsv_shift_matches_scikit_image(images):
    shifts = torch.tensor([[0.3, 0.1, -0.08], [-0.11, -0.12, 0.07]])
    hsv = rgb2hsv(images.permute(0, 2, 3, 1).numpy()) + shifts.numpy()[:, None, None]
    hsv[..., 0] %= 1
    expected = torch.from_numpy(hsv2rgb(hsv.clip(0, 1))).permute(0, 3, 1, 2)
    assert_close(colour.shift_hsv(images, *shifts.T), expected, atol=1e-4, rtol=0)


def test_hsv_shift_leaves_grey_untinted():
    grey = torch.linspace(0, 0.9, 10).expand(1, 3, 2, 10)
    assert_close(colour.shift_hsv(grey, *torch.full((3, 1), 0.1)), grey + 0.1)


@pytest.mark.parametrize("clip", [2.0, 8.0])
def test_clahe_matches_scikit_image(clip):
    plane = gaussian_filter(np.random.default_rng(0).random((384, 512)), 3).astype("float32")
    plane = (plane - plane.min()) / np.ptp(plane)
    expected = equalize_adapthist(plane, clip_limit=clip / 256)
    ours = colour.clahe(torch.from_numpy(plane)[None, None], torch.tensor([clip]))[0, 0].numpy()
    assert np.abs(ours - expected).mean() < 0.25 * np.abs(plane - expected).mean()


def test_clahe_changes_luma_alone():
    images = 0.4 + 0.2 * torch.rand(2, 3, 64, 64)
    result = colour.clahe(images, torch.tensor([1.0, 2.0]))
    assert_close(result.diff(dim=1), images.diff(dim=1))
    assert images[0].std() < result[0].std() < result[1].std()
