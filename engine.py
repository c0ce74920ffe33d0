"""The one training loop: `train_one_epoch`, `evaluate`, and `fit`, which runs a list of stages."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from .data.cache import NoRoom
from .data.epoch import Epoch
from .data.loader import Loader
from .models.fitting import fit_to_memory
from .models.fuse import fuse_conv_bn
from .models.inference import infer
from .models.network import Network
from .models.probe import fit_probe
from .utils.interrupts import interrupts
from .utils.run import Run
from .utils.training.checkpoint import Checkpoint
from .utils.training.graphs import Graphed
from .utils.training.losses import Criterion
from .utils.training.lr_finder import has_blown_up
from .utils.training.meter import Meter
from .utils.training.optim import NORM_STEPS, Diverged, Optimizer
from .utils.training.stage import Stage
from .utils.training.state import TrainState, describe_epoch
from .utils.training.tensorboard import TensorBoardLogger

LOG_EVERY = 25  # steps. Reading the loss waits for the GPU, so it is done only this often.
LOGGED_IMAGES = 16


def train_one_epoch(
    model: nn.Module,
    criterion: Criterion,
    optimizer: Optimizer,
    schedule: Callable[[float], float],
    batches: Epoch,
    meter: Meter,
) -> None:
    """`schedule` gives the scale of the lr at a fraction of the epoch."""
    runtime = batches.runtime
    model.train()
    for batch in batches:
        if batch.starts_step:
            optimizer.begin(schedule(batch.step / len(batches)))
        with runtime.sync_gradients(model, batch.ends_step):
            with runtime.autocast():
                outputs = model(batch.inputs, *batch.context, start=batches.first_group)
            outputs = outputs[: len(batch.targets)].float()  # without a GPU's padding
            losses = criterion(outputs, batch.targets)  # a value for each image
            optimizer.backward(losses["loss"].sum() * batch.weight)
        meter.update(batch.positions, losses)
        if batch.ends_step:
            optimizer.step()
            meter.step()
            if (batch.step + 1) % LOG_EVERY == 0 or batch.step + 1 == len(batches):
                meter.log(optimizer.check(meter.recent_losses()), optimizer.lrs)


def evaluate(model: Network, stage: Stage, loader: Loader) -> tuple[dict[str, float], Tensor]:
    """The stage's scores on validation, and the outputs that they come from."""
    outputs = infer(fuse_conv_bn(model), loader, stage.val_rows)
    if not outputs.isfinite().all():
        raise Diverged(loader.runtime)
    scores = stage.score(outputs, stage.val_rows)
    return {name: value for name, value in scores.items() if math.isfinite(value)}, outputs


def fit(model: Network, stages: Sequence[Stage], loader: Loader, run: Run, seed: int) -> TrainState:
    """Train from where the run's checkpoint stands, and leave the best weights in the model."""
    checkpoint = Checkpoint(run, model, TrainState.at_start(seed, len(loader)))
    state, log = checkpoint.state, run.runtime.log
    for stage in stages:
        log(f"stage {stage.describe(list(model.groups))}")
    if state.total_steps:
        log(f"continuing after {len(state.history)} epoch(s) and {state.step} step(s)")
    logger = TensorBoardLogger(run, state.total_steps)
    with checkpoint.saved_at_end():
        for stage in stages[state.stage :]:
            stage_loader = cache_frozen_features(model, stage, stages, loader)
            fit_stage(model, stage, stage_loader, checkpoint, logger)
    model.load_state_dict(checkpoint.best)
    return state


def fit_stage(
    model: Network, stage: Stage, loader: Loader, checkpoint: Checkpoint, logger: TensorBoardLogger
) -> None:
    runtime, state = loader.runtime, checkpoint.state
    if stage.mine and state.rows is None:
        state.rows = torch.from_numpy(stage.mine(infer(fuse_conv_bn(model), loader, stage.rows)))
    if state.epoch == 0:
        runtime.seed(state.seed)
        samples = loader.images(state.indices(stage)[:LOGGED_IMAGES], stage.augmented)
        logger.images(f"samples/{stage.name}", samples, state.total_steps + 1)
    wrapped, optimizer = start_stage(model, stage, loader, state)
    checkpoint.attach(optimizer)
    while not state.stage_is_over(stage):
        if stage.probe:
            fit_probe(model, stage, loader, state)
        else:
            run_epoch(wrapped, optimizer, stage, loader, state, logger)
        scores, outputs = (
            evaluate(optimizer.scored, stage, loader) if len(stage.val_rows) else ({}, None)
        )
        with interrupts.holding():
            record = checkpoint.end_epoch(stage, scores, outputs)
            logger.epoch(record, state.total_steps)
            runtime.log(describe_epoch(record, state, stage))
    with interrupts.holding():
        checkpoint.end_stage()


def start_stage(
    model: Network, stage: Stage, loader: Loader, state: TrainState
) -> tuple[nn.Module, Optimizer[Network]]:
    runtime, lr_groups = loader.runtime, stage.lr_groups(model.groups)
    model.freeze(stage.base_lrs)
    model.recompute = runtime.recompute
    state.pass_size = fit_to_memory(model, stage, loader, state.pass_size)
    # A card that needs its batches split has no memory to spare, and is slower than Python anyway.
    is_graphed = runtime.cuda_graphs and not state.pass_size
    # BatchNorm's momentum changes in the first steps, and a recording would fix it.
    module = Graphed(model, NORM_STEPS * stage.optim.accumulate) if is_graphed else model
    return runtime.wrap(module), Optimizer(model, lr_groups, stage.optim, runtime)


def run_epoch(
    model: nn.Module,
    optimizer: Optimizer,
    stage: Stage,
    loader: Loader,
    state: TrainState,
    logger: TensorBoardLogger,
) -> None:
    """What is left of the state's epoch. After a signal, it stops between two steps."""
    size = stage.sizes[state.epoch] if state.epoch < len(stage.sizes) else loader.size
    batches = Epoch(replace(loader, size=size), stage, state)
    meter = Meter(stage, state, len(batches.indices), len(batches), logger, loader.runtime)
    with interrupts.holding(), meter:
        train_one_epoch(model, stage.criterion, optimizer, state.schedule(stage), batches, meter)
        loader.runtime.broadcast_buffers(optimizer.scored)


@torch.no_grad()
def cache_frozen_features(
    model: Network, stage: Stage, stages: Sequence[Stage], loader: Loader
) -> Loader:
    """A loader of the output of the stage's frozen groups, which is computed once.

    If another of the `stages` freezes fewer groups, its features are computed first and reused.
    """
    runtime = loader.runtime
    rows = np.union1d(stage.rows, stage.val_rows)
    stops = {s.cached_groups for s in stages if 0 < s.cached_groups <= stage.cached_groups}
    for stop in sorted(stops):
        compute = partial(fuse_conv_bn(model), start=loader.start, stop=stop)
        try:
            loader = loader.with_features(rows, stop, model.digest(stop), compute)
        except NoRoom as error:
            runtime.log(f"note: running the frozen layers at every step, which is slower: {error}")
    runtime.barrier()
    return loader


def lr_range_test(model: Network, stage: Stage, loader: Loader, run: Run, seed: int) -> list[float]:
    """The loss of each of the stage's one-step epochs, until it blows up. No weights are kept."""
    state, losses = TrainState.at_start(seed, len(loader)), list[float]()
    wrapped, optimizer = start_stage(model, stage, loader, state)
    logger = TensorBoardLogger(run, 0)
    with run.runtime.bar(stage.name, stage.epochs) as bar, suppress(Diverged):
        while not state.stage_is_over(stage) and not has_blown_up(losses):
            run_epoch(wrapped, optimizer, stage, loader, state, logger)
            losses.append(state.end_epoch(stage, {})["train_loss"])
            bar.update()
    return losses
