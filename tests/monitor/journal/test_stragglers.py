"""One rule gives the notice and the metric, wherever the journal is written."""

import itertools

from evenkeel.monitor.journal.events import Training
from support.common import events_of
from support.monitoring import running, window


def observe(path, *busy_seconds):
    """Return the notices, and each straggler's slowdown, after windows with these busy times."""
    with running(path) as run:
        ranks = len(busy_seconds[0])
        run.publish(Training(step=0, last_step=1000, hosts=[f"n{rank}" for rank in range(ranks)]))
        for n, seconds in enumerate(busy_seconds):
            times = {"compute_seconds": list(seconds), "data_seconds": [0] * ranks}
            run.publish(window(10 * n + 1, 10 * n + 10, ranks=ranks, **times))
        samples = [one for one in run.scrape().all if one.name == "evenkeel_straggler_slowdown_ratio"]
    return events_of(path, "notice"), {int(one.labels["rank"]): round(one.value, 1) for one in samples}


def test_a_straggler_is_named_once_and_stays_in_the_metric(tmp_path):
    (notice,), slowdowns = observe(tmp_path, *[(0.1, 1.0, 0.1)] * 20)
    assert "rank 1 (n1) is a straggler. It takes 100 ms a step and the others 10 ms" in notice.message
    assert (notice.rank, notice.step, slowdowns) == (1, 30, {1: 10})


def test_a_straggler_that_catches_up_leaves_the_metric(tmp_path):
    notices, slowdowns = observe(tmp_path, *[(0.1, 1.0)] * 5, (0.1, 0.1))
    assert (len(notices), slowdowns) == (1, {})


def test_the_ranks_of_a_slow_host_are_stragglers_whichever_is_slowest(tmp_path):
    (notice,), slowdowns = observe(tmp_path, *[(0.1, 0.1, 1.0, 1.2), (0.1, 0.1, 1.2, 1.0)] * 5)
    assert (notice.rank, slowdowns) == (3, {2: 11, 3: 11})


def test_a_pause_a_small_lag_or_bad_luck_in_turn_makes_no_straggler(tmp_path):
    assert observe(tmp_path / "pause", (0.1, 30, 0.1), *[(0.1, 0.11, 0.1)] * 20) == ([], {})
    assert observe(tmp_path / "lag", *[(1.0, 1.8)] * 20) == ([], {})
    assert observe(tmp_path / "luck", *list(itertools.permutations((0.1, 1.0, 0.1)))[::3] * 10) == ([], {})
