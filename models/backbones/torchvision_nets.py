"""torchvision's classifiers, cut into groups by one function a family."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .base import Backbone, ClassToken, State, average_pool, chain, pooled, rename

Net = Any  # a torchvision model, whose attributes differ by family


def torchvision_backbone(name: str, cut: Callable[[Net], Backbone]) -> Backbone:
    from torchvision.models import get_model  # takes over a second, so only when needed

    if cut is inception:
        # Their `transform_input` equals a mean and std of 0.5, which the table gives them.
        net = get_model(name, aux_logits=False, init_weights=False)
    elif cut is regnet:
        with torch.device("cpu"):  # it computes its widths with tensors, which must hold values
            net = get_model(name)
    else:
        net = get_model(name)
    return replace(cut(net), source=net)


def stages(layers: Iterable[nn.Module], starts: Iterable[int]) -> dict[str, nn.Module]:
    """A stem, and a stage from each index in `starts`."""
    layers, edges = list(layers), [0, *starts, None]
    return {
        f"stage{i}" if i else "stem": nn.Sequential(*layers[edges[i] : edges[i + 1]])
        for i in range(len(edges) - 1)
    }


def with_hidden_layers(
    groups: dict[str, nn.Module], channels: int, average: nn.Module, classifier: nn.Sequential
) -> Backbone:
    """Keep the pretrained layers that lie between the pooling and ImageNet's linear layer."""
    hidden, fc = classifier[:-1], classifier[-1]
    assert isinstance(fc, nn.Linear)
    pool = {"average": average, "flatten": nn.Flatten(), "hidden": hidden}
    return Backbone(groups, channels, chain(**pool), fc.in_features, chain(**pool, fc=fc))


def resnet(net: Net) -> Backbone:
    stem = chain(conv=net.conv1, bn=net.bn1, relu=net.relu, max=net.maxpool)
    layers = {f"layer{i}": getattr(net, f"layer{i}") for i in range(1, 5)}
    return pooled({"stem": stem} | layers, net.fc)


def vgg(net: Net) -> Backbone:
    """Also AlexNet."""

    def convert(state: State) -> State:  # timm keeps the hidden layers as convolutions
        state = {k: v.flatten(1) if re.match(r"pre_.*weight", k) else v for k, v in state.items()}
        names = {"pre_logits.fc1": "0", "pre_logits.fc2": "3", "head.fc": "6"}
        return rename(state, {f"^{old}": f"classifier.{new}" for old, new in names.items()})

    ends = [i + 1 for i, layer in enumerate(net.features) if isinstance(layer, nn.MaxPool2d)]
    channels = [layer for layer in net.features if isinstance(layer, nn.Conv2d)][-1].out_channels
    groups = stages(net.features, ends[:-1])
    return replace(
        with_hidden_layers(groups, channels, net.avgpool, net.classifier), convert=convert
    )


def squeezenet(net: Net) -> Backbone:
    starts = [i for i, layer in enumerate(net.features) if isinstance(layer, nn.MaxPool2d)]
    _, conv, relu, average = net.classifier
    classifier = chain(conv=conv, relu=relu, average=average, flatten=nn.Flatten())
    return Backbone(stages(net.features, starts), 512, average_pool(), 512, classifier)


def densenet(net: Net) -> Backbone:
    def convert(state: State) -> State:  # the published files write norm1 as norm.1
        return rename(state, {r"(denselayer\d+\.(?:norm|conv))\.([12])": r"\1\2"})

    groups = stages([*net.features, nn.ReLU()], (4, 5, 7, 9))
    return replace(pooled(groups, net.classifier), convert=convert)


def inception(net: Net) -> Backbone:
    """GoogLeNet and Inception v3."""

    def convert(state: State) -> State:
        return {key: tensor for key, tensor in state.items() if not key.lower().startswith("aux")}

    *names, _average, _dropout, _fc = dict(net.named_children())
    firsts = ("inception3a", "maxpool3", "maxpool4", "Mixed_5b", "Mixed_6a", "Mixed_7a")
    starts = [i for i, name in enumerate(names) if name in firsts]
    groups = stages([getattr(net, name) for name in names], starts)
    return replace(pooled(groups, net.fc), convert=convert)


def mobilenet(net: Net) -> Backbone:
    starts = [i for i, block in enumerate(net.features) if getattr(block, "_is_cn", False)]
    groups, channels = stages(net.features, starts), net.features[-1].out_channels
    if len(net.classifier) == 2:  # version 2 has no hidden layer
        return pooled(groups, net.classifier[-1])
    net.classifier[2] = nn.Identity()  # the head brings its own dropout
    return with_hidden_layers(groups, channels, net.avgpool, net.classifier)


def mnasnet(net: Net) -> Backbone:
    return pooled(stages(net.layers, range(8, 14)), net.classifier[-1])


def shufflenet(net: Net) -> Backbone:
    layers = [net.conv1, net.maxpool, net.stage2, net.stage3, net.stage4, net.conv5]
    return pooled(stages(layers, (2, 3, 4)), net.fc)


def regnet(net: Net) -> Backbone:
    return pooled(stages([net.stem, *net.trunk_output], range(1, 5)), net.fc)


def efficientnet(net: Net) -> Backbone:
    last = len(net.features) - 1

    def block_key(match: re.Match[str]) -> str:
        stage, block, layer = int(match[1]), match[2], match[3]
        order = ["conv_pw", "bn1", "conv_dw", "bn2", "se", "", "conv_pwl", "bn3"]
        if stage == 0:  # has no expansion
            order = ["conv_dw", "bn1", "se", "", "conv_pw", "bn2"]
        if layer not in order:
            return match[0]
        unit, part = divmod(order.index(layer), 2)
        return f"features.{stage + 1}.{block}.block.{unit}" + ("" if layer == "se" else f".{part}")

    def convert(state: State) -> State:  # timm's keys; torchvision's pass unchanged
        return rename(
            state,
            {
                r"^blocks\.(\d+)\.(\d+)\.(\w+)": block_key,
                r"conv_reduce": "fc1",
                r"conv_expand": "fc2",
                r"^conv_stem": "features.0.0",
                r"^bn1": "features.0.1",
                r"^conv_head": f"features.{last}.0",
                r"^bn2": f"features.{last}.1",
                r"^classifier\.(?=weight|bias)": "classifier.1.",
            },
        )

    groups = stages(net.features, range(1, last))
    return replace(pooled(groups, net.classifier[-1]), convert=convert)


def convnext(net: Net) -> Backbone:
    norm, flatten, fc = net.classifier
    pool = {"average": net.avgpool, "norm": norm, "flatten": flatten}
    groups, width = stages(net.features, (1, 2, 4, 6)), fc.in_features
    return Backbone(groups, width, chain(**pool), width, chain(**pool, fc=fc))


def swin(net: Net) -> Backbone:
    """Its groups pass [B, H, W, C], until the last."""
    return pooled(stages([*net.features, net.norm, net.permute], (1, 2, 4, 6)), net.head)


def maxvit(net: Net) -> Backbone:
    groups, channels = stages([net.stem, *net.blocks], range(1, 5)), net.classifier[-1].in_features
    return with_hidden_layers(groups, channels, net.classifier[0], net.classifier[2:])


class VitStem(nn.Module):
    """Images -> tokens [B, 1 + patches, width]."""

    def __init__(self, net: Net) -> None:
        super().__init__()
        self.patches = net.conv_proj
        self.class_token = net.class_token
        self.positions = net.encoder.pos_embedding

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        first = self.class_token.expand(images.shape[0], -1, -1)
        return torch.cat([first, patches], dim=1) + self.positions


def vit(net: Net) -> Backbone:
    def convert(state: State) -> State:  # the published files predate the MLP's numbering
        return rename(state, {r"mlp\.linear_1": "mlp.0", r"mlp\.linear_2": "mlp.3"})

    *blocks, last = net.encoder.layers
    blocks.append(chain(block=last, norm=net.encoder.ln))
    groups = {"stem": VitStem(net)} | {f"block{i}": block for i, block in enumerate(blocks, 1)}
    classifier, width = chain(token=ClassToken(), fc=net.heads.head), net.hidden_dim
    return Backbone(
        groups,
        width,
        ClassToken(),
        width,
        classifier,
        convert=convert,
        layout="NLC",
        prefix_tokens=1,
    )
