"""A loop with Horovod's gradient tape. Run it with TF_USE_LEGACY_KERAS=1."""

import generated
import horovod.tensorflow as hvd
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
model.build([None, 8, 8, 1])
optimizer = tf.keras.optimizers.Adam(LEARNING_RATE * hvd.size())
cross_entropy = tf.keras.losses.SparseCategoricalCrossentropy()


@tf.function
def forward_backward(images, labels):
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        probabilities = model(images, training=True)
        loss = cross_entropy(labels, probabilities)
    return loss, probabilities, tape.gradient(loss, model.trainable_variables)


@tf.function
def update(gradients):
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


with ModelGuard(model, optimizer) as guard:
    for number, (images, labels) in enumerate(batches.take(120)):
        if step := guard.step(forward_backward, images, labels):
            update(step.gradients)
        if number == 0:
            hvd.broadcast_variables([*model.variables, *optimizer.variables], root_rank=0)

score = (model.predict(test[0], verbose=0).argmax(axis=1) == test[1]).mean()
print(f"accuracy {score:.3f}")
