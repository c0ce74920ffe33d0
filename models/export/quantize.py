"""A model in 8-bit integers, for ONNX Runtime on CPUs.

A CNN's activations get fixed ranges, from sample images. A transformer's vary too much for that,
and get theirs at each call.
"""

import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = 64  # either side of zero: with more, sums saturate on CPUs that lack VNNI
PERCENTILE = 99.99  # Rarer activations are clipped, so that the others get finer steps.
BATCH_SIZE, WIDE = 4, 64


def is_transformer(model: nn.Module) -> bool:
    return sum(isinstance(layer, nn.LayerNorm) for layer in model.modules()) > 1


def _narrowest(shapes: Iterable[Sequence[int]]) -> int:
    """Convolutions with fewer inputs or outputs stay in floats, given every kernel's shape.

    Depthwise networks lose much in their narrow layers, and gain no speed there. The first kernel
    tells nothing, since it takes the bands.
    """
    return WIDE if any(shape[1] == 1 for shape in islice(shapes, 1, None)) else 0


@torch.no_grad()
def round_convolutions(model: nn.Module, samples: Tensor) -> None:
    """Put the weights on their integer grid, with under half the error of plain rounding."""
    means: dict[nn.Module, list[Tensor]] = defaultdict(list)  # of each input channel
    convs = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    narrowest = _narrowest(conv.weight.shape for conv in convs)
    convs = [conv for conv in convs if min(conv.weight.shape[:2]) >= narrowest]
    hooks = [
        conv.register_forward_pre_hook(lambda conv, x: means[conv].append(x[0].mean((2, 3))))
        for conv in convs
    ]
    for batch in samples.split(BATCH_SIZE):
        model(batch)
    for hook in hooks:
        hook.remove()
    for conv in convs:
        weight = conv.weight  # [outputs, inputs, k, k]
        step = weight.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-20) / LEVELS
        # Neighbouring pixels are alike, so each tap of a kernel makes up for the last one's error.
        sums = (weight / step).flatten(2).cumsum(2).round()
        rounded = F.pad(sums, (1, 0)).diff().clamp(-LEVELS, LEVELS).view(weight.shape) * step
        # The bias takes in what the errors add on average.
        mean = torch.cat(means[conv]).mean(0).view(1, -1, 1, 1)
        errors = (weight - rounded).sum((2, 3), keepdim=True)
        conv.bias = nn.Parameter(F.conv2d(mean, errors, conv.bias, groups=conv.groups).flatten())
        conv.weight = nn.Parameter(rounded)


class Feeds:
    """ONNX Runtime's calibration reader. It is read a range at a time, which bounds the memory."""

    def __init__(self, samples: Tensor) -> None:
        self.feeds = [{"images": batch.numpy()} for batch in samples.split(BATCH_SIZE)]

    def __len__(self) -> int:
        return len(self.feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self.pending = iter(self.feeds[start_index:end_index])

    def get_next(self) -> dict[str, Any] | None:
        return next(self.pending, None)


def write_quantized(proto: Any, samples: Tensor, dynamic: bool, path: Path) -> None:
    from onnxruntime import quantization

    weights = {"per_channel": True, "reduce_range": True}
    if dynamic:
        quantization.quantize_dynamic(proto, path, ["MatMul"], **weights)
        return
    nodes, shapes = list(proto.graph.node), {t.name: t.dims for t in proto.graph.initializer}
    convs = {at: shapes[node.input[1]] for at, node in enumerate(nodes) if node.op_type == "Conv"}
    if narrowest := _narrowest(convs.values()):
        chosen = [nodes[at] for at, shape in convs.items() if min(shape[:2]) >= narrowest]
    else:  # All but the normalisation and the head, so that maps stay integers throughout.
        chosen = nodes[min(convs) : max(convs) + 1]
    with redirect_stdout(io.StringIO()):
        quantization.quantize_static(
            proto,
            path,
            Feeds(samples),
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_quantize=[node.name for node in chosen],
            calibrate_method=quantization.CalibrationMethod.Percentile,
            extra_options={"CalibPercentile": PERCENTILE, "CalibStridedMinMax": 1},
            **weights,
        )
