"""Attention over a user's history, as in the Deep Interest Network: the candidate says which earlier items matter."""

from typing import Any

import keras
from keras import layers, ops


def build(features: dict[str, Any]) -> Any:
    inputs = {name: keras.Input(f.shape, dtype=f.dtype, name=name) for name, f in features.items()}
    item, history, mask = inputs["item"], inputs["history"], inputs["history_mask"]

    scores = ops.einsum("rd,rhd->rh", layers.Dense(item.shape[1], name="query")(item), history)
    # An empty history is all padding, whose embeddings are zero, so it gives zeros.
    shares = ops.softmax(ops.where(mask, scores, -1e9))
    interest = ops.einsum("rh,rhd->rd", shares, history)

    joined = layers.Concatenate()([inputs["user"], item, interest, interest * item])
    return keras.Model(inputs, layers.Dense(1, name="click")(layers.Dense(64, "relu", name="hidden")(joined)))
