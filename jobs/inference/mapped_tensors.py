"""Tensors whose memory is a mapped temporary file, so that one may be larger than the host's memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from evenkeel.jobs.data.cache.scratch import ArrayWriter, blocks
from evenkeel.jobs.inference.stored_weights import StoredWeights
from evenkeel.monitor.common.arrays import Array

_VALUES_A_BLOCK = 1 << 22


def mapped_tensor(
    parts: Iterable[Array], dtype: DTypeLike, shape: tuple[int, ...], scratch: Path | None
) -> Any:
    """Join the parts in a file in `scratch`, or else in $TMPDIR. A variable made of the tensor shares its memory."""
    writer = ArrayWriter(scratch, dtype)
    for part in parts:
        writer.append(part)
    values = writer.finish().reshape(shape)
    with tf.device("CPU"):
        # A mapping starts on a page, and so has the alignment that TensorFlow needs.
        return tf.experimental.dlpack.from_dlpack(values.__dlpack__()) if values.size else tf.constant(values)


def mapped_tables(weights: StoredWeights, scratch: Path | None) -> dict[str, Any]:
    """Return each embedding table as a memory-mapped tensor."""
    tensors = {}
    for name, table in weights.tables.items():
        spans = blocks(table.rows, _VALUES_A_BLOCK // table.dim)
        parts = (weights.read_rows(name, np.arange(span.start, span.stop)) for span in spans)
        tensors[name] = mapped_tensor(parts, np.float32, (table.rows, table.dim), scratch)
    return tensors
