"""DINOv2's vision transformer (Oquab et al. 2023, arXiv:2304.07193)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Backbone, State, chain, rename

PATCH = 14
GRID = 37  # the weights hold positions for 37 x 37 patches
HEAD_WIDTH = 64


class Stem(nn.Module):
    """Images -> tokens [B, 1 + patches, width], the class token first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, PATCH, stride=PATCH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.empty(1, 1 + GRID**2, width).uniform_(-0.03, 0.03))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images)  # [B, width, rows, columns]
        grid = self.positions[:, 1:].unflatten(1, (GRID, GRID)).permute(0, 3, 1, 2)
        grid = F.interpolate(grid, patches.shape[2:], mode="bicubic", antialias=True)
        first = (self.class_token + self.positions[:, :1]).expand(images.shape[0], -1, -1)
        return torch.cat([first, (patches + grid).flatten(2).transpose(1, 2)], dim=1)


class TokenLinear(nn.Linear):
    """On a CPU, a 1x1 convolution: oneDNN uses AVX-512 on AMD chips, where MKL does not."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.compiler.is_exporting():
            return super().forward(x)
        as_image = x.unsqueeze(0).permute(0, 3, 1, 2)  # channels-last, so nothing is copied
        return (
            F.conv2d(as_image, self.weight[..., None, None], self.bias)
            .permute(0, 2, 3, 1)
            .squeeze(0)
        )


class Block(nn.Module):
    """Attention and an MLP, each normalised before and scaled by channel after."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.qkv = TokenLinear(width, 3 * width)
        self.proj = TokenLinear(width, width)
        self.scale1 = nn.Parameter(torch.ones(width))
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.fc1 = TokenLinear(width, 4 * width)
        self.fc2 = TokenLinear(4 * width, width)
        self.scale2 = nn.Parameter(torch.ones(width))
        self.class_only = False  # If set, only the class token is updated: a quarter of the work.

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, -1, HEAD_WIDTH))
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()  # each [B, heads, tokens, HEAD_WIDTH]
        if self.class_only:
            q, x = q[:, :, :1], x[:, :1]
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = torch.addcmul(x, self.scale1, self.proj(attended))
        return torch.addcmul(x, self.scale2, self.fc2(F.gelu(self.fc1(self.norm2(x)))))


class ClassAndMean(nn.Module):
    """Tokens -> [B, 2 * width]: the class token beside the mean patch."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, 0], x[:, 1:].mean(1)], dim=1)


def dinov2(width: int, depth: int) -> Backbone:
    groups: dict[str, nn.Module] = {"stem": Stem(width)}
    groups |= {f"block{number}": Block(width) for number in range(1, depth)}
    groups[f"block{depth}"] = chain(block=Block(width), norm=nn.LayerNorm(width, eps=1e-6))
    read = partial(convert, depth=depth)
    return Backbone(
        groups, width, ClassAndMean(), 2 * width, convert=read, layout="NLC", prefix_tokens=1
    )


def convert(state: State, depth: int) -> State:
    """Read the keys of transformers, or those of timm and the original release."""
    state = rename(
        state,
        {
            r"^(embeddings\.)?cls_token": "stem.class_token",
            r"^(embeddings\.position_embeddings|pos_embed)": "stem.positions",
            r"^(embeddings\.patch_embeddings\.projection|patch_embed\.proj)": "stem.patches",
            r"^(?:encoder\.layer|blocks)\.(\d+)": lambda match: f"block{int(match[1]) + 1}",
            r"attention\.output\.dense": "proj",
            r"attention\.attention\.|attn\.|mlp\.": "",
            r"(?:layer_scale|ls)(\d)\.(?:lambda1|gamma)": r"scale\1",
            rf"^block{depth}\.": f"block{depth}.block.",
            r"^(layer)?norm\.": f"block{depth}.norm.",
        },
    )
    for query in [key for key in state if ".query." in key]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in state and state[part].shape == state[query].shape for part in parts):
            state[query.replace("query", "qkv")] = torch.cat([state.pop(part) for part in parts])
    # Only masked pre-training uses the mask token.
    return {key: tensor for key, tensor in state.items() if not key.endswith("mask_token")}
