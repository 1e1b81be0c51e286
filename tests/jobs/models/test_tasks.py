"""Tasks with each kind of model, from training to the export, against scikit-learn's metrics."""

import json

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as sk

from evenkeel.jobs.examples.clicks import write_csv
from evenkeel.monitor import InputError
from support.common import EXAMPLES, SMALL_LOG, brief, events_of, train_here
from support.inference import command
from support.tasks import CUSTOM_MODEL, FEATURES, TASKS, task_job, task_log

HELD = task_log(600, seed=1)
SLICES = {"slices": [{"column": "country", "max_values": 2}, {"unseen": "user"}]}
WITH_METRICS = CUSTOM_MODEL + 'metrics = {"watch": {"own_mae": keras.metrics.MeanAbsoluteError()}}\n'
JOBS = {
    "ranker": {"kind": "ranker"},
    "dssm": {"kind": "dssm"},
    "custom": {"kind": "custom", "source": WITH_METRICS},
    "retrieval": {"kind": "dssm", "loss": "softmax", "top_k": 3, "data": SLICES | {"label": "clicked"}},
}


@pytest.fixture(
    scope="module",
    params=["ranker", *(pytest.param(name, marks=pytest.mark.long) for name in list(JOBS)[1:])],
)
def trained(request, tmp_path_factory):
    """The run's folder, its summary, and what `predict` gives for its validation rows. Training lacks three users."""
    folder, log = tmp_path_factory.mktemp(request.param), task_log()
    log = {name: column[~np.isin(log["user"], ["u0", "u1", "u2"])] for name, column in log.items()}
    summary = train_here(task_job(folder, log=log, **{"data": SLICES} | JOBS[request.param]), folder / "run")
    write_csv({name: HELD[name] for name in FEATURES}, folder / "new.csv")
    done = command("predict", folder / "run", folder / "new.csv")
    return folder / "run", summary, {task: done.numbers(task) for task in TASKS}


def expected_metrics(predicted, rows):
    found = {}
    for task, column, used in (("click", "clicked", rows), ("buy", "bought", rows & (HELD["clicked"] == 1))):
        labels, scores = HELD[column][used], predicted[task][used]
        found |= {
            f"{task}_auc": sk.roc_auc_score(labels, scores),
            f"{task}_pr_auc": sk.average_precision_score(labels, scores),
            f"{task}_logloss": sk.log_loss(labels, scores),
            f"{task}_normalized_entropy": sk.log_loss(labels, scores)
            / sk.log_loss(labels, np.full(len(labels), labels.mean())),
            f"{task}_rows": used.sum(),
        }
    seconds, watch = HELD["seconds"][rows], predicted["watch"][rows]
    return found | {
        "watch_mse": sk.mean_squared_error(seconds, watch),
        "watch_rmse": sk.root_mean_squared_error(seconds, watch),
        "watch_r2": sk.r2_score(seconds, watch),
        "watch_mae": sk.mean_absolute_error(seconds, watch),
        "likes_poisson_deviance": sk.mean_poisson_deviance(HELD["likes"][rows], predicted["likes"][rows]),
        "rows": rows.sum(),
    }


def test_every_task_is_learned(trained):
    _, summary, _ = trained
    found = summary["metrics"]["validation"]
    assert summary["state"] == "finished" and not brief(summary) and summary["best"]
    assert found["click_auc"] > 0.78 and found["buy_auc"] > 0.75
    assert found["watch_rmse"] < 0.7 * HELD["seconds"].std()
    assert found["likes_mse"] < 0.7 * HELD["likes"].var()


def test_the_metrics_of_a_set_and_its_slices_are_those_of_the_predictions(trained):
    run, summary, predicted = trained
    is_unseen = np.isin(HELD["user"], ["u0", "u1", "u2"])
    slices = {"seen_user": ~is_unseen, "unseen_user": is_unseen, "country=(other)": HELD["country"] == "JP"}
    slices |= {f"country={name}": HELD["country"] == name for name in ("DE", "FR")}
    sets = {"validation": np.ones(600, bool)} | {f"validation:{name}": rows for name, rows in slices.items()}
    assert summary["metrics"].keys() == sets.keys()
    evaluated = json.loads(command("evaluate", run, run.parent / "held.csv", "--json").out)
    again = {"validation": evaluated["metrics"]} | {
        f"validation:{n}": own for n, own in evaluated["slices"].items()
    }
    for name, rows in sets.items():
        expected = expected_metrics(predicted, rows)
        if "watch_own_mae" in summary["metrics"][name]:
            expected["watch_own_mae"] = expected["watch_mae"]
        for found in (summary["metrics"][name], again[name]):
            assert {metric: found[metric] for metric in expected} == pytest.approx(expected, rel=1e-3)


def served(run, folder, columns):
    command("export", run, "-o", folder)
    model = tf.saved_model.load(str(folder))
    inputs = {
        name: tf.constant(own, tf.float32 if own.dtype == float else tf.string)
        for name, own in columns.items()
    }
    return {name: own.numpy() for name, own in model.signatures["serving_default"](**inputs).items()}


def test_the_export_gives_every_tasks_prediction(trained, tmp_path):
    run, _, predicted = trained
    outputs = served(run, tmp_path / "export", {name: HELD[name] for name in FEATURES})
    for task in TASKS:
        np.testing.assert_allclose(outputs[task], predicted[task], rtol=1e-5, atol=1e-6)


def test_the_journal_has_each_tasks_loss(trained):
    windows = events_of(trained[0], "steps")
    first, last = windows[0].task_losses, windows[-1].task_losses
    assert all(last[task] < first[task] for task in TASKS)
    assert {f"loss_spike/{task}" for task in TASKS} <= windows[-1].thresholds.keys()


def test_gates_and_best_by_take_a_task_and_a_slice(tmp_path):
    gates = (
        "accept={at_least: {click_auc: 0.7, validation:country=FR/buy_auc: 0.999}, at_most: {watch_rmse: 70}}"
    )
    job = task_job(tmp_path, data=SLICES)
    summary = train_here(job, tmp_path / "run", gates, "train.best_by=watch", "train.evaluate_every_steps=10")
    assert summary["state"] == "rejected" and [gate["passed"] for gate in summary["gates"]] == [
        True,
        False,
        True,
    ]
    errors = [own.metrics["validation"]["watch_rmse"] for own in events_of(tmp_path / "run", "evaluated")]
    assert summary["best"]["metrics"]["validation"]["watch_rmse"] == min(errors) < errors[0]
    for gate, message in {
        "auc": "metrics are: click_auc",
        "validation:country=XX/buy_auc": "country=DE",
    }.items():
        with pytest.raises(InputError, match=message):
            train_here(job, tmp_path / gate[:3], f"accept.at_least={{{gate}: 0.5}}")


@pytest.mark.parametrize("kind", ["id", "number"])
@pytest.mark.long
def test_a_feature_of_training_alone_has_its_serving_value_wherever_the_model_is_used(tmp_path, kind):
    job = task_job(tmp_path, features=FEATURES | {"position": {"kind": kind, "serving_value": 1}})
    metrics, run = train_here(job, tmp_path / "run")["metrics"], tmp_path / "run"
    write_csv({name: HELD[name] for name in FEATURES}, tmp_path / "new.csv")
    clicks, with_column = (
        command("predict", run, tmp_path / name).numbers("click") for name in ("new.csv", "held.csv")
    )
    np.testing.assert_array_equal(clicks, with_column)
    assert clicks.mean() == pytest.approx(HELD["clicked"][HELD["position"] == 1].mean(), abs=0.07)
    assert clicks.mean() > HELD["clicked"].mean() + 0.1
    as_served = metrics["validation:as_served"]["click_auc"]
    assert (
        metrics["validation"]["click_auc"]
        > as_served
        == pytest.approx(sk.roc_auc_score(HELD["clicked"], clicks))
    )
    outputs = served(run, tmp_path / "export", {name: HELD[name] for name in FEATURES})
    np.testing.assert_allclose(outputs["click"], clicks, atol=1e-5)


def test_a_ranker_may_predict_only_a_number(tmp_path):
    summary = train_here(task_job(tmp_path, tasks={"watch": TASKS["watch"]}), tmp_path / "run")
    assert summary["metrics"]["validation"]["watch_rmse"] < 45 and summary["best"] and not brief(summary)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda source: source.replace('"buy", ', ""),
            "a dict with the tasks click, buy, watch, likes. Its output has",
        ),
        (lambda source: source.replace("Dense(1,", "Dense(2,"), "the task click must get one number a row"),
        (lambda source: source + "loss = keras.losses.Huber()", "with tasks, `loss` must be a dict"),
    ],
)
def test_a_custom_model_that_does_not_fit_its_tasks_is_told_so(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train_here(task_job(tmp_path, "custom", source=change(CUSTOM_MODEL)), tmp_path / "run")


@pytest.mark.long
def test_the_attention_example_learns_and_its_mask_reaches_the_export(tmp_path):
    columns = SMALL_LOG.columns()
    write_csv(columns, tmp_path / "clicks.csv")
    settings = f"data.train={tmp_path / 'clicks.csv'}", "train.batch_size=128"
    summary = train_here(EXAMPLES / "attention.yaml", tmp_path / "run", *settings)
    assert summary["metrics"]["validation"]["auc"] > 0.6 and not brief(summary)

    user, items = columns["user"][0], np.unique(columns["item"])[:2].astype(str)
    (tmp_path / "new.csv").write_text(
        "user,item,history\n"
        + "".join(f"{user},{items[0]},{own}\n" for own in (items[1], f"{items[1]} {items[1]}", ""))
    )
    once, twice, empty = command("predict", tmp_path / "run", tmp_path / "new.csv").numbers("probability")
    # Without the mask, padding would take a share of the attention, and less of it from a longer history.
    assert once == pytest.approx(twice, abs=1e-6) and abs(once - empty) > 1e-4
    inputs = {"user": np.array([str(user)]), "item": items[:1], "history": items[None, 1:]}
    assert served(tmp_path / "run", tmp_path / "export", inputs)["probability"] == pytest.approx(
        [once], abs=1e-5
    )
