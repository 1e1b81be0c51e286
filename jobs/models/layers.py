"""Layers that the built-in models share."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from evenkeel.jobs.data.features import PADDING_ROW, Feature
from evenkeel.jobs.models.inputs import ids_input_name


def recurrent(cell: str, units: int, input_width: int, name: str) -> Any:
    """Build a layer that gives an output at every position. Padding follows the tokens, so it needs no mask."""
    kind = keras.layers.LSTM if cell == "lstm" else keras.layers.GRU
    # XLA cannot call cuDNN.
    layer = kind(units, return_sequences=True, use_cudnn=False, name=name)
    layer.build((None, None, input_width))
    return layer


def dense(units: int, input_width: int, name: str, **options: Any) -> Any:
    layer = keras.layers.Dense(units, name=name, **options)
    layer.build((None, input_width))
    return layer


def sequence_lengths(ids: Any) -> Any:
    return tf.reduce_sum(tf.cast(ids != PADDING_ROW, tf.int32), axis=1)


def last_output(outputs: Any, lengths: Any) -> Any:
    """Return each sequence's output at its last token, or zeros for an empty one."""
    return tf.reduce_sum(outputs * tf.one_hot(lengths - 1, outputs.shape[1])[:, :, None], axis=1)


class Encoders(keras.layers.Layer):  # type: ignore[misc]
    """Gives one matrix for each feature. A sequence of embeddings goes through an LSTM as wide as they are."""

    def __init__(self, features: Sequence[Feature]) -> None:
        super().__init__(name="encoders")
        self.names = [feature.name for feature in features]
        self.widths = [feature.dim or feature.width for feature in features]
        self._sequences = [n for n, feature in enumerate(features) if len(feature.shape) == 2]

    def build(self, shapes: Any) -> None:
        self.readers = [
            recurrent("lstm", self.widths[n], self.widths[n], f"lstm_{n}") for n in self._sequences
        ]

    def call(self, inputs: Mapping[str, Any]) -> list[Any]:
        columns = [inputs[name] for name in self.names]
        for n, reader in zip(self._sequences, self.readers, strict=True):
            columns[n] = last_output(
                reader(columns[n]), sequence_lengths(inputs[ids_input_name(self.names[n])])
            )
        return [column if column.shape.rank == 2 else column[:, None] for column in columns]


class HiddenActivation(keras.layers.Layer):  # type: ignore[misc]
    """Applies layer norm, the ReLU and dropout after a hidden dense layer."""

    def __init__(self, dropout: float, layer_norm: bool, name: str) -> None:
        super().__init__(name=name)
        self.norm = keras.layers.LayerNormalization(name="norm") if layer_norm else None
        self.drop = dropout_layer(dropout)

    def build(self, shape: Any) -> None:
        if self.norm:
            self.norm.build(shape)

    def call(self, values: Any, training: bool = False) -> Any:
        return self.drop(tf.nn.relu(self.norm(values) if self.norm else values), training=training)


def dropout_layer(rate: float) -> Any:
    return keras.layers.Dropout(rate) if rate else lambda values, training: values
