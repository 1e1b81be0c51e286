"""Small Keras scripts that run with and without the guard, on either version of Keras."""

import numpy as np
import pytest
import tensorflow as tf

from evenkeel.monitor import ModelGuard

_RANDOM = np.random.default_rng(0)
X = _RANDOM.normal(size=(330, 4)).astype("float32")
Y = (X[:, :1] > _RANDOM.logistic(size=(330, 1))).astype("float32")
STEPS_PER_EPOCH = 11

KERAS_3, KERAS_2 = "keras", pytest.param("tf_keras", marks=pytest.mark.long)
both_versions = pytest.mark.parametrize("keras", [KERAS_3, KERAS_2], indirect=True)


def classifier(keras, optimizer=None, *middle, **compile_options):
    """`middle` holds functions that make layers, since layers draw their seeds when they are made."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "relu", kernel_regularizer="l2"), *(make() for make in middle)]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1, "sigmoid")])
    model.compile(optimizer or keras.optimizers.Adam(0.01), "binary_crossentropy", **compile_options)
    return model


def gan(keras, **compile_options):
    """The generator trains against the discriminator that the same step has just updated."""

    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            dense = keras.layers.Dense
            self.generator = keras.Sequential([keras.Input((2,)), dense(8, "relu"), dense(4)])
            self.critic = keras.Sequential([keras.Input((4,)), dense(8, "relu"), dense(1)])
            self.critic_loss = keras.metrics.Mean(name="critic_loss")

        def train_step(self, real):
            noise = tf.sin(100 * real[:, :2])
            with tf.GradientTape() as tape:
                fake = self.critic(self.generator(noise))
                loss = tf.reduce_mean(tf.nn.softplus(fake) + tf.nn.softplus(-self.critic(real)))
            weights = self.critic.trainable_variables
            self.first.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            self.critic_loss.update_state(loss)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.nn.softplus(-self.critic(self.generator(noise))))
            weights = self.generator.trainable_variables
            self.second.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {"critic_loss": self.critic_loss.result(), "generator_loss": loss}

    keras.utils.set_random_seed(0)
    model = Gan()
    model.compile(**compile_options)
    model.first, model.second = keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.01)
    return model


def guard_of(model, run_dir, **settings):
    return ModelGuard(model, run_dir=run_dir, metrics={"tensorboard": False}, **settings)


def guarded_fit(model, run_dir, *data, checkpoint=None, recovery=None, **options):
    with guard_of(model, run_dir, checkpoint=checkpoint, recovery=recovery) as guard:
        return guard.fit(*data, **({"verbose": 0} | options))


def once(keras, hook, when, act):
    """Return a callback that acts on the model at its `when`th call of a hook, counted from 1."""
    callback, calls = keras.callbacks.Callback(), []

    def count(*arguments, **options):
        calls.append(None)
        if len(calls) == when:
            act(callback.model)

    setattr(callback, hook, count)
    callback._implements_train_batch_hooks = lambda: True
    return callback


def spoil(model):
    weight = model.trainable_variables[-1]
    weight.assign(weight * np.nan)


def interrupt(model):
    raise KeyboardInterrupt


def assert_same_weights(ours, theirs, tolerance=0.0):
    for own, other in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        if np.asarray(own).dtype.hasobject:
            np.testing.assert_array_equal(own, other)
        else:
            np.testing.assert_allclose(own, other, rtol=0, atol=tolerance, equal_nan=False)


def assert_same_history(ours, theirs, tolerance=0.0):
    assert (ours.epoch, list(ours.history)) == (theirs.epoch, list(theirs.history))
    for key, values in theirs.history.items():
        np.testing.assert_allclose(
            np.float32(ours.history[key]), np.float32(values), 0, tolerance, err_msg=key
        )
