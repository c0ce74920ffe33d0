from unittest.mock import patch

import numpy as np
import torch

from podium.data.detection.crops import CropLoader
from podium.data.loader import DeviceArray


def test_a_gpus_way_of_cropping_gives_the_cpus_crops(cpu):
    generator = np.random.default_rng(0)
    store = DeviceArray(generator.integers(0, 256, (4, 20, 30, 3), np.uint8), cpu)
    owners, boxes = generator.integers(0, 4, 12), np.sort(generator.random((12, 4), np.float32))
    loader = CropLoader(store, "", owners, 0, (8, 6), 5, owners=owners, boxes=boxes)
    rows = np.array([9, 2, 11, 2, 0, 5])
    with patch.object(torch.Tensor, "is_cpu", False):
        at_once = loader.images(rows)
    torch.testing.assert_close(at_once, loader.images(rows))
