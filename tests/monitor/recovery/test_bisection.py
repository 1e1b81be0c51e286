import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.monitor.recovery.bisection import sort_rows


def counting(fails):
    def counted(rows, beside):
        counted.runs += 1
        return fails(rows, beside)

    counted.runs = 0
    return counted


@given(st.integers(40, 3000), st.data())
def test_every_guilty_row_is_named_and_no_other_in_few_runs(size, data):
    guilty = sorted(data.draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=12)))
    fails = counting(lambda rows, beside: np.isin(rows, guilty).any())
    found = sort_rows(size, fails)
    assert found.guilty.tolist() == guilty
    assert sorted([*found.guilty, *found.cleared]) == list(range(size))
    assert fails.runs <= len(guilty) * (2 * math.ceil(math.log2(size)) + 1) + 16


def test_the_search_ends_early_when_all_rows_fail():
    fails = counting(lambda rows, beside: True)
    assert sort_rows(4096, fails).most_fail
    assert fails.runs < 70


def test_the_search_ends_early_when_only_many_rows_together_fail():
    fails = counting(lambda rows, beside: len(rows) > 20)
    found = sort_rows(4096, fails)
    assert not found.is_whole
    assert not len(found.guilty)
    assert fails.runs < 40


def test_a_model_that_fails_on_a_lone_row_does_not_make_it_guilty():
    found = sort_rows(16, lambda rows, beside: 0 in rows or 9 in rows or len(rows) + len(beside) == 1)
    assert found.guilty.tolist() == [0, 9]
