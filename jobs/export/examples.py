"""Parses serialized `tf.train.Example`s into a signature's inputs, in TensorFlow's core ops.

`tf.io.parse_example` needs each feature's type in advance. Logs write an id as bytes or as an integer, and a number as
a float or as an integer, so the messages are decoded field by field and either type is taken.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.export.raw_features import RawFeatures

EXAMPLES_SPEC = tf.TensorSpec([None], tf.string, "examples")
_LISTS = {
    "bytes_list": ("BytesList", tf.string),
    "float_list": ("FloatList", tf.float32),
    "int64_list": ("Int64List", tf.int64),
}


class ExampleParser:
    def __init__(self, stored: StoredFeatures, raw: RawFeatures) -> None:
        self._stored, self._raw = stored, raw
        # Each is traced once for all features, which keeps the graph small.
        entries, names = tf.TensorSpec([None, None], tf.string), tf.TensorSpec([None, 2], tf.string)
        self._read_strings, self._read_numbers = (
            tf.function(read, input_signature=[entries, entries, names], autograph=False)
            for read in (_read_strings, _read_numbers)
        )

    def parse(self, examples: Any, features: Sequence[str]) -> dict[str, Any]:
        """Return the inputs of these features. Each is sought under its column's name, and then under its input's."""
        entries, inputs = _read_entries(examples), {}
        for feature in features:
            column, name = self._stored.columns[feature], self._raw.names[feature]
            is_text = column.kind in ("id", "ids")
            read = partial(self._read_strings if is_text else self._read_numbers, *entries)
            values, lengths = (own[:, 0] for own in read([[column.name, name]]))
            if column.kind == "ids" and not column.tokens:
                inputs[name] = values
            else:
                width = self._stored.layout.features[feature].width if column.kind == "numbers" else 1
                values = _fit_width(values, lengths, width, column.name)
                inputs[name] = values if column.kind == "numbers" else values[:, 0]
            if column.gathered:
                apart, counts = read([[own, own] for own in column.gathered])
                with tf.control_dependencies(
                    [_require(counts <= 1, f"A column of {feature} has several values")]
                ):
                    apart = tf.identity(apart[:, :, 0])
                if is_text:
                    inputs[name] = tf.concat([values, tf.where(lengths[:, None] > 0, "", apart)], axis=1)
                else:
                    inputs[name] = tf.where(lengths[:, None] > 0, values, apart)
            if weights_name := self._raw.weight_names.get(feature):
                sought = column.weights or weights_name
                weights, counts = (
                    own[:, 0] for own in self._read_numbers(*entries, [[sought, weights_name]])
                )
                check = _require(counts == lengths, f"{sought} and {column.name} differ in length")
                with tf.control_dependencies([check]):
                    inputs[weights_name] = tf.identity(weights)
        return inputs


def _read_entries(examples: Any) -> tuple[Any, Any]:
    """Return a matrix of the names of each example's features, and one of their serialized values."""
    features = _decode(examples, "Example", {"features": tf.string})[1][0][:, 0]
    entries = _decode(features, "Features", {"feature": tf.string})[1][0]
    keys, values = _decode(entries, "Features.FeatureEntry", {"key": tf.string, "value": tf.string})[1]
    return keys[:, :, 0], values[:, :, 0]


def _read_strings(keys: Any, values: Any, names: Any) -> tuple[Any, Any]:
    """For each example and each pair of names, return the values of the first name that it has, and their number.

    The values are padded to one length, of at least one, with what stands for a missing value.
    """
    (texts, floats, integers), is_present, lengths = _read_lists(keys, values, names)
    is_whole = (floats == tf.round(floats)) & (tf.abs(floats) < 2.0**62)
    as_text = tf.where(
        is_whole, tf.strings.as_string(tf.cast(floats, tf.int64)), tf.strings.as_string(floats, shortest=True)
    )
    as_text = tf.where(is_present[1] & ~tf.math.is_nan(floats), as_text, texts)
    return tf.where(is_present[2], tf.strings.as_string(integers), as_text), lengths


def _read_numbers(keys: Any, values: Any, names: Any) -> tuple[Any, Any]:
    """Return what `_read_strings` does, as numbers. Bytes that are not a number fail the call."""
    (texts, floats, integers), is_present, lengths = _read_lists(keys, values, names)
    numbers = tf.where(is_present[1], floats, tf.strings.to_number(tf.where(texts == "", "nan", texts)))
    return tf.where(is_present[2], tf.cast(integers, tf.float32), numbers), lengths


def _read_lists(keys: Any, values: Any, names: Any) -> tuple[list[Any], list[Any], Any]:
    """Return the values of each type in one shape, which of those are present, and how many there are of any type."""
    feature = ""
    for choice in (1, 0):
        is_match = keys[:, None, :] == names[None, :, choice, None]
        found = tf.gather(values, tf.argmax(tf.cast(is_match, tf.int32), axis=2), batch_dims=1)
        feature = tf.where(tf.reduce_any(is_match, axis=2), found, feature)
    lists = _decode(feature, "Feature", dict.fromkeys(_LISTS, tf.string))[1]
    decoded = [
        _decode(own[:, :, 0], kind, {"value": dtype})
        for own, (kind, dtype) in zip(lists, _LISTS.values(), strict=True)
    ]
    width = tf.reduce_max([tf.shape(own)[2] for _, (own,) in decoded])
    padded = [_pad(own, width, "" if own.dtype == tf.string else 0) for _, (own,) in decoded]
    sizes = [own for own, _ in decoded]
    return padded, [tf.range(width) < own for own in sizes], tf.add_n(sizes)[:, :, 0]


def _decode(messages: Any, kind: str, fields: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Return how many values each field has, and the values, padded along a new last axis to at least one."""
    sizes, values = tf.io.decode_proto(messages, f"tensorflow.{kind}", list(fields), list(fields.values()))
    return sizes, values


def _fit_width(values: Any, lengths: Any, width: int, column: str) -> Any:
    """Return a matrix of this width. An example must have either that many values or none."""
    check = _require((lengths == 0) | (lengths == width), f"{column} has neither {width} values nor none")
    with tf.control_dependencies([check]):
        return tf.ensure_shape(
            _pad(values, width, "" if values.dtype == tf.string else np.nan), [None, width]
        )


def _pad(values: Any, width: Any, filler: Any) -> Any:
    paddings = [[0, 0]] * (values.shape.rank - 1) + [[0, width - tf.shape(values)[-1]]]
    return tf.raw_ops.PadV2(
        input=values, paddings=paddings, constant_values=tf.constant(filler, values.dtype)
    )


def _require(holds: Any, problem: str) -> Any:
    rows = tf.where(~holds)[:, 0]
    return tf.raw_ops.Assert(condition=tf.size(rows) == 0, data=[f"{problem}, in the rows", rows])
