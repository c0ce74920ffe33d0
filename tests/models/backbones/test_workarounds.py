import copy

import pytest
import torch
from timm.layers import GatherExcite
from timm.models.inception_v3 import InceptionA as TimmInceptionA
from timm.models.metaformer import Pooling
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.inception import InceptionA, InceptionC, InceptionE
from torchvision.models.maxvit import MBConv

from podium.models.backbones import nasnet, workarounds
from podium.models.backbones.inception_resnet import MIXED, Branches
from podium.models.network import Network


def small_nasnet():
    backbone = nasnet.network(nasnet.NASNET_NORMAL, nasnet.NASNET_REDUCTION, 8, (2, 1, 1), True)
    return nn.Sequential(*backbone.groups.values())


# Every kind of layer that pools with padding, and the side of its input.
BLOCKS = {
    "nasnet": (small_nasnet, 75),
    "inception_resnet": (lambda: Branches(3, MIXED), 6),
    "inception_a": (lambda: InceptionA(3, 8), 6),
    "inception_c": (lambda: InceptionC(3, 8), 6),
    "inception_e": (lambda: InceptionE(3), 1),
    "maxvit": (lambda: MBConv(3, 8, 2, 0.5, 2, nn.GELU, nn.BatchNorm2d), 6),
    "timm_inception": (lambda: TimmInceptionA(3, 8), 6),
    "timm_gather_excite": (lambda: GatherExcite(3, extent=2, use_mlp=False), 6),
    "timm_poolformer": (lambda: Pooling(), 6),
}


def network_and_images(name):
    build, side = BLOCKS[name]
    model = Network({"stem": nn.Conv2d(3, 3, 1), "block": build()}, [0.0] * 3, [1.0] * 3)
    return model.double().eval(), torch.randn(2, 3, side, side).double()


def stem_gradient(model, images, device="cpu"):
    model = copy.deepcopy(model).place(torch.device(device))
    model(images.to(device)).square().sum().backward()
    return model.groups["stem"].weight.grad.cpu()


class FaultyKernel(TorchDispatchMode):
    """Spoils the gradient in the cases that CUDA's kernel got wrong."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten.avg_pool2d_backward.default:
            x, padding = args[1], args[4]
            if any(padding) and x.stride(3) == x.shape[1] > 1:
                return result * torch.nan
        return result


@pytest.mark.parametrize("name", BLOCKS)
def test_no_padded_pool_is_channels_last_off_the_cpu(name, monkeypatch):
    model, images = network_and_images(name)
    expected = stem_gradient(model, images)
    with FaultyKernel():
        assert stem_gradient(model, images).isnan().any(), "this block shows nothing"
        monkeypatch.setattr(workarounds, "SAFE_POOL_DEVICES", ())
        guarded = stem_gradient(model, images)
    torch.testing.assert_close(guarded, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BLOCKS)
def test_cuda_gives_the_cpus_gradients(name):
    model, images = network_and_images(name)
    expected = stem_gradient(model, images)
    assert (stem_gradient(model, images, "cuda") - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize("bands", [3, 4])
def test_a_narrow_strided_pointwise_convolution_runs_at_stride_one(bands):
    conv, images = nn.Conv2d(bands, 48, 1, stride=2), torch.randn(3, bands, 51, 70)
    reference = copy.deepcopy(conv).double()
    model = Network({"stem": conv}, [0.0] * bands, [1.0] * bands)
    assert conv.stride == (1, 1)  # Otherwise the next lines could crash the process.
    gradient = stem_gradient(model, images)
    reference(images.double()).square().sum().backward()
    assert (gradient - reference.weight.grad).norm() < 1e-4 * gradient.norm()
