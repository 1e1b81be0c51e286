"""Splits a batch's matrices into the named tensors that a model takes."""

from typing import Any

import tensorflow as tf

from evenkeel.jobs.data.features import Layout

TASK_LABELS = "(task labels)"
"""Names the input with a column for each task. The export has none."""


def ids_input_name(name: str) -> str:
    """Name the input that holds the ids of a feature that arrives as a sequence of embeddings."""
    return f"{name} (ids)"


def model_inputs(layout: Layout, embedded: Any, ids: Any, numbers: Any) -> dict[str, Any]:
    inputs = {TASK_LABELS: numbers[:, layout.task_labels]} if layout.tasks else {}
    for name, feature in layout.features.items():
        matrix = embedded if feature.dim else ids if feature.has_ids else numbers
        span = (layout.embedded if feature.dim else layout.columns)[name]
        inputs[name] = tf.reshape(matrix[:, span], (-1, *feature.shape))
        if len(feature.shape) == 2:
            inputs[ids_input_name(name)] = ids[:, layout.columns[name]]
    return inputs
