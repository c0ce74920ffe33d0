import numpy as np
import pytest
import torch
from scipy.interpolate import LinearNDInterpolator
from torch.testing import assert_close
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import affine

from podium.data.transforms import distortions, geometry
from podium.data.transforms.pipeline import augment, resize
from podium.data.transforms.presets import PRESETS, Augmentation


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def coordinates(count, height, width):
    """Images whose two bands are each pixel's x and y, so that a view shows its own map."""
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([x, y]).float().expand(count, -1, -1, -1)


@pytest.mark.parametrize("size", [(12, 18), (25, 31), (5, 8)])
@pytest.mark.parametrize(("name", "dim"), [("flip", 3), ("vflip", 2)])
def test_a_flip_is_the_plain_path_flipped(name, dim, size):
    images = torch.rand(2, 3, 12, 18)
    assert_close(augment(images, size, Augmentation(**{name: 1})), resize(images, size).flip(dim))


@pytest.mark.parametrize(
    ("augmentation", "count"), [(Augmentation(quarter_turns=True), 4), (PRESETS["aerial"], 8)]
)
def test_turns_give_every_symmetry_and_nothing_else(augmentation, count):
    image = torch.rand(1, 1, 12, 18)
    symmetries = [
        resize(x.rot90(k, (2, 3)), (6, 9)) for x in (image, image.flip(3)) for k in range(4)
    ]
    views = augment(image.expand(100, -1, -1, -1), (6, 9), augmentation)
    errors, nearest = (views[:, None] - torch.cat(symmetries)).abs().amax((2, 3, 4)).min(1)
    assert errors.max() < 1e-5
    assert set(nearest.tolist()) == set(range(count))


def test_affine_matches_torchvision(monkeypatch):
    monkeypatch.setattr(geometry, "within", lambda limit, *shape: torch.full(shape, float(limit)))
    images = torch.rand(1, 3, 20, 30)
    ours = augment(images, (20, 30), Augmentation(rotate=15, shift=0.1, scale=(1.2, 1.2)))
    assert_close(ours, affine(images, 15, [-3, -2], 1.2, [0, 0], InterpolationMode.BILINEAR))


def test_zoom_stays_inside_the_image():
    views = augment(coordinates(200, 40, 60), (40, 60), Augmentation(zoom=2))[:, 0, 0]
    steps = views[:, 1:-1].diff()
    assert (steps.amax(1) - steps.amin(1)).max() < 1e-3  # no clamped stretch at either end
    assert 0.499 < steps.min() < 0.52 and 0.95 < steps.max() < 1.001
    assert views[:, 0].max() > 20 and views[:, -1].min() < 40


def test_fill_is_black_or_reflected():
    ones = torch.ones(4, 1, 16, 16)
    assert augment(ones, (16, 16), Augmentation(scale=(0.5, 0.5))).mean() == pytest.approx(0.25)
    assert_close(augment(ones, (16, 16), Augmentation(scale=(0.5, 0.5), reflect=True)), ones)


@pytest.mark.parametrize(
    ("size", "options"), [(13, {"rotate": 30}), (17, {"zoom": 2}), (96, {"scale": (0.2, 0.4)})]
)
def test_shrinking_does_not_alias(size, options):
    checks = coordinates(8, 96, 96).sum(1, keepdim=True) % 2
    views = augment(checks, (size, size), Augmentation(reflect=True, **options))
    assert (views - 0.5).abs().max() < 0.05


def test_distortion_reaches_its_share_of_images():
    images = coordinates(300, 16, 16)
    moves = augment(images, (16, 16), Augmentation(distort=0.3, reflect=True)) - images
    assert 60 < (moves.abs().amax((1, 2, 3)) > 1e-4).sum() < 120


def test_optical_distortion_is_radial():
    moves = distortions.optical(50)
    x = torch.linspace(-1, 1, distortions.NODES)
    assert_close(moves[:, 0] * x[:, None], moves[:, 1] * x)
    assert 0.03 < moves.max() <= 0.0375 and moves[:, :, 7:9, 7:9].abs().max() < 1e-4


def test_grid_distortion_keeps_the_frame_and_the_order():
    moves = distortions.stretched_grid(50)[:, 0]
    assert moves[..., [0, -1]].abs().max() < 1e-6 and moves.diff(dim=1).abs().max() == 0
    stretch = 1 + moves.diff(dim=2) * 15 / 2
    assert 0.55 < stretch.min() < 0.8 and 1.2 < stretch.max() < 1.6


def test_piecewise_affine_is_linear_on_triangles():
    moves = distortions.piecewise_affine(200)
    assert moves[..., ::5, ::5].std() == pytest.approx(0.08, rel=0.1)
    y, x = np.mgrid[:16, :16]
    nodes = np.stack([x - 0.01 * y, y], axis=2)  # a slight shear settles which diagonal is used
    plane = moves[0, 0].numpy()
    linear = LinearNDInterpolator(nodes[::5, ::5].reshape(-1, 2), plane[::5, ::5].ravel())
    np.testing.assert_allclose(plane[1:-1, 1:-1], linear(nodes[1:-1, 1:-1]), atol=1e-5)
