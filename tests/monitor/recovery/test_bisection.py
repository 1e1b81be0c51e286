import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.monitor.recovery.bisection import bisect_rows


def counting(is_faulty):
    def counted(rows, filler):
        counted.runs += 1
        return is_faulty(rows, filler)

    counted.runs = 0
    return counted


@given(st.integers(40, 3000), st.data())
def test_every_guilty_row_is_named_and_no_other_in_few_runs(size, data):
    bad = sorted(data.draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=12)))
    is_faulty = counting(lambda rows, filler: np.isin(rows, bad).any())
    found = bisect_rows(size, is_faulty)
    assert found.bad.tolist() == bad
    assert sorted([*found.bad, *found.healthy]) == list(range(size))
    assert is_faulty.runs <= len(bad) * (2 * math.ceil(math.log2(size)) + 1) + 16


def test_the_search_ends_early_when_all_rows_fail():
    is_faulty = counting(lambda rows, filler: True)
    assert bisect_rows(4096, is_faulty).most_fail
    assert is_faulty.runs < 70


def test_the_search_ends_early_when_only_many_rows_together_fail():
    is_faulty = counting(lambda rows, filler: len(rows) > 20)
    found = bisect_rows(4096, is_faulty)
    assert not found.is_complete
    assert not len(found.bad)
    assert is_faulty.runs < 40


def test_a_model_that_fails_on_a_lone_row_does_not_make_it_guilty():
    found = bisect_rows(16, lambda rows, filler: 0 in rows or 9 in rows or len(rows) + len(filler) == 1)
    assert found.bad.tolist() == [0, 9]
