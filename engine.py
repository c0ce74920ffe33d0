"""The loops: `train_one_epoch`, `infer`, and `fit`, which takes a model through its stages."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from .data.cache import NoRoom
from .data.loader import Loader
from .data.samplers import plan_steps
from .models.fuse import fuse_conv_bn
from .models.network import Network
from .utils.distributed import Runtime
from .utils.interrupts import interrupts
from .utils.run import Run
from .utils.training.checkpoint import Checkpoint
from .utils.training.lr_finder import has_blown_up
from .utils.training.optim import Diverged, Updater
from .utils.training.stage import Stage
from .utils.training.state import TrainState, describe_epoch, seed_of
from .utils.training.tensorboard import TensorBoardLogger

CHECK_STEPS = 25  # The host reads the loss, and so waits for a GPU, only this often.
SHOWN_IMAGES = 16


def train_one_epoch(
    model: nn.Module,
    stage: Stage,
    loader: Loader,
    updater: Updater,
    progress: TrainState,
    board: TensorBoardLogger,
) -> None:
    """Take the epoch's remaining steps. After a signal, all ranks stop between the same two."""
    runtime, schedule = loader.runtime, stage.schedule
    draws = progress.draws(stage)
    plan = plan_steps(len(draws), loader.batch_size, stage.optim.accumulate, runtime.world_size)
    losses = progress.stage_losses()
    # A value for every draw, so that ranks and resumed runs add up exactly.
    measures: dict[str, Tensor] = defaultdict(
        partial(torch.zeros, len(draws), device=runtime.device)
    )
    recent: list[Tensor] = []
    label, started = f"{stage.name} {progress.epoch + 1}/{stage.epochs}", time.perf_counter()
    model.train()
    with interrupts.holding(), runtime.bar(label, len(plan), progress.step) as bar:
        for batches in plan[progress.step :]:  # [accumulate, ranks, 2]
            if runtime.any(interrupts.requested):
                interrupts.requested = True
                break
            runtime.seed(seed_of(progress.seed, progress.total_steps, runtime.rank, 0))
            epoch = progress.epoch + progress.step / len(plan)
            updater.begin(schedule.share(epoch, stage.epochs, losses), schedule.min_lr)
            # DDP averages over ranks. This weight makes that the mean over the step's images.
            weight = runtime.world_size / int(np.ptp(batches))
            for index, (first, last) in enumerate(batches[:, runtime.rank].tolist()):
                batch = loader.batch(draws[first:last], stage.augmented)
                with runtime.syncing(model, index + 1 == len(batches)):
                    with runtime.autocast():
                        outputs = model(batch.inputs, *batch.context, start=loader.start)
                    values = stage.loss(outputs.float(), batch.targets)
                    updater.backward(values["loss"].sum() * weight)
                for name, value in values.items():
                    measures[name][first:last] = value.detach()
                recent.append(measures["loss"][first:last].mean())
            updater.step()
            progress.step += 1
            progress.total_steps += 1
            bar.update()
            if progress.step % CHECK_STEPS == 0 or progress.step == len(plan):
                loss, recent = updater.check(torch.stack(recent).cpu()), []
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                board.step(loss, updater.rates, progress.total_steps)
        progress.add(runtime.gather({name: value.cpu() for name, value in measures.items()}))
        progress.seconds += time.perf_counter() - started
        runtime.share_buffers(updater.scored)


@torch.no_grad()
def infer(model: Network, loader: Loader, rows: np.ndarray, views: int = 1) -> Tensor:
    """The outputs for `rows`, in order and on every rank, averaged over `views` of each image.

    Ranks take whole batches in turn, so nothing is padded and their number changes no result.
    """
    runtime = loader.runtime
    batches = np.split(rows, range(loader.batch_size, len(rows), loader.batch_size))
    mine, outputs = range(runtime.rank, len(batches), runtime.world_size), torch.empty(0)
    model = fuse_conv_bn(model)
    with runtime.bar("predicting", len(mine)) as bar:
        for turn, index in enumerate(mine):
            runtime.seed(index)
            context, seen = loader.context(batches[index]), []
            for inputs in loader.views(batches[index], views):
                with runtime.autocast():
                    seen.append(model(inputs, *context, start=loader.start).float())
            if turn == 0:  # Small tensors kept from every batch would fragment a CPU's heap.
                outputs = seen[0].new_zeros(len(mine), *seen[0].shape)
            outputs[turn, : len(seen[0])] = torch.stack(seen).mean(0)
            bar.update()
    shares = runtime.gather(outputs.cpu())
    turns = (divmod(index, runtime.world_size) for index in range(len(batches)))
    return torch.cat([shares[rank][turn] for turn, rank in turns])[: len(rows)]


@torch.no_grad()
def skip_frozen_prefix(
    model: Network, stage: Stage, stages: Sequence[Stage], loader: Loader
) -> Loader:
    """A loader of the output of the stage's frozen groups, computed once.

    It goes by way of the shorter prefixes of the other `stages`, so that each is computed once too.
    """
    runtime = loader.runtime
    rows = np.union1d(stage.rows, stage.val_rows)
    for stop in sorted(
        {s.cached_groups for s in stages if 0 < s.cached_groups <= stage.cached_groups}
    ):
        compute = partial(fuse_conv_bn(model), start=loader.start, stop=stop)
        work = partial(loader.with_features, rows, stop, model.digest(stop), compute)
        try:
            loader = runtime.main_process_first(work)
        except NoRoom as error:
            runtime.log(f"note: running the frozen layers at every step, which is slower: {error}")
    return loader


def start_stage(
    model: Network, stage: Stage, runtime: Runtime
) -> tuple[nn.Module, Updater[Network]]:
    model.freeze(stage.rates)
    peaks = {name: rate for name, rate in zip(model.groups, stage.rates, strict=True) if rate}
    return runtime.wrap(model), Updater(model, peaks, stage.optim, runtime)


def fit_stage(
    model: Network, stage: Stage, loader: Loader, checkpoint: Checkpoint, board: TensorBoardLogger
) -> None:
    runtime, progress = loader.runtime, checkpoint.progress
    if stage.mine and progress.rows is None:
        progress.rows = torch.from_numpy(stage.mine(infer(model, loader, stage.rows)))
    if progress.epoch == 0:
        runtime.seed(progress.seed)
        shown = loader.images(progress.draws(stage)[:SHOWN_IMAGES], stage.augmented)
        board.images(f"samples/{stage.name}", shown, progress.total_steps + 1)
    wrapped, updater = start_stage(model, stage, runtime)
    checkpoint.attach(updater)
    while not progress.stage_is_over(stage):
        size = stage.sizes[progress.epoch] if progress.epoch < len(stage.sizes) else loader.size
        train_one_epoch(wrapped, stage, replace(loader, size=size), updater, progress, board)
        scores, outputs = {}, None
        if len(stage.val_rows):
            outputs = infer(updater.scored, loader, stage.val_rows)
            scores = stage.score(outputs, stage.val_rows)
            if not all(map(math.isfinite, scores.values())):
                raise Diverged(runtime)
        with interrupts.holding():
            record = checkpoint.end_epoch(stage, scores, outputs)
            board.epoch(record, progress.total_steps)
            runtime.log(describe_epoch(record, progress, stage))
    with interrupts.holding():
        checkpoint.end_stage()


def fit(model: Network, stages: Sequence[Stage], loader: Loader, run: Run, seed: int) -> TrainState:
    """Train from where the run's checkpoint stands, and leave the best weights in the model."""
    checkpoint = Checkpoint(run, model, TrainState.at_start(seed, len(loader)))
    progress = checkpoint.progress
    for stage in stages:
        run.runtime.log(f"stage {stage.describe(list(model.groups))}")
    if progress.total_steps:
        run.runtime.log(
            f"continuing after {len(progress.history)} epoch(s) and {progress.step} step(s)"
        )
    with TensorBoardLogger(run, progress.total_steps) as board, checkpoint.saved_at_end():
        for stage in stages[progress.stage :]:
            stage_loader = skip_frozen_prefix(model, stage, stages, loader)
            fit_stage(model, stage, stage_loader, checkpoint, board)
    model.load_state_dict(checkpoint.best)
    return progress


def range_test(model: Network, stage: Stage, loader: Loader, run: Run, seed: int) -> list[float]:
    """The loss of each of the stage's one-step epochs, until it blows up. Nothing is kept."""
    progress, losses = TrainState.at_start(seed, len(loader)), list[float]()
    wrapped, updater = start_stage(model, stage, run.runtime)
    with (
        TensorBoardLogger(run, 0) as board,
        run.runtime.bar(stage.name, stage.epochs) as bar,
        suppress(Diverged),
    ):
        while not progress.stage_is_over(stage) and not has_blown_up(losses):
            train_one_epoch(wrapped, stage, loader, updater, progress, board)
            losses.append(progress.end_epoch(stage, {})["train_loss"])
            bar.update()
    return losses
