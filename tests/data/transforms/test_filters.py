import math

import pytest
import torch
from scipy import ndimage
from torch.testing import assert_close

from podium.data.transforms import filters


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(filters.box_blur, ndimage.uniform_filter), (filters.median_blur, ndimage.median_filter)],
)
def test_blurs_match_scipy(ours, theirs):
    images = torch.randn(2, 4, 9, 13)
    expected = theirs(images.numpy(), size=(1, 1, 3, 3), mode="nearest")
    assert_close(ours(images), torch.from_numpy(expected))


def test_motion_blur_gives_each_image_its_own_line():
    images = torch.rand(2, 3, 11, 13)
    blurred = filters.motion_blur(images, torch.tensor([7.0, 3]), torch.tensor([0, math.pi / 2]))
    for image, result, window in zip(images, blurred, [(1, 1, 7), (1, 3, 1)], strict=True):
        expected = ndimage.uniform_filter(image.numpy(), window, mode="nearest")
        assert_close(result, torch.from_numpy(expected))


def test_noise_is_gaussian_with_each_images_deviation():
    torch.manual_seed(0)
    sigma = torch.tensor([0.01, 0.05])
    noise = (filters.add_noise(torch.ones(2, 3, 64, 64), sigma) - 1).flatten(1) / sigma[:, None]
    for power, moment in [(1, 0.0), (2, 1.0), (4, 3.0)]:
        assert (noise**power).mean(1).tolist() == pytest.approx([moment] * 2, abs=0.05 * power)
    assert torch.corrcoef(noise)[0, 1].abs() < 0.05
