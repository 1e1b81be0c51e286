"""Hands NumPy arrays to TensorFlow without a copy."""

from typing import Any

import tensorflow as tf

from evenkeel.monitor.common.arrays import Array

_ALIGNMENT = 64


def as_tensor(array: Array) -> Any:
    """Share the array's memory if it is laid out as TensorFlow's kernels need it, as an `aligned` one is."""
    if array.size and array.flags.carray and not array.ctypes.data % _ALIGNMENT:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.constant(array)
