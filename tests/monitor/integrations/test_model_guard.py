"""One process. The examples in test_scripts.py have real ranks."""

import signal
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score

from evenkeel.monitor import InputError, ModelGuard
from support.common import brief, evenkeel, summary_of
from support.file_faults import FileFaults, contents
from support.keras_scripts import assert_same_weights

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(40, 32, 4)).astype(np.float32)
Y = (X[..., :1] + 0.5 * RANDOM.normal(size=(40, 32, 1)) > 0).astype(np.float32)


class Script:
    def __init__(self, run_dir, rate=0.02, compiled=True, **settings):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
        self.model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
        self.optimizer = keras.optimizers.Adam(rate)
        checkpoint, metrics = {"every_steps": 10, "probation_steps": 2}, {"tensorboard": False}
        self.guard = ModelGuard(
            self.model, self.optimizer, run_dir=run_dir, checkpoint=checkpoint, metrics=metrics, **settings
        )
        self.function = tf.function(self.forward_backward) if compiled else self.forward_backward
        self.apply = tf.function(
            lambda gradients: self.optimizer.apply(gradients, self.model.trainable_variables)
        )

    def forward_backward(self, x, y):
        with tf.GradientTape() as tape:
            logits = self.model(x, training=True)
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y, logits))
        return loss, logits, tape.gradient(loss, self.model.trainable_variables)

    def train(self, steps=40, x=X, before_step=lambda step: None, names=None):
        with self.guard as guard:
            while (number := guard.next_step) <= steps:
                before_step(number)
                at = (number - 1) % len(x)
                if step := guard.step(self.function, x[at], Y[at], row_names=names and names(at)):
                    self.apply(step.gradients)
        return self

    def scale_weights_once(self, at, factor):
        waiting = [at]

        def act(step):
            if step in waiting:
                waiting.clear()
                self.model.layers[-1].kernel.assign(self.model.layers[-1].kernel * factor)

        return act


def poisoned():
    x = X.copy()
    x[12, [3, 30], 1] = np.nan
    return x


def test_a_script_that_seeks_ends_with_the_undisturbed_weights_after_a_resume_and_a_rollback(tmp_path):
    Script(tmp_path / "clean").train()
    Script(tmp_path / "run", steps=15).train(15)
    resumed = Script(tmp_path / "run", steps=40)
    resumed.train(before_step=resumed.scale_weights_once(27, np.nan))
    summary = summary_of(tmp_path / "run")
    assert brief(summary) == [(27, "corruption", "rollback")]
    assert summary["weights_sha256"] == summary_of(tmp_path / "clean")["weights_sha256"]
    again = Script(tmp_path / "run").train()
    assert_same_weights(again.model, resumed.model)


def test_a_guilty_row_is_named_by_its_index_in_the_saved_batch(tmp_path):
    script = Script(tmp_path, compiled=False).train(14, poisoned())
    summary = summary_of(tmp_path)
    assert brief(summary) == [(13, "data", "quarantine")]
    assert [row["line"] for row in summary["incidents"][0]["rows"]] == [3, 30]
    assert "index 3 of the batch of rank 0" in evenkeel("incidents", tmp_path).stdout
    np.testing.assert_array_equal(
        load_file(tmp_path / "incidents/0001/batch.safetensors")["part-0"], poisoned()[12]
    )
    assert all(np.isfinite(variable).all() for variable in script.model.weights)


def test_row_names_name_the_row_and_keep_it_out_of_later_epochs(tmp_path):
    Script(tmp_path).train(60, poisoned(), names=lambda at: [f"a.csv:{32 * at + row}" for row in range(32)])
    (incident,) = summary_of(tmp_path)["incidents"]
    assert [(row["file"], row["line"]) for row in incident["rows"]] == [("a.csv", 387), ("a.csv", 414)]


@pytest.mark.parametrize(
    "rate", [0.02, keras.optimizers.schedules.ExponentialDecay(0.02, 10, 1.0)], ids=["number", "schedule"]
)
def test_divergence_cuts_the_optimizers_own_rate(tmp_path, rate):
    script, seen = Script(tmp_path, rate), []
    blow_up = script.scale_weights_once(25, -1e4)
    script.train(before_step=lambda step: (blow_up(step), seen.append(float(script.optimizer.learning_rate))))
    summary = summary_of(tmp_path)
    assert brief(summary) == [(25, "divergence", "rollback")]
    assert seen[-1] == pytest.approx(summary["learning_rate"]) == pytest.approx(0.9 * seen[0])
    assert script.optimizer.get_config()["learning_rate"]


def test_evenkeel_stop_has_a_script_save_and_exit_75(tmp_path):
    def ask_to_stop(step):
        if step == 3:
            evenkeel("stop", tmp_path, "--no-wait")

    with pytest.raises(SystemExit, match="75"):
        Script(tmp_path).train(10_000, before_step=ask_to_stop)
    summary = summary_of(tmp_path)
    assert summary["state"] == "stopped"
    assert (tmp_path / "checkpoints" / f"step-{summary['step']:08d}").is_dir()


def test_a_fault_in_the_model_exits_3(tmp_path):
    script = Script(tmp_path)
    script.model.layers[0].activation = lambda values: tf.sqrt(-1 - values**2)
    with pytest.raises(SystemExit, match="3"):
        script.train()
    assert brief(summary_of(tmp_path)) == [(1, "model", "stop")]


def test_a_first_batch_that_is_all_bad_is_skipped_and_the_model_is_not_blamed(tmp_path):
    x = X.copy()
    x[0] = np.nan
    script = Script(tmp_path, compiled=False).train(4, x)
    assert (brief(summary_of(tmp_path)), int(script.optimizer.iterations)) == ([(1, "data", "quarantine")], 3)


def test_a_finished_loop_that_cannot_seek_gets_its_weights_back_and_a_longer_one_is_refused(tmp_path):
    def run(steps):
        script = Script(tmp_path, compiled=False)
        with script.guard as guard:
            for x, y in zip(X[:steps], Y, strict=False):
                if step := guard.step(script.function, x, y):
                    script.optimizer.apply(step.gradients, script.model.trainable_variables)
        return script

    first, again = run(3), run(3)
    assert_same_weights(first.model, again.model)
    assert (int(again.optimizer.iterations), summary_of(tmp_path)["state"]) == (3, "finished")
    with pytest.raises(InputError, match="give ModelGuard a larger `steps`"):
        run(4)


@pytest.mark.long
@pytest.mark.parametrize("is_passed", [True, False], ids=["passed", "found"])
def test_a_second_optimizer_is_restored_too(tmp_path, is_passed):
    script, second = Script(tmp_path), keras.optimizers.Adam(0.01)
    first, variables = script.optimizer, script.model.trainable_variables
    if not is_passed:
        first.build(variables[:2])
        second.build(variables[2:])
    with ModelGuard(script.model, [first, second] if is_passed else first, run_dir=tmp_path) as guard:
        for number in range(8):
            if number == 4:
                second.variables[-1].assign(second.variables[-1] * np.nan)
            if step := guard.step(script.function, X[number], Y[number]):
                first.apply(step.gradients[:2], variables[:2])
                second.apply(step.gradients[2:], variables[2:])
    assert brief(summary_of(tmp_path)) == [(6, "corruption", "rollback")]
    assert int(first.iterations) == int(second.iterations) == 2


def test_score_leaves_out_rows_that_are_not_finite(tmp_path):
    script, y = Script(tmp_path, compiled=False), Y.reshape(-1, 1)
    with script.guard as guard:
        script.optimizer.apply(guard.step(script.function, X[0], Y[0]).gradients)
        probabilities = keras.ops.sigmoid(script.model(poisoned().reshape(-1, 4))).numpy()
        scores = guard.score(y, probabilities)
    sound = np.isfinite(probabilities)
    assert summary_of(tmp_path)["metrics"]["validation"] == scores
    assert (scores["left_out_rows"], scores["auc"]) == (
        2,
        pytest.approx(roc_auc_score(y[sound], probabilities[sound])),
    )


def updates_inside(script, guard):
    def train_step(x, y):
        loss, logits, gradients = script.forward_backward(x, y)
        script.apply(gradients)
        return loss, logits, gradients

    guard.step(train_step, X[0], Y[0])


def grows(script, guard):
    guard.step(script.forward_backward, X[0], Y[0])
    script.model.add(keras.layers.Dense(1))
    guard.step(script.forward_backward, X[0], Y[0])


def uses_another_optimizer(script, guard):
    keras.optimizers.SGD().apply(
        guard.step(script.forward_backward, X[0], Y[0]).gradients, script.model.trainable_variables
    )


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda script, guard: None, "it guarded nothing"),
        (updates_inside, "the check would come too late"),
        (grows, "was made after the guard"),
        (uses_another_optimizer, "has made no update"),
        (
            lambda script, guard: guard.step(lambda x: x, X[0]),
            r"must return \(loss, predictions, gradients\)",
        ),
        (lambda script, guard: guard.fit(X[0], Y[0]), "needs the model compiled"),
    ],
)
def test_a_guard_that_is_used_wrongly_says_so(tmp_path, misuse, message):
    script = Script(tmp_path)
    with pytest.raises(InputError, match=message), script.guard as guard:
        misuse(script, guard)
    assert summary_of(tmp_path)["state"] == "failed"


def test_a_guard_that_could_not_work_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    model, run = Script(tmp_path).model, tmp_path / "run"
    for arguments, message in [
        ((model, tf.compat.v1.train.AdamOptimizer()), "cannot restore an optimizer of type AdamOptimizer"),
        ((tf.Module(), keras.optimizers.SGD()), "needs a Keras model, not Module"),
    ]:
        with pytest.raises(InputError, match=message), ModelGuard(*arguments, run_dir=run):
            pass
    with pytest.raises(InputError, match=r"recovery\.mod:"):
        ModelGuard(model, recovery={"mod": "stop"})
    with pytest.raises(InputError, match="only inside its block"):
        Script(run).guard.step(None, X[0])
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(InputError, match="Keras' jax backend"), ModelGuard(model, run_dir=run):
        pass
    assert not run.exists()


def test_a_script_that_cannot_read_its_checkpoint_exits_with_a_message_and_loses_nothing(tmp_path, capsys):
    Script(tmp_path, compiled=False).train(2)
    before = contents(tmp_path / "checkpoints")
    faults = FileFaults(tmp_path, lambda number, operation, path: operation == "preadv")
    with faults.active(), pytest.raises(SystemExit, match="4"):
        Script(tmp_path, compiled=False).train(2)
    assert faults.fired and "no sign of damage" in capsys.readouterr().err
    assert contents(tmp_path / "checkpoints") == before


def test_a_guard_that_is_closed_late_leaves_the_next_ones_signal_handler_in_place(tmp_path, request):
    def hold(run_dir):
        with Script(run_dir, compiled=False).guard:
            yield

    request.addfinalizer(
        partial(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.SIG_IGN))
    )
    abandoned = hold(tmp_path / "first")
    next(abandoned)

    def close_and_signal(step):
        if step == 2:
            abandoned.close()
            signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(SystemExit, match="75"):
        Script(tmp_path / "second", compiled=False).train(5, before_step=close_and_signal)
