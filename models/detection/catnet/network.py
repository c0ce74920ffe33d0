"""CatNet: four convolutions on a crop, under a classifier and a box regressor.

The classifier passes the features on beside its logits. So the groups form a chain, one forward
pass serves both heads, and the regressor can train on a cached prefix like any other head.
"""

import torch
from torch import Tensor, nn

from ....utils.box_ops import delta_loss
from ....utils.options import Size
from ....utils.training.losses import classification_loss
from ...backbones.base import chain
from ...heads import Float32Linear
from ...network import Network


def _convolutions(inputs: int, outputs: int) -> nn.Sequential:
    return chain(
        same=nn.Conv2d(inputs, outputs, 3, padding=1),
        relu1=nn.ReLU(inplace=True),
        valid=nn.Conv2d(outputs, outputs, 3),
        max=nn.MaxPool2d(2),  # before its ReLU: the same result, for less work
        relu2=nn.ReLU(),
        dropout=nn.Dropout(0.25),
    )


def _mlp(widths: tuple[int, ...], dropouts: tuple[float, ...]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs, dropout in zip(widths, widths[1:], dropouts, strict=False):
        layers += nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)
    return nn.Sequential(*layers, Float32Linear(widths[-2], widths[-1]))


class Classifier(nn.Module):
    """A map -> [B, logits + features]."""

    def __init__(self, features: int, logits: int) -> None:
        super().__init__()
        self.mlp = _mlp((features, 512, 512, logits), (0.5, 0.5))

    def forward(self, maps: Tensor) -> Tensor:
        features = maps.permute(0, 2, 3, 1).flatten(1)  # free, for channels-last maps
        return torch.cat([self.mlp(features), features], dim=1)


class Regressor(nn.Module):
    """[B, logits + features] -> [B, logits + 4 deltas]."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features, self.mlp = features, _mlp((features, 512, 128, 4), (0.5, 0))

    def forward(self, x: Tensor) -> Tensor:
        logits, features = x.split([x.shape[1] - self.features, self.features], dim=1)
        return torch.cat([logits, self.mlp(features)], dim=1)


def catnet(classes: int, bands: int, size: Size) -> Network:
    """Class 0 is "none of them". Crops come in 0-1, and are not normalised."""
    height, width = (((side - 2) // 2 - 2) // 2 for side in size)
    features = 64 * height * width  # 57,600 at 128 x 128
    groups = {
        "stem": _convolutions(bands, 32),
        "stage1": _convolutions(32, 64),
        "classifier": Classifier(features, 1 + classes),
        "regressor": Regressor(features),
    }
    model = Network(groups, [0.0] * bands, [1.0] * bands)
    # torch's default start shrinks the signal at each layer, and nothing here normalises it.
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def crop_class_loss(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """CatNet's outputs are logits and four deltas, and its targets a class and four deltas."""
    return classification_loss(outputs[:, :-4], targets[:, 0].long())


def crop_box_loss(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    return {"loss": delta_loss(outputs[:, -4:], targets[:, 1:])}
