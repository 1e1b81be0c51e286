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


class Mlp(keras.layers.Layer):  # type: ignore[misc]
    """Hidden dense layers. With an `output_bias`, they end in one linear output, which starts from that."""

    def __init__(
        self,
        widths: Sequence[int],
        dropout: float,
        layer_norm: bool,
        name: str,
        output_bias: float | None = None,
    ) -> None:
        super().__init__(name=name)
        self._widths, self._options, self._output_bias = widths, (dropout, layer_norm), output_bias

    @property
    def sequence(self) -> list[Any]:
        pairs = zip(self.stack, self.hidden, strict=True)
        return only_layers(
            *(part for layer, hidden in pairs for part in (layer, *hidden.sequence)), self.last
        )

    def build(self, shape: Any) -> None:
        widths = [shape[1], *self._widths]
        self.stack = [dense(widths[n], widths[n - 1], f"dense_{n}") for n in range(1, len(widths))]
        self.hidden = [HiddenActivation(*self._options, f"hidden_{n}") for n in range(1, len(widths))]
        for hidden, width in zip(self.hidden, self._widths, strict=True):
            hidden.build((None, width))
        bias = keras.initializers.Constant(self._output_bias)
        self.last = (
            None if self._output_bias is None else dense(1, widths[-1], "output", bias_initializer=bias)
        )

    def call(self, values: Any, training: bool = False) -> Any:
        return apply_layers(self.sequence, values, training)


class CrossNetwork(keras.layers.Layer):  # type: ignore[misc]
    """The cross layers of DCN-v2 (Wang et al., 2021). Each adds the input times a linear map of the last output."""

    def __init__(self, count: int, name: str) -> None:
        super().__init__(name=name)
        self._count = count

    def build(self, shape: Any) -> None:
        self.stack = [dense(shape[1], shape[1], f"dense_{n + 1}") for n in range(self._count)]

    def call(self, inputs: Any) -> Any:
        values = inputs
        for layer in self.stack:
            values = inputs * layer(values) + values
        return values


class MixtureOfExperts(keras.layers.Layer):  # type: ignore[misc]
    """Gives a column for each head, which reads the experts' outputs as its own gate mixes them (Ma et al., 2018).

    One expert is a shared bottom, and needs no gates.
    """

    def __init__(self, experts: Sequence[Mlp], heads: Sequence[Mlp], expert_width: int, name: str) -> None:
        super().__init__(name=name)
        self.experts, self.heads, self._expert_width = list(experts), list(heads), expert_width

    def build(self, shape: Any) -> None:
        for expert in self.experts:
            expert.build(shape)
        count = len(self.experts)
        self.gates = [dense(count, shape[1], f"{head.name}_gate") for head in self.heads if count > 1]
        for head in self.heads:
            head.build((None, self._expert_width))

    def call(self, inputs: Any, training: bool = False) -> Any:
        outputs = [expert(inputs, training=training) for expert in self.experts]
        mixed = [
            tf.add_n([shares[:, n, None] * output for n, output in enumerate(outputs)])
            for shares in (tf.nn.softmax(gate(inputs)) for gate in self.gates)
        ] or outputs * len(self.heads)
        return tf.concat(
            [head(own, training=training) for head, own in zip(self.heads, mixed, strict=True)], 1
        )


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
    """Return the parts that are layers, without the optional ones that the model's settings have turned off."""
    return [part for part in parts if isinstance(part, keras.layers.Layer)]


def apply_layers(layers: Sequence[Any], values: Any, training: bool) -> Any:
    for layer in layers:
        has_dropout = isinstance(layer, keras.layers.Dropout | MixtureOfExperts)
        values = layer(values, training=training) if has_dropout else layer(values)
    return values
