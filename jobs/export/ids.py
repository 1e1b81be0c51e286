"""`canonicalize_ids` in TensorFlow's core ops, so that an export reads ids as training did."""

import unicodedata
from functools import cache
from typing import Any

import tensorflow as tf

from evenkeel.jobs.data.parsing import MISSING_WORDS
from evenkeel.jobs.data.text.tokenizer import normalization_table

_SPACES = r"[\t-\r\x1c-\x1f\x85\pZ]+"
_CODE_POINTS = 1 << 21
# The most combining marks that one composed character holds.
_MAX_MARKS = 3


def trim_whitespace(texts: Any) -> Any:
    return tf.strings.regex_replace(texts, f"^{_SPACES}|{_SPACES}$", "")


def is_among(texts: Any, words: tuple[str, ...] | list[str]) -> Any:
    return tf.reduce_any(texts[:, None] == tf.constant(words, tf.string, [len(words)]), axis=1)


def build_id_canonicalizer(*, has_usual_words: bool = True) -> Any:
    """Return a function, traced once, from ids to their canonical form, which is empty for a missing id."""

    def canonical(ids: Any) -> Any:
        ids = trim_whitespace(ids)
        lower = tf.strings.lower(ids)
        ids = tf.where(is_among(lower, ("true", "false")), lower, ids)
        if has_usual_words:
            ids = tf.where(is_among(lower, MISSING_WORDS), "", ids)
        ids = tf.strings.regex_replace(ids, r"^(-?\d+)\.0+$", r"\1")
        is_ascii = tf.reduce_all(tf.strings.regex_full_match(ids, r"[\x00-\x7f]*"))
        return tf.cond(is_ascii, lambda: ids, lambda: _compose_accents(ids))

    return tf.function(canonical, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)


def _compose_accents(ids: Any) -> Any:
    """Apply Unicode's NFC, for which TensorFlow has no op. Unlike NFC, this never sorts the marks of one letter."""
    singles, pairs = _compositions()
    codes = tf.strings.unicode_decode(ids, "UTF-8")
    letters = tf.strings.unicode_encode(codes.values[:, None], "UTF-8")
    is_changed, changed = _look_up(singles, tf.cast(codes.values, tf.int64))
    pieces = tf.strings.unicode_decode(tf.where(is_changed, changed, letters), "UTF-8")
    values, rows = pieces.values, tf.gather(codes.value_rowids(), pieces.value_rowids())
    for _ in range(_MAX_MARKS):
        wide = tf.cast(values, tf.int64)
        is_pair, joined = _look_up(pairs, wide * _CODE_POINTS + tf.roll(wide, -1, 0))
        is_pair &= rows == tf.concat([rows[1:], [-1]], 0)
        is_kept = ~tf.roll(is_pair, 1, 0)
        values = tf.boolean_mask(tf.where(is_pair, joined, values), is_kept)
        rows = tf.boolean_mask(rows, is_kept)
    return tf.strings.unicode_encode(tf.RaggedTensor.from_value_rowids(values, rows, codes.nrows()), "UTF-8")


def _look_up(table: dict[int, Any], keys: Any) -> tuple[Any, Any]:
    known = tf.constant(list(table), tf.int64)
    positions = tf.minimum(tf.searchsorted(known, keys), len(table) - 1)
    return tf.gather(known, positions) == keys, tf.gather(tf.constant(list(table.values())), positions)


@cache
def _compositions() -> tuple[dict[int, str], dict[int, int]]:
    """Return the characters that NFC replaces, and the pairs that it composes. Both are sorted."""
    singles, pairs = {}, {}
    for code, parts in normalization_table(False).items():
        if (whole := unicodedata.normalize("NFC", parts)) != chr(code):
            singles[code] = whole
            continue
        for place in range(1, len(parts)):
            first = unicodedata.normalize("NFC", parts[:place] + parts[place + 1 :])
            if len(first) == 1 and unicodedata.normalize("NFC", first + parts[place]) == whole:
                pairs[ord(first) * _CODE_POINTS + ord(parts[place])] = code
    return singles, dict(sorted(pairs.items()))
