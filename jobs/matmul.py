"""Matrix products on several threads that sleep while they wait.

OpenBLAS's own threads spin between products and for each other, which on a busy machine takes the cores from the
threads that they wait for. So BLAS is kept to one thread, and large products are split here.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

from evenkeel.monitor.common.arrays import Array

# Waking a thread takes about as long as this many multiplications.
_LEAST_WORK_A_THREAD = 4_000_000

_threads = 1
_pool: ThreadPoolExecutor | None = None


def set_threads(threads: int) -> None:
    """Have `matmul` use up to so many threads in this process, and BLAS none of its own."""
    global _threads, _pool
    threadpool_limits(1, "blas")
    _threads, _pool = threads, ThreadPoolExecutor(threads - 1, "matmul") if threads > 1 else None


def matmul(left: Array, right: Array, out: Array | None = None) -> Array:
    """Return the product of two matrices, in `out` if that is given."""
    if out is None:
        out = np.empty((len(left), right.shape[1]), np.result_type(left, right))
    count = min(_threads, out.size * len(right) // _LEAST_WORK_A_THREAD)
    if count <= 1 or _pool is None:
        return _multiply(left, right, out)
    if len(out) >= out.shape[1]:
        parts = [(left[span], right, out[span]) for span in _spans(len(out), count)]
    else:
        parts = [(left, right[:, span], out[:, span]) for span in _spans(out.shape[1], count)]
    others = [_pool.submit(_multiply, *part) for part in parts[1:]]
    _multiply(*parts[0])
    for other in others:
        other.result()
    return out


def _multiply(left: Array, right: Array, out: Array) -> Array:
    # The callers look for values that are not finite, and each thread has its own error state.
    with np.errstate(all="ignore"):
        np.matmul(left, right, out=out)
    return out


def _spans(length: int, count: int) -> list[slice]:
    return [slice(length * n // count, length * (n + 1) // count) for n in range(count)]
