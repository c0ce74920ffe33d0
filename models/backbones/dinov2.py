"""DINOv2's vision transformer (Oquab et al. 2023, arXiv:2304.07193)."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Backbone, State, chain, rename
from .linear import TokenLinear
from .merging import Merge

PATCH = 14
GRID = 37  # the weights hold positions for 37 x 37 patches
HEAD_WIDTH = 64
MERGE_DEPTHS = 3 / 12, 5 / 12, 7 / 12  # Merging sooner saves more, and changes the features more.
VECTOR, CHEAP_TAIL = 16, 4  # values
MOST_PLAIN_TOKENS = 1400  # With more, an attention matrix takes too much memory to write out.


class Stem(nn.Module):
    """Images -> tokens [B, 1 + patches, width], the class token first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, PATCH, stride=PATCH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.empty(1, 1 + GRID**2, width).uniform_(-0.03, 0.03))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images)  # [B, width, rows, columns]
        # Resizing the positions as two products is many times faster than as a map.
        identity = torch.eye(GRID, device=images.device, dtype=self.positions.dtype)[None, None]
        down, across = (
            F.interpolate(identity, (side, GRID), mode="bicubic", antialias=True)[0, 0]
            for side in patches.shape[2:]
        )
        grid = across @ (down @ self.positions[0, 1:].view(GRID, -1)).unflatten(1, (GRID, -1))
        first = (self.class_token + self.positions[:, :1]).expand(images.shape[0], -1, -1)
        return torch.cat([first, (patches.permute(0, 2, 3, 1) + grid).flatten(1, 2)], dim=1)


def attend(q: Tensor, k: Tensor, v: Tensor, sizes: Tensor | None) -> Tensor:
    """Each is [B, heads, tokens, HEAD_WIDTH]. A merged token counts as all of its patches."""
    bias = None if sizes is None else sizes.log().mT[:, None].to(q.dtype)
    # On a CPU in bf16, torch's fused kernel takes twice as long, and six times with gradients.
    is_plain = q.dtype == torch.bfloat16 if q.is_cpu else bias is not None
    if not is_plain or k.shape[2] > MOST_PLAIN_TOKENS:
        return F.scaled_dot_product_attention(q, k, v, bias)
    if q.is_cpu and k.shape[2] % VECTOR > CHEAP_TAIL:
        # A softmax is slow on the values after a row's last whole vector, so masked keys fill it.
        extra = -k.shape[2] % VECTOR
        k, v = (F.pad(x, (0, 0, 0, extra)) for x in (k, v))
        bias = q.new_zeros(k.shape[2] - extra) if bias is None else bias
        bias = F.pad(bias, (0, extra), value=-torch.inf)
    scores = (q * HEAD_WIDTH**-0.5) @ k.contiguous().mT
    return (scores if bias is None else scores.add_(bias)).softmax(3) @ v


def attend_from_class(x: Tensor, qkv: nn.Linear, sizes: Tensor | None) -> Tensor:
    """The class token's attention [B, 1, C] to tokens [B, N, C], with no keys or values made.

    One query is cheaper to take through the keys' weights than N tokens are. The keys' bias adds
    the same to every score, so the softmax ignores it.
    """
    to_q, to_k, to_v = qkv.weight.unflatten(0, (3, -1, HEAD_WIDTH))  # each [heads, HEAD_WIDTH, C]
    q_bias, _, v_bias = qkv.bias.unflatten(0, (3, -1, 1, HEAD_WIDTH))
    q = (x[:, 0].expand(len(to_q), -1, -1) @ to_q.mT + q_bias) * HEAD_WIDTH**-0.5
    scores = (q @ to_k).transpose(0, 1) @ x.mT  # [B, heads, N]
    mixed = (scores if sizes is None else scores + sizes.log().mT).softmax(2) @ x
    return (mixed.transpose(0, 1) @ to_v.mT + v_bias).transpose(0, 1).flatten(1)[:, None]


class Block(nn.Module):
    """Attention and an MLP, each normalised before and scaled by channel after.

    Once tokens have been merged, they pass from block to block with their size as a last channel.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.qkv = TokenLinear(width, 3 * width)
        self.proj = TokenLinear(width, width)
        self.scale1 = nn.Parameter(torch.ones(width))
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.fc1 = TokenLinear(width, 4 * width, gelu=True)
        self.fc2 = TokenLinear(4 * width, width)
        self.scale2 = nn.Parameter(torch.ones(width))
        self.class_only = False  # If set, only the class token is updated, which saves most work.
        self.merge: Merge | None = None
        self.is_last = False  # If set, it passes no sizes on.

    def forward(self, x: Tensor) -> Tensor:
        sizes = None
        if x.shape[2] > len(self.scale1):
            x, sizes = x[..., :-1].contiguous(), x[..., -1:].detach()
        if self.merge and self.merge.count(x.shape[1]):
            sizes = torch.ones_like(x[..., :1]) if sizes is None else sizes
            weights, sizes = self.merge(self.norm1(x), sizes)
            x = (weights @ x).to(x.dtype)
        if self.class_only and self.training:  # Exported files keep the plain linear layer.
            attended = attend_from_class(self.norm1(x), self.qkv, sizes)
        else:
            qkv = self.qkv(self.norm1(x)).unflatten(2, (3, -1, HEAD_WIDTH))
            q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()  # each [B, heads, tokens, HEAD_WIDTH]
            q = q[:, :, :1] if self.class_only else q
            attended = attend(q, k, v, sizes).transpose(1, 2).flatten(2)
        x = torch.addcmul(x[:, :1] if self.class_only else x, self.scale1, self.proj(attended))
        x = torch.addcmul(x, self.scale2, self.fc2(self.fc1(self.norm2(x))))
        return x if sizes is None or self.is_last else torch.cat([x, sizes], dim=2)


def merge_tokens(blocks: Sequence[Block], fraction: float) -> None:
    """Make the blocks merge away `fraction` of the patches, in equal steps."""
    for depth in MERGE_DEPTHS:
        blocks[round(depth * len(blocks))].merge = Merge(
            1 - (1 - fraction) ** (1 / len(MERGE_DEPTHS))
        )
    blocks[-1].is_last = True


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
