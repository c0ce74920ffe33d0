"""Small networks that train from a random start."""

from torch import nn

from .base import Backbone, average_pool, chain


def rivers_cnn(batch_norm: bool = True) -> Backbone:
    """The rivers recipe's layers, at widths chosen to be cheap.

    BatchNorm is our addition: it validates better at the recipe's lr (see docs/reports.md).
    """

    def stage(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=not batch_norm)
        norm = nn.BatchNorm2d(outputs) if batch_norm else nn.Identity()
        # Pooling comes first, so that the rest works on a quarter of the pixels.
        return chain(conv=conv, max=nn.MaxPool2d(2), bn=norm, relu=nn.ReLU())

    groups = {"stem": stage(3, 16, 5, 2), "stage1": stage(16, 16, 3), "stage2": stage(16, 32, 3)}
    pool = chain(
        average=nn.AdaptiveAvgPool2d(4),  # does nothing at 64 x 64
        flatten=nn.Flatten(),
        fc=nn.Linear(32 * 4 * 4, 64),
        relu=nn.ReLU(),
        dropout=nn.Dropout(0.5),
    )
    return Backbone(groups, 32, pool, 64)


def rivers_plain_cnn() -> Backbone:
    return rivers_cnn(batch_norm=False)


def tiny_cnn() -> Backbone:
    def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return chain(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True))

    groups = {"stem": stage(3, 16, 2), "stage1": stage(16, 32, 2), "stage2": stage(32, 64, 1)}
    return Backbone(groups, 64, average_pool(), 64)
