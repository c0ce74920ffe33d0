from unittest.mock import patch

import numpy as np
import torch
from torchvision.ops import masks_to_boxes

from podium.data.detection.crops import CropLoader
from podium.data.loader import DeviceArray
from podium.utils.box_ops import DELTA_SCALE, decode, encode


def test_a_gpus_way_of_cropping_gives_the_cpus_crops(cpu):
    generator = np.random.default_rng(0)
    store = DeviceArray(generator.integers(0, 256, (4, 20, 30, 3), np.uint8), cpu)
    owners, boxes = generator.integers(0, 4, 12), np.sort(generator.random((12, 4), np.float32))
    loader = CropLoader(store, "", owners, 0, (8, 6), 5, owners=owners, boxes=boxes)
    rows = np.array([9, 2, 11, 2, 0, 5])
    with patch.object(torch.Tensor, "is_cpu", False):
        at_once = loader.images(rows)
    torch.testing.assert_close(at_once, loader.images(rows))


def test_deltas_follow_an_augmented_crop(cpu):
    image = np.zeros((1, 200, 200, 3), np.uint8)
    image[0, 60:120, 50:100] = 255
    box, true_box = torch.tensor([[0.15, 0.2, 0.85, 0.8], [0.25, 0.3, 0.5, 0.6]])
    targets = np.float32([[1, *encode(box, true_box) * DELTA_SCALE]])
    rows = np.zeros(16, int)
    loader = CropLoader(
        DeviceArray(image, cpu), "", targets, 0, (64, 64), 16, owners=rows, boxes=box[None].numpy()
    )
    torch.manual_seed(0)
    crops, moved, *_ = loader.batch(rows, True)
    seen = masks_to_boxes(crops[:, 0] > 0.4) + torch.tensor([0, 0, 1, 1])
    told = decode(torch.tensor([0.0, 0, 1, 1]), moved[:, 1:] / DELTA_SCALE)
    torch.testing.assert_close(told * 64, seen, atol=1, rtol=0)
    assert 3 < (moved[:, 1] > 0).sum() < 13 and (moved[:, 0] == 1).all()
    assert len(moved[:, 3].unique()) == 16 and crops.amax((1, 2, 3)).std() > 0.05
    assert (loader.batch(rows, False).targets.numpy() == targets).all()
