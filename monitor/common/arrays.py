"""Type aliases for NumPy arrays, and the checksum of one."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]


def as_bytes(array: Array) -> Array:
    """Return a flat view of a contiguous array's bytes."""
    return array.reshape(-1).view(np.uint8)


def checksum(array: Array) -> str:
    return xxhash.xxh3_128_hexdigest(as_bytes(array).data)
