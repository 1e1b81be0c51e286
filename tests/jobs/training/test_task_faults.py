"""The guard watches each task, names the one at fault, and leaves healthy regressions alone."""

import numpy as np
import pytest

from evenkeel.jobs.examples.clicks import write_csv
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.monitor import InputError
from support.common import brief, train_here
from support.inference import command
from support.models import train_on_threads
from support.tasks import CUSTOM_MODEL, TASKS, task_job, task_log

OFF = [
    f"recovery.detectors.{name}=off"
    for name in ("loss_spike", "gradient_spike", "high_loss", "overconfidence")
]
BONUS = """
class Bonus(layers.Layer):
    def call(self, price):
        return ops.log(5 - price[:, None]) / 10
"""


@pytest.mark.parametrize("label", [1e30, 1e7])
def test_an_absurd_label_is_quarantined_with_its_task_line_and_column(tmp_path, label):
    log = task_log()
    log["seconds"][1234] = label
    summary = train_on_threads(task_job(tmp_path, log=log), tmp_path / "run")
    (incident,) = summary["incidents"]
    assert (incident["cause"], incident["action"], incident["task"]) == ("data", "quarantine", "watch")
    assert [(row["line"], row["column"]) for row in incident["rows"]] == [(1236, "seconds")]
    assert "the label of the task watch" in incident["message"]
    assert summary["state"] == "finished" and summary["metrics"]["validation"]["watch_rmse"] < 45
    assert "the task watch" in command("replay", tmp_path / "run", 1).out


def test_a_nan_in_one_head_is_named_with_its_task_row_and_line_of_code(tmp_path):
    log = task_log()
    log["price"][777] = 6
    source = CUSTOM_MODEL.replace(
        "return keras", 'outputs["likes"] += Bonus()(inputs["price"])\n    return keras'
    )
    source += BONUS
    summary = train_here(task_job(tmp_path, "custom", log, source), tmp_path / "run")
    (incident,) = summary["incidents"]
    assert (incident["cause"], incident["task"], summary["state"]) == ("data", "likes", "finished")
    assert [(row["line"], row["column"]) for row in incident["rows"]] == [(779, "price")]
    assert (
        "predictions of the task likes" in incident["message"] and "ops.log(5 - price" in incident["message"]
    )


@pytest.mark.parametrize("order", ["files", "shuffled"])
def test_a_file_of_labels_in_another_unit_is_left_out_and_spoils_no_task(tmp_path, order):
    job = task_job(tmp_path, data={"train": "hour-*.csv", "order": order})
    for hour in range(12):
        log = task_log(800, seed=10 + hour)
        write_csv(
            log | {"seconds": log["seconds"] * (1000 if hour == 7 else 1)}, tmp_path / f"hour-{hour:02}.csv"
        )
    summary = train_here(job, tmp_path / "run")
    (incident,), found = summary["incidents"], summary["metrics"]["validation"]
    assert (incident["cause"], incident["task"]) == (
        "data",
        "watch",
    ) and "hour-07.csv, the whole file" in incident["message"]
    assert found["watch_rmse"] < 45 and found["click_auc"] > 0.78


@pytest.mark.long
def test_a_nan_in_one_head_on_a_validation_row_is_named_with_its_task(tmp_path):
    source = CUSTOM_MODEL.replace(
        "return keras", 'outputs["likes"] += Bonus()(inputs["price"])\n    return keras'
    )
    job, held = task_job(tmp_path, "custom", source=source + BONUS), task_log(100)
    held["price"][7] = 6
    write_csv(held, tmp_path / "held.csv")
    (incident,) = train_here(job, tmp_path / "run", "train.max_steps=5")["incidents"]
    assert (incident["task"], incident["rows"][0]["line"]) == (
        "likes",
        9,
    ) and "in the task likes" in incident["message"]

    with pytest.raises(InputError, match="With the `serving_value` of price, the model gives NaN"):
        train_here(job, tmp_path / "served", "model.features.price.serving_value=6")


def test_a_regression_that_is_worse_than_a_constant_is_pointed_out(tmp_path):
    log = task_log()
    log["seconds"][::50] = 99_999_999
    train_here(task_job(tmp_path, log=log), tmp_path / "run")
    assert "the task watch is worse than predicting the mean" in " ".join(
        command("status", tmp_path / "run").out.split()
    )


def test_a_task_of_little_weight_that_goes_bad_is_named(tmp_path, monkeypatch):
    update, fired = Trainer.update, []

    def spoil_one_head(trainer, step, learning_rate):
        update(trainer, step, learning_rate)
        if step == 55 and not fired:
            fired.append(step)
            trainer.weights.arrays()["weights/dense/ranker/mixture/task_watch_head/output/bias"][:] += 30
            trainer._expected_digest = trainer._digest()

    monkeypatch.setattr(Trainer, "update", spoil_one_head)
    summary = train_here(task_job(tmp_path), tmp_path / "run", "model.tasks.watch.weight=1e-4")
    (incident,) = summary["incidents"]
    assert fired and (incident["step"], incident["action"], incident["task"]) == (56, "rollback", "watch")
    assert summary["state"] == "finished" and summary["metrics"]["validation"]["watch_rmse"] < 60


def test_a_head_that_predicts_one_value_does_not_finish_unnoticed(tmp_path):
    source = CUSTOM_MODEL.replace("300 + 100 *", "300 + 0 *")
    summary = train_here(task_job(tmp_path, "custom", source=source), tmp_path / "run")
    assert (
        "in the task watch, predictions have been the same" in (tmp_path / "run" / "events.jsonl").read_text()
    )
    assert not summary["rollbacks"]


def test_labels_that_change_in_file_order_are_a_shift_of_their_task(tmp_path):
    log = task_log(15_300)
    log["seconds"][14_600:] += 3000
    job = task_job(tmp_path, log=log, data={"order": "files"})
    (incident, *_) = train_here(job, tmp_path / "run", "train.max_steps=120")["incidents"]
    assert (incident["cause"], incident["action"], incident["task"]) == ("shift", "notice", "watch")
    assert [(row["line"], row["column"]) for row in incident["rows"]] == [
        (pytest.approx(14_602, abs=10), "seconds")
    ]


LABELS = {
    "lognormal": lambda random, appeal: np.exp(3 + 0.5 * appeal + 2 * random.normal(size=len(appeal))),
    "pareto": lambda random, appeal: np.exp(0.3 * appeal) * random.pareto(1.2, len(appeal)),
    "mostly zero": lambda random, appeal: (
        (random.random(len(appeal)) < 0.003) * random.lognormal(5, 1.5, len(appeal))
    ),
    "sorted": lambda random, appeal: np.sort(random.lognormal(3, 2, len(appeal))),
    "tiny unit": lambda random, appeal: 1e-8 * (5 + appeal + random.normal(size=len(appeal))).clip(0),
    "mostly missing": lambda random, appeal: np.where(
        random.random(len(appeal)) < 0.01, random.lognormal(3, 1.5, len(appeal)), np.nan
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("loss", ["mse", "poisson"])
@pytest.mark.parametrize("labels", LABELS)
def test_a_healthy_regression_has_no_incident_and_the_unguarded_weights(tmp_path, labels, loss):
    log = task_log(20_000)
    log["seconds"] = LABELS[labels](np.random.default_rng(3), -log["price"])
    job = task_job(
        tmp_path, log=log, tasks={"click": TASKS["click"], "watch": {"label": "seconds", "loss": loss}}
    )
    settings = "train.max_steps=320", "train.optimizer.learning_rate=0.003", "checkpoint.every_steps=100"
    guarded, unguarded = (
        train_here(job, tmp_path / name, *settings, *off) for name, off in (("on", []), ("off", OFF))
    )
    assert not brief(guarded) and guarded["weights_sha256"] == unguarded["weights_sha256"]
