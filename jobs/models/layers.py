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
        self.relu = keras.layers.ReLU(name="relu")
        self.drop = dropout_layer(dropout)

    @property
    def sequence(self) -> list[Any]:
        return only_layers(self.norm, self.relu, self.drop)

    def build(self, shape: Any) -> None:
        if self.norm:
            self.norm.build(shape)

    def call(self, values: Any, training: bool = False) -> Any:
        return apply_layers(self.sequence, values, training)


class UnitNorm(keras.layers.Layer):  # type: ignore[misc]
    """Divides each row by its norm."""

    # Added to the squared norm, so that a row of zeros has a finite result and a bounded gradient.
    epsilon = 1e-6

    def call(self, values: Any) -> Any:
        return values * tf.math.rsqrt(tf.reduce_sum(values * values, axis=1, keepdims=True) + self.epsilon)


class SumFeatures(keras.layers.Layer):  # type: ignore[misc]
    """Adds up the `count` features of one width that each row holds side by side."""

    def __init__(self, count: int, name: str) -> None:
        super().__init__(name=name)
        self.count = count

    def call(self, values: Any) -> Any:
        return tf.add_n(tf.split(values, self.count, axis=1))


def dropout_layer(rate: float) -> Any:
    return keras.layers.Dropout(rate) if rate else lambda values, training: values


def only_layers(*parts: Any) -> list[Any]:
    """Leave out the optional parts of a model that its settings have turned off."""
    return [part for part in parts if isinstance(part, keras.layers.Layer)]


def apply_layers(layers: Sequence[Any], values: Any, training: bool) -> Any:
    for layer in layers:
        values = (
            layer(values, training=training) if isinstance(layer, keras.layers.Dropout) else layer(values)
        )
    return values
