"""Turns raw features into the columns of `Rows`, in TensorFlow's core ops."""

import keyword
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.features import FIRST_ID_ROW, PADDING_ROW, UNKNOWN_ROW, Feature
from evenkeel.jobs.data.parsing import canonicalize_missing
from evenkeel.jobs.data.text.tf_tokenizer import tokenize
from evenkeel.jobs.export.binary_ids import spell_binary_ids
from evenkeel.jobs.export.ids import build_id_canonicalizer, is_among, trim_whitespace
from evenkeel.jobs.export.vocabulary import ExportedVocabulary


def input_names(features: Sequence[str]) -> dict[str, str]:
    """Name a signature's inputs, which must be valid Python arguments. A feature keeps its name if that is one."""

    def is_valid(name: str) -> bool:
        return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name != "self"

    names = {name: name for name in features if is_valid(name) and name[0] != "_"}
    for name in (name for name in features if name not in names):
        valid = re.sub("^(?=[^A-Za-z])", "x", re.sub("[^A-Za-z0-9]", "_", name))
        while not is_valid(valid) or valid in names.values():
            valid += "_"
        names[name] = valid
    return names


class RawFeatures:
    def __init__(self, stored: StoredFeatures, names: Sequence[str], scratch: Path) -> None:
        self._stored = stored
        self._canonicalizers = {own: build_id_canonicalizer(has_usual_words=own) for own in (True, False)}
        self.names = input_names(names)
        """The name of each feature's input."""
        features = [stored.layout.features[name] for name in names]
        self.weight_names: dict[str, str] = {}
        """The name of the second input of each feature whose ids have weights."""
        for name in (feature.name for feature in features if feature.is_weighted):
            own = f"{self.names[name]}_weights"
            while own in (*self.names.values(), *self.weight_names.values()):
                own += "_"
            self.weight_names[name] = own
        tables = {str(f.table) for f in features if f.has_ids and not f.is_hashed and f.boundaries is None}
        self.vocabularies = {
            table: ExportedVocabulary(stored.open_vocabulary(table), scratch) for table in sorted(tables)
        }

    def specs(self, name: str) -> list[Any]:
        """Return the inputs of a feature."""
        feature, column = self._stored.layout.features[name], self._stored.columns[name]
        is_list = column.kind == "ids" and not column.tokens
        shape = [None, feature.width] if column.kind == "numbers" else [None, None] if is_list else [None]
        dtype = tf.string if column.kind in ("id", "ids") else tf.float32
        specs = [tf.TensorSpec(shape, dtype, self.names[name])]
        if feature.is_weighted:
            specs.append(tf.TensorSpec(shape, tf.float32, self.weight_names[name]))
        return specs

    def cells(self, raw: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        return {
            name: self._weighted_cells(name, raw[self.names[name]], raw[self.weight_names[name]])
            if name in self.weight_names
            else self._cells(name, raw[self.names[name]])
            for name in names
        }

    def tokens(self, name: str, texts: Any) -> Any:
        """Return the embedding row of every token, as a ragged tensor."""
        column = self._column(name)
        if column.missing:
            texts = tf.where(is_among(trim_whitespace(texts), column.missing), "", texts)
        tokens = tokenize(column.tokenizer, texts)
        return tokens.with_values(self._look_up(name, tokens.values))

    def _column(self, name: str) -> Column:
        """Return the feature's column, with the strings that its sources list as missing beside its own."""
        column = self._stored.columns[name]
        return replace(column, missing=(*column.missing, *self._stored.spelling.missing_in(column).listed))

    def _weighted_cells(self, name: str, matrix: Any, weights: Any) -> Any:
        """A weight that is not finite fails the call, since a fused ReLU would turn its NaN into an ordinary score."""
        width, label = self._stored.layout.features[name].width, self.weight_names[name]
        ids, positions = self._id_lists(name, matrix, self._column(name))
        message = f"{label} must have the shape of {self.names[name]}."
        with tf.control_dependencies(
            [tf.debugging.assert_equal(tf.shape(weights), tf.shape(matrix), message)]
        ):
            weights = tf.gather(tf.reshape(weights, [-1]), positions)
        bad_rows = tf.boolean_mask(ids.value_rowids(), ~tf.math.is_finite(weights))
        is_finite = tf.debugging.Assert(
            tf.size(bad_rows) == 0, [f"{label} is not finite in the rows", bad_rows]
        )
        with tf.control_dependencies([is_finite]):
            bits = ids.with_values(tf.bitcast(weights, tf.int32))
        return tf.concat([pad_last(ids, width, width), pad_last(bits, width, width)], axis=1)

    def _cells(self, name: str, raw: Any) -> Any:
        feature, column = self._stored.layout.features[name], self._column(name)
        if column.tokens:
            return pad_first(self.tokens(name, raw), feature.width)
        if column.kind == "id":
            ids = self._canonical(self._as_text(raw, column), column)
            return tf.where(ids == "", UNKNOWN_ROW, self._look_up(name, ids))[:, None]
        if column.kind == "ids":
            return pad_last(self._id_lists(name, raw, column)[0], feature.width, feature.width)
        numbers = _with_nan_for_missing(raw if column.kind == "numbers" else raw[:, None], column)
        return _normalize(numbers, feature) if feature.boundaries is None else _bucketize(numbers, feature)

    def _id_lists(self, name: str, matrix: Any, column: Column) -> tuple[Any, Any]:
        """Return the embedding rows as a ragged tensor, and where each comes from in the flattened matrix."""
        size, width = tf.unstack(tf.shape(matrix, tf.int64))
        items, positions = self._as_text(tf.reshape(matrix, [-1]), column), tf.range(size * width)
        if column.separator:
            pieces = tf.strings.split(items, column.separator)
            items, positions = pieces.values, pieces.value_rowids()
        ids = self._canonical(items, column)
        ids, positions = tf.boolean_mask(ids, ids != ""), tf.boolean_mask(positions, ids != "")
        rows = positions // tf.maximum(width, 1)
        return tf.RaggedTensor.from_value_rowids(
            self._look_up(name, ids), rows, size, validate=False
        ), positions

    def _as_text(self, ids: Any, column: Column) -> Any:
        is_binary = any(source in self._stored.spelling.binary for source in column.sources)
        return spell_binary_ids(ids) if is_binary else ids

    def _canonical(self, ids: Any, column: Column) -> Any:
        ids = self._canonicalizers[self._stored.spelling.missing_in(column).has_usual_words](ids)
        if column.strip_zeros:
            ids = tf.strings.regex_replace(ids, r"^0+(\d+)$", r"\1")
        if not column.missing:
            return ids
        missing = canonicalize_missing(column.missing, strip_zeros=column.strip_zeros)
        return tf.where(is_among(ids, missing.to_pylist()), "", ids)

    def _look_up(self, name: str, ids: Any) -> Any:
        feature = self._stored.layout.features[name]
        if not feature.is_hashed:
            return tf.ensure_shape(self.vocabularies[str(feature.table)].look_up(ids), [None])
        buckets = (feature.vocabulary_size or 0) - FIRST_ID_ROW
        return FIRST_ID_ROW + tf.cast(tf.strings.to_hash_bucket_fast(ids, buckets), tf.int32)


def pad_first(lists: Any, width: int) -> Any:
    """Keep each list's first `width` items, and pad shorter lists."""
    return lists.to_tensor(PADDING_ROW, shape=[None, width])


def pad_last(lists: Any, count: int, width: int) -> Any:
    return pad_first(lists[:, -count:], width)


def _with_nan_for_missing(numbers: Any, column: Column) -> Any:
    is_present = tf.math.is_finite(numbers)
    for word in column.missing:
        with suppress(ValueError):
            is_present &= numbers != np.float32(word)
    return tf.where(is_present, numbers, np.nan)


def _bucketize(numbers: Any, feature: Feature) -> Any:
    boundaries = np.asarray(feature.boundaries, np.float32)
    buckets = tf.reduce_sum(tf.cast(numbers >= boundaries, tf.int32), axis=1, keepdims=True)
    return tf.where(tf.math.is_nan(numbers), UNKNOWN_ROW, FIRST_ID_ROW + buckets)


def _normalize(numbers: Any, feature: Feature) -> Any:
    values = tf.cast(numbers, tf.float64)
    if feature.signed_log:
        values = tf.sign(values) * tf.math.log1p(tf.abs(values))
    mean, center, scale = (
        np.asarray(value, np.float64) for value in (feature.mean, feature.center, feature.scale)
    )
    if feature.constants:
        constants = np.array(feature.constants, np.float64)
        values = tf.where(np.isnan(constants), values, np.nan_to_num(constants))
    return tf.cast((tf.where(tf.math.is_nan(numbers), mean, values) - center) / scale, tf.float32)
