"""A `Tokenizer` in TensorFlow's core ops, for a SavedModel that takes raw text."""

import tensorflow as tf

from evenkeel.jobs.data.text.tokenizer import TOKEN_END, WORD_EDGE, Tokenizer, normalization_table


def tokenize(tokenizer: Tokenizer, texts: tf.Tensor) -> tf.RaggedTensor:
    """Turn [rows] of UTF-8 text into [rows, tokens]. This creates no variable or table that an export must track."""
    texts = _normalize(texts, normalization_table(tokenizer.lowercase))
    for pattern, replacement in tokenizer.replacements():
        texts = tf.strings.regex_replace(texts, pattern, replacement)
    pieces = tf.strings.split(texts, TOKEN_END)
    tokens = tf.ragged.boolean_mask(pieces, tf.strings.length(pieces) > 0)
    if tokenizer.tokens != "trigrams":
        return tokens
    letters = tf.strings.unicode_split(WORD_EDGE + tokens.values + WORD_EDGE, "UTF-8")
    return tokens.with_values(tf.strings.ngrams(letters, 3, separator="")).merge_dims(1, 2)


def _normalize(texts: tf.Tensor, table: dict[int, str]) -> tf.Tensor:
    """Map code points by the table. `tf.strings.lower` follows another Unicode version, and stops at a zero byte."""
    codes = tf.strings.unicode_decode(texts, "UTF-8")
    changing = tf.constant(list(table))
    positions = tf.minimum(tf.searchsorted(changing, codes.values), len(table) - 1)
    letters = tf.where(
        tf.gather(changing, positions) == codes.values,
        tf.gather(tf.constant(list(table.values())), positions),
        tf.strings.unicode_encode(codes.values[:, None], "UTF-8"),
    )
    return tf.strings.unsorted_segment_join(letters, codes.value_rowids(), codes.nrows())
