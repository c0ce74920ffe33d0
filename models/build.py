"""From options to a Network: backbone, weights, bands and head."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import torch
from torch import nn

from ..utils.distributed import Runtime
from ..utils.errors import UserError, require
from ..utils.options import Options, option
from .backbones.base import Backbone, ClassToken, Permute, chain
from .backbones.dinov2 import Block, merge_tokens
from .heads import HEADS, AverageAndMax
from .network import Network
from .registry import find_arch
from .weights import find_weights, load_weights


@dataclass(frozen=True)
class ModelOptions(Options):
    arch: str = option(
        "dinov2_small", "the network: dinov2_*, pnasnet5large, any of torchvision's, or timm:NAME"
    )
    weights: str = option(
        "default", "default, none, a tag (IMAGENET1K_V1, a1_in1k), hf:REPO, a file or a run"
    )
    head: Literal["linear", "zeroed", "token", "mlp", "concat"] = option(
        "linear",
        "one layer; the same, starting at zero; that on DINOv2's class token alone; an MLP on the "
        "1000 ImageNet outputs; or average and max pooling",
    )
    dropout: float = option(0.0, "dropout before the head's last layer", low=0, high=0.99)
    patch_drop: float = option(
        0.0, "fraction of a ViT's patches left out in training", low=0, high=0.9
    )
    token_merge: float = option(
        0.0, "fraction of DINOv2's patches merged into their likes, also in prediction", 0, 0.8
    )


def chosen_weights(options: ModelOptions) -> str:
    return find_arch(options.arch).weights if options.weights == "default" else options.weights


def has_weights(options: ModelOptions) -> bool:
    """Whether the model starts pretrained. It reads no file, so any path counts."""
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
        load_weights(backbone, weights, options.arch)
        mean, std = weights.statistics or (mean, std)
    else:
        backbone = arch.builder()
    if bands != 3:
        for conv in input_convolutions(backbone, options.arch, bands):
            adapt_bands(conv, bands, has_weights(options))
    require(
        not (options.patch_drop and backbone.needs_every_patch),
        f"--patch-drop is for plain ViTs, not for {options.arch}",
    )
    if options.token_merge:
        layers = (layer for group in backbone.groups.values() for layer in group.modules())
        blocks = [layer for layer in layers if isinstance(layer, Block)]
        require(blocks, f"--token-merge is for DINOv2, not for {options.arch}")
        merge_tokens(blocks, options.token_merge)
    features = add_pooling(backbone, options)
    head = HEADS[options.head](features, outputs, options.dropout)
    mean, std = statistics or (for_bands(mean, bands), for_bands(std, bands))
    model = Network(backbone.groups | {"head": head}, mean, std)
    model.layout = "NCHW" if backbone.layout == "NHWC" else backbone.layout
    model.prefix_tokens, model.patch_drop = backbone.prefix_tokens, options.patch_drop
    return model


def add_pooling(backbone: Backbone, options: ModelOptions) -> int:
    """End the last group in the pooling that the head needs. Returns the number of features."""
    pool, features = backbone.pool, backbone.features
    last = list(backbone.groups.values())[-1]
    if backbone.layout == "NHWC":  # so that heads, heat maps and detectors meet one kind of map
        last.add_module("to_nchw", Permute(0, 3, 1, 2))
        pool = chain(to_nhwc=Permute(0, 2, 3, 1), pool=pool)
    if options.head == "token":
        if not isinstance(block := next(last.children()), Block):
            raise UserError(f"--head token is for DINOv2, not for {options.arch}")
        block.class_only, pool, features = True, ClassToken(), backbone.channels
    elif options.head == "concat":
        require(backbone.layout != "NC", f"--head concat needs a map, and {options.arch} has none")
        pool, features = AverageAndMax(backbone.prefix_tokens), 2 * backbone.channels
    elif options.head == "mlp" and backbone.classifier is not None:
        pool, features = backbone.classifier, 1000
    last.add_module("pool", pool)
    return features


def for_bands(rgb: Sequence[float], bands: int) -> list[float]:
    """A mean or std for each band. Bands that are not R, G or B get the average of the three."""
    return [fmean(rgb)] * bands if bands < 3 else [*rgb] + [fmean(rgb)] * (bands - 3)


def input_convolutions(backbone: Backbone, arch: str, bands: int) -> list[nn.Conv2d]:
    layers = backbone.input_layers
    if layers is None:
        stem = next(iter(backbone.groups.values()))
        layers = [next(layer for layer in stem.modules() if isinstance(layer, nn.Conv2d))]
    convs = [x for x in layers if isinstance(x, nn.Conv2d) and x.weight.shape[1] == 3]
    require(
        convs and convs == layers,
        f"{arch} takes only 3 bands, not {bands}: pass three --bands, or another --arch",
    )
    return convs


@torch.no_grad()
def adapt_bands(conv: nn.Conv2d, bands: int, pretrained: bool) -> None:
    """Make an RGB convolution take `bands` channels."""
    rgb = conv.weight  # [outputs, 3, k, k]
    weight = rgb.new_zeros(rgb.shape[0], bands, *rgb.shape[2:])
    if not pretrained:
        weight.normal_().mul_(rgb.std() * (3 / bands) ** 0.5)
    elif bands > 3:
        weight[:, :3] = rgb  # further bands start with no effect, and are learned
    else:  # spread the missing colours' filters over the bands, so grey gives the same response
        weight[:] = rgb[:, :bands] + rgb[:, bands:].sum(1, keepdim=True) / bands
    conv.weight, conv.in_channels = nn.Parameter(weight), bands
