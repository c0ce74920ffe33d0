"""The heads: each maps pooled features [B, F] to logits."""

import torch
from torch import Tensor, nn

from .backbones.base import chain


class Float32Linear(nn.Linear):
    """An output layer that AMP leaves alone: bf16 has too few values to rank scores by."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_meta or not torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class AverageAndMax(nn.Module):
    """A map [B, C, H, W] or tokens [B, prefix + patches, C] -> [B, 2C]."""

    def __init__(self, prefix_tokens: int) -> None:
        super().__init__()
        self.prefix_tokens = prefix_tokens

    def forward(self, x: Tensor) -> Tensor:
        places = x.flatten(2) if x.ndim == 4 else x[:, self.prefix_tokens :].transpose(1, 2)
        return torch.cat([places.mean(2), places.amax(2)], dim=1)


def linear_head(features: int, outputs: int, dropout: float) -> nn.Module:
    return chain(dropout=nn.Dropout(dropout), out=Float32Linear(features, outputs))


def zeroed_head(features: int, outputs: int, dropout: float) -> nn.Module:
    """Starts at zero, so that its first gradients cannot disturb a pretrained backbone."""
    head = linear_head(features, outputs, dropout)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head


def mlp_head(features: int, outputs: int, dropout: float) -> nn.Module:
    """The ships recipe's head: BatchNorm after each hidden layer, PReLU on the first three."""
    layers: dict[str, nn.Module] = {}
    for number, width in enumerate((1024, 512, 256, 128), start=1):
        layers[f"fc{number}"] = nn.Linear(features, width)
        layers[f"bn{number}"] = nn.BatchNorm1d(width)
        if number <= 3:
            layers[f"prelu{number}"] = nn.PReLU()
        features = width
    return chain(**layers, dropout=nn.Dropout(dropout), out=Float32Linear(features, outputs))


def concat_head(features: int, outputs: int, dropout: float) -> nn.Module:
    """The scenes recipe's head, which follows `AverageAndMax`. Its dropout is 0.5 unless given."""
    dropout = dropout or 0.5
    return chain(
        bn1=nn.BatchNorm1d(features),
        dropout1=nn.Dropout(dropout / 2),
        fc=nn.Linear(features, 512),
        relu=nn.ReLU(),
        bn2=nn.BatchNorm1d(512),
        dropout2=nn.Dropout(dropout),
        out=Float32Linear(512, outputs),
    )


HEADS = {
    "linear": linear_head,
    "zeroed": zeroed_head,
    "token": zeroed_head,
    "mlp": mlp_head,
    "concat": concat_head,
}
