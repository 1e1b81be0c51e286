"""Evenkeel's Fingerprint64 equals TensorFlow's in every bit."""

import numpy as np
import pyarrow as pa
from hypothesis import example, given, settings
from hypothesis import strategies as st

from evenkeel.jobs.data.farmhash import fingerprint64

LETTERS = "".join(map(chr, np.random.default_rng(0).integers(128, size=700)))


@settings(deadline=None)
@given(st.lists(st.none() | st.text(max_size=200), min_size=1), st.integers(0, 3))
@example([LETTERS[length : 2 * length] for length in range(330)], 0)
@example([f"user-{number}" for number in range(20_000)], 3)
def test_ids_of_every_length_hash_as_in_tensorflow(ids, skipped):
    import tensorflow as tf

    expected = tf.fingerprint(tf.constant([text or "" for text in ids])).numpy().view("<u8").ravel()
    sliced = pa.array(["skipped"] * skipped + ids, pa.string())[skipped:]
    assert fingerprint64(sliced).tolist() == expected.tolist()
