"""From options to a Network: backbone, weights, bands and head."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import torch
from torch import nn

from ..utils.distributed import Runtime
from ..utils.errors import UserError
from ..utils.options import Options, option
from .backbones.base import ClassToken
from .backbones.dinov2 import Block
from .heads import HEADS, AverageAndMax
from .network import Network
from .registry import find_arch
from .weights import find_weights, load_weights


@dataclass(frozen=True)
class ModelOptions(Options):
    arch: str = option(
        "dinov2_small", "the network: dinov2_*, pnasnet5large, any of torchvision's, and more"
    )
    weights: str = option(
        "default", "default, none, a tag (IMAGENET1K_V1, a1_in1k), hf:REPO or a file"
    )
    head: Literal["linear", "token", "mlp", "concat"] = option(
        "linear",
        "one layer; the same on DINOv2's class token alone; an MLP on the 1000 ImageNet outputs; "
        "or average and max pooling",
    )
    dropout: float = option(0.0, "dropout before the head's last layer", low=0, high=0.99)
    patch_drop: float = option(
        0.0, "fraction of a ViT's patches left out in training", low=0, high=0.9
    )


def chosen_weights(options: ModelOptions) -> str:
    return find_arch(options.arch).weights if options.weights == "default" else options.weights


def has_weights(options: ModelOptions) -> bool:
    """Whether the model starts pretrained."""
    return chosen_weights(options) != "none"


def download_weights(options: ModelOptions, runtime: Runtime) -> None:
    """Called before the decoding, so that a failure comes early."""
    if has_weights(options):
        runtime.main_process_first(lambda: find_weights(options.arch, chosen_weights(options)))


def build_model(
    options: ModelOptions,
    outputs: int,
    bands: int = 3,
    statistics: tuple[Sequence[float], Sequence[float]] | None = None,
) -> Network:
    """The weights chosen change only tensors' values, so a stored run reopens without them."""
    arch = find_arch(options.arch)
    mean: Sequence[float] = arch.mean
    std: Sequence[float] = arch.std
    if has_weights(options):
        weights = find_weights(options.arch, chosen_weights(options))
        with torch.device("meta"):  # skips the random initialisation
            backbone = arch.builder()
        load_weights(backbone, weights.path, options.arch)
        mean, std = weights.statistics or (mean, std)
    else:
        backbone = arch.builder()
    if bands != 3:
        adapt_bands(backbone.groups["stem"], bands, has_weights(options))

    pool, features = backbone.pool, backbone.features
    last = list(backbone.groups.values())[-1]
    if options.head == "token":
        if not isinstance(block := next(last.children()), Block):
            raise UserError(f"--head token is for DINOv2, not for {options.arch}")
        block.class_only, pool, features = True, ClassToken(), backbone.channels
    elif options.head == "concat":
        pool, features = AverageAndMax(), 2 * backbone.channels
    elif options.head == "mlp" and backbone.classifier is not None:
        pool, features = backbone.classifier, 1000
    last.add_module("pool", pool)
    head = HEADS[options.head](features, outputs, options.dropout)
    mean, std = statistics or (for_bands(mean, bands), for_bands(std, bands))
    model = Network(backbone.groups | {"head": head}, mean, std)
    model.patch_drop = options.patch_drop
    return model


def for_bands(rgb: Sequence[float], bands: int) -> list[float]:
    """A statistic for each band: the colours' average wherever a band is not one colour."""
    return [fmean(rgb)] * bands if bands < 3 else [*rgb] + [fmean(rgb)] * (bands - 3)


@torch.no_grad()
def adapt_bands(stem: nn.Module, bands: int, pretrained: bool) -> None:
    """Make the first convolution take `bands` channels."""
    conv = next(layer for layer in stem.modules() if isinstance(layer, nn.Conv2d))
    rgb = conv.weight  # [outputs, 3, k, k]
    weight = rgb.new_zeros(rgb.shape[0], bands, *rgb.shape[2:])
    if not pretrained:
        weight.normal_().mul_(rgb.std() * (3 / bands) ** 0.5)
    elif bands > 3:
        weight[:, :3] = rgb  # further bands start with no effect, and are learned
    else:  # the bands share the missing colours' filters, so that grey gives the same response
        weight[:] = rgb[:, :bands] + rgb[:, bands:].sum(1, keepdim=True) / bands
    conv.weight, conv.in_channels = nn.Parameter(weight), bands
