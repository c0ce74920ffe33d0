"""Inception-ResNet-v2 (Szegedy et al. 2016, arXiv:1602.07261), at its published weights' widths."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from .base import Backbone, State, chain, pooled, rename

# A branch is a list of layers: "max", "avg", or a convolution as (outputs, kernel[, stride]).
Layer = str | tuple[int, int | tuple[int, int]] | tuple[int, int, int]
Table = list[list[Layer]]

MIXED: Table = [[(96, 1)], [(48, 1), (64, 5)], [(64, 1), (96, 3), (96, 3)], ["avg", (64, 1)]]
BLOCK_A: Table = [[(32, 1)], [(32, 1), (32, 3)], [(32, 1), (48, 3), (64, 3)]]
REDUCTION_A: Table = [[(384, 3, 2)], [(256, 1), (256, 3), (384, 3, 2)], ["max"]]
BLOCK_B: Table = [[(192, 1)], [(128, 1), (160, (1, 7)), (192, (7, 1))]]
REDUCTION_B: Table = [
    [(256, 1), (384, 3, 2)],
    [(256, 1), (288, 3, 2)],
    [(256, 1), (288, 3), (320, 3, 2)],
    ["max"],
]
BLOCK_C: Table = [[(192, 1)], [(192, 1), (224, (1, 3)), (256, (3, 1))]]


def conv(
    inputs: int, outputs: int, kernel: int | tuple[int, int], stride: int = 1, pad: bool = True
) -> nn.Module:
    padding = "same" if pad and stride == 1 else "valid"
    return chain(
        conv=nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False),
        bn=nn.BatchNorm2d(outputs, eps=1e-3),
        relu=nn.ReLU(inplace=True),
    )


class Branches(nn.ModuleList):
    """Runs each branch on the input, and concatenates the results."""

    def __init__(self, inputs: int, table: Table) -> None:
        super().__init__()
        self.outputs = 0
        for layers in table:
            branch, channels = nn.Sequential(), inputs
            for layer in layers:
                if not isinstance(layer, str):
                    branch.append(conv(channels, *layer))
                    channels = layer[0]
                elif layer == "max":
                    branch.append(nn.MaxPool2d(3, 2))
                else:
                    branch.append(nn.AvgPool2d(3, 1, 1, count_include_pad=False))
            self.append(branch)
            self.outputs += channels

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


class Residual(nn.Module):
    def __init__(self, channels: int, table: Table, scale: float, relu: bool = True) -> None:
        super().__init__()
        self.branches = Branches(channels, table)
        self.merge = nn.Conv2d(self.branches.outputs, channels, 1)
        self.scale = scale
        self.relu = nn.ReLU(inplace=True) if relu else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(x + self.scale * self.merge(self.branches(x)))


def inception_resnet_v2() -> Backbone:
    def blocks(count: int, channels: int, table: Table, scale: float) -> nn.Module:
        return nn.Sequential(*(Residual(channels, table, scale) for _ in range(count)))

    groups: dict[str, nn.Module] = {
        "stem": chain(
            conv1a=conv(3, 32, 3, stride=2),
            conv2a=conv(32, 32, 3, pad=False),
            conv2b=conv(32, 64, 3),
            max3a=nn.MaxPool2d(3, 2),
            conv3b=conv(64, 80, 1),
            conv4a=conv(80, 192, 3, pad=False),
            max5a=nn.MaxPool2d(3, 2),
        ),
        "stage1": chain(entry=Branches(192, MIXED), blocks=blocks(10, 320, BLOCK_A, 0.17)),
        "stage2": chain(entry=Branches(320, REDUCTION_A), blocks=blocks(20, 1088, BLOCK_B, 0.1)),
        "stage3": chain(
            entry=Branches(1088, REDUCTION_B),
            blocks=blocks(9, 2080, BLOCK_C, 0.2),
            last=Residual(2080, BLOCK_C, 1.0, relu=False),
            exit=conv(2080, 1536, 1),
        ),
    }
    return replace(pooled(groups, nn.Linear(1536, 1000)), convert=convert)


def convert(state: State) -> State:
    return rename(
        state,
        {
            r"^conv2d_7b": "stage3.exit",
            r"^conv2d_": "stem.conv",
            r"^mixed_5b": "stage1.entry",
            r"^mixed_6a": "stage2.entry",
            r"^mixed_7a": "stage3.entry",
            r"^repeat\.": "stage1.blocks.",
            r"^repeat_1": "stage2.blocks",
            r"^repeat_2": "stage3.blocks",
            r"^block8": "stage3.last",
            r"^classif\.": "top.fc.",
            r"(branch\d)\.(conv|bn)": r"\1.0.\2",  # a branch of one layer
            r"entry\.branch": "entry.",
            r"branch(?=\d)": "branches.",
            r"conv2d": "merge",
        },
    )
