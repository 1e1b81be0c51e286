import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.monitor.health.statistics import find_level_change, is_worse, range_excess

seeds, scales = st.integers(0, 10_000), st.sampled_from([1e-6, 1e-2, 1.0, 1e5])
DRAWS = {
    "normal": lambda random, size: random.normal(50, 3, size),
    "lognormal": lambda random, size: random.lognormal(0, 2, size),
    "sparse": lambda random, size: random.lognormal(0, 1, size) * (random.random(size) < 0.001),
}


@given(seeds, scales)
def test_a_loss_is_worse_only_beyond_its_noise_at_any_scale(seed, scale):
    random = np.random.default_rng(seed)
    baseline, redrawn = scale * random.lognormal(0, 1, (2, 32))
    assert not is_worse(redrawn, baseline, 0.25)
    assert not is_worse(1.1 * baseline, baseline, 0.25)
    assert is_worse(2 * baseline, baseline, 0.25)
    assert is_worse(baseline * 10 ** random.uniform(1, 20, 32), baseline, 0.25)


def test_a_few_failed_steps_are_passed_over_and_many_are_worse():
    ones = np.ones(32)
    assert not is_worse(np.where(np.arange(32) < 2, np.inf, 1), ones, 0.1)
    assert is_worse(np.where(np.arange(32) < 16, np.inf, 1), ones, 0.1)
    assert not is_worse(ones * np.nan, ones * np.nan, 0.1)


@given(seeds, scales, st.sampled_from(list(DRAWS)))
def test_a_columns_own_tail_is_not_far_beyond_its_range(seed, scale, kind):
    values = scale * DRAWS[kind](np.random.default_rng(seed), (20_000, 1))
    assert range_excess(values, values[:4096]).max() < 10


@given(seeds, scales)
def test_a_bad_file_in_the_sample_does_not_hide_itself(seed, scale):
    sample = scale * np.random.default_rng(seed).normal(size=(4096, 2))
    sample[1000:1600, 1] *= 1e4
    excess = range_excess(sample, sample)
    assert np.median(excess[1000:1600]) > 100 > 10 > excess[2000:].max()


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_a_change_of_level_is_found_and_noise_is_not(scale):
    noise = np.random.default_rng(0).normal(0, 0.05, 130)
    assert find_level_change(scale * (0.5 + noise)) is None
    assert find_level_change(scale * (np.where(np.arange(130) < 77, 0.5, 0.8) + noise)) == 77
