"""`spell_binary_id` in TensorFlow's core ops, so that an export takes a binary id as its bytes or as its text."""

from typing import Any

import tensorflow as tf

from evenkeel.jobs.data.cache.cell_types import CONTROL_CHARACTERS, UUID_BYTES


def spell_binary_ids(ids: Any) -> Any:
    lengths = tf.strings.length(ids)
    width = tf.maximum(tf.reduce_max(lengths), 1)
    codes = tf.cast(tf.io.decode_raw(ids, tf.uint8, fixed_length=width), tf.int32)
    pairs = tf.gather([f"{code:02x}" for code in range(256)], codes)
    digits = tf.strings.reduce_join(tf.where(tf.sequence_mask(lengths, width), pairs, ""), axis=1)
    as_uuid = tf.strings.regex_replace(digits, "^(.{8})(.{4})(.{4})(.{4})", r"\1-\2-\3-\4-")
    is_utf8 = tf.strings.unicode_transcode(ids, "UTF-8", "UTF-8", errors="replace") == ids
    is_text = is_utf8 & tf.strings.regex_full_match(ids, f"[^{CONTROL_CHARACTERS}]*")
    return tf.where(is_text, ids, tf.where(lengths == UUID_BYTES, as_uuid, "0x" + digits))
