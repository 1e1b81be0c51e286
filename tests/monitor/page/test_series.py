"""A series stays small, and loses no extreme."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenkeel.monitor.page.buckets import HIGH, LOW, MEAN, WEIGHT, Bucket, pool_buckets
from evenkeel.monitor.page.series import MAX_DISCARDED, MAX_KEPT, Series


def bucket(first, last, *values):
    return Bucket.create(first, last, values, values, values, last - first + 1)


def ranges(buckets):
    return [(each.first, each.last) for each in buckets]


def test_pooling_weighs_means_by_steps_and_passes_over_a_rank_without_rows():
    both = pool_buckets([bucket(1, 1, 4.0, None), bucket(2, 4, 8.0, 3.0)])
    assert (both.first, both.last) == (1, 4)
    assert both.values.tolist() == [[4, 3], [7, 3], [8, 3], [4, 3]]


def test_pooling_spans_a_resume_on_more_ranks():
    assert pool_buckets([bucket(1, 1, 1.0), bucket(2, 2, 3.0, 5.0)]).values[MEAN].tolist() == [2, 5]


def test_a_value_beyond_float32_stays_a_finite_spike():
    assert 1e38 < pool_buckets([bucket(1, 1, 1e300), bucket(2, 2, 1e300)]).values[MEAN, 0] < np.inf


def test_a_rollback_cuts_a_window_at_the_restored_step():
    series = Series()
    for first in (1, 11, 21):
        series.add(bucket(first, first + 9, 1.0))
    series.roll_back_to(14)
    assert ranges(series.kept) == [(1, 10), (11, 14)]
    assert [ranges(segment) for segment in series.discarded] == [[(15, 20), (21, 30)]]


def test_a_step_evaluated_twice_is_not_a_discarded_segment():
    series = Series()
    series.add(bucket(50, 50, 0.5))
    series.add(bucket(50, 50, 0.75))
    assert [each.values[MEAN, 0] for each in series.kept] == [0.75]
    assert series.discarded == []


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**32),
    widest=st.integers(2, 300),
    rollback_chance=st.sampled_from([0.05, 0.0, 0.005]),
    furthest_back=st.sampled_from([200, 5, 20_000]),
)
def test_any_run_fits_the_bounds_and_every_window_stays_inside_a_band(
    seed, widest, rollback_chance, furthest_back
):
    random, series, step, windows = np.random.default_rng(seed), Series(), 0, []
    for _ in range(1500):
        first, step = step + 1, step + int(random.integers(2, widest + 1))
        windows.append(bucket(first, step, *random.standard_cauchy(2)))
        series.add(windows[-1])
        if random.random() < rollback_chance:
            step = max(0, step - int(random.integers(1, furthest_back)))
            series.roll_back_to(step)
        assert len(series.kept) <= MAX_KEPT
        assert sum(map(len, series.discarded)) <= MAX_DISCARDED

    assert [each.first for each in series.kept] == [1, *(each.last + 1 for each in series.kept)][:-1]
    assert (series.kept[-1].last if series.kept else 0) == step
    drawn = [each for segment in (series.kept, *series.discarded) for each in segment]
    firsts, lasts = np.array(ranges(drawn)).T
    values = np.stack([each.values for each in drawn])
    for window in windows:
        there = values[(firsts <= window.last) & (lasts >= window.first)]
        assert (there[:, HIGH].max(axis=0) >= window.values[HIGH]).all()
        assert (there[:, LOW].min(axis=0) <= window.values[LOW]).all()
    assert values[:, WEIGHT, 0].sum() == pytest.approx(sum(each.values[WEIGHT, 0] for each in windows), 1e-4)
