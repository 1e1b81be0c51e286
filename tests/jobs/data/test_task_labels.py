"""The labels of tasks: how they are declared, read, checked and scaled."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.findings.report import DataReport
from evenkeel.jobs.data.preprocessing.task_labels import _robust_moments
from evenkeel.jobs.examples.clicks import write_csv
from evenkeel.jobs.job_file import load_job
from evenkeel.monitor import InputError
from support.inference import command
from support.tasks import TASKS, task_job, task_log


def labels_of(job, *overrides):
    data = Dataset(load_job(job, overrides))
    rows = data.train.read(np.arange(data.train.size))
    return data, dict(zip(data.layout.tasks, rows.numbers[:, data.layout.task_labels].T, strict=True))


def test_a_task_has_a_label_only_where_it_is_present_and_its_condition_holds(tmp_path):
    log = task_log(500)
    expected = log["seconds"].astype(np.float32)
    log["seconds"] = log["seconds"].astype(str)
    log["seconds"][[3, 4, 5, 6]] = "", "NaN", "NA", "-1"
    expected[3:7] = np.nan
    data, labels = labels_of(task_job(tmp_path, log=log), "model.tasks.watch.missing=-1")
    np.testing.assert_array_equal(labels["watch"], expected)
    np.testing.assert_array_equal(labels["buy"], np.where(log["clicked"], log["bought"], np.nan))
    assert not data.invalid_rows
    (remark,) = data.remarks
    assert "The task watch has no label in 4 training rows" in remark and "log.csv, line 6" in remark


def test_the_first_task_may_lack_labels_and_conditions_chain(tmp_path):
    log = task_log(500)
    log["clicked"] = np.where(np.arange(500) % 2, "", log["clicked"])
    data, labels = labels_of(task_job(tmp_path, log=log), "model.tasks.watch.given=buy")
    assert (
        np.isnan(labels["click"][1::2]).all()
        and np.isnan(labels["buy"][1::2]).all()
        and not data.invalid_rows
    )
    np.testing.assert_array_equal(~np.isnan(labels["watch"]), labels["buy"] == 1)


def test_one_column_gives_a_binary_task_and_a_regression(tmp_path):
    tasks = {"long": {"label": {"column": "seconds", "at_least": 300}}, "watch": TASKS["watch"]}
    _, labels = labels_of(task_job(tmp_path, tasks=tasks))
    np.testing.assert_array_equal(labels["long"], labels["watch"] >= 300)


def test_a_label_that_a_table_gains_is_missing_in_its_older_partitions(tmp_path):
    job, log = task_job(tmp_path), task_log(200)
    for day, absent in ((1, ["clicked", "seconds"]), (2, [])):
        (folder := tmp_path / "table" / f"day={day}").mkdir(parents=True)
        pq.write_table(pa.table(log).drop_columns(absent), folder / "part-0.parquet")
    _, labels = labels_of(job, f"data.train={tmp_path / 'table'}")
    for task in ("click", "watch"):
        np.testing.assert_array_equal(np.isnan(labels[task]), np.arange(400) < 200)


@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [
        ("seconds", "inf", "'inf' is not a finite number (the task watch)"),
        ("likes", "-3", "a count cannot be negative (the task likes)"),
        ("clicked", "2", "the label is neither 0 nor 1 (the task click)"),
    ],
)
def test_an_invalid_label_is_named_with_its_task_and_line(tmp_path, column, value, problem):
    log = task_log(500)
    log[column] = log[column].astype(str)
    log[column][40] = value
    data, _ = labels_of(task_job(tmp_path, log=log))
    assert [(error.line, error.column, error.problem) for error in data.row_errors] == [(42, column, problem)]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.tasks.buy.given=watch", "must be a binary task above it; there are: click"),
        ("model.tasks.click.given=buy", "must be a binary task above it; there are: none"),
        ("model.tasks.watch.loss=logistic", "give the task watch `loss: mse`"),
        ("model.tasks.watch.label.at_least=3", "make a binary label, and the loss is mse"),
        ("model.tasks.watch.delta=3", "`delta` is for `loss: huber`"),
        ("model.tasks.watch.los=mse", "Did you mean loss?"),
        ("model.tasks.watch.label=second", "seconds"),
        ("model.tasks.click_pr=clicked", "the name click_pr is taken"),
        ("model.tasks.a/b=clicked", "name the task 'a/b' with a letter"),
        ("model.features.seconds=number", "reads seconds, the label of the task watch"),
        ("model.tasks.buy.label=likes", "give the task buy `loss: mse`"),
        ("model.tasks.likes.label=bought", "list it in model.tasks.likes.missing"),
        ("data.label=clicked", "Remove data.label"),
        ("model.features.position={kind: id, serving_value: 0}", "not among the ids of the training rows"),
        ("model.features.price.serving_value=top", "must be a number"),
        ("data.slices=[contry]", "Did you mean country?"),
        ("data.slices=[{unseen: price}]", "needs a feature of kind id"),
    ],
)
def test_a_mistake_is_named(tmp_path, setting, message):
    with pytest.raises(InputError, match=re.escape(message)):
        labels_of(task_job(tmp_path, log=task_log(300)), setting)


def test_a_history_of_positive_rows_needs_a_binary_task(tmp_path):
    features = {
        "item": "id",
        "seen": {"kind": "ids", "history": {"of": "item", "by": "user", "time": "position"}},
    }
    with pytest.raises(InputError, match="no row is positive"):
        labels_of(task_job(tmp_path, features=features, tasks={"watch": TASKS["watch"]}))


@given(st.integers(0, 11), st.floats(60, 1e6))
def test_a_file_in_another_unit_does_not_set_a_regressions_scale(hour, factor):
    labels = np.random.default_rng(0).lognormal(3, 1, (12, 1000))
    expected = labels.mean(), labels.std()
    labels[hour] *= factor
    assert _robust_moments(labels.ravel()) == pytest.approx(expected, rel=0.1)


def test_sorting_the_rows_does_not_change_a_regressions_scale():
    labels = np.random.default_rng(0).lognormal(3, 1.5, 20_000)
    assert _robust_moments(np.sort(labels)) == pytest.approx(_robust_moments(labels))


def test_a_task_without_any_label_is_refused(tmp_path):
    log = task_log(300) | {"seconds": np.full(300, "")}
    with pytest.raises(InputError, match="No training row has a label for the task watch"):
        labels_of(task_job(tmp_path, log=log))


def test_a_pattern_takes_no_label_for_a_feature(tmp_path):
    job = load_job(task_job(tmp_path, features={"*": "id"}))
    assert list(job.model.features) == ["user", "item", "price", "position", "country"]


@given(st.floats(1e-6, 1e6), st.floats(-100, 100), st.floats(1e4, 1e20))
def test_a_regressions_scale_follows_its_unit_and_not_one_absurd_label(unit, offset, absurd):
    labels = unit * (offset + np.random.default_rng(0).normal(size=5000))
    assert _robust_moments(labels) == pytest.approx((labels.mean(), labels.std()), rel=1e-6, abs=1e-6 * unit)
    mean, deviation = _robust_moments(np.append(labels, absurd * unit))
    assert abs(mean - labels.mean()) < 0.01 * unit and deviation < 1.1 * unit


@pytest.mark.parametrize(
    ("column", "change", "kind"),
    [
        ("seconds", lambda values: values * 1000, "scale"),
        ("seconds", lambda values: np.full(len(values), ""), "missing"),
        ("bought", np.zeros_like, "label_rate"),
        ("bought", lambda values: np.full(len(values), ""), "missing"),
        (None, None, None),
    ],
)
def test_the_data_checks_cover_every_tasks_label(tmp_path, column, change, kind):
    job = task_job(tmp_path, data={"train": "hour-*.csv", "validation": 0.1})
    for hour in range(8):
        log = task_log(3000, seed=hour)
        log["bought"] = np.maximum(log["bought"], 0)
        write_csv(
            log | ({column: change(log[column])} if hour == 5 and column else {}),
            tmp_path / f"hour-{hour}.csv",
        )
    job = load_job(job)
    found = [(own.kind, own.column, own.file[-10:]) for own in DataReport(job, Dataset(job)).findings]
    assert found == ([(kind, column, "hour-5.csv")] if kind else [])


def test_check_says_that_a_classifiers_classes_are_amounts(tmp_path):
    log = task_log(2000)
    log["seconds"] = log["seconds"].astype(int)
    job = task_job(tmp_path, log=log, data={"label": "seconds", "validation": 0.1})
    model = "model={kind: classifier, features: {item: id}}"
    assert "tasks: {amount: {label: seconds, loss: mse}}" in " ".join(
        command("check", job, "--set", model).out.split()
    )
