"""The table of architectures. A new network is one file with a builder, and one row here."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

from torch import nn

from ..utils.errors import UserError
from .backbones import timm_nets
from .backbones import torchvision_nets as tv
from .backbones.base import Backbone
from .backbones.dinov2 import PATCH, dinov2
from .backbones.inception_resnet import inception_resnet_v2
from .backbones.nasnet import nasnetalarge, pnasnet5large
from .backbones.small_cnns import rivers_cnn, rivers_plain_cnn, tiny_cnn


@dataclass(frozen=True)
class Arch:
    builder: Callable[[], Backbone]
    weights: str  # what `--weights default` stands for: none, a tag, hf:REPO, or "" if unknown
    size: int = 224  # the side it was trained at
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    lr: float = 2e-4  # the backbone's peak lr under AdamW, from the default weights
    scratch_lr: float = 1e-3  # the same, from a random start
    multiple: int = 1  # each side must be a multiple of this
    min_size: int = 32
    fixed_size: bool = False  # takes only size x size
    blocks: int = 0  # of a network whose default recipes tune only the last ones


def family(
    cut: Callable[[Any], Backbone], names: str, weights: str = "DEFAULT", **facts: Any
) -> dict[str, Arch]:
    """Rows for torchvision's networks."""
    return {
        name: Arch(partial(tv.torchvision_backbone, name, cut), weights, **facts)
        for name in names.split()
    }


def dinov2_row(name: str, width: int, depth: int, lr: float) -> Arch:
    builder, weights = partial(dinov2, width, depth), f"hf:facebook/dinov2-{name}"
    return Arch(
        builder, weights, lr=lr, scratch_lr=3e-4, multiple=PATCH, min_size=PATCH, blocks=depth
    )


HALF: dict[str, Any] = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
RAW: dict[str, Any] = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
NO_BATCHNORM: dict[str, Any] = {"lr": 1e-4, "scratch_lr": 3e-4}
TRANSFORMER: dict[str, Any] = {"lr": 5e-5, "scratch_lr": 3e-4}
VIT: dict[str, Any] = TRANSFORMER | {"min_size": 224, "fixed_size": True}

ARCHS: dict[str, Arch] = {
    "dinov2_small": dinov2_row("small", 384, 12, lr=4e-5),
    "dinov2_base": dinov2_row("base", 768, 12, lr=3e-5),
    "dinov2_large": dinov2_row("large", 1024, 24, lr=2e-5),
    "pnasnet5large": Arch(pnasnet5large, "tf_in1k", 331, scratch_lr=5e-4, min_size=16, **HALF),
    "nasnetalarge": Arch(nasnetalarge, "tf_in1k", 331, scratch_lr=5e-4, min_size=16, **HALF),
    "inception_resnet_v2": Arch(inception_resnet_v2, "tf_in1k", 299, min_size=75, **HALF),
    "rivers_cnn": Arch(rivers_cnn, "none", 64, lr=1e-2, scratch_lr=1e-2, min_size=16, **RAW),
    "rivers_plain_cnn": Arch(rivers_plain_cnn, "none", 64, min_size=16, **RAW),
    "tiny_cnn": Arch(tiny_cnn, "none", 32, lr=1e-2, scratch_lr=1e-2, min_size=8, **HALF),
    **family(tv.resnet, "resnet18 resnet50", "a1_in1k", lr=2e-3),
    **family(tv.resnet, "resnet34 resnet101 resnet152 wide_resnet50_2 wide_resnet101_2"),
    **family(tv.resnet, "resnext50_32x4d resnext101_32x8d resnext101_64x4d"),
    **family(tv.vgg, "alexnet", min_size=63, **NO_BATCHNORM),
    **family(tv.vgg, "vgg11 vgg13 vgg16 vgg19", **NO_BATCHNORM),
    **family(tv.vgg, "vgg11_bn vgg13_bn vgg16_bn vgg19_bn", scratch_lr=3e-4),
    **family(tv.squeezenet, "squeezenet1_0 squeezenet1_1", **NO_BATCHNORM),
    **family(tv.densenet, "densenet121 densenet161 densenet169 densenet201"),
    **family(tv.inception, "googlenet", **HALF),
    **family(tv.inception, "inception_v3", size=299, min_size=75, **HALF),
    **family(tv.mobilenet, "mobilenet_v2 mobilenet_v3_small mobilenet_v3_large", lr=5e-4),
    **family(tv.mnasnet, "mnasnet0_5 mnasnet0_75 mnasnet1_0 mnasnet1_3", lr=5e-4),
    **family(tv.shufflenet, "shufflenet_v2_x0_5 shufflenet_v2_x1_0", lr=5e-4),
    **family(tv.shufflenet, "shufflenet_v2_x1_5 shufflenet_v2_x2_0", lr=5e-4),
    **family(tv.regnet, "regnet_x_400mf regnet_x_800mf regnet_x_1_6gf regnet_x_3_2gf"),
    **family(tv.regnet, "regnet_x_8gf regnet_x_16gf regnet_x_32gf"),
    **family(tv.regnet, "regnet_y_400mf regnet_y_800mf regnet_y_1_6gf regnet_y_3_2gf"),
    **family(tv.regnet, "regnet_y_8gf regnet_y_16gf regnet_y_32gf"),
    **family(tv.regnet, "regnet_y_128gf", size=384),
    **family(tv.efficientnet, "efficientnet_b0", lr=1e-3),
    **family(tv.efficientnet, "efficientnet_b1", size=240, lr=1e-3),
    **family(tv.efficientnet, "efficientnet_b2", size=288, lr=1e-3),
    **family(tv.efficientnet, "efficientnet_b3", "ra2_in1k", size=288, lr=1.5e-3),
    **family(tv.efficientnet, "efficientnet_b4", size=380, lr=1e-3),
    **family(tv.efficientnet, "efficientnet_b5", size=456, lr=5e-4),
    **family(tv.efficientnet, "efficientnet_b6", size=528, lr=5e-4),
    **family(tv.efficientnet, "efficientnet_b7", size=600, lr=5e-4),
    **family(tv.efficientnet, "efficientnet_v2_s", size=384, lr=5e-4),
    **family(tv.efficientnet, "efficientnet_v2_m", size=480, lr=5e-4),
    **family(tv.efficientnet, "efficientnet_v2_l", size=480, **HALF),
    **family(tv.convnext, "convnext_tiny convnext_small convnext_base convnext_large"),
    **family(tv.swin, "swin_t swin_s swin_b", **NO_BATCHNORM),
    **family(tv.swin, "swin_v2_t swin_v2_s swin_v2_b", size=256, **NO_BATCHNORM),
    **family(tv.maxvit, "maxvit_t", min_size=224, fixed_size=True),
    **family(tv.vit, "vit_b_16 vit_b_32 vit_l_16 vit_l_32", **VIT),
    **family(tv.vit, "vit_h_14", "IMAGENET1K_SWAG_LINEAR_V1", **VIT),
}


def timm_row(name: str) -> Arch:
    net = timm_nets.examine(name)
    config, same = net.config, ARCHS.get(name.partition(".")[0])
    lrs: dict[str, Any] = {}
    if same and same.weights == config.tag:
        lrs = {"lr": same.lr, "scratch_lr": same.scratch_lr}
    elif net.cut.layout == "NLC":
        lrs = TRANSFORMER
    elif not any(isinstance(layer, nn.BatchNorm2d) for layer in net.empty.modules()):
        lrs = NO_BATCHNORM
    return Arch(
        net.build,
        f"hf:{config.hf_hub_id}" if config.hf_hub_id else "",
        config.input_size[-1],
        tuple(config.mean),
        tuple(config.std),
        multiple=net.multiple,
        min_size=net.min_size,
        fixed_size=net.fixed_size,
        **lrs,
    )


def find_arch(name: str) -> Arch:
    if name in ARCHS:
        return ARCHS[name]
    if name.startswith(timm_nets.PREFIX):
        return timm_row(name.removeprefix(timm_nets.PREFIX))
    lower = name.lower()
    close = [known for known in ARCHS if lower in known] or get_close_matches(lower, ARCHS, 5)
    hint = f"did you mean {', '.join(close)}?" if close else f"choose from {', '.join(ARCHS)}"
    raise UserError(f"unknown --arch {name}; {hint} (timm's networks are timm:NAME)")
