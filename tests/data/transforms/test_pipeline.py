from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from podium.data.transforms import geometry
from podium.data.transforms import pipeline as transforms
from podium.data.transforms.pipeline import augment, mix, resize
from podium.data.transforms.presets import PRESETS, Augmentation

EVERYTHING = replace(
    PRESETS["strong"], vflip=0.5, quarter_turns=True, shift=0.1, scale=(0.7, 1.3), distort=0.5
)
EVERYTHING = replace(EVERYTHING, tone=0.8, hsv=0.5, noise=0.5, blur=0.8, cutout=0.5, cutout_size=2)
ALONE = {"zoom": 2, "rotate": 20, "shift": 0.2, "scale": (0.8, 1.5), "distort": 1, "hue": 0.3}
ALONE |= dict.fromkeys(["brightness", "contrast", "saturation", "tone", "hsv", "noise"], 1)
ALONE |= {"cutout": 1}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stored(count=16, bands=3, dtype=torch.uint8, size=(20, 30)):
    """A channels-last view, as the cache gives."""
    top = 1 if dtype.is_floating_point else torch.iinfo(dtype).max
    return (torch.rand(count, *size, bands) * top).to(dtype).permute(0, 3, 1, 2)


@pytest.mark.parametrize("size", [(20, 30), (33, 41), (7, 9), (40, 10)])
def test_resize_matches_pillow(size):
    pixels = stored(1, 1)
    image = Image.fromarray(pixels[0, 0].numpy() / np.float32(255))
    expected = np.array(image.resize(size[::-1], Image.Resampling.BILINEAR))
    assert_close(resize(pixels, size)[0, 0], torch.from_numpy(expected))


def test_resize_scales_integers_and_passes_floats():
    values = torch.tensor([[[[0.0, 65535.0]]]])
    assert resize(values.to(torch.uint16), (1, 2)).flatten().tolist() == [0, 1]
    assert torch.equal(resize(values, (1, 2)), values)


@pytest.mark.parametrize("size", [(8, 8), (40, 40)])
def test_resize_can_be_exported(size):
    class Resize(torch.nn.Module):
        def forward(self, pixels):
            return resize(pixels, size)

    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(Resize(), (torch.rand(2, 3, 20, 30),), dynamic_shapes=batch)
    pixels = torch.rand(5, 3, 20, 30)
    assert_close(program.module()(pixels), resize(pixels, size))


def test_no_augmentation_is_the_plain_path():
    pixels = stored()
    assert torch.equal(augment(pixels, (9, 11), Augmentation()), resize(pixels, (9, 11)))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32])
@pytest.mark.parametrize("bands", [1, 2, 3, 4, 13])
def test_every_kind_of_source_is_repeatable_and_left_alone(bands, dtype):
    pixels = stored(bands=bands, dtype=dtype)
    original, results = pixels.clone(), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(augment(pixels, (24, 28), EVERYTHING))
    first, again, other = results
    assert first.shape == (16, bands, 24, 28) and first.dtype == torch.float32
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(pixels, original) and first.isfinite().all()
    assert dtype.is_floating_point or (first.min() >= -1e-6 and first.max() <= 1 + 1e-6)


@pytest.mark.parametrize("name", ALONE)
def test_each_image_has_its_own_draw(name):
    pixels = stored(1, dtype=torch.float32, size=(64, 64)).repeat(8, 1, 1, 1).contiguous()
    original = pixels.clone()
    views = augment(pixels, (64, 64), Augmentation(**{name: ALONE[name]}))
    assert len(views.unique(dim=0)) >= 7 and torch.equal(pixels, original)


@pytest.mark.parametrize("name", ["flip", "vflip", "grey", "tone", "hsv", "noise", "blur"])
def test_a_probability_is_the_share_of_images_changed(name):
    pixels = stored(400, size=(8, 8))
    change = augment(pixels, (8, 8), Augmentation(**{name: 0.3})) - resize(pixels, (8, 8))
    assert 90 < (change.abs().amax((1, 2, 3)) > 1e-5).sum() < 150


def test_chunks_keep_the_images_in_order(monkeypatch):
    monkeypatch.setattr(transforms, "CHUNK_BYTES", 3000)
    monkeypatch.setattr(geometry, "CHUNK_BYTES", 400)
    levels = torch.arange(23.0).view(-1, 1, 1, 1)
    moves = Augmentation(scale=(0.3, 2), distort=0.5, blur=0.5, reflect=True)
    assert_close(augment(levels.expand(-1, 1, 10, 10), (7, 7), moves), levels.expand(-1, 1, 7, 7))


def test_floats_are_augmented_alike_at_any_scale():
    pixels, results = stored(bands=4, dtype=torch.float32) - 0.5, []
    for scale in (1, 4096):
        torch.manual_seed(0)
        results.append(augment(pixels * scale, (20, 30), EVERYTHING) / scale)
    assert_close(*results)
    assert results[1].min() < -0.3


@pytest.mark.parametrize("name", ["tone", "hsv", "noise"])
def test_narrow_16_bit_data_keeps_its_level_and_detail(name):
    pixels = torch.randint(3000, 3200, (12, 3, 64, 64)).to(torch.uint16)
    views = augment(pixels, (64, 64), Augmentation(**{name: 1})) * 65535
    assert views.min() > 2940 and views.max() < 3260
    for before, after in zip(pixels.float(), views, strict=True):
        assert torch.corrcoef(torch.stack([before.flatten(), after.flatten()]))[0, 1] > 0.7


@pytest.mark.parametrize("size", [(1, 1), (2, 5), (9, 9)])
def test_tiny_and_blank_images_stay_finite(size):
    assert augment(torch.zeros(30, 4, *size), (6, 6), EVERYTHING).abs().max() < 1e-6


def train_step_input(pixels, targets):
    return mix(augment(pixels, (16, 24), EVERYTHING), targets, 3, EVERYTHING)


def test_no_step_reads_the_device():
    """Meta tensors hold no values, so any read of one fails."""
    images, soft = train_step_input(stored(32, 4).to("meta"), torch.zeros(32).long().to("meta"))
    assert images.is_meta and images.shape == (32, 4, 16, 24) and soft.shape == (32, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32])
def test_no_step_waits_for_the_gpu(dtype):
    pixels, targets = stored(64, 4, dtype).cuda(), torch.randint(3, (64,)).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        images, soft = train_step_input(pixels, targets)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert images.is_cuda and images.isfinite().all() and soft.shape == (64, 3)
