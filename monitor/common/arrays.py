"""Type aliases for NumPy arrays, aligned ones, and their checksums."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]

FLOATS_A_CACHE_LINE = 16


def aligned(*shape: int) -> Array:
    """Return an empty float32 array that starts on a cache line, so that its rows span the fewest lines."""
    size = int(np.prod(shape))
    spare = np.empty(size + FLOATS_A_CACHE_LINE, np.float32)
    start = -(spare.ctypes.data // 4) % FLOATS_A_CACHE_LINE
    return spare[start : start + size].reshape(shape)


def as_bytes(array: Array) -> Array:
    """Return a flat view of a contiguous array's bytes."""
    return array.reshape(-1).view(np.uint8)


def checksum(array: Array) -> str:
    return xxhash.xxh3_128_hexdigest(as_bytes(array).data)
