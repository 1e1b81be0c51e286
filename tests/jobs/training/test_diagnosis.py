import shutil

import numpy as np
import pytest

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.debug.replay import Replay
from evenkeel.jobs.job_file import load_job
from evenkeel.monitor import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.recovery.incident_store import read_incident
from support.common import SMALL_LOG, brief, custom_job, small_job, train_here

# A negative price fails forward, and through batch norm spoils every row. A price of 0 fails backward only.
ROOT_OF_PRICE = """import keras, tensorflow as tf
class Model(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.scale = self.add_weight(shape=(), initializer="zeros")
        self.norm, self.head = keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dense(1)
    def call(self, inputs, training=False):
        root = tf.sqrt(tf.exp(self.scale) * inputs["price"])
        return self.head(self.norm(tf.concat([root[:, None], inputs["item"]], 1), training=training))
def build(features):
    return Model()
"""
FEATURES = {"item": {"kind": "id", "dim": 4}, "price": {"kind": "number", "normalize": "none"}}


def lines(incident):
    return sorted((row["line"], row["column"]) for row in incident["rows"])


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Bad rows in steps 5 and 23 and in the validation set, and a run of over two epochs in two launches."""
    folder = tmp_path_factory.mktemp("planted")
    order = Dataset(load_job(custom_job(folder, ROOT_OF_PRICE, FEATURES))).order
    rows = {
        "forward": order.shares(range(5, 6), 0, 1)[0][[0, 1, 77]],
        "backward": order.shares(range(23, 24), 0, 1)[0][[127]],
        "validation": order.split.held_rows(np.array([3, 700])),
    }
    columns = SMALL_LOG.columns()
    for kind, keys in rows.items():
        columns["price"][keys] = 0 if kind == "backward" else -2.5
    job = custom_job(folder, ROOT_OF_PRICE, FEATURES, columns)
    train_here(job, folder / "run", "train.max_steps=30")
    summary = train_here(job, folder / "run", "train.max_steps=90")
    return RunFolder(folder / "run"), summary, {kind: sorted(keys + 2) for kind, keys in rows.items()}


def test_every_planted_row_is_named_once_with_its_column_and_no_other(planted):
    _, summary, planted_lines = planted
    assert brief(summary) == [
        (5, "data", "quarantine"),
        (23, "data", "quarantine"),
        (30, "data", "quarantine"),
    ]
    forward, backward, validation = summary["incidents"]
    assert (forward["tensor"], lines(forward)) == (
        "predictions",
        [(n, "price") for n in planted_lines["forward"]],
    )
    assert (backward["tensor"], lines(backward)) == ("gradients", [(planted_lines["backward"][0], "price")])
    assert lines(validation) == [(line, "price") for line in planted_lines["validation"]]
    assert (summary["state"], summary["quarantined_rows"]) == ("finished", 4)
    scores = summary["metrics"]["validation"]
    assert (scores["rows"], scores["left_out_rows"]) == (1198, 2)


def test_the_op_is_named_with_its_layer_and_the_users_line(planted):
    forward, backward, _ = (incident["message"] for incident in planted[1]["incidents"])
    assert "column price = -2.5" in forward
    assert "the output of Sqrt in layer net, at " in forward
    assert "the gradient of Sqrt in layer net, at " in backward
    assert "model.py, line 8: root = tf.sqrt(" in backward


def test_a_replay_reproduces_the_fault_after_its_checkpoint_is_gone(planted):
    folder = planted[0]
    assert not (folder.checkpoints / "step-00000020").exists()
    step = Replay(folder, read_incident(folder.incident(2)))
    replayed = step.run()
    assert (replayed.fault.tensor, replayed.origin[:20]) == ("gradients", "the gradient of Sqrt")
    assert np.isnan(step.run_eagerly().dense_grads).any()


def test_without_saved_weights_a_replay_trains_up_from_a_checkpoint_or_says_that_it_is_gone(tmp_path):
    train_here(small_job(tmp_path), tmp_path / "run", inject=["nan-prediction@57"])
    folder = RunFolder(tmp_path / "run")
    saved = Replay(folder, read_incident(folder.incident(1))).run()
    (folder.incident(1) / "weights.safetensors").unlink()
    assert Replay(folder, read_incident(folder.incident(1))).run() == saved
    assert saved.fault is None
    shutil.rmtree(folder.checkpoints)
    with pytest.raises(InputError, match="needs a checkpoint from before step 57, and those are gone"):
        Replay(folder, read_incident(folder.incident(1)))


def test_a_surge_in_the_very_last_step_is_not_the_result(tmp_path):
    summary = train_here(small_job(tmp_path), tmp_path / "run", inject=["lr-surge@60"])
    assert brief(summary) == [(60, "divergence", "rollback")]
    assert summary["metrics"]["validation"]["logloss"] < 0.6


@pytest.mark.parametrize("optimizer", ["{kind: adam, learning_rate: 100}", "{kind: sgd, learning_rate: 1e5}"])
def test_a_rate_that_is_far_too_high_is_replaced_by_one_that_learns(tmp_path, optimizer):
    summary = train_here(
        small_job(tmp_path), tmp_path / "run", f"train.optimizer={optimizer}", "train.max_steps=150"
    )
    assert summary["state"] == "finished"
    assert summary["incidents"][-1]["cause"] == "divergence"
    assert f"cut to {summary['learning_rate']:.3g}, the best of" in summary["incidents"][-1]["message"]
    assert summary["metrics"]["validation"]["auc"] > 0.68
