"""What callbacks decide and set, and variables outside the model, through a rollback or a resume of `guard.fit`."""

import json

import numpy as np
import pytest
import tensorflow as tf

from support.common import brief, summary_of
from support.keras_scripts import (
    STEPS_PER_EPOCH,
    X,
    Y,
    assert_same_history,
    assert_same_weights,
    both_versions,
    classifier,
    guarded_fit,
    interrupt,
    once,
    spoil,
)

pytestmark = pytest.mark.long
OFTEN = {"every_steps": 5, "probation_steps": 3}


def notices(run_dir):
    events = map(json.loads, (run_dir / "events.jsonl").read_text().splitlines())
    return [own["message"] for own in events if own["type"] == "notice" and "callback" in own["message"]]


def run_twins(keras, run_dir, script, fault):
    """Run `script()`, which returns a model and the options of `fit`, without the guard and then with a fault."""
    bare, options = script()
    expected = bare.fit(X, Y, verbose=0, **options)
    model, options = script()
    act = spoil if fault == "rollback" else interrupt
    callbacks = [
        *options.pop("callbacks", ()),
        once(keras, "on_train_batch_end", 2 * STEPS_PER_EPOCH + 6, act),
    ]
    if fault == "rollback":
        history = guarded_fit(model, run_dir, X, Y, callbacks=callbacks, **options)
        assert [found[1:] for found in brief(summary_of(run_dir))] == [("corruption", "rollback")]
    else:
        with pytest.raises(KeyboardInterrupt):
            guarded_fit(model, run_dir, X, Y, checkpoint=OFTEN, callbacks=callbacks, **options)
        model, options = script()
        history = guarded_fit(model, run_dir, X, Y, checkpoint=OFTEN, **options)
    assert_same_weights(model, bare)
    assert_same_history(history, expected)
    assert notices(run_dir) == []


@both_versions
def test_callbacks_do_not_decide_on_weights_whose_nan_the_loss_hides(tmp_path, keras):
    @tf.custom_gradient
    def hide(values):
        """So does ReLU on some processors."""
        return tf.where(tf.math.is_nan(values), 0.0, values), lambda upstream: upstream

    def script():
        def slow_down(batch, logs):
            model.optimizer.learning_rate = float(model.optimizer.learning_rate) * 0.99

        model = classifier(keras, None, lambda: keras.layers.Lambda(hide))
        stock = keras.callbacks
        callbacks = [stock.EarlyStopping(), stock.LambdaCallback(on_train_batch_end=slow_down)]
        return model, {"epochs": 4, "validation_data": (X, Y), "callbacks": callbacks}

    def spoil_bias(model):
        model.layers[0].bias.assign(np.full(8, np.nan, "float32"))

    bare, options = script()
    expected = bare.fit(X, Y, verbose=0, **options)
    model, options = script()
    options["callbacks"].append(once(keras, "on_train_batch_end", 3 * STEPS_PER_EPOCH, spoil_bias))
    history = guarded_fit(model, tmp_path, X, Y, **options)
    assert [found[1:] for found in brief(summary_of(tmp_path))] == [("corruption", "rollback")]
    assert_same_weights(model, bare)
    assert_same_history(history, expected)


@both_versions
@pytest.mark.parametrize("fault", ["rollback", "resume"])
def test_scalars_that_callbacks_set_have_the_values_that_they_had(tmp_path, keras, fault):
    def script():
        # TensorFlow makes a variable trainable unless it is told otherwise.
        weight, phase = tf.Variable(0.0), tf.Variable(0)

        def loss(labels, predictions):
            penalty = weight * predictions**2 + 0.1 * tf.cast(phase, tf.float32) * predictions
            return (labels - predictions) ** 2 + penalty

        is_legacy = keras.__name__ == "tf_keras"
        optimizer = (keras.optimizers.legacy if is_legacy else keras.optimizers).SGD(0.1, momentum=0.9)
        model = classifier(keras)
        model.compile(optimizer, loss)

        def begin(epoch, logs):
            weight.assign_add(0.2)
            if is_legacy:
                optimizer.momentum = 0.9 - 0.1 * epoch

        anneal = keras.callbacks.LambdaCallback(
            on_epoch_begin=begin, on_epoch_end=lambda epoch, logs: phase.assign(epoch + 1)
        )
        return model, {"epochs": 4, "callbacks": [anneal]}

    run_twins(keras, tmp_path, script, fault)


@both_versions
@pytest.mark.parametrize("fault", ["rollback", "resume"])
def test_variables_that_the_step_changes_outside_the_model_are_restored(tmp_path, keras, fault):
    def script():
        keras.utils.set_random_seed(0)
        temperature, steps, lowest = tf.Variable(1.0), tf.Variable(0.0), tf.Variable([np.inf, np.nan])
        optimizer = keras.optimizers.SGD(0.1)

        class Model(keras.Sequential):
            def train_step(self, data):
                steps.assign_add(1.0)
                lowest.assign(lowest - 1)
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((temperature * self(data[0]) - data[1] - 1 / steps) ** 2)
                weights = [*self.trainable_variables, temperature]
                optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
                return {"loss": loss}

        model = Model([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(optimizer)
        return model, {"epochs": 4}

    run_twins(keras, tmp_path, script, fault)


def test_an_eager_step_trains_a_variable_outside_the_model_once_a_batch(tmp_path, keras):
    def script():
        temperature = tf.Variable(1.0)

        class Model(keras.Sequential):
            def train_step(self, data):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((temperature * self(data[0]) - data[1]) ** 2)
                weights = [*self.trainable_variables, temperature]
                self.optimizer.apply(tape.gradient(loss, weights), weights)
                return {"loss": loss}

        keras.utils.set_random_seed(0)
        model = Model([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.1), run_eagerly=True)
        return model, {"epochs": 3}

    run_twins(keras, tmp_path, script, "rollback")


@both_versions
def test_the_state_of_a_recurrent_layer_is_rolled_back(tmp_path, keras):
    def script():
        keras.utils.set_random_seed(0)
        layers = keras.layers
        recurrent = [layers.Reshape((1, 4)), layers.SimpleRNN(3, stateful=True), layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,), batch_size=30), *recurrent])
        model.compile("adam", "mse")
        return model, {"epochs": 3, "batch_size": 30, "shuffle": False}

    run_twins(keras, tmp_path, script, "rollback")


def test_a_rollback_says_that_it_loses_what_a_callback_did_to_the_weights(tmp_path, keras):
    def shrink(model):
        model.layers[0].kernel.assign(model.layers[0].kernel * 0.5)

    callbacks = [once(keras, "on_epoch_end", 1, shrink), once(keras, "on_train_batch_end", 15, spoil)]
    guarded_fit(classifier(keras), tmp_path, X, Y, epochs=2, callbacks=callbacks)
    (notice,) = notices(tmp_path)
    assert "A callback changed the model's weights after step 11." in notice
