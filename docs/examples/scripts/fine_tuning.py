"""Trains a head on a frozen base, then unfreezes the base and compiles again, on Keras 3."""

import generated
import keras

from evenkeel.monitor import ModelGuard

LEARNING_RATE = 0.01

keras.utils.set_random_seed(1)
layers = keras.layers
(images, labels), test = generated.digits()
base = keras.Sequential([layers.Flatten(), layers.Dense(32), layers.BatchNormalization(), layers.ReLU()])
model = keras.Sequential([keras.Input([8, 8, 1]), base, layers.Dropout(0.1), layers.Dense(10)])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

base.trainable = False
model.compile(keras.optimizers.Adam(LEARNING_RATE), loss, metrics=["accuracy"], jit_compile=False)
with ModelGuard(model) as guard:
    guard.fit(images, labels, epochs=2, validation_data=test, verbose=2)

    base.trainable = True
    model.compile(keras.optimizers.Adam(LEARNING_RATE / 4), loss, metrics=["accuracy"], jit_compile=False)
    guard.fit(images, labels, initial_epoch=2, epochs=4, validation_data=test, verbose=2)

_, score = model.evaluate(*test, verbose=0)
print(f"accuracy {score:.3f}")
