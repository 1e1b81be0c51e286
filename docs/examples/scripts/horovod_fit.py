"""Keras' fit with Horovod's optimizer and callbacks. Run it with TF_USE_LEGACY_KERAS=1."""

import generated
import horovod.tensorflow.keras as hvd
import tensorflow as tf

from evenkeel.monitor import ModelGuard

LEARNING_RATE = 0.002

hvd.init()
if devices := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(devices[hvd.local_rank()], "GPU")

tf.keras.utils.set_random_seed(1)
layers = tf.keras.layers
train, test = generated.digits()
batches = tf.data.Dataset.from_tensor_slices(train).repeat().shuffle(500, seed=1).batch(32)
model = tf.keras.Sequential(
    [
        layers.Conv2D(8, 3, activation="relu"),
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Dense(10, "softmax"),
    ]
)
peak_rate = LEARNING_RATE * hvd.size()
optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.Adam(peak_rate))
model.compile(optimizer, "sparse_categorical_crossentropy", ["accuracy"])

callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(0),
    hvd.callbacks.MetricAverageCallback(),
    hvd.callbacks.LearningRateWarmupCallback(peak_rate, warmup_epochs=2),
]
if hvd.rank() == 0:
    callbacks.append(tf.keras.callbacks.ModelCheckpoint("epoch-{epoch}.h5"))
with ModelGuard(model) as guard:
    guard.fit(batches, steps_per_epoch=30, epochs=4, callbacks=callbacks, verbose=0 if hvd.rank() else 2)

_, score = model.evaluate(*test, verbose=0)
print(f"accuracy {score:.3f}")
