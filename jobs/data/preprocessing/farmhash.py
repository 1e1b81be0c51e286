"""The hash of an id: FarmHash's Fingerprint64, which is fixed for all time and is TensorFlow's too."""

import farmhash  # type: ignore[import-untyped]
import numpy as np
import pyarrow as pa

from evenkeel.monitor.common.arrays import Array


def fingerprint64(ids: pa.Array) -> Array:
    """Modulo N, this is `tf.strings.to_hash_bucket_fast(ids, N)`. A missing id hashes as the empty text."""
    return np.fromiter(map(farmhash.fingerprint64, ids.fill_null("").to_pylist()), np.uint64, len(ids))
