"""Awkward but healthy scripts must train as they would unguarded, and faulty ones get the right cause."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from evenkeel.monitor import ModelGuard
from support.common import brief, summary_of


def regressor(*first_layers, shape=(4,), optimizer="adam", loss="mse", activation=None):
    keras.utils.set_random_seed(0)
    layers = [*first_layers, keras.layers.Dense(16, "relu"), keras.layers.Dense(1, activation)]
    model = keras.Sequential([keras.Input(shape), *layers])
    model.compile(optimizer, loss, jit_compile=False)
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def fit(model, run_dir, *data, recovery=None, steps=None, **options):
    with ModelGuard(
        model, run_dir=run_dir, recovery=recovery, steps=steps, metrics={"tensorboard": False}
    ) as guard:
        guard.fit(*data, verbose=0, shuffle=False, **options)
    return summary_of(run_dir)


def actions(summary):
    return [(cause, action) for _, cause, action in brief(summary) if action != "notice"]


X = normal(9600, 4)
HEAVY = np.exp(0.5 * X[:, :1] + 1.2 * normal(9600, 1, seed=1))
CLASSES = (X[:, :1] + normal(9600, 1, seed=1) > 0.8).astype("float32")
HEALTHY = {
    "heavy tail": (X, HEAVY, {}),
    "sorted by a heavy-tailed target": (X[np.argsort(HEAVY[:, 0])], np.sort(HEAVY, axis=0), {}),
    "mostly zero": (X, 1000 * (X[:, :1] > 2.75).astype("float32"), {}),
    "sorted by label": (
        X[np.argsort(CLASSES[:, 0])],
        np.sort(CLASSES, axis=0),
        {"loss": "binary_crossentropy", "activation": "sigmoid"},
    ),
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_script_ends_with_the_unguarded_weights(tmp_path, kind):
    x, y, options = HEALTHY[kind]
    guarded, bare = regressor(**options), regressor(**options)
    assert actions(fit(guarded, tmp_path, x, y)) == []
    bare.fit(x, y, verbose=0, shuffle=False)
    for ours, theirs in zip(guarded.get_weights(), bare.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_batches_may_change_their_length_and_their_loss_together(tmp_path):
    def batches():
        for step in range(60):
            x = normal(16, 4 if step < 40 else 40, 4, seed=step)
            yield x, x.sum(axis=1)[:, :1] * (1 if step < 40 else 10)

    shapes = tf.TensorSpec((16, None, 4)), tf.TensorSpec((16, 1))
    model = regressor(keras.layers.GlobalAveragePooling1D(), shape=(None, 4))
    summary = fit(model, tmp_path, tf.data.Dataset.from_generator(batches, output_signature=shapes))
    assert (summary["step"], brief(summary)) == (60, [(41, "shift", "notice")])


def test_an_outlier_before_batch_norm_is_caught_in_the_very_first_step(tmp_path):
    x = X[:640].copy()
    x[5, 1] = 1e7
    model = regressor(keras.layers.BatchNormalization())
    summary = fit(model, tmp_path, x, X[:640, :1])
    assert (brief(summary), summary["incidents"][0]["rows"][0]["line"]) == ([(1, "data", "quarantine")], 5)
    assert model.layers[0].moving_variance.numpy().max() < 2


def test_a_bad_batch_just_past_the_announced_steps_is_skipped_once(tmp_path):
    x = X[:1280].copy()
    x[32 * 30 : 32 * 31] = np.nan
    assert brief(fit(regressor(), tmp_path, x, X[:1280, :1], steps=30)) == [(31, "data", "quarantine")]


@pytest.mark.long
def test_a_callback_that_sets_the_learning_rate_does_not_undo_a_cut(tmp_path):
    model = regressor(optimizer=keras.optimizers.SGD(3.0))
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 3.0)
    summary = fit(model, tmp_path, X[:3200], X[:3200, :1], epochs=4, callbacks=[schedule])
    assert 0 < summary["rollbacks"] <= 3 and max(step for step, *_ in brief(summary)) < 100
    assert model.evaluate(X, X[:, :1], verbose=0) < 0.05
