"""Hourly files: their order, their number, the frozen list, and how they are prepared."""

import gc
import json
import shutil
import threading
from itertools import count

import numpy as np
import pyarrow.compute
import pyarrow.csv
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.data.cache import parallel
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.order import Order, Split
from evenkeel.jobs.data.readers import delimited
from evenkeel.jobs.data.run_dataset import dataset_of_run
from evenkeel.jobs.examples.daily import write_days
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.loading import load_stored_job
from evenkeel.launcher.runs.plan import plan_run
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from support.common import EXAMPLES, events_of, train_here
from support.daily import ROWS_AN_HOUR, hour, hourly_job, refusal, write_hour


def epoch_of(order, number=0, ranks=1):
    steps = range(number * order.steps_per_epoch + 1, (number + 1) * order.steps_per_epoch + 1)
    return np.concatenate([order.shares(range(s, s + 1), r, ranks)[0] for s in steps for r in range(ranks)])


@given(st.integers(1, 200), st.integers(1, 250), st.integers(20, 60), st.integers(1, 3), st.integers(0, 99))
def test_a_window_keeps_its_rows_on_any_number_of_ranks(rows, window, batch, ranks, seed):
    order = Order(Split(rows, 0, seed), batch, shuffled=False, window=window)
    found = epoch_of(order, ranks=ranks)
    assert sorted(found) == list(range(rows))
    assert np.array_equal(found // window, np.arange(rows) // window)
    assert np.array_equal(found, order.shares(range(1, order.steps_per_epoch + 1), 0, 1)[0])


def test_each_window_and_epoch_has_its_own_shuffle_and_without_a_window_there_is_none():
    split = Split(10_000, 0, 0)
    first, second = (epoch_of(Order(split, 1000, False, 5000), number) % 5000 for number in (0, 1))
    for a, b in ((first[:5000], np.arange(5000)), (first[:5000], first[5000:]), (first, second)):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.05
    assert np.array_equal(epoch_of(Order(split, 1000, False)), np.arange(10_000))


def test_a_window_needs_the_order_of_the_files(tmp_path):
    with pytest.raises(InputError, match="order: files"):
        load_job(hourly_job(tmp_path, [], {"order": "shuffled", "shuffle_window": 9}))


@pytest.fixture
def reads(monkeypatch):
    names = []

    def read(path, *rest, read=delimited.read):
        names.append(path.name)
        return read(path, *rest)

    monkeypatch.setattr(delimited, "read", read)
    return names


def test_a_window_moved_on_by_one_file_prepares_that_file_alone(tmp_path, reads):
    job = hourly_job(tmp_path, range(3))
    train_here(job, tmp_path / "first")
    assert len(reads) == 4
    (tmp_path / "logs/hour-00.csv").unlink()
    write_hour(tmp_path / "logs", 3)
    assert train_here(job, tmp_path / "second", f"train.init_from={tmp_path / 'first'}")["step"] == 30
    assert reads[4:] == ["hour-03.csv"]


def test_files_are_prepared_at_the_same_time_and_the_first_bad_one_is_named(tmp_path, monkeypatch):
    meeting, calls = threading.Barrier(2, timeout=60), count()

    def read(path, *rest, read=delimited.read):
        if next(calls) < 2:
            meeting.wait()
        return read(path, *rest)

    monkeypatch.setattr(delimited, "read", read)
    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)
    job = load_job(hourly_job(tmp_path, range(5)))
    data = Dataset(job)
    assert [file.path.name for file in data.tables.train.files] == [f"hour-0{n}.csv" for n in range(5)]
    for number in (2, 3):
        write_hour(tmp_path / "logs", number).write_text("not,a,log\n1,2,3\n")
    with pytest.raises(InputError, match="hour-02"):
        Dataset(job)


def test_a_cap_evicts_the_hours_that_no_run_uses_any_more(tmp_path):
    job = hourly_job(tmp_path, range(3), {"cache": "cache", "cache_gigabytes": 1e-9})

    def only(number):
        return Dataset(load_job(job, [f"data.train={tmp_path}/logs/hour-0{number}.csv"]))

    ended = only(1).tables.train.files[0].folder
    gc.collect()
    live, newest = only(0), only(2)
    assert not ended.exists() and all(data.tables.train.files[0].folder.exists() for data in (live, newest))
    assert len(live.train.read(np.arange(5))) == 5
    assert "over data.cache_gigabytes" in newest.remarks[-1]


def test_a_missing_hour_is_an_error(tmp_path):
    for number in range(3):
        write_hour(tmp_path / f"logs/hour={number}", number).with_name("DONE").touch()
    path = hourly_job(tmp_path, [], {"train": {"files": "logs/hour=*/*", "min_files": 3, "marker": "DONE"}})

    def complaint(*overrides):
        with pytest.raises(InputError) as caught:
            plan_run(load_job(path, overrides), None)
        return str(caught.value)

    assert len(plan_run(load_job(path), None).job.data.train[0].files) == 3
    assert "gives 3 files, and min_files asks for 4" in complaint("data.train.min_files=4")
    (tmp_path / "logs/hour=3").mkdir()
    assert "hour=3" in complaint()
    (tmp_path / "logs/hour=3/DONE").touch()
    (tmp_path / "logs/hour=1/DONE").unlink()
    assert "hour=1" in complaint()
    write_hour(tmp_path / "logs/hour=1", 1).write_bytes(b"")
    assert "hour-01.csv is empty" in complaint("data.train.marker=null")


def test_a_resume_keeps_to_the_files_that_the_run_began_with(tmp_path):
    job, run = hourly_job(tmp_path / "a", [1, 2], {"shuffle_window": 500}), tmp_path / "run"
    straight = train_here(job, tmp_path / "straight")
    train_here(job, run, "train.max_steps=7")
    write_hour(tmp_path / "a/logs", 0)
    write_hour(tmp_path / "a/logs", 3).write_text("half a head")
    assert dataset_of_run(load_stored_job(run / "job.yaml"), RunFolder(run)).train.size == 2 * ROWS_AN_HOUR

    job = shutil.move(tmp_path / "a", tmp_path / "b") / "job.yaml"
    assert train_here(job, run)["weights_sha256"] == straight["weights_sha256"]
    assert "goes without 2 files" in events_of(run, "notice")[0].message
    assert "hour-00.csv is new" in refusal(job, run)
    (tmp_path / "b/logs/hour-03.csv").unlink()
    named = f"data.train.files=[{', '.join(str(tmp_path / f'b/logs/hour-0{n}.csv') for n in range(3))}]"
    assert "holds another run" in refusal(job, run, named, "train.epochs=2")
    write_hour(tmp_path / "b/logs", 2, hour(9))
    assert "hour-02.csv has changed" in refusal(job, run, "train.epochs=2")


def test_a_run_from_before_the_window_existed_cannot_be_given_one(tmp_path):
    job, run = hourly_job(tmp_path, [0]), tmp_path / "run"
    train_here(job, run, "train.max_steps=2")
    identity = json.loads((run / "identity.json").read_text())
    del identity["settings"]["data.shuffle_window"]
    (run / "identity.json").write_text(json.dumps(identity))
    assert "shuffle_window" not in yaml.safe_load((run / "job.yaml").read_text())["data"]
    assert "data.shuffle_window was None, and is now 9" in refusal(job, run, "data.shuffle_window=9")


@pytest.mark.long
def test_the_example_is_accepted_day_after_day_but_not_with_an_inverted_hour(tmp_path, monkeypatch):
    write_days(tmp_path)
    parent = "accept.max_drop={}"
    for day in (1, 2, 3):
        monkeypatch.setenv("TODAY", str(tmp_path / f"day-{day}"))
        monkeypatch.setenv("TOMORROW", str(tmp_path / f"day-{day + 1}"))
        summary = train_here(EXAMPLES / "daily.yaml", tmp_path / f"run-{day}", parent)
        assert (summary["state"], summary["message"], summary["incidents"]) == ("finished", "", [])
        parent = f"train.init_from={tmp_path / f'run-{day}'}"
    assert len(summary["gates"]) == 7

    noon = pyarrow.csv.read_csv(tmp_path / "day-3/12.csv")
    inverted = pyarrow.compute.subtract(1, noon["clicked"])
    pyarrow.csv.write_csv(
        noon.drop(["clicked"]).append_column("clicked", inverted), tmp_path / "day-3/12.csv"
    )
    again = EXAMPLES / "daily.yaml", tmp_path / "spoilt", f"train.init_from={tmp_path / 'run-2'}"
    # The data check would reject this day before any training.
    again += ("accept.data=false",)
    summary = train_here(*again)
    assert [(own["kind"], own["file"][-6:]) for own in summary["data_findings"]] == [("label_rate", "12.csv")]
    assert summary["message"].startswith("accept.max_auc_dip")
    assert train_here(*again, from_step=60, exclude=["12.csv"])["state"] == "finished"
