import pytest
import torch
from torch.profiler import profile

from podium.models.backbones import nasnet
from podium.models.backbones.separable import projection


@pytest.mark.parametrize(
    ("wiring", "stride", "relus", "max_pools", "average_pools"),
    [(nasnet.PNASNET, 2, 3, 2, 0), (nasnet.NASNET_NORMAL, 1, 2, 0, 2)],
)
def test_a_cell_computes_each_states_relu_and_pool_once(
    wiring, stride, relus, max_pools, average_pools
):
    cell, x = nasnet.Cell(wiring, projection(4, 4), 4, 4, stride), torch.randn(2, 4, 9, 9)
    with profile() as recorded:
        cell(x, x)
    names = [event.name.removeprefix("aten::") for event in recorded.events()]
    counts = [names.count(name) for name in ("relu", "max_pool2d", "avg_pool2d")]
    assert counts == [relus + 2, max_pools, average_pools]  # and a ReLU in each projection
