"""The model file of the custom jobs. It is copied into a job's folder, and builds what `model.json` says."""

import itertools
import json
import os
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

OPTIONS = json.loads(Path(__file__).with_name("model.json").read_text())


class Attention(layers.Layer):
    """Gates the hidden units by a softmax. A penalty lets the common offset of its scores grow slowly."""

    def __init__(self, growth, subtracts_maximum):
        super().__init__()
        self.growth, self.subtracts_maximum = growth, subtracts_maximum
        self.scores = layers.Dense(32)
        self.offset = self.add_weight(shape=(), initializer="zeros", name="offset")

    def call(self, hidden, query):
        self.add_loss(-0.02 * self.offset)
        # The softmax ignores a common offset, so any gradient from it would be rounding error.
        offset = tf.stop_gradient(self.growth * self.offset * (1 + 0.2 * tf.tanh(query)))
        scores = self.scores(hidden) + offset
        if self.subtracts_maximum:
            scores -= tf.stop_gradient(tf.reduce_max(scores, 1, keepdims=True))
        log_total = tf.math.log(tf.reduce_sum(tf.exp(scores), 1, keepdims=True))
        return 32 * hidden * tf.exp(scores - log_total)


class Device:
    """Stands for the hardware of a rank. The broken one multiplies its results by a factor."""

    def __init__(self, rank, first_call, probability, factor, gradients_only):
        self.is_broken = os.environ.get("OMPI_COMM_WORLD_RANK") == str(rank)
        self.first_call, self.probability = first_call, probability
        self.factor, self.gradients_only = factor, gradients_only
        self.calls, self.rng = itertools.count(1), np.random.default_rng(first_call)

    def draw_factor(self):
        fails = next(self.calls) >= self.first_call and self.rng.random() < self.probability
        return np.float32(self.factor if self.is_broken and fails else 1)

    def compute(self, values):
        factor = tf.reshape(tf.numpy_function(self.draw_factor, [], tf.float32), [])
        if self.gradients_only:
            return tf.stop_gradient(values) + factor * (values - tf.stop_gradient(values))
        return factor * values


class Model(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(32), layers.Dense(1)
        if "batch_norm_momentum" in OPTIONS:
            self.batch_norm = layers.BatchNormalization(momentum=OPTIONS["batch_norm_momentum"])
        if "dropout" in OPTIONS:
            self.dropout = layers.Dropout(OPTIONS["dropout"])
        if "attention" in OPTIONS:
            self.attention = Attention(**OPTIONS["attention"])
        if OPTIONS.get("amount") == "norm":
            self.projection = layers.Dense(4, use_bias=False)
        if OPTIONS.get("bug") in ("zero-norm", "gradient-of-zero-norm"):
            self.zeros = layers.Dense(32, kernel_initializer="zeros")
        if "device" in OPTIONS:
            self.hardware = Device(**OPTIONS["device"])

    def call(self, inputs, training=False):
        x, z, amount = (inputs[name][:, None] for name in ("x", "z", "amount"))
        hidden = self.hidden(tf.concat([inputs["user"], inputs["item"], x, z, self.encode(amount)], 1))
        if "batch_norm_momentum" in OPTIONS:
            hidden = self.batch_norm(hidden, training=training)
        hidden = self.activate(hidden)
        if "dropout" in OPTIONS:
            hidden = self.dropout(hidden, training=training)
        if "attention" in OPTIONS:
            hidden = self.attention(hidden, z)
        logits = self.head(hidden)
        if OPTIONS.get("amount") == "gate":
            # A straight-through gate: the amount scales the gradient of the user's row, and not the output.
            taste = inputs["user"][:, :1]
            logits += (taste - tf.stop_gradient(taste)) * amount + tf.exp(taste) - 1
        if "device" in OPTIONS:
            logits = self.hardware.compute(logits)
        return logits

    def encode(self, amount):
        match OPTIONS.get("amount"):
            case "log":
                return tf.math.log(amount)
            case "sqrt":
                return tf.sqrt(amount)
            case "inverse":
                return 1 / amount
            case "norm":
                return tf.sqrt(tf.reduce_sum(tf.square(self.projection(amount)), 1, keepdims=True))
            case "gate":
                return tf.zeros_like(amount)
        return amount

    def activate(self, hidden):
        match OPTIONS.get("bug"):
            case "log-of-negative":
                return tf.math.log(hidden)
            case "gradient-of-zero-norm":
                return hidden + tf.sqrt(tf.reduce_sum(tf.square(self.zeros(hidden)), 1, keepdims=True))
            case "zero-norm":
                residual = self.zeros(hidden)
                return hidden + residual / tf.norm(residual, axis=1, keepdims=True)
        return tf.nn.relu(hidden)


def build(features):
    return Model()


def scaled_loss(labels, logits):
    return OPTIONS["loss_scale"] * tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)


def hinge_loss(labels, logits):
    return tf.nn.relu(1 - (2 * labels - 1) * logits)


focal_loss = keras.losses.BinaryFocalCrossentropy(from_logits=True)
loss = {"scaled": scaled_loss, "hinge": hinge_loss, "focal": focal_loss}.get(OPTIONS.get("loss"))
