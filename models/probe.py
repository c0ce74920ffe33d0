"""A linear probe that is solved, not trained: the head at the minimum of its penalised loss."""

import math
import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.loader import Loader
from ..utils.training.losses import Criterion
from ..utils.training.stage import Stage
from ..utils.training.state import TrainState
from .fuse import fuse_conv_bn
from .inference import infer
from .network import Network

MOST_ITERATIONS, CHUNK_ROWS = 100, 4096
# The penalty makes a probe too modest. Its logits are scaled by up to this much more or less than
# expected, and the scale's logarithm has a normal prior.
SCALES, SCALE_DEVIATION = torch.logspace(-0.8, 0.8, 65), 0.5


def solve(
    features: Tensor, targets: Tensor, outputs: int, criterion: Criterion, decay: float
) -> tuple[Tensor, Tensor]:
    """The weights [K, F] and the bias [K], by L-BFGS.

    All features share one scale. Standardising each would magnify the noise of a few images.
    """
    mean = features.mean(0)
    deviation = (features - mean).square().mean().sqrt().clamp_min(1e-6)
    chunks = ((features - mean) / deviation).split(CHUNK_ROWS), targets.split(CHUNK_ROWS)
    weight = torch.zeros(outputs, features.shape[1], requires_grad=True)
    bias = torch.zeros(outputs, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias],
        max_iter=MOST_ITERATIONS,
        history_size=8,
        tolerance_change=1e-7,
        line_search_fn="strong_wolfe",
    )

    def terms() -> Iterable[Tensor]:
        yield decay / 2 * weight.square().sum()
        for inputs, truth in zip(*chunks, strict=True):
            yield criterion(F.linear(inputs, weight, bias), truth)["loss"].sum()

    def objective() -> float:
        optimizer.zero_grad()
        total = 0.0
        for term in terms():
            (term / len(features)).backward()
            total += term.item() / len(features)
        return total

    optimizer.step(objective)
    solved = weight.detach() / deviation
    return solved, bias.detach() - solved @ mean


def calibrate(loss: Callable[[float], float], expected: float) -> float:
    """The likeliest scale of the logits, given the summed `loss` of held-out rows at each."""

    def cost(factor: float) -> float:
        return loss(expected * factor) + (math.log(factor) / SCALE_DEVIATION) ** 2 / 2

    return expected * min(SCALES.tolist(), key=cost)


def fit_probe(model: Network, stage: Stage, loader: Loader, state: TrainState) -> None:
    """Takes the place of the stage's one epoch."""
    assert stage.probe
    started, runtime, probe = time.perf_counter(), loader.runtime, stage.probe
    layer, indices = model.get_submodule("groups.head.out"), state.indices(stage)
    outputs = len(layer.get_parameter("bias"))
    rows = np.union1d(indices, probe.calibration_rows)
    features = infer(partial(fuse_conv_bn(model), stop=-1), loader, rows)

    def data(part: np.ndarray) -> tuple[Tensor, Tensor]:
        return features[rows.searchsorted(part)], torch.from_numpy(loader.targets[part])

    def head() -> dict[str, Tensor]:
        fit = partial(solve, outputs=outputs, criterion=stage.criterion, decay=probe.decay)
        weight, bias = fit(*data(indices))
        scale, held = probe.expected_scale, probe.calibration_rows
        if len(held):
            others = indices[~np.isin(indices, held)]
            inputs, truth = data(held)
            unseen = (weight, bias) if len(others) == len(indices) else fit(*data(others))
            logits = F.linear(inputs, *unseen)
            scale = calibrate(
                lambda s: float(stage.criterion(s * logits, truth)["loss"].sum()), scale
            )
        return {"weight": scale * weight, "bias": scale * bias}

    solved = head() if runtime.is_main else None
    runtime.barrier()
    layer.load_state_dict(solved := runtime.broadcast(solved))
    inputs, truth = data(indices)
    state.metrics = stage.criterion(F.linear(inputs, **solved), truth)
    state.total_steps += 1
    state.seconds = time.perf_counter() - started
