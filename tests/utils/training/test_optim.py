import copy

import pytest
import torch

from podium.models.build import ModelOptions, build_model
from podium.models.config import TrainOptions
from podium.models.stages import group_lrs
from podium.utils.distributed import Runtime
from podium.utils.training.optim import Diverged, LrGroup, Optimizer, OptimOptions
from podium.utils.training.rmsprop import RMSprop


def take_step(optimizer, images):
    optimizer.begin(1)
    with optimizer.runtime.autocast():
        loss = optimizer.model(images).float().square().mean()
    optimizer.backward(loss)
    optimizer.step()
    return loss.detach()[None]


@pytest.mark.parametrize("name", ["adamw", "sgd", "rmsprop", "muon"])
def test_an_overflow_drops_the_step_and_many_stop_the_run(name):
    model, images = build_model(ModelOptions("tiny_cnn"), 2), torch.rand(4, 3, 8, 8)
    runtime = Runtime(torch.device("cpu"), torch.bfloat16)
    optimizer = Optimizer(
        model, dict.fromkeys(model.groups, LrGroup(0.01)), OptimOptions(name), runtime
    )
    before = {k: v for k, v in copy.deepcopy(model.state_dict()).items() if v.is_floating_point()}
    optimizer.check(take_step(optimizer, images * torch.inf))
    assert all(torch.equal(value, model.state_dict()[key]) for key, value in before.items())
    take_step(optimizer, images)
    assert not torch.equal(before["groups.stem.conv.weight"], model.groups["stem"].conv.weight)
    assert all(parameter.abs().max() < 10 for parameter in model.parameters())
    with pytest.raises(Diverged, match="--no-amp"):
        for _ in range(16):
            optimizer.check(take_step(optimizer, images * torch.inf))


@pytest.mark.parametrize("unscaled_first", [False, True])
def test_rmsprop_under_the_scaler_takes_torchs_steps(unscaled_first):
    results = []
    for kind in (RMSprop, torch.optim.RMSprop):
        weights = torch.linspace(-1, 1, 9).requires_grad_()
        optimizer = kind([weights], lr=0.1, alpha=0.9, weight_decay=0.3)
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1, 2, torch.inf, 0.5):
            scaler.scale((weights * factor).sin().sum()).backward()
            if unscaled_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        results.append(weights)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("arch", ["tiny_cnn", "squeezenet1_1", "mobilenet_v3_small"])
def test_checkpointed_activations_change_no_weight_and_no_statistic(arch, cpu):
    start, results = build_model(ModelOptions(arch, "none"), 2), []
    for recompute in (False, True):
        model = copy.deepcopy(start)
        model.recompute = recompute
        optimizer = Optimizer(
            model, dict.fromkeys(model.groups, LrGroup(0.01)), OptimOptions(), cpu
        )
        for seed in range(2):
            cpu.seed(seed)
            take_step(optimizer, torch.rand(3, 3, 40, 40))
        results.append(model.state_dict())
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_three_rates_divide_a_resnet_as_the_scenes_report_does():
    assert group_lrs(TrainOptions(lr=1, layer_rates=(0.01, 0.1, 1)), 6) == (
        0.01,
        0.01,
        0.01,
        0.1,
        0.1,
        1,
    )
    assert group_lrs(TrainOptions(lr=1, layer_decay=0.5, freeze=1, head_boost=3), 4) == (
        0,
        0.5,
        1,
        3,
    )


def test_batchnorm_is_right_from_the_first_step_even_on_dim_data(cpu):
    model, images = build_model(ModelOptions("rivers_cnn"), 2), torch.rand(32, 3, 16, 16) / 50
    take_step(
        Optimizer(model, dict.fromkeys(model.groups, LrGroup(1e-9)), OptimOptions(), cpu), images
    )
    in_training = model(images, stop=1)
    torch.testing.assert_close(model.eval()(images, stop=1), in_training, atol=0.01, rtol=0.01)
