"""The dense detector's head: each cell predicts a box, and the best boxes get a closer look."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....data.detection.loaders import FLIPS, HALF_TURN
from ....utils.box_ops import decode, roi_align, take
from ....utils.options import Size
from ...heads import Float32Linear
from ..base import DetectorOptions
from ..postprocess import batched_nms_with_voting
from .pyramid import NARROW, STRIDE, WIDE, Pyramid, cell_boxes, conv, grids

ROI_CHANNELS, ROI_CELLS, ROI_HIDDEN = 32, 8, 192
ROI_MARGIN = 0.2  # A box is read with this fraction of its side added at each edge.
DELTA_STD = 0.1, 0.1, 0.2, 0.2  # of a box's centre and log size, when it is shaken in training
CANDIDATES = 1500, 3000  # the most boxes read again: as a rule, and for a high --max-detections
WEAKEST_BEST = 0.2  # A class whose best score is lower is likely absent.
OFF_PEAK = 0.3  # A cell beside a better one counts for this much, when candidates are chosen.


def output_layer(inputs: int, classes: int, first_logit: float, boxes: bool = True) -> nn.Module:
    layer = Float32Linear(inputs, classes + 4 * boxes)
    nn.init.normal_(layer.weight, std=0.005)
    nn.init.zeros_(layer.bias)
    nn.init.constant_(layer.bias[:classes], first_logit)
    return layer


def within_class(scores: Tensor) -> Tensor:
    """[B, cells, classes], as fractions of the class's best, so that a weak class gets its turn."""
    return scores / scores.amax(1, keepdim=True).clamp(min=WEAKEST_BEST)


def turned(boxes: Tensor) -> Tensor:
    """As they lie in the image turned by half a circle."""
    return 1 - boxes.roll(2, -1)


def mean_of_looks(logits: Tensor, boxes: Tensor, order: Tensor | slice) -> tuple[Tensor, Tensor]:
    """The batch's second half is turned, and `order` pairs its places with the first half's."""
    logits, boxes = logits.unflatten(0, (2, -1)), boxes.unflatten(0, (2, -1))
    return (logits[0] + logits[1][:, order]) / 2, (boxes[0] + turned(boxes[1][:, order])) / 2


class FlipLogits(nn.Module):
    """What is added to the logits of a flipped view, in which a "b" may look like a "d".

    Each kind of flip has weights of its own, so no class has to match its mirror image.
    """

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(FLIPS * classes, inputs))

    def forward(self, x: Tensor, flips: Tensor) -> Tensor:
        """[B, places, inputs] and one-hot [B, FLIPS] -> [B, places, classes]."""
        return x @ (flips @ self.weight.view(FLIPS, -1)).unflatten(1, (-1, x.shape[2])).mT


class DenseHead(nn.Module):
    """Each cell predicts classes and a box. The best boxes are read again, and corrected.

    In training it gives [B, cells + regions, outputs + 8]: logits, the box, and the box that it
    started from. Otherwise it gives the detections of the first `classes`, after NMS.
    """

    cells: Tensor
    delta_std: Tensor
    look_windows: Tensor
    look_flips: Tensor
    opposite_cells: Tensor

    def __init__(
        self,
        channels: int,
        classes: int,
        outputs: int,
        bands: int,
        size: Size,
        options: DetectorOptions,
    ) -> None:
        super().__init__()
        self.classes, self.grid = classes, (size[0] // STRIDE, size[1] // STRIDE)
        self.grids, self.is_first_version = grids(size), options.head_version == 1
        self.looks_twice, self.most_detections = options.tta == 2, options.max_detections
        cells = cell_boxes(size)
        numbers = torch.arange(len(cells))[None]
        constants = {
            "cells": cells,
            "delta_std": torch.tensor(DELTA_STD),
            "look_windows": torch.tensor([[0.0, 0, 1, 1], [1, 1, 0, 0]]),
            "look_flips": torch.eye(1 + FLIPS)[[0, HALF_TURN], 1:],
            "opposite_cells": torch.cat([level[0].flip(0) for level in self.levels(numbers)]),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)
        self.pyramid = Pyramid(channels, bands, deep=not self.is_first_version)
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
        widths = () if self.is_first_version else (NARROW, WIDE, WIDE, ROI_HIDDEN)
        self.flipped = nn.ModuleList(FlipLogits(width, outputs) for width in widths)

    def forward(
        self, x: Tensor, images: Tensor, windows: Tensor | None = None, flips: Tensor | None = None
    ) -> Tensor:
        prior = 0.15 * self.scene(x[:, :1])  # what the whole image says of each class
        x = x[:, 1:].unflatten(1, self.grid).permute(0, 3, 1, 2)
        if not self.training:
            return self.detect(x, images, prior)
        logits, boxes, fine = self.predict_cells(x, images, windows, flips)
        logits = logits + prior
        regions = take(boxes.detach(), self.draw_cells(logits.detach().sigmoid())).clamp(0, 1)
        noise = torch.randn_like(regions) * torch.rand_like(regions[..., :1])
        regions = decode(regions, noise * self.delta_std)
        region_logits, refined = self.refine(fine, regions, flips)
        first = torch.cat([logits, boxes, self.cells.expand_as(boxes)], 2)
        return torch.cat([first, torch.cat([region_logits + prior, refined, regions], 2)], 1)

    def detect(self, x: Tensor, images: Tensor, prior: Tensor) -> Tensor:
        """A second look, at the maps turned by half a circle, is averaged in at both stages."""
        windows = flips = None
        if self.looks_twice:
            windows, flips = (
                each[:, None].expand(-1, x.shape[0], -1).flatten(0, 1)
                for each in (self.look_windows, self.look_flips)
            )
            x, images = torch.cat([x, x]), torch.cat([images, images.flip(2, 3)])
        logits, boxes, fine = self.predict_cells(x, images, windows, flips)
        if self.looks_twice:
            logits, boxes = mean_of_looks(logits, boxes, self.opposite_cells)
        scores = (logits + prior)[..., : self.classes].sigmoid()
        chosen = self.best_cells(scores)
        regions = take(boxes, chosen).clamp(0, 1)
        if self.looks_twice:
            both = torch.cat([regions, turned(regions)])
            logits, boxes = mean_of_looks(*self.refine(fine, both, flips), slice(None))
        else:
            logits, boxes = self.refine(fine, regions)
        scores = (take(scores, chosen) * (logits + prior)[..., : self.classes].sigmoid()).sqrt()
        return batched_nms_with_voting(boxes, scores, self.most_detections)

    def levels(self, values: Tensor) -> tuple[Tensor, ...]:
        """[B, cells, ...], split by the pyramid's levels."""
        return values.split([rows * columns for rows, columns in self.grids], 1)

    def read_out(self, index: int, x: Tensor, flips: Tensor | None) -> Tensor:
        """Logits and box outputs, by the last layer of a level or, after those, of the regions."""
        outputs = [*self.outs, self.region[-1]][index](x)
        if flips is None or self.is_first_version:
            return outputs
        return outputs + F.pad(self.flipped[index](x, flips), (0, 4))

    def predict_cells(
        self, x: Tensor, images: Tensor, windows: Tensor | None = None, flips: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits [B, cells, outputs], boxes [B, cells, 4], and the map that `refine` reads."""
        maps = self.pyramid(x, images, windows)
        levels = (tower(m).flatten(2).mT for tower, m in zip(self.towers, maps, strict=True))
        outputs = torch.cat([self.read_out(*each, flips) for each in enumerate(levels)], 1)
        low, high = self.cells.chunk(2, 1)
        # From the cell's centre to each edge, in cells. It may be negative, for a tiny object.
        reach = 2.5 * (outputs[..., -4:] / 2).clamp(max=4).exp() - 0.5
        centres, steps = (low + high).repeat(1, 2) / 2, torch.cat([low - high, high - low], 1)
        return outputs[..., :-4], centres + reach * steps, self.reduce(maps[0]).float()

    def draw_cells(self, scores: Tensor) -> Tensor:
        """[B, regions]: a few cells, drawn by score, whose boxes train the second stage."""
        # As multinomial would, which raises an error on a diverged model.
        keys = within_class(scores).amax(2) ** 2 / torch.empty_like(scores[..., 0]).exponential_()
        return keys.topk(min(max(32, len(self.cells) // 64), len(self.cells))).indices

    def best_cells(self, scores: Tensor) -> Tensor:
        """[B, regions] from [B, cells, classes]. Clear objects must not take every place."""
        count = len(self.cells) // 4
        if not self.is_first_version:
            count = min(max(count, self.most_detections), len(self.cells))
            levels = zip(self.levels(scores), self.grids, strict=True)
            peaks = (F.max_pool2d(s.mT.unflatten(2, grid), 3, 1, 1) for s, grid in levels)
            is_peak = scores >= torch.cat([level.flatten(2) for level in peaks], 2).mT
            scores = within_class(torch.where(is_peak, scores, OFF_PEAK * scores))
        most = min(max(CANDIDATES[0], 3 * self.most_detections), CANDIDATES[1])
        return scores.amax(2).topk(min(count, most)).indices

    def refine(
        self, fine: Tensor, regions: Tensor, flips: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logits [B, regions, outputs] and better boxes [B, regions, 4]."""
        margin = ROI_MARGIN * (regions[..., 2:] - regions[..., :2])
        crops = roi_align(fine, regions + torch.cat([-margin, margin], 2), (ROI_CELLS, ROI_CELLS))
        outputs = self.read_out(-1, self.region[:-1](crops.transpose(1, 2).flatten(2)), flips)
        return outputs[..., :-4], decode(regions, outputs[..., -4:] * 2 * self.delta_std)
