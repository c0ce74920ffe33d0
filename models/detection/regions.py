"""The region detector: a backbone runs once an image, and a head reads each proposal from it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.cache import key_of
from ...data.detection.dataset import DetectionSet
from ...data.detection.loaders import COLOURS, ViewLoader, draw_windows, object_table
from ...data.detection.proposals import Proposals, are_boxes
from ...data.loader import Batch, Loader
from ...data.samplers import shuffle
from ...utils.box_ops import (
    DELTA_SCALE,
    area,
    decode,
    delta_loss,
    encode,
    iou,
    roi_align,
    seen_through,
    take,
)
from ...utils.errors import require
from ...utils.evaluation.average_precision import Detections, mean_scores
from ...utils.options import Size
from ...utils.training.optim import OptimOptions
from ...utils.training.stage import Stage
from ..backbones.base import chain
from ..heads import Float32Linear
from ..inference import infer
from ..network import Network
from ..registry import find_arch
from ..sizes import fit_size
from .base import Detector, Pictures
from .postprocess import nms_with_voting, select_detections

CHANNELS, CELLS, HIDDEN = 64, 8, 256
CONTEXT = 0.2  # A region is read with this fraction of its side added at each edge.
VIT_SIDE, CNN_SIDE = 252, 448  # maps of 18 x 18 and 14 x 14
RANDOM_REGIONS, CLOSE_REGIONS, SHAKEN_OBJECTS = 32, 16, 16  # of each image, in each step
GRADED_IOU = 0.35, 0.85  # A region's target rises from 0 to 1 here, so better boxes rank higher.
REGRESSED_IOU = 0.4
BATCH_SIZE = 8  # images, when detecting


class RegionHead(nn.Module):
    """The backbone's output and boxes [B, R, 4] -> [B, R, classes + 4]: logits and deltas."""

    def __init__(self, channels: int, classes: int, grid: Size) -> None:
        super().__init__()
        self.grid = grid
        self.reduce = chain(
            norm=nn.LayerNorm(channels), dropout=nn.Dropout(0.1), fc=nn.Linear(channels, CHANNELS)
        )
        self.smooth = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.region = nn.Linear(CHANNELS * CELLS**2, HIDDEN)
        self.scene = chain(
            norm=nn.LayerNorm(channels),
            dropout=nn.Dropout(0.3),
            fc=Float32Linear(channels, classes),
        )
        out = Float32Linear(HIDDEN, classes + 4)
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


@dataclass(frozen=True, kw_only=True)
class RegionLoader(ViewLoader):
    """`targets` is the `object_table`."""

    proposals: np.ndarray  # [N, R, 4]

    def context(self, rows: np.ndarray) -> tuple[Tensor, ...]:
        return (self.runtime.send(self.proposals[rows]),)

    def batch(self, indices: np.ndarray, augmented: bool) -> Batch:
        rows, windows = indices % len(self.proposals), torch.from_numpy(self.windows[indices, None])
        table = torch.from_numpy(self.targets[rows])
        whole, proposals = (
            seen_through(b, windows)
            for b in (table[..., :4], torch.from_numpy(self.proposals[rows]))
        )
        objects = whole.clamp(0, 1)
        ignored = (table[..., 5] > 0) | (area(objects) < area(whole) / 2)  # or mostly out of view
        boxes = choose_regions(proposals.clamp(0, 1), objects)
        targets = region_targets(boxes, objects, table[..., 4].long(), ignored, self.classes)
        send = self.runtime.send
        return Batch(self.inputs(indices), send(targets.numpy()), (send(boxes.numpy()),))


def _pick(boxes: Tensor, weights: Tensor, count: int) -> Tensor:
    picks = torch.multinomial(weights + 1e-9, count, replacement=True)
    return take(boxes, picks)


def choose_regions(proposals: Tensor, objects: Tensor) -> Tensor:
    """[B, regions, 4]: any proposals, proposals close to objects, and the objects, shaken."""
    usable = (area(proposals) > 0).float()
    anywhere = _pick(proposals, usable, RANDOM_REGIONS)
    close = _pick(proposals, iou(proposals, objects).amax(2) ** 2 + usable * 1e-6, CLOSE_REGIONS)
    either = torch.cat([objects, anywhere], 1)  # An image may have no object.
    shaken = _pick(
        either, torch.cat([area(objects) ** 0.25, area(anywhere) * 1e-4], 1), SHAKEN_OBJECTS
    )
    noise = (
        torch.randn(shaken.shape)
        * torch.rand(*shaken.shape[:2], 1)
        * torch.tensor([0.2, 0.2, 0.35, 0.35])
    )
    return torch.cat([anywhere, close, decode(shaken, noise)], 1)


def region_targets(
    boxes: Tensor, objects: Tensor, classes: Tensor, ignored: Tensor, count: int
) -> Tensor:
    """[B, regions, count + 5]: a grade for each class (-1 to ignore), deltas, and their weight."""
    overlaps = iou(boxes, objects)  # [B, regions, M]
    counted, slots = overlaps * ~ignored[:, None], classes[:, None].expand_as(overlaps)
    best, best_ignored = (
        torch.zeros(*boxes.shape[:2], count).scatter_reduce(2, slots, part, "amax")
        for part in (counted, overlaps - counted)
    )
    low, high = GRADED_IOU
    grades = ((best - low) / (high - low)).clamp(0, 1)
    grades[best_ignored > best.clamp(min=low)] = -1
    overlap, nearest = counted.max(2, keepdim=True)
    weight = (overlap > REGRESSED_IOU).float()
    deltas = encode(boxes, objects.gather(1, nearest.expand(-1, -1, 4))) * DELTA_SCALE
    return torch.cat([grades, deltas * weight, weight], 2)


def region_loss(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The joint loss of outputs [B, R, K + 4] against `region_targets`."""
    grades, deltas, weight = targets[..., :-5], targets[..., -5:-1], targets[..., -1]
    each = F.binary_cross_entropy_with_logits(
        outputs[..., :-4], grades.clamp(min=0), reduction="none"
    )
    class_loss = (each * (grades >= 0)).sum(2).mean(1)
    box_loss = (delta_loss(outputs[..., -4:], deltas) * weight).mean(1)
    return {"loss": class_loss + box_loss, "class_loss": class_loss, "box_loss": box_loss}


def decode_outputs(
    outputs: Tensor, proposals: np.ndarray, classes: int, lowest: float
) -> Detections:
    """From outputs [N, R, learned classes + 4], for the first `classes` classes."""
    scores = outputs[..., :classes].sigmoid() * torch.from_numpy(are_boxes(proposals))[..., None]
    boxes = decode(torch.from_numpy(proposals), outputs[..., -4:] / DELTA_SCALE)
    return select_detections(boxes, scores, lowest, nms_with_voting)


class RegionDetector(Detector):
    threshold, lowest_score = 0.5, 0.005

    def input_size(self) -> Size:
        arch = find_arch(self.config.model.arch)
        side = VIT_SIDE if arch.multiple > 1 else CNN_SIDE
        return fit_size(arch, self.config.detector.image_size or (side, side))

    def outputs(self, data: DetectionSet) -> int:
        return len(data.learned_classes)

    def build(self, classes: int, outputs: int, bands: int, size: Size) -> Network:
        options = self.config.model
        arch = find_arch(options.arch)
        model = self.backbone(bands)
        with torch.no_grad():
            output = model.eval()(torch.zeros(1, bands, *size), stop=len(model.groups) - 1)
        grid = size[0] // arch.multiple, size[1] // arch.multiple
        is_tokens = output.ndim == 3
        require(
            not is_tokens or arch.multiple > 1,
            f"{options.arch} cannot be a backbone: take DINOv2 or a CNN",
        )
        model.groups["head"] = RegionHead(output.shape[2 if is_tokens else 1], outputs, grid)
        return model

    def plan(self, data: DetectionSet, model: Network, size: Size) -> tuple[Loader, list[Stage]]:
        options, images = self.config.detector, data.images
        proposals = Proposals.search(images.pixels, images.paths, self.config.search, self.runtime)
        windows = draw_windows(len(images), options.views, self.config.run.seed)
        digest = key_of(proposals.digest, windows.tobytes(), COLOURS)
        shape = self.outputs(data), size, options.batch_size
        loader = RegionLoader(
            proposals.store,
            digest,
            object_table(data),
            *shape,
            proposals=proposals.boxes,
            windows=windows,
        )

        def score(outputs: Tensor, rows: np.ndarray) -> dict[str, float]:
            boxes, classes = proposals.boxes[rows], len(data.classes)
            found = decode_outputs(outputs, boxes, classes, self.lowest_score)
            return mean_scores(data.score(found, rows))

        lrs, rows = self.base_lrs(model), loader.views_of(data.split.train)
        stage = Stage(
            "main", options.epochs, lrs, region_loss, rows, shuffle, data.split.val, score
        )
        return loader, [replace(stage, optim=OptimOptions(weight_decay=0.05))]

    def detect(self, model: Network, images: Pictures, classes: int, lowest: float) -> Detections:
        """Boxes vote on those that NMS keeps, so all vote, whatever `lowest` is."""
        proposals = Proposals.search(
            images.pixels, images.sources, self.config.search, self.runtime
        )
        shape = 0, images.size, images.batch_size or BATCH_SIZE
        windows = draw_windows(len(proposals.boxes), 1, 0)
        loader = RegionLoader(
            proposals.store,
            proposals.digest,
            np.empty(0),
            *shape,
            proposals=proposals.boxes,
            windows=windows,
        )
        outputs, boxes = infer(model, loader, images.rows), proposals.boxes[images.rows]
        found = decode_outputs(outputs, boxes, classes, self.lowest_score)
        return found[found.scores >= lowest]
