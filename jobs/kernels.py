"""The decorators that compile inner loops (kernels) with Numba, and memory prefetching for them.

No kernel uses full fast-math, which may delete a test for NaN. In a plain `kernel`, sums run in a fixed order, so all
ranks get the same bits.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from evenkeel.monitor.common.arrays import FLOATS_A_CACHE_LINE, Array

F = TypeVar("F", bound=Callable[..., Any])

# Rows lie all over a large table, so each is prefetched this many rows before it is needed.
AHEAD = 8


def kernel(function: F) -> F:
    return _compile(function, set())


def reordering_kernel(function: F) -> F:
    """Let sums run on vector lanes. Their last bits then depend on the processor, so no update may use this."""
    return _compile(function, {"reassoc", "contract"})


def non_allocating_kernel(function: F) -> F:
    """Compile without the reference counts of arrays, which cost more than a small function that takes one."""
    return _compile(function, set(), _nrt=False)


def _compile(function: F, fast_math: set[str], **options: Any) -> F:
    jit = numba.njit(nogil=True, error_model="numpy", forceinline=True, fastmath=fast_math, **options)
    compiled = jit(function)
    # Where neither the package nor the home folder can be written, each start compiles anew.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(F, compiled)


def _prefetch_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    address = builder.inttoptr(arguments[0], cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    # For reading, into every level of the cache, as data.
    builder.call(prefetch, [address, *map(cgutils.int32_t, (0, 3, 1))])


_prefetch = intrinsic(lambda context, address: (numba.void(numba.intp), _prefetch_code))


@non_allocating_kernel
def prefetch_bytes(array: Array, offset: int) -> None:
    """Prefetch the cache line so many bytes into the array. An offset past its end does no harm."""
    _prefetch(np.intp(array.ctypes.data) + offset)


@kernel
def prefetch_row(start: np.intp, row: int, dim: int) -> None:
    """Prefetch a row of the float32 matrix at the address `start`."""
    for column in range(0, dim, FLOATS_A_CACHE_LINE):
        _prefetch(start + 4 * (row * dim + column))
