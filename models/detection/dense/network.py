"""The dense detector's network: taps of a backbone, a small pyramid, and a look at each box."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....utils.box_ops import decode, roi_align, take
from ....utils.options import Size
from ...heads import Float32Linear
from ...network import Network
from ..postprocess import batched_nms_with_voting

STRIDES = 8, 16, 32  # of the pyramid, in pixels
STRIDE = 16  # of the backbone's features
TAPS = 4
WIDE, NARROW, DETAIL = 96, 48, 16  # channels: at strides 16 and 32, at 8, and of the taps at 8
ROI_CHANNELS, ROI_CELLS, ROI_HIDDEN = 32, 8, 192
ROI_MARGIN = 0.2  # A box is read with this fraction of its side added at each edge.
DELTA_STD = 0.1, 0.1, 0.2, 0.2  # of a box's centre and log size, when it is shaken in training
MOST_CANDIDATES = 1500


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, gap: int = 1) -> nn.Module:
    """With GroupNorm, since BatchNorm over a few images gives away their classes."""
    padding = (kernel - stride + 1) // 2 * gap
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation=gap, bias=False)
    return nn.Sequential(layer, nn.GroupNorm(4, outputs), nn.ReLU(inplace=True))


def output_layer(inputs: int, classes: int, first_logit: float, boxes: bool = True) -> nn.Module:
    layer = Float32Linear(inputs, classes + 4 * boxes)
    nn.init.normal_(layer.weight, std=0.005)
    nn.init.zeros_(layer.bias)
    nn.init.constant_(layer.bias[:classes], first_logit)
    return layer


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")


def cell_boxes(size: Size) -> Tensor:
    """[cells, 4]: the box of each cell of the pyramid, finest level first."""
    levels = []
    for stride in STRIDES:
        ys, xs = (torch.arange(0, side, stride) for side in size)
        corners = torch.cartesian_prod(ys, xs).flip(1)
        levels.append(torch.cat([corners, corners + stride], 1))
    return torch.cat(levels) / torch.tensor(size[::-1] * 2)


class Pyramid(nn.Module):
    """The backbone's map and the pixels -> a map at each of STRIDES."""

    def __init__(self, channels: int, bands: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(channels, WIDE + 4 * DETAIL, 1))
        self.norm = nn.GroupNorm(4, WIDE)
        self.pixels = nn.Sequential(conv(bands, 16, 4, 4), conv(16, 32, 4, 2))
        self.fine = conv(32 + DETAIL, NARROW)
        self.down = conv(NARROW, WIDE, 2, 2)
        self.middle = Residual(conv(WIDE, WIDE))
        self.coarse = nn.Sequential(
            conv(WIDE, WIDE, 2, 2), Residual(conv(WIDE, WIDE)), Residual(conv(WIDE, WIDE, gap=2))
        )
        self.middle_up = Residual(conv(WIDE, WIDE))
        self.lateral = conv(WIDE, NARROW, 1)
        self.fine_up = Residual(conv(NARROW, NARROW))

    def forward(self, x: Tensor, images: Tensor, windows: Tensor | None) -> list[Tensor]:
        """With `windows` [B, 4], `images` are those views of the images that `x` was made of."""
        x = self.project(x)
        maps = [x[:, :WIDE], F.pixel_shuffle(x[:, WIDE:], 2)]
        if windows is not None:
            # A patch's channels say where in it an edge lies, and a flip would not turn them.
            # So the maps are warped only now, after that has been unpacked into finer cells.
            maps = [roi_align(m.float(), windows[:, None], m.shape[2:])[:, :, 0] for m in maps]
        wide, detail = (m.contiguous(memory_format=torch.channels_last) for m in maps)
        fine = self.fine(torch.cat([self.pixels(images), detail], 1))
        middle = self.middle(self.norm(wide) + self.down(fine))
        coarse = self.coarse(middle)
        middle = self.middle_up(middle + upsample(coarse))
        return [self.fine_up(fine + upsample(self.lateral(middle))), middle, coarse]


class DenseHead(nn.Module):
    """Each cell predicts classes and a box. The best boxes are read again, and corrected.

    In training it gives [B, cells + regions, outputs + 8]: logits, the box, and the box that it
    started from. Otherwise it gives the detections of the first `classes`, after NMS.
    """

    cells: Tensor
    delta_std: Tensor

    def __init__(self, channels: int, classes: int, outputs: int, bands: int, size: Size) -> None:
        super().__init__()
        self.classes, self.grid = classes, (size[0] // STRIDE, size[1] // STRIDE)
        self.register_buffer("cells", cell_boxes(size), persistent=False)
        self.register_buffer("delta_std", torch.tensor(DELTA_STD), persistent=False)
        self.pyramid = Pyramid(channels, bands)
        self.scene = nn.Sequential(nn.Dropout(0.3), output_layer(channels, outputs, 0, boxes=False))
        # The first scores are low, as few cells and few regions hold any one class.
        self.towers = nn.ModuleList([conv(NARROW, NARROW, 1), conv(WIDE, WIDE), conv(WIDE, WIDE)])
        self.outs = nn.ModuleList(output_layer(n, outputs, -4.5) for n in (NARROW, WIDE, WIDE))
        self.reduce = nn.Conv2d(NARROW, ROI_CHANNELS, 1)
        self.region = nn.Sequential(
            nn.Linear(ROI_CHANNELS * ROI_CELLS**2, ROI_HIDDEN),
            nn.LayerNorm(ROI_HIDDEN),
            nn.ReLU(),
            nn.Linear(ROI_HIDDEN, ROI_HIDDEN),
            nn.ReLU(),
            output_layer(ROI_HIDDEN, outputs, -2),
        )

    def forward(self, x: Tensor, images: Tensor, windows: Tensor | None = None) -> Tensor:
        prior = 0.15 * self.scene(x[:, :1])  # what the whole image says of each class
        maps = self.pyramid(x[:, 1:].unflatten(1, self.grid).permute(0, 3, 1, 2), images, windows)
        logits, boxes = self.predict_cells(maps)
        logits = logits + prior
        chosen = self.choose(logits.detach().sigmoid())
        regions = take(boxes.detach(), chosen).clamp(0, 1)
        if self.training:
            noise = torch.randn_like(regions) * torch.rand_like(regions[..., :1])
            regions = decode(regions, noise * self.delta_std)
        region_logits, refined = self.refine(maps[0], regions)
        region_logits = region_logits + prior
        if self.training:
            first = torch.cat([logits, boxes, self.cells.expand_as(boxes)], 2)
            return torch.cat([first, torch.cat([region_logits, refined, regions], 2)], 1)
        scores = (take(logits, chosen).sigmoid() * region_logits.sigmoid()).sqrt()
        return batched_nms_with_voting(refined, scores[..., : self.classes])

    def predict_cells(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Logits [B, cells, outputs] and boxes [B, cells, 4]."""
        levels = (tower(m).flatten(2).mT for tower, m in zip(self.towers, maps, strict=True))
        outputs = torch.cat([out(x) for out, x in zip(self.outs, levels, strict=True)], 1)
        low, high = self.cells.chunk(2, 1)
        # From the cell's centre to each edge, in cells. It may be negative, for a tiny object.
        reach = 2.5 * (outputs[..., -4:] / 2).clamp(max=4).exp() - 0.5
        centres, steps = (low + high).repeat(1, 2) / 2, torch.cat([low - high, high - low], 1)
        return outputs[..., :-4], centres + reach * steps

    def choose(self, scores: Tensor) -> Tensor:
        """[B, regions]: the cells whose boxes are read again. Training draws a few, by score."""
        cells = len(self.cells)
        if self.training:  # as multinomial would, which raises an error on a diverged model
            keys = scores.amax(2) ** 2 / torch.empty_like(scores[..., 0]).exponential_()
            return keys.topk(min(max(32, cells // 64), cells)).indices
        return scores[..., : self.classes].amax(2).topk(min(cells // 4, MOST_CANDIDATES)).indices

    def refine(self, fine: Tensor, regions: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, regions, outputs] and better boxes [B, regions, 4]."""
        margin = ROI_MARGIN * (regions[..., 2:] - regions[..., :2])
        wider = regions + torch.cat([-margin, margin], 2)
        crops = roi_align(self.reduce(fine).float(), wider, (ROI_CELLS, ROI_CELLS))
        outputs = self.region(crops.transpose(1, 2).flatten(2))
        return outputs[..., :-4], decode(regions, outputs[..., -4:] * 2 * self.delta_std)


class DenseNetwork(Network):
    """The head reads several depths of the backbone, which is thus cached whole or not at all."""

    def __init__(self, backbone: Network, size: Size, backbone_size: Size) -> None:
        groups = dict(list(backbone.groups.items())[:-1])
        super().__init__(groups, backbone.mean.flatten().tolist(), backbone.std.flatten().tolist())
        self.prefix_tokens, self.backbone_size = backbone.prefix_tokens, backbone_size
        self.grid = size[0] // STRIDE, size[1] // STRIDE
        self.depth = len(groups)
        self.taps = {math.ceil((self.depth - 1) * (tap + 1) / TAPS) for tap in range(TAPS)}

    def forward(
        self, x: Tensor, *context: Tensor, start: int = 0, stop: int | None = None
    ) -> Tensor:
        """`context` is the images, if `x` is not, and then any windows that they show."""
        images, *windows = context or (x,)
        if start == 0:
            x = self.features(x)
        if stop is not None:
            return x
        return self.groups["head"](x, self.normalise(images), *windows)

    def normalise(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def features(self, images: Tensor) -> Tensor:
        """[B, 1 + places, channels]: a summary of the image, and then its map at STRIDE."""
        x, taps = F.interpolate(self.normalise(images), self.backbone_size, mode="bilinear"), []
        for index, group in enumerate(list(self.groups.values())[: self.depth]):
            x = group(x)
            if index in self.taps:
                taps.append(self.tap(x))
        return torch.cat(taps, 2)

    def tap(self, x: Tensor) -> Tensor:
        summary = x[:, :1] if x.ndim == 3 and self.prefix_tokens else None
        if x.ndim == 3:
            x = self.patch_map(x, self.backbone_size)
        elif self.misfit(*x.shape[1:3]) < self.misfit(*x.shape[2:]):  # Swin's are [B, H, W, C].
            x = x.permute(0, 3, 1, 2)
        places = F.interpolate(x, self.grid, mode="bilinear").flatten(2).transpose(1, 2)
        x = torch.cat([places.mean(1, keepdim=True) if summary is None else summary, places], 1)
        return F.layer_norm(x, x.shape[2:])

    def misfit(self, rows: int, columns: int) -> float:
        """How far a map's shape is from the image's."""
        return abs(math.log(rows * self.backbone_size[1] / (columns * self.backbone_size[0])))
