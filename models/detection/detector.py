"""The shared-trunk detector: the trunk runs once an image, and a head reads each region."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...utils.box_ops import decode, encode, roi_align
from ...utils.errors import require
from ...utils.options import Size
from ...utils.training.losses import DELTA_SCALE
from ..backbones.base import chain
from ..build import ModelOptions, build_model
from ..network import Network
from ..recipes import fit_size
from ..registry import find_arch
from .catnet import catnet

CATNET = "catnet"
CHANNELS, CELLS, HIDDEN = 64, 8, 256
CONTEXT = 0.2  # A region is read with this share of its side added at each edge.
VIT_SIDE, CNN_SIDE = 252, 448  # maps of 18 x 18 and 14 x 14


class RegionHead(nn.Module):
    """The trunk's output and boxes [B, R, 4] -> [B, R, classes + 4]: logits and deltas."""

    def __init__(self, channels: int, classes: int, grid: Size) -> None:
        super().__init__()
        self.grid = grid
        self.reduce = chain(
            norm=nn.LayerNorm(channels), dropout=nn.Dropout(0.1), fc=nn.Linear(channels, CHANNELS)
        )
        self.smooth = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.region = nn.Linear(CHANNELS * CELLS**2, HIDDEN)
        self.scene = chain(
            norm=nn.LayerNorm(channels), dropout=nn.Dropout(0.3), fc=nn.Linear(channels, classes)
        )
        out = nn.Linear(HIDDEN, classes + 4)
        nn.init.constant_(out.bias[:classes], -4)  # Few regions hold any one class.
        self.mlp = chain(relu1=nn.ReLU(), fc=nn.Linear(HIDDEN, HIDDEN), relu2=nn.ReLU(), out=out)

    def forward(self, x: Tensor, boxes: Tensor) -> Tensor:
        if x.ndim == 3:  # tokens, of which the class token sums up the scene
            scene, places = x[:, 0], x[:, 1:].unflatten(1, self.grid)
        else:
            scene, places = x.mean((2, 3)), x.permute(0, 2, 3, 1)
        maps = self.reduce(places).permute(0, 3, 1, 2)
        maps = (maps + self.smooth(F.gelu(maps))).float()
        prior = F.pad(self.scene(scene), (0, 4))[:, None]  # what the whole image says of each class
        outputs = self.read(maps, boxes) + prior
        if self.training:
            return outputs
        # A second look, from where the first one moved each box, scores and fits it better.
        moved = decode(boxes, outputs[..., -4:] / DELTA_SCALE)
        outputs = self.read(maps, moved) + prior
        final = decode(moved, outputs[..., -4:] / DELTA_SCALE)
        return torch.cat([outputs[..., :-4].float(), encode(boxes, final) * DELTA_SCALE], dim=2)

    def read(self, maps: Tensor, boxes: Tensor) -> Tensor:
        margin = CONTEXT * (boxes[..., 2:] - boxes[..., :2])
        cells = roi_align(maps, boxes + torch.cat([-margin, margin], 2), (CELLS, CELLS))
        return self.mlp(self.region(cells.transpose(1, 2).flatten(2)))


def detector_size(arch: str, wanted: Size | None) -> Size:
    if arch == CATNET and wanted:
        return wanted
    trunk = find_arch(arch)
    side = VIT_SIDE if trunk.multiple > 1 else CNN_SIDE
    return fit_size(trunk, wanted or (side, side))


def build_detector(options: ModelOptions, classes: int, bands: int, size: Size) -> Network:
    if options.arch == CATNET:
        require(options.weights in ("default", "none"), "catnet has no pretrained --weights")
        return catnet(classes, bands, size)
    arch = find_arch(options.arch)
    model = build_model(options, 1, bands)
    delattr(list(model.groups.values())[-2], "pool")
    with torch.no_grad():
        output = model.eval()(torch.zeros(1, bands, *size), stop=len(model.groups) - 1)
    grid = size[0] // arch.multiple, size[1] // arch.multiple
    is_tokens = output.ndim == 3
    require(
        not is_tokens or arch.multiple > 1,
        f"{options.arch} cannot be a trunk: take DINOv2 or a CNN",
    )
    model.groups["head"] = RegionHead(output.shape[2 if is_tokens else 1], classes, grid)
    return model
