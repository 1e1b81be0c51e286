"""From raw features to the columns of `Rows`, in TensorFlow's core ops."""

import keyword
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.cache.cells import Column
from evenkeel.jobs.data.cache.parsing import canonicalize_ids
from evenkeel.jobs.data.features import FIRST_ID_ROW, PADDING_ROW, UNKNOWN_ROW, Feature
from evenkeel.jobs.data.text.tf_tokenizer import tokenize
from evenkeel.jobs.export.ids import build_id_canonicalizer, is_among, strip_leading_zeros, trim_whitespace

_IDS_AN_INSERT = 1 << 18


def input_names(features: Sequence[str]) -> dict[str, str]:
    """A signature's inputs are Python arguments. A feature whose name can be one keeps it."""

    def is_fit(name: str) -> bool:
        return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name != "self"

    names = {name: name for name in features if is_fit(name) and name[0] != "_"}
    for name in (name for name in features if name not in names):
        own = re.sub("^(?=[^A-Za-z])", "x", re.sub("[^A-Za-z0-9]", "_", name))
        while not is_fit(own) or own in names.values():
            own += "_"
        names[name] = own
    return names


class RawFeatures:
    def __init__(self, stored: StoredFeatures, names: Sequence[str]) -> None:
        self._stored, self._spelt = stored, build_id_canonicalizer()
        self.names = input_names(names)
        """For each feature, its input."""
        features = [stored.layout.features[name] for name in names]
        tables = {str(f.table) for f in features if f.has_ids and not f.is_hashed and f.boundaries is None}
        self.vocabularies = {table: _vocabulary(stored.vocabulary(table)) for table in sorted(tables)}

    def spec(self, name: str) -> Any:
        feature, column = self._stored.layout.features[name], self._stored.columns[name]
        is_list = column.kind == "ids" and not column.tokens
        shape = [None, feature.width] if column.kind == "numbers" else [None, None] if is_list else [None]
        return tf.TensorSpec(
            shape, tf.string if column.kind in ("id", "ids") else tf.float32, self.names[name]
        )

    def cells(self, given: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        return {name: self._cells(name, given[self.names[name]]) for name in names}

    def tokens(self, name: str, texts: Any) -> Any:
        """Ragged: the table's row for each token, however many there are."""
        column = self._stored.columns[name]
        if column.missing:
            texts = tf.where(is_among(trim_whitespace(texts), column.missing), "", texts)
        tokens = tokenize(column.tokenizer, texts)
        return tokens.with_values(self._rows(name, tokens.values))

    def _cells(self, name: str, raw: Any) -> Any:
        feature, column = self._stored.layout.features[name], self._stored.columns[name]
        if column.tokens:
            return padded(self.tokens(name, raw), feature.width)
        if column.kind == "id":
            ids = self._canonical(raw, column)
            return tf.where(ids == "", UNKNOWN_ROW, self._rows(name, ids))[:, None]
        if column.kind == "ids":
            return last_ones(self._listed(name, raw, column), feature.width, feature.width)
        numbers = _with_nan_for_missing(raw if column.kind == "numbers" else raw[:, None], column)
        return _normalized(numbers, feature) if feature.boundaries is None else _bucketed(numbers, feature)

    def _listed(self, name: str, matrix: Any, column: Column) -> Any:
        size, width = tf.unstack(tf.shape(matrix, tf.int64))
        items, rows = tf.reshape(matrix, [-1]), tf.repeat(tf.range(size), width)
        if column.separator:
            pieces = tf.strings.split(items, column.separator)
            items, rows = pieces.values, tf.gather(rows, pieces.value_rowids())
        ids = self._canonical(items, column)
        ids, rows = tf.boolean_mask(ids, ids != ""), tf.boolean_mask(rows, ids != "")
        return tf.RaggedTensor.from_value_rowids(self._rows(name, ids), rows, size, validate=False)

    def _canonical(self, ids: Any, column: Column) -> Any:
        ids = strip_leading_zeros(self._spelt(ids)) if column.strip_zeros else self._spelt(ids)
        if not column.missing:
            return ids
        missing, _ = canonicalize_ids(pa.array(column.missing), strip_zeros=column.strip_zeros)
        return tf.where(is_among(ids, missing.drop_null().to_pylist()), "", ids)

    def _rows(self, name: str, ids: Any) -> Any:
        feature = self._stored.layout.features[name]
        if not feature.is_hashed:
            return tf.ensure_shape(self.vocabularies[str(feature.table)].lookup(ids), [None])
        buckets = (feature.vocabulary_size or 0) - FIRST_ID_ROW
        return FIRST_ID_ROW + tf.cast(tf.strings.to_hash_bucket_fast(ids, buckets), tf.int32)


def padded(lists: Any, width: int) -> Any:
    """Each list's first items."""
    return lists.to_tensor(PADDING_ROW, shape=[None, width])


def last_ones(lists: Any, most: int, width: int) -> Any:
    return padded(lists[:, -most:], width)


def _vocabulary(ids: pa.Array) -> Any:
    """A mutable table is saved with the variables. A static one would be a constant of the graph."""
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, UNKNOWN_ROW)
    for start in range(0, len(ids), _IDS_AN_INSERT):
        some = ids[start : start + _IDS_AN_INSERT].to_pylist()
        table.insert(tf.constant(some), FIRST_ID_ROW + start + tf.range(len(some)))
    return table


def _with_nan_for_missing(numbers: Any, column: Column) -> Any:
    is_present = tf.math.is_finite(numbers)
    for word in column.missing:
        with suppress(ValueError):
            is_present &= numbers != np.float32(word)
    return tf.where(is_present, numbers, np.nan)


def _bucketed(numbers: Any, feature: Feature) -> Any:
    boundaries = np.asarray(feature.boundaries, np.float32)
    buckets = tf.reduce_sum(tf.cast(numbers >= boundaries, tf.int32), axis=1, keepdims=True)
    return tf.where(tf.math.is_nan(numbers), UNKNOWN_ROW, FIRST_ID_ROW + buckets)


def _normalized(numbers: Any, feature: Feature) -> Any:
    values = tf.cast(numbers, tf.float64)
    if feature.signed_log:
        values = tf.sign(values) * tf.math.log1p(tf.abs(values))
    mean, center, scale = (
        np.asarray(own, np.float64) for own in (feature.mean, feature.center, feature.scale)
    )
    return tf.cast((tf.where(tf.math.is_nan(numbers), mean, values) - center) / scale, tf.float32)
