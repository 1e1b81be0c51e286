import math

import numpy as np
import pytest

from evenkeel.monitor.recovery.learning_rate_search import search_cut

NOISE = np.random.default_rng(0).normal(0, 0.05, 32)
FRESH = 0.69 + NOISE


def search(loss_at, start=FRESH, is_fresh=True, floor=1e-6):
    return search_cut(lambda cut: loss_at(cut) + NOISE, start, gentlest=0.9, floor=floor, is_fresh=is_fresh)


def test_it_passes_failures_and_a_dead_model_and_stops_soon_after_the_best():
    best = 0.9 / 3**6

    def loss_at(cut):
        return (
            math.inf
            if cut > 0.2
            else 0.6
            if cut > 0.01
            else min(0.69, 0.5 + 0.04 * abs(math.log(cut / best)))
        )

    result = search(loss_at)
    assert result.cut == pytest.approx(best)
    assert len(result.losses) == 9


def test_a_learning_rate_that_learns_nothing_does_not_win_for_being_calm():
    # The loss falls to that of fresh weights as the learning rate goes to zero, and is never lower.
    result = search(lambda cut: 0.69 + cut)
    assert result.cut == pytest.approx(0.9 / 3**4)


def test_it_has_a_floor():
    result = search(lambda cut: math.inf, floor=1e-3)
    assert result.cut is None
    assert 1e-3 <= min(result.losses) < 3e-3


def test_the_gentlest_cut_stands_unless_another_is_clearly_better():
    assert search(lambda cut: 0.5 if cut > 0.5 else 0.495 if cut > 0.2 else 0.6).cut == 0.9


def test_a_run_that_has_trained_well_takes_the_first_cut_that_is_no_worse():
    result = search(lambda cut: 0.9 if cut > 0.5 else 0.4 + cut / 3, start=0.5 + NOISE, is_fresh=False)
    assert (result.cut, len(result.losses)) == (pytest.approx(0.3), 2)
