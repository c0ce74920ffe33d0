from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from podium.utils.training.schedules import Name, Schedule

seeded = settings(derandomize=True, deadline=None)


def torch_rates(kind, arguments, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler, rates = kind(optimizer, **arguments), []
    optimizer.step()
    for step in steps:
        scheduler.step(step)
        rates.append(optimizer.param_groups[0]["lr"])
    return rates


def test_the_stepped_form_is_the_ships_reports():
    rates = [
        1.2e-4 * Schedule("stepped").lr_scale(epoch, 80)
        for epoch in (0, 14.9, 15, 30, 45, 60, 65, 80)
    ]
    assert rates == pytest.approx([1e-5, 1e-5, 2e-5, 4e-5, 8e-5, 1.2e-4, 1.2e-4, 1e-6])
    assert Schedule("stepped").peak_epoch(80) == 60


def test_restarts_match_torch_and_their_peaks_decay():
    epochs = [step / 4 for step in range(60)]
    expected = torch_rates(
        torch.optim.lr_scheduler.CosineAnnealingWarmRestarts, {"T_0": 2, "T_mult": 2}, epochs
    )
    assert [Schedule("restarts").lr_scale(epoch, 15) for epoch in epochs] == pytest.approx(expected)
    peaks = [Schedule("restarts", lr_factor=0.97).lr_scale(epoch, 15) for epoch in (0, 2, 6, 14)]
    assert peaks == pytest.approx([1, 0.97, 0.97**2, 0.97**3])


def test_exponential_steps_each_period():
    schedule = Schedule("exponential", period=3, lr_factor=0.5)
    assert [schedule.lr_scale(epoch, 10) for epoch in (0, 2.9, 3, 9)] == [1, 1, 0.5, 0.125]


@seeded
@given(st.lists(st.integers(1, 20).map(float), min_size=1, max_size=40), st.integers(1, 7))
def test_plateau_matches_torch(losses, patience):
    arguments = {"patience": patience - 1, "threshold": 0, "eps": 0}
    expected = torch_rates(torch.optim.lr_scheduler.ReduceLROnPlateau, arguments, losses)[-1]
    assert Schedule("plateau", plateau_epochs=patience).lr_scale(0, 1, losses) == pytest.approx(
        expected, rel=1e-9, abs=0
    )


@seeded
@given(
    st.sampled_from(get_args(Name)), st.integers(1, 300), st.floats(0, 0.999), st.floats(0, 0.99)
)
def test_shares_stay_in_range_and_rise_only_before_the_peak(name, epochs, position, warmup):
    schedule, epoch = Schedule(name, warmup), position * epochs
    share, later = (
        schedule.lr_scale(epoch, epochs),
        schedule.lr_scale(epoch + epochs / 1000, epochs),
    )
    assert 0 <= share <= 1
    if epoch > schedule.peak_epoch(epochs) and name != "restarts":
        assert later <= share + 1e-12
    elif epoch + epochs / 1000 < schedule.peak_epoch(epochs):
        assert later >= share
