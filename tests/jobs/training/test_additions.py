"""A warm start that adds features and tasks begins with its parent's predictions."""

import shutil

import numpy as np
import pytest

from evenkeel.monitor import InputError
from support.common import MPIRUN, brief, evenkeel, train_here
from support.inference import command
from support.tasks import CUSTOM_MODEL, FEATURES, MODELS, TASKS, task_job, task_log

TWO_TASKS = {name: TASKS[name] for name in ("click", "watch")}
COUNTRY, POSITION = {"country": {"kind": "id", "dim": 4}}, {"position": "number"}
CUSTOM_FEATURES = MODELS["custom"]["features"]
SUMMED = {"layers": [], "item": {"item": "id"}}
CASES = {
    "ranker": ("ranker", {}, {"features": COUNTRY | FEATURES | POSITION}),
    "dssm": ("dssm", {}, {"user": COUNTRY | {"user": "id"} | POSITION}),
    "summed towers": ("dssm", SUMMED, SUMMED | {"user": COUNTRY | {"user": "id"}}),
    "custom": ("custom", {}, {"features": COUNTRY | CUSTOM_FEATURES | POSITION}),
}
FROZEN = "train.optimizer.learning_rate=1e-12", "train.max_steps=1"


def predictions(run, *columns):
    done = command("predict", run, run.parent / "held.csv")
    return np.stack([done.numbers(column) for column in columns])


@pytest.mark.parametrize(
    "case", ["ranker", *(pytest.param(name, marks=pytest.mark.long) for name in list(CASES)[1:])]
)
def test_new_features_and_tasks_leave_the_first_predictions_and_are_then_learned(tmp_path, case):
    kind, before, after = CASES[case]
    parent = train_here(task_job(tmp_path, kind, tasks=TWO_TASKS, **before), tmp_path / "parent")
    job, start = task_job(tmp_path, kind, **after), f"train.init_from={tmp_path / 'parent'}"
    train_here(job, tmp_path / "frozen", start, *FROZEN)
    expected = predictions(tmp_path / "parent", *TWO_TASKS)
    np.testing.assert_allclose(predictions(tmp_path / "frozen", *TWO_TASKS), expected, rtol=1e-5, atol=1e-6)

    child = train_here(job, tmp_path / "child", start)
    old, inherited, new = (own["metrics"]["validation"] for own in (parent, child["parent"], child))
    assert inherited["click_auc"] == pytest.approx(old["click_auc"]) and inherited["buy_auc"] is None
    assert not brief(child) and new["buy_auc"] > 0.7
    if case != "summed towers":
        assert new["click_auc"] > old["click_auc"] + 0.01


@pytest.mark.parametrize("kind", ["ranker", pytest.param("dssm", marks=pytest.mark.long)])
def test_a_parent_without_tasks_lives_on_as_the_first(tmp_path, kind):
    train_here(task_job(tmp_path, kind, tasks=None, data={"label": "clicked"}), tmp_path / "parent")
    start = f"train.init_from={tmp_path / 'parent'}"
    train_here(task_job(tmp_path, kind), tmp_path / "child", start, *FROZEN)
    expected = predictions(tmp_path / "parent", "probability")
    np.testing.assert_allclose(predictions(tmp_path / "child", "click"), expected, atol=1e-5)
    with pytest.raises(InputError, match="the first task, watch, inherits the parent's output"):
        train_here(task_job(tmp_path, kind, tasks={"watch": TASKS["watch"]}), tmp_path / "other", start)


def test_the_same_job_file_resumes_and_serves_the_next_day_with_sharded_tables(tmp_path):
    train_here(task_job(tmp_path, tasks=TWO_TASKS), tmp_path / "day-1", "train.max_steps=20")
    job = task_job(tmp_path, features=COUNTRY | FEATURES)
    start = f"train.init_from={tmp_path / 'day-1'}"
    whole = train_here(job, tmp_path / "whole", start, "train.max_steps=20")
    train_here(job, tmp_path / "day-2", start, "train.max_steps=10")
    shutil.rmtree(tmp_path / "day-1")
    assert (
        train_here(job, tmp_path / "day-2", start, "train.max_steps=20")["weights_sha256"]
        == whole["weights_sha256"]
    )

    job = task_job(tmp_path, features={"position": "id"} | FEATURES | COUNTRY)
    start = f"train.init_from={tmp_path / 'day-2'}"
    train_here(job, tmp_path / "day-3", start, *FROZEN, "train.tables=sharded")
    np.testing.assert_allclose(
        predictions(tmp_path / "day-3", *TASKS), predictions(tmp_path / "day-2", *TASKS), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"click": TASKS["click"]}, "the task watch is gone"),
        (
            TWO_TASKS | {"watch": {"label": "seconds", "loss": "poisson"}},
            "`loss` was mse, and is now poisson",
        ),
        (TWO_TASKS | {"watch": {"label": "likes", "loss": "mse"}}, "`label` was seconds, and is now likes"),
        ({"likes": TASKS["likes"]} | TWO_TASKS, "the first task was click"),
    ],
)
def test_tasks_that_the_weights_do_not_fit_are_refused(tmp_path, tasks, message):
    train_here(task_job(tmp_path, tasks=TWO_TASKS), tmp_path / "parent", "train.max_steps=2")
    with pytest.raises(InputError, match=message):
        train_here(
            task_job(tmp_path, tasks=tasks), tmp_path / "child", f"train.init_from={tmp_path / 'parent'}"
        )


@pytest.mark.parametrize(("factor", "is_learned"), [(0, True), (1e-4, False)])
def test_labels_that_grow_from_nothing_do_not_outweigh_the_other_tasks(tmp_path, factor, is_learned):
    log = task_log()
    train_here(task_job(tmp_path, log=log | {"seconds": factor * log["seconds"]}), tmp_path / "parent")
    found = train_here(task_job(tmp_path), tmp_path / "child", f"train.init_from={tmp_path / 'parent'}")[
        "metrics"
    ]
    assert found["validation"]["click_auc"] > 0.78 and (found["validation"]["watch_r2"] > 0.7) == is_learned


def test_a_resume_with_another_task_is_refused(tmp_path):
    train_here(task_job(tmp_path, tasks=TWO_TASKS), tmp_path / "run", "train.max_steps=2")
    with pytest.raises(InputError, match="the order of the tasks was"):
        train_here(task_job(tmp_path), tmp_path / "run")


@pytest.mark.long
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "(columns)",
            "(columns[-1:] + columns[:-1])",
            "the new feature country would change the parent's predictions",
        ),
        (
            'outputs["watch"] = ',
            'outputs["watch"] = layers.Dense(1)(hidden) + ',
            "Give each new layer a `name`",
        ),
    ],
)
def test_a_custom_model_that_would_inherit_wrongly_is_refused(tmp_path, old, new, message):
    features = {"price": "number"}
    train_here(task_job(tmp_path, "custom", features=features), tmp_path / "parent", "train.max_steps=2")
    source = CUSTOM_MODEL.replace(old, new)
    job = task_job(tmp_path, "custom", source=source, features=features | COUNTRY)
    with pytest.raises(InputError, match=message):
        train_here(job, tmp_path / "child", f"train.init_from={tmp_path / 'parent'}")


@pytest.mark.long
def test_ranks_under_a_plain_mpirun_take_the_parents_order_of_features(tmp_path):
    train_here(task_job(tmp_path, tasks=TWO_TASKS), tmp_path / "parent")
    job = task_job(tmp_path, features=COUNTRY | FEATURES)
    settings = [f"--set={own}" for own in (f"train.init_from={tmp_path / 'parent'}", *FROZEN)]
    evenkeel("rank", job, "--run-dir", tmp_path / "child", *settings, under=[*MPIRUN, "-n", "2"])
    expected = predictions(tmp_path / "parent", *TWO_TASKS)
    np.testing.assert_allclose(predictions(tmp_path / "child", *TWO_TASKS), expected, rtol=1e-5, atol=1e-6)
