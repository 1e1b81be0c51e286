"""Turns raw features into the columns of `Rows`, in TensorFlow's core ops."""

import keyword
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.cache.cells import Column
from evenkeel.jobs.data.features import FIRST_ID_ROW, PADDING_ROW, UNKNOWN_ROW, Feature
from evenkeel.jobs.data.parsing import canonicalize_ids
from evenkeel.jobs.data.text.tf_tokenizer import tokenize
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
        self._stored, self._canonicalize = stored, build_id_canonicalizer()
        self.names = input_names(names)
        """The name of each feature's input."""
        features = [stored.layout.features[name] for name in names]
        tables = {str(f.table) for f in features if f.has_ids and not f.is_hashed and f.boundaries is None}
        self.vocabularies = {
            table: ExportedVocabulary(stored.open_vocabulary(table), scratch) for table in sorted(tables)
        }

    def spec(self, name: str) -> Any:
        feature, column = self._stored.layout.features[name], self._stored.columns[name]
        is_list = column.kind == "ids" and not column.tokens
        shape = [None, feature.width] if column.kind == "numbers" else [None, None] if is_list else [None]
        dtype = tf.string if column.kind in ("id", "ids") else tf.float32
        return tf.TensorSpec(shape, dtype, self.names[name])

    def cells(self, raw: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        return {name: self._cells(name, raw[self.names[name]]) for name in names}

    def tokens(self, name: str, texts: Any) -> Any:
        """Return the embedding row of every token, as a ragged tensor."""
        column = self._stored.columns[name]
        if column.missing:
            texts = tf.where(is_among(trim_whitespace(texts), column.missing), "", texts)
        tokens = tokenize(column.tokenizer, texts)
        return tokens.with_values(self._look_up(name, tokens.values))

    def _cells(self, name: str, raw: Any) -> Any:
        feature, column = self._stored.layout.features[name], self._stored.columns[name]
        if column.tokens:
            return pad_first(self.tokens(name, raw), feature.width)
        if column.kind == "id":
            ids = self._canonical(raw, column)
            return tf.where(ids == "", UNKNOWN_ROW, self._look_up(name, ids))[:, None]
        if column.kind == "ids":
            return pad_last(self._id_lists(name, raw, column), feature.width, feature.width)
        numbers = _with_nan_for_missing(raw if column.kind == "numbers" else raw[:, None], column)
        return _normalize(numbers, feature) if feature.boundaries is None else _bucketize(numbers, feature)

    def _id_lists(self, name: str, matrix: Any, column: Column) -> Any:
        size, width = tf.unstack(tf.shape(matrix, tf.int64))
        items, rows = tf.reshape(matrix, [-1]), tf.repeat(tf.range(size), width)
        if column.separator:
            pieces = tf.strings.split(items, column.separator)
            items, rows = pieces.values, tf.gather(rows, pieces.value_rowids())
        ids = self._canonical(items, column)
        ids, rows = tf.boolean_mask(ids, ids != ""), tf.boolean_mask(rows, ids != "")
        return tf.RaggedTensor.from_value_rowids(self._look_up(name, ids), rows, size, validate=False)

    def _canonical(self, ids: Any, column: Column) -> Any:
        ids = self._canonicalize(ids)
        if column.strip_zeros:
            ids = tf.strings.regex_replace(ids, r"^0+(\d+)$", r"\1")
        if not column.missing:
            return ids
        missing, _ = canonicalize_ids(pa.array(column.missing), strip_zeros=column.strip_zeros)
        return tf.where(is_among(ids, missing.drop_null().to_pylist()), "", ids)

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
