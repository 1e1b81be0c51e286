"""Under a fault, or after an interruption, `guard.fit` ends with the training that the script asked for."""

import numpy as np
import pytest
import tensorflow as tf

from evenkeel.monitor import InputError, RunEnded
from evenkeel.monitor.checkpoints.manager import CheckpointManager
from evenkeel.monitor.integrations.fit import batch_log
from support.common import brief, summary_of
from support.keras_scripts import (
    STEPS_PER_EPOCH,
    X,
    Y,
    assert_same_history,
    assert_same_weights,
    both_versions,
    classifier,
    gan,
    guard_of,
    guarded_fit,
    interrupt,
    once,
    spoil,
)

long = pytest.mark.long
OFTEN = {"every_steps": 5, "probation_steps": 3}


def poisoned(values, *rows):
    values = values.copy()
    values[list(rows), 0] = np.nan
    return values


def named_rows(incident):
    return [(row["file"], row["line"]) for row in incident["rows"]]


def shuffled_batches():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(330, seed=1).batch(32)


def decay(keras):
    return keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.8)


@both_versions
def test_bad_rows_are_named_by_their_index_once_and_reach_no_metric(tmp_path, keras):
    model = classifier(keras, None, keras.layers.BatchNormalization, metrics=[keras.metrics.AUC(name="auc")])
    history = guarded_fit(
        model, tmp_path, poisoned(X, 77), Y, epochs=3, validation_data=(X, poisoned(Y, 5, 300))
    ).history
    training, validation = summary_of(tmp_path)["incidents"]
    assert (training["cause"], training["action"], named_rows(training)) == (
        "data",
        "quarantine",
        [("x", 77)],
    )
    assert named_rows(validation) == [("validation_data", 5), ("validation_data", 300)]
    assert (
        np.isfinite(list(history.values())).all() and int(model.optimizer.iterations) == 3 * STEPS_PER_EPOCH
    )
    expected = model.evaluate(*(np.delete(own, [5, 300], axis=0) for own in (X, Y)), verbose=0)
    assert [history["val_loss"][-1], history["val_auc"][-1]] == pytest.approx(expected, rel=1e-5)


@both_versions
def test_a_rollback_trains_the_lost_steps_again_at_the_rates_that_they_had(tmp_path, keras):
    bare, model = classifier(keras), classifier(keras)
    expected = bare.fit(shuffled_batches(), epochs=12, verbose=0, callbacks=[decay(keras)])
    callbacks = [decay(keras), once(keras, "on_epoch_begin", 12, spoil)]
    history = guarded_fit(model, tmp_path, shuffled_batches(), epochs=12, callbacks=callbacks)
    summary = summary_of(tmp_path)
    assert brief(summary) == [(122, "corruption", "rollback")]
    assert summary["incidents"][0]["restored_step"] == 20, "a short run has an early checkpoint"
    assert_same_weights(model, bare)
    assert_same_history(history, expected)


@long
@both_versions
def test_lost_batches_that_are_no_longer_kept_are_read_again(tmp_path, keras, monkeypatch):
    monkeypatch.setattr(batch_log, "MAX_BYTES", 1)
    options = {"epochs": 3, "shuffle": False, "validation_split": 0.1, "class_weight": {0: 1.0, 1: 3.0}}
    bare, model = classifier(keras), classifier(keras)
    bare.fit(X, Y, verbose=0, **options)
    guarded_fit(model, tmp_path, X, Y, callbacks=[once(keras, "on_epoch_begin", 3, spoil)], **options)
    assert brief(summary_of(tmp_path)) == [(21, "corruption", "rollback")]
    assert_same_weights(model, bare)


@long
@both_versions
def test_weights_that_the_last_step_spoils_reach_neither_validation_nor_callbacks(tmp_path, keras):
    bare, model = classifier(keras), classifier(keras)
    options = {"epochs": 2, "shuffle": False, "validation_data": (X[:64], Y[:64])}
    expected = bare.fit(X, Y, verbose=0, **options)
    callbacks = [once(keras, "on_train_batch_end", epoch * STEPS_PER_EPOCH, spoil) for epoch in (1, 2)]
    history = guarded_fit(model, tmp_path, X, Y, callbacks=callbacks, **options)
    assert [found[1:] for found in brief(summary_of(tmp_path))] == [("corruption", "rollback")] * 2
    assert_same_weights(model, bare)
    assert_same_history(history, expected)


@long
@pytest.mark.parametrize(
    ("keras", "data", "stop_at"),
    [("tf_keras", "arrays", 28), ("keras", "dataset", 28), ("keras", "stream", 57)],
    indirect=["keras"],
)
def test_a_resume_goes_on_from_its_step_with_the_state_of_its_callbacks(
    tmp_path, keras, data, stop_at, monkeypatch
):
    # The step after a save waits for it, so that a busy machine does not resume from an earlier checkpoint.
    monkeypatch.setattr(CheckpointManager, "is_checked", lambda self: self.pending_step is not None)

    def run(run_dir, *more):
        model, epochs = classifier(keras, metrics=["accuracy"]), []
        inputs = {
            "arrays": lambda: {"x": X, "y": Y},
            "dataset": lambda: {"x": shuffled_batches().filter(lambda x, y: True)},
            "stream": lambda: {"x": shuffled_batches().repeat(), "steps_per_epoch": STEPS_PER_EPOCH},
        }[data]()
        callbacks = [
            decay(keras),
            keras.callbacks.EarlyStopping(min_delta=1.0, patience=5, restore_best_weights=True),
            keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epochs.append(epoch)),
            *more,
        ]
        options = inputs | {"epochs": 9, "validation_data": (X, Y), "callbacks": callbacks, "verbose": 0}
        history = (
            guarded_fit(model, run_dir, checkpoint=OFTEN, **options) if run_dir else model.fit(**options)
        )
        return model, history, epochs

    bare, expected, _ = run(None)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, once(keras, "on_train_batch_end", stop_at, interrupt))
    for trained_epochs in (list(range((stop_at // 5 * 5 - 1) // STEPS_PER_EPOCH, 6)), []):
        model, history, epochs = run(tmp_path)
        assert (epochs, int(model.optimizer.iterations)) == (trained_epochs, 6 * STEPS_PER_EPOCH)
        assert_same_weights(model, bare)
        assert_same_history(history, expected)


@long
def test_a_finished_fit_goes_on_with_more_epochs_and_refuses_other_arrays(tmp_path, keras):
    bare = classifier(keras)
    expected = bare.fit(X, Y, epochs=3, verbose=0, callbacks=[decay(keras)])
    for epochs in (2, 3):
        model = classifier(keras)
        history = guarded_fit(model, tmp_path, X, Y, epochs=epochs, callbacks=[decay(keras)])
    assert_same_weights(model, bare)
    assert_same_history(history, expected)
    with pytest.raises(InputError, match="finished on other arrays"):
        guarded_fit(classifier(keras), tmp_path, X + 1, Y, epochs=3)


@long
@pytest.mark.parametrize(
    ("keras", "setter"),
    [("keras", "absolute"), ("tf_keras", "relative"), ("keras", "schedule"), ("tf_keras", "schedule")],
    indirect=["keras"],
)
def test_the_learning_rate_is_the_schedule_times_the_cut(tmp_path, keras, setter):
    keras.utils.set_random_seed(0)
    model, seen = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), []
    schedule = keras.optimizers.schedules.ExponentialDecay(30.0, STEPS_PER_EPOCH, 0.5, staircase=True)
    model.compile(keras.optimizers.SGD(schedule if setter == "schedule" else 30.0), "mse")
    rule = {"absolute": lambda epoch, rate: 30.0 * 0.5**epoch, "relative": lambda epoch, rate: rate * 0.5}
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: seen.append(float(model.optimizer.learning_rate))
    )
    callbacks = [keras.callbacks.LearningRateScheduler(rule[setter])] if setter in rule else []
    guarded_fit(model, tmp_path, X, X[:, :1], epochs=4, callbacks=[*callbacks, watch])
    summary = summary_of(tmp_path)
    assert [found[1:] for found in brief(summary)] == [("divergence", "rollback")]
    assert any("Trials from" in sentence for sentence in summary["incidents"][0]["evidence"])
    assert seen[0] <= 1 and seen == pytest.approx([seen[0] * 0.5**epoch for epoch in range(4)])
    assert model.evaluate(X, X[:, :1], verbose=0) < 0.01


@long
@both_versions
def test_a_step_that_updates_in_place_is_undone_whole(tmp_path, keras):
    bare, model, x = gan(keras), gan(keras), X[:320].copy()
    x[64:96] = np.nan
    expected = bare.fit(np.delete(x, range(64, 96), axis=0), shuffle=False, verbose=0)
    history = guarded_fit(model, tmp_path, x, shuffle=False)
    assert brief(summary_of(tmp_path)) == [(3, "data", "quarantine")]
    assert_same_weights(model, bare)
    assert_same_history(history, expected)


@long
def test_a_first_batch_that_is_all_bad_is_skipped(tmp_path, keras):
    x = X.copy()
    x[:32] = 1e38
    model = classifier(keras, None, lambda: keras.layers.Lambda(tf.square))
    guarded_fit(model, tmp_path, x, Y, shuffle=False)
    assert (brief(summary_of(tmp_path)), int(model.optimizer.iterations)) == ([(1, "data", "quarantine")], 10)


@long
def test_a_rollback_in_a_later_fit_stays_in_it_and_counts_the_steps_of_the_run(tmp_path, keras):
    bare, model = classifier(keras), classifier(keras)
    with guard_of(model, tmp_path) as guard:
        for callbacks in ([], [once(keras, "on_train_batch_begin", 4, spoil)]):
            bare.fit(X, Y, verbose=0)
            guard.fit(X, Y, verbose=0, callbacks=callbacks)
    summary = summary_of(tmp_path)
    assert (brief(summary), summary["incidents"][0]["restored_step"]) == (
        [(15, "corruption", "rollback")],
        11,
    )
    assert_same_weights(model, bare)


@long
def test_a_script_may_catch_an_interruption_of_fit_but_not_the_end_of_its_run(tmp_path, keras):
    model = classifier(keras)
    with guard_of(model, tmp_path / "caught") as guard:
        with pytest.raises(KeyboardInterrupt):
            guard.fit(X, Y, verbose=0, callbacks=[once(keras, "on_train_batch_end", 4, interrupt)])
        guard.fit(X, Y, verbose=0)
    assert summary_of(tmp_path / "caught")["step"] == int(model.optimizer.iterations) == 4 + STEPS_PER_EPOCH
    stopping = guard_of(model, tmp_path / "ended", recovery={"mode": "stop"})
    with pytest.raises(SystemExit, match="3"), stopping as guard, pytest.raises(RunEnded):
        guard.fit(poisoned(X, 7), Y, verbose=0)


@long
def test_an_error_of_the_models_own_is_not_taken_for_a_nan(tmp_path, keras):
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(4, 1)])
    model.compile("sgd", "mse")
    with pytest.raises(tf.errors.InvalidArgumentError):
        guarded_fit(model, tmp_path, np.arange(8), Y[:8])
    assert (summary_of(tmp_path)["state"], brief(summary_of(tmp_path))) == ("failed", [])
