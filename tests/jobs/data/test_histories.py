"""Histories built from the log, against a plain search of it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.preprocessing import histories
from evenkeel.jobs.job_file import load_job
from support.data import (
    contents,
    decoded,
    job_file,
    prepared,
    refusal,
    stored_run,
    training_rows,
    write_csv,
)
from support.new_rows import new_rows


def features(max_length=3, **options):
    history = {"of": "item", "by": "user", "time": "time", **options}
    return {"item": "id", "past": {"kind": "ids", "history": history, "max_length": max_length}}


def write_log(path, rows):
    write_csv(path, dict(zip(("user", "item", "time", "label"), zip(*rows, strict=True), strict=True)))


def earlier(counted, user, time, most=3):
    return [item for u, item, t, _ in sorted(counted, key=lambda row: row[2]) if u == user and t < time][
        -most:
    ]


def histories_of(data, rows):
    return decoded(data, "past", rows.read(np.arange(rows.size)))


row = st.tuples(st.sampled_from("uvw"), st.sampled_from("abcdef"), st.integers(0, 9), st.integers(0, 1))


@settings(max_examples=25)
@given(st.lists(row, min_size=4, max_size=40), st.sampled_from(["positive", "all"]))
def test_a_row_sees_the_earlier_training_rows_and_no_others(tmp_path, monkeypatch, log, which):
    monkeypatch.setattr(histories, "_EVENTS_PER_SORT", 8)
    write_log(tmp_path / "part-0.csv", log[:2])
    write_log(tmp_path / "part-1.csv", log[2:])
    late = [(user, "a", 5, 1) for user in "uvx"]
    write_log(tmp_path / "late.csv", late)
    data = prepared(
        tmp_path, features(rows=which), "part-*", validation={"share": 0.3, "sets": {"l": "late.csv"}}
    )
    counted = [log[key] for key in training_rows(data).keys if which == "all" or log[key][3]]
    assert data.layout.features["past"].table == "item"
    assert histories_of(data, data.train) == [earlier(counted, user, time) for user, _, time, _ in log]
    assert histories_of(data, data.validation["l"].rows) == [earlier(counted, user, 5) for user in "uvx"]


def test_downsampling_leaves_histories_whole(tmp_path):
    write_log(tmp_path / "rows.csv", [("u", "ab"[n % 2], n, 1) for n in range(40)])
    data = prepared(tmp_path, features(), downsample={"positives": 0.5})
    assert data.order.split.kept < 30
    assert histories_of(data, data.train)[3:] == [list("aba" if n % 2 else "bab") for n in range(3, 40)]


def test_a_row_without_a_time_is_not_trained_on(tmp_path):
    write_log(tmp_path / "rows.csv", [("u", "a", "", 1), ("u", "b", "2024-01-01", 1)])
    assert "line 2, column time: the time is missing" in refusal(tmp_path, features())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"user": ["u", "stranger", None]}, ["bcd", "", ""]),
        ({"user": ["u"] * 3, "time": [0, 2, None]}, ["", "ab", "bcd"]),
        ({"past": ["d a"]}, ["da"]),
    ],
)
def test_prediction_needs_no_training_file(tmp_path, given, expected):
    write_log(tmp_path / "rows.csv", [("u", item, time, 1) for time, item in enumerate("abcd")])
    job, data, stored = stored_run(tmp_path, features())
    (tmp_path / "rows.csv").unlink()
    with new_rows(stored, job, given, features=["past"]) as rows:
        assert histories_of(data, rows) == list(map(list, expected))


def test_a_parents_history_comes_first_and_a_file_that_both_read_counts_once(tmp_path):
    for day, items in enumerate(["abc", "de", "fg"]):
        write_log(tmp_path / f"day-{day}.csv", [("u", item, 10 * day + n, 1) for n, item in enumerate(items)])
    write_log(tmp_path / "held.csv", [("u", "c", 2, 1)])
    stored_run(tmp_path, features(9), "day-[01].csv")
    path = job_file(tmp_path, features(9), "day-[12].csv", validation="held.csv")
    job = load_job(path, [f"train.init_from={tmp_path / 'run'}"])
    data = Dataset(job)
    assert histories_of(data, data.train) == list(map(list, ["ab", "abd", "abde", "abdef"]))
    data.store_features(tmp_path / "own")
    assert contents(Dataset(job, inherit_from=tmp_path / "own")) == contents(data)


def test_a_chain_of_runs_keeps_only_the_latest_of_what_it_inherits(tmp_path):
    write_log(tmp_path / "rows.csv", [(user, item, n, 1) for n, item in enumerate("abcde") for user in "uv"])
    write_log(tmp_path / "two.csv", [("v", "f", 9, 1)])
    stored_run(tmp_path, features(2))
    data = Dataset(
        load_job(job_file(tmp_path, features(2), "two.csv")), inherit_from=tmp_path / "run/features"
    )
    assert histories_of(data, data.train) == [["d", "e"]]
    assert np.diff(data.features.history_indexes["past"].ends, prepend=0).tolist() == [2, 3]
