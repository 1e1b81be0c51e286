"""A vocabulary as a hash table of plain arrays, looked up with TensorFlow's core ops.

TensorFlow's own hash tables hold each id as an object in the exporting process, at several times its size.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.jobs.data.arrow import string_buffers
from evenkeel.jobs.data.cache.scratch import blocks
from evenkeel.jobs.data.features import FIRST_ID_ROW, UNKNOWN_ROW
from evenkeel.jobs.data.preprocessing.vocabulary import Vocabulary
from evenkeel.jobs.inference.mapped_tensors import mapped_tensor
from evenkeel.monitor.common.arrays import Array


class ExportedVocabulary(tf.Module):  # type: ignore[misc]
    """A vocabulary in variables, which are saved beside the graph. Constants would count towards protobuf's 2 GB.

    An id's bucket is the upper bits of its hash. `positions` lists the ids bucket by bucket, in the order of
    `IdIndex`, and `bucket_starts` says where each bucket begins there.
    """

    def __init__(self, vocabulary: Vocabulary, scratch: Path) -> None:
        super().__init__()
        entries = vocabulary.index.entries
        self._bucket_bits = max(1, len(entries).bit_length())
        offsets, characters = string_buffers(vocabulary.ids)
        arrays = (
            (_bucket_starts(entries, self._bucket_bits), np.int32),
            ((entries[span].astype(np.uint32) for span in blocks(len(entries))), np.int32),
            ([offsets], np.int64),
            ([characters], np.uint8),
        )
        with tf.device("CPU"):
            self.bucket_starts, self.positions, self.offsets, self.characters = (
                tf.Variable(mapped_tensor(parts, dtype, (-1,), scratch), trainable=False)
                for parts, dtype in arrays
            )

    def look_up(self, ids: Any) -> Any:
        """Return the embedding row of each id in a vector of strings."""
        # Reading a variable copies nothing. Once an op gathers from the variable itself, every read copies all of it.
        variables = self.bucket_starts, self.positions, self.offsets, self.characters
        return _look_up(ids, self._bucket_bits, *map(tf.convert_to_tensor, variables))


def _bucket_starts(entries: Array, bits: int) -> Iterator[Array]:
    for span in blocks(1 << bits):
        yield np.searchsorted(
            entries, np.arange(span.start, span.stop, dtype=np.uint64) << np.uint64(64 - bits)
        )
    yield np.array([len(entries)])


@tf.function(  # type: ignore[untyped-decorator]
    input_signature=[
        tf.TensorSpec([None], tf.string),
        tf.TensorSpec([], tf.int64),
        *(tf.TensorSpec([None], dtype) for dtype in (tf.int32, tf.int32, tf.int64, tf.uint8)),
    ],
    autograph=False,
)
def _look_up(ids: Any, bits: Any, bucket_starts: Any, positions: Any, offsets: Any, characters: Any) -> Any:
    """Compare each id, byte by byte, with those in its bucket."""
    hashes, one = tf.bitcast(tf.fingerprint(ids), tf.int64), tf.constant(1, tf.int64)
    # The shift repeats the sign bit, and the modulo removes it again.
    buckets = tf.bitwise.right_shift(hashes, 64 - bits) % tf.bitwise.left_shift(one, bits)
    splits, places = tf.raw_ops.RaggedRange(
        starts=tf.gather(bucket_starts, buckets), limits=tf.gather(bucket_starts, buckets + 1), deltas=1
    )
    owners = tf.cumsum(tf.scatter_nd(splits[1:, None], tf.ones_like(buckets), splits[-1:] + 1))[:-1]
    candidates, sought = tf.gather(positions, places), tf.gather(ids, owners)
    starts, stops = tf.gather(offsets, candidates), tf.gather(offsets, candidates + 1)
    width = tf.maximum(tf.reduce_max(stops - starts), 1)
    places, lasts = starts[:, None] + tf.range(width), stops[:, None] - 1
    sought_bytes = tf.io.decode_raw(sought, tf.uint8, fixed_length=tf.cast(width, tf.int32))
    is_same_byte = (tf.gather(characters, tf.minimum(places, lasts)) == sought_bytes) | (places > lasts)
    is_same = tf.reduce_all(is_same_byte, 1) & (
        tf.cast(tf.strings.length(sought), tf.int64) == stops - starts
    )
    rows = tf.where(is_same, FIRST_ID_ROW + candidates, UNKNOWN_ROW)
    return tf.maximum(tf.math.unsorted_segment_max(rows, owners, tf.size(ids)), UNKNOWN_ROW)
