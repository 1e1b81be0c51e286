"""Arrays pass in and out of TensorFlow without a copy."""

import numpy as np
import pytest

from evenkeel.jobs.execution.compiled import Compiled
from evenkeel.monitor.integrations.tensors import as_tensor


def floats_at(offset):
    """Return 32 floats that start so many floats after a multiple of 64 bytes."""
    buffer = np.arange(64, dtype=np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 + offset :][:32]


@pytest.mark.parametrize("offset", [0, 1])
def test_only_an_aligned_array_is_shared(offset):
    array = floats_at(offset)
    assert np.shares_memory(np.asarray(as_tensor(array)), array) == (offset == 0)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_call_changes_neither_its_input_nor_an_earlier_result(offset):
    array = floats_at(offset)
    before, double = array.copy(), Compiled(lambda values: [2 * values], [array])
    (first,) = double(array)
    np.testing.assert_array_equal(array, before)
    array += 1
    np.testing.assert_array_equal([first, *double(array)], [2 * before, 2 * before + 2])
