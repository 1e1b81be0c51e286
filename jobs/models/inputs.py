"""From a batch's matrices to the named tensors that a model takes."""

import math
from typing import Any

import tensorflow as tf

from evenkeel.jobs.data.features import Layout


def ids_of(name: str) -> str:
    """The input that holds the ids of a feature that arrives as a sequence of embeddings."""
    return f"{name} (ids)"


def embedded_columns(layout: Layout) -> dict[str, slice]:
    """Where each looked-up feature lies in the matrix of embeddings."""
    columns, start = {}, 0
    for name, feature in layout.features.items():
        if feature.dim:
            columns[name] = slice(start, start + math.prod(feature.shape))
            start = columns[name].stop
    return columns


def embedded_width(layout: Layout) -> int:
    return max((span.stop for span in embedded_columns(layout).values()), default=0)


def model_inputs(layout: Layout, embedded: Any, ids: Any, numbers: Any) -> dict[str, Any]:
    inputs, looked_up = {}, embedded_columns(layout)
    for name, feature in layout.features.items():
        matrix = embedded if feature.dim else ids if feature.has_ids else numbers
        span = (looked_up if feature.dim else layout.columns)[name]
        inputs[name] = tf.reshape(matrix[:, span], (-1, *feature.shape))
        if len(feature.shape) == 2:
            inputs[ids_of(name)] = ids[:, layout.columns[name]]
    return inputs
