import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from podium.data.samplers import balanced, curriculum, hardest, plan_steps, top_up

seeded = settings(derandomize=True, deadline=None)
class_sizes = st.lists(st.integers(1, 40), min_size=2, max_size=5)


def draw(make_sampler, sizes, done=0.0, losses=None):
    """Odd rows stand for validation, and must never be drawn."""
    targets = np.repeat(range(len(sizes)), sizes).repeat(2)
    losses = np.zeros(len(targets)) if losses is None else losses
    draws = make_sampler(targets)(
        np.arange(0, len(targets), 2), done, losses, np.random.default_rng(0)
    )
    rows = np.where(draws < 0, ~draws, draws)
    assert not (rows % 2).any()
    return draws, np.bincount(targets[rows])


@seeded
@given(st.integers(1, 500), st.integers(1, 70), st.integers(1, 4), st.integers(1, 4))
def test_every_draw_goes_to_one_rank_in_batches_that_batchnorm_takes(
    draws, batch, accumulate, ranks
):
    assume(draws >= min(2, batch) * ranks)
    plan = plan_steps(draws, batch, accumulate, ranks)
    assert [i for first, last in plan.reshape(-1, 2) for i in range(first, last)] == list(
        range(draws)
    )
    sizes = np.diff(plan)
    assert plan.shape[2] == ranks and sizes.min() >= min(2, batch) and np.ptp(sizes) <= 1
    assert sizes.max() <= max(batch, 4)


@seeded
@given(class_sizes)
def test_balanced_draws_classes_equally_and_repeats_evenly(sizes):
    draws, counts = draw(balanced, sizes)
    assert np.ptp(counts) == 0 and abs(len(draws) - sum(sizes)) <= len(sizes)
    assert np.ptp(np.bincount(draws // 2, minlength=sizes[0])[: sizes[0]]) <= 1


def test_balanced_takes_shares():
    assert draw(lambda targets: balanced(targets, (0.5, 0.25, 0.25), 80), [7, 90, 30])[
        1
    ].tolist() == [40, 20, 20]


@seeded
@given(class_sizes, st.integers(1, 60))
def test_top_up_keeps_every_row_and_adds_flipped_copies(sizes, count):
    draws, counts = draw(lambda targets: top_up(targets, count), sizes)
    assert counts.tolist() == [max(size, count) for size in sizes]
    assert sorted(draws[draws >= 0]) == list(range(0, 2 * sum(sizes), 2))


@seeded
@given(class_sizes, st.floats(0, 1))
def test_the_curriculum_widens_from_each_classs_easiest(sizes, done):
    sampler, losses = lambda targets: curriculum(targets, 0.5), np.arange(2 * sum(sizes)) + 1.0
    draws, counts = draw(sampler, sizes, done, losses)
    assert counts.tolist() == np.ceil(min(1, 0.5 + done) * np.array(sizes)).tolist()
    assert sorted(draws)[: counts[0]] == list(range(0, 2 * counts[0], 2))
    assert draw(sampler, sizes, done)[1].tolist() == sizes  # nothing is ranked yet


def test_hard_draws_everything_once_and_then_the_highest_losses():
    rows, losses = np.arange(10, 110), np.random.default_rng(0).permutation(120) / 120
    hard = hardest(0.2)
    first, later = (hard(rows, done, losses, np.random.default_rng(0)) for done in (0, 0.5))
    assert sorted(first) == list(rows) and len(set(later)) == 20
    assert losses[later].min() > losses[np.setdiff1d(rows, later)].max()
