"""A GAN as a Keras 3 model with its own train_step and two optimizers."""

import generated
import keras
import numpy as np
import tensorflow as tf

from evenkeel.monitor import ModelGuard

LEARNING_RATE = 0.002

keras.utils.set_random_seed(1)
train, test = generated.points()


def network(inputs, outputs):
    hidden = keras.layers.Dense(32, "leaky_relu")
    return keras.Sequential([keras.Input([inputs]), hidden, keras.layers.Dense(outputs)])


def cross_entropy(label, logits):
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(label * tf.ones_like(logits), logits))


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.discriminator = network(4, 2), network(2, 1)
        self.seeds = keras.random.SeedGenerator(generated.RANK)
        self.g_loss, self.d_loss = keras.metrics.Mean(name="g_loss"), keras.metrics.Mean(name="d_loss")

    def compile(self, g_optimizer, d_optimizer):
        super().compile(jit_compile=False)
        self.g_optimizer, self.d_optimizer = g_optimizer, d_optimizer

    def train_step(self, real):
        noise = keras.random.normal([tf.shape(real)[0], 4], seed=self.seeds)
        with tf.GradientTape() as tape:
            fake = self.generator(noise)
            d_loss = cross_entropy(1, self.discriminator(real)) + cross_entropy(0, self.discriminator(fake))
        weights = self.discriminator.trainable_weights
        self.d_optimizer.apply_gradients(zip(tape.gradient(d_loss, weights), weights, strict=True))

        # The generator plays against the discriminator as it is after its update.
        with tf.GradientTape() as tape:
            g_loss = cross_entropy(1, self.discriminator(self.generator(noise)))
        weights = self.generator.trainable_weights
        self.g_optimizer.apply_gradients(zip(tape.gradient(g_loss, weights), weights, strict=True))

        self.g_loss.update_state(g_loss)
        self.d_loss.update_state(d_loss)
        return {"g_loss": self.g_loss.result(), "d_loss": self.d_loss.result()}


model = Gan()
model.compile(keras.optimizers.Adam(LEARNING_RATE, 0.5), keras.optimizers.Adam(2 * LEARNING_RATE, 0.5))
with ModelGuard(model) as guard:
    guard.fit(tf.data.Dataset.from_tensor_slices(train).batch(32), epochs=8, verbose=2)

samples = model.generator(np.random.default_rng(0).normal(size=(512, 4))).numpy()
score = np.linalg.norm(samples.mean(axis=0) - test.mean(axis=0))
print(f"distance between the means {score:.3f}")
