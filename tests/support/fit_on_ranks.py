"""Runs on each of two ranks, and checks `guard.fit` against one process that has all ranks' rows."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from mpi4py import MPI

from support.common import brief, summary_of
from support.keras_scripts import X, Y, assert_same_weights, classifier, gan, guarded_fit, once, spoil

WORLD = MPI.COMM_WORLD


def share(values):
    """Of each batch of 32 rows, a rank has 16."""
    return values[:320][WORLD.rank :: 2].copy()


def assert_equal_on_ranks(value):
    first, second = WORLD.allgather(value)
    np.testing.assert_equal(first, second)


def callbacks_see_all_rows_and_decide_alike(folder):
    def options():
        callbacks = [keras.callbacks.ReduceLROnPlateau(min_delta=0.03, patience=1)]
        return {"epochs": 20, "shuffle": False, "verbose": 0, "callbacks": callbacks}

    def stop():
        return keras.callbacks.EarlyStopping(min_delta=0.03, patience=2)

    whole, model = (classifier(keras, metrics=[keras.metrics.AUC(name="auc")]) for _ in range(2))
    theirs, ours = options(), options()
    theirs["callbacks"].append(stop())
    ours["callbacks"] += [] if WORLD.rank else [stop()]
    expected = whole.fit(X[:320], Y[:320], validation_data=(X, Y), **theirs).history
    mine = slice(100, None) if WORLD.rank else slice(100)
    history = guarded_fit(
        model, folder, share(X), share(Y), batch_size=16, validation_data=(X[mine], Y[mine]), **ours
    )
    assert len(expected["loss"]) < 20 and expected["learning_rate"][-1] < 0.01
    for key, values in expected.items():
        np.testing.assert_allclose(history.history[key], values, rtol=1e-4, err_msg=key)
    assert_equal_on_ranks((history.history, model.get_weights()))


def embeddings_train_as_in_one_process_through_a_rollback(folder):
    def make():
        keras.utils.set_random_seed(0)
        ids, numbers = keras.Input((2,), dtype="int32"), keras.Input((4,))
        tables = [keras.layers.Embedding(100_000, width)(ids[:, place]) for place, width in enumerate((3, 4))]
        model = keras.Model(
            [ids, numbers], keras.layers.Dense(1)(keras.layers.concatenate([*tables, numbers]))
        )
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    ids, whole, model = np.random.default_rng(0).integers(0, 50, (320, 2)), make(), make()
    whole.fit([ids, X[:320]], Y[:320], epochs=2, shuffle=False, verbose=0)
    callbacks = [once(keras, "on_epoch_begin", 2, spoil)] if WORLD.rank else []
    options = {"batch_size": 16, "epochs": 2, "shuffle": False, "callbacks": callbacks}
    guarded_fit(model, folder, [share(ids), share(X)], share(Y), **options)
    assert_same_weights(model, whole, 1e-6)
    assert_equal_on_ranks(model.get_weights())
    assert brief(summary_of(folder)) == [(11, "corruption", "rollback")]


def a_gan_names_a_bad_row_of_one_rank(folder):
    model, x = gan(keras), share(X)
    x[40] *= np.nan if WORLD.rank else 1
    own_count, train_step = tf.Variable(100 * WORLD.rank), model.train_step
    model.train_step = lambda real: (own_count.assign_add(1), train_step(real))[1]
    guarded_fit(model, folder, x, batch_size=16, epochs=2)
    assert_equal_on_ranks(model.get_weights())
    (incident,) = summary_of(folder)["incidents"]
    assert (incident["rows"][0]["file"], incident["rows"][0]["line"]) == ("x on rank 1", 40)
    assert int(model.first.iterations) == int(model.second.iterations) == 20
    assert int(own_count) == 100 * WORLD.rank + 20


def horovods_optimizer_and_callbacks_run_on_keras_3(folder):
    import horovod.tensorflow.keras as hvd

    hvd.init()
    model = classifier(keras, hvd.DistributedOptimizer(keras.optimizers.SGD(0.2, momentum=0.5)))
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(0.2, warmup_epochs=2),
    ]
    history = guarded_fit(
        model, folder, share(X), share(Y), batch_size=16, epochs=3, callbacks=callbacks
    ).history
    np.testing.assert_allclose(history["lr"], [0.15, 0.2, 0.2], rtol=1e-6)
    assert_equal_on_ranks(model.get_weights())
    assert (history["loss"][-1] < history["loss"][0], brief(summary_of(folder))) == (True, [])


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name](Path(sys.argv[1]) / name)
        print(f"passed {name}\n", end="", flush=True)
