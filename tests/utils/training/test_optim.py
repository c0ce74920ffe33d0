import copy

import pytest
import torch

from podium.models.build import ModelOptions, build_model
from podium.models.config import TrainOptions
from podium.models.stages import group_lrs
from podium.utils.distributed import Runtime
from podium.utils.training.optim import Diverged, LrGroup, Optimizer, OptimOptions


def take_step(optimizer, images):
    optimizer.begin(1)
    with optimizer.runtime.autocast():
        loss = optimizer.model(images).float().square().mean()
    optimizer.backward(loss)
    optimizer.step()
    return loss.detach()[None]


@pytest.mark.parametrize("name", ["adamw", "sgd", "rmsprop"])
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
