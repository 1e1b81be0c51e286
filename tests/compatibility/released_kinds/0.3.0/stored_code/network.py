import keras
from keras import layers, ops


def build(features):
    inputs = {name: keras.Input(f.shape, dtype=f.dtype, name=name) for name, f in features.items()}
    user = layers.Embedding(features["user"].vocabulary_size, 2)(inputs["user"])
    root = ops.expand_dims(ops.sqrt(inputs["price"]), 1)
    joined = layers.BatchNormalization()(layers.Concatenate()([user, inputs["item"], root]))
    return keras.Model(inputs, layers.Dense(1)(joined))


loss = keras.losses.BinaryFocalCrossentropy(from_logits=True)
metrics = {"squared_error": keras.metrics.MeanSquaredError()}
