import json
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from evenkeel.monitor import ModelGuard

features = np.sin(np.arange(20 * 16 * 3) ** 2).reshape(20, 16, 3).astype("float32")
labels = (features[..., :1] > features[..., 1:2]).astype("float32")
layers = [keras.layers.Dense(3, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dense(1, "sigmoid")]
model = keras.Sequential([keras.Input((3,)), *layers])
optimizer = keras.optimizers.Adam(0.02, epsilon=1e-3)


def forward_backward(x, y):
    with tf.GradientTape() as tape:
        predictions = model(x, training=True)
        loss = tf.reduce_mean(keras.losses.binary_crossentropy(y, predictions))
    return loss, predictions, tape.gradient(loss, model.trainable_variables)


settings = {"checkpoint": {"every_steps": 10, "keep": 1}, "metrics": {"tensorboard": False}}
with ModelGuard(model, optimizer, run_dir="run", steps=20, **settings) as guard:
    Path("predictions.json").write_text(json.dumps(model(features[0]).numpy().ravel().tolist()) + "\n")
    while (number := guard.next_step) <= 20:
        if step := guard.step(forward_backward, features[number - 1], labels[number - 1]):
            optimizer.apply(step.gradients, model.trainable_variables)
        # The guard takes one more step after a request to stop.
        if number == 9 and "--stop" in sys.argv:
            signal.raise_signal(signal.SIGUSR1)
    guard.score(labels[0], model(features[0]))
