"""Averages a script's gradients over the ranks. Of an embedding, only the rows that were looked up travel."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.monitor.common.arrays import Array, aligned
from evenkeel.monitor.distributed.communicator import Communicator

# A row's index is 64 bits wide, and travels as two float32 words.
_WORDS_AN_INDEX = 2


class GradientExchange:
    """Turns gradients into plain tensors that can leave a graph, averages those, and turns them back.

    On several ranks the dense gradients become one vector. Each sparse one becomes its indices and its values.
    """

    def __init__(self, gradients: Sequence[Any], variables: Sequence[Any], comm: Communicator) -> None:
        self._comm, self._count = comm, len(gradients)
        self._shapes = [tuple(variable.shape) for variable in variables]
        self._dtypes = [None if own is None else own.dtype for own in gradients]
        self._sparse = [place for place, own in enumerate(gradients) if isinstance(own, tf.IndexedSlices)]
        self._dense = [
            place for place, own in enumerate(gradients) if own is not None and place not in self._sparse
        ]
        self._is_shared = comm.world_size > 1

    @property
    def signature(self) -> list[tf.TensorSpec]:
        if self._is_shared:
            specs = [tf.TensorSpec([sum(math.prod(self._shapes[place]) for place in self._dense)])]
        else:
            specs = [tf.TensorSpec(self._shapes[place], self._dtypes[place]) for place in self._dense]
        for place in self._sparse:
            dtype = tf.float32 if self._is_shared else self._dtypes[place]
            specs += [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, *self._shapes[place][1:]], dtype)]
        return specs

    def pack(self, gradients: Sequence[Any]) -> list[tf.Tensor]:
        tensors = [tf.convert_to_tensor(gradients[place]) for place in self._dense]
        if self._is_shared:
            flat = [tf.reshape(tf.cast(own, tf.float32), [-1]) for own in tensors]
            tensors = [tf.concat(flat, 0) if flat else tf.zeros([0])]
        for own in (gradients[place] for place in self._sparse):
            values = tf.cast(own.values, tf.float32) if self._is_shared else own.values
            tensors += [tf.cast(own.indices, tf.int64), values]
        return tensors

    def unpack(self, tensors: Sequence[tf.Tensor]) -> list[Any]:
        first_sparse = len(tensors) - 2 * len(self._sparse)
        dense, sparse = tensors[:first_sparse], tensors[first_sparse:]
        if self._is_shared and self._dense:
            dense = tf.split(dense[0], [math.prod(self._shapes[place]) for place in self._dense])
        gradients: list[Any] = [None] * self._count
        for place, own in zip(self._dense, dense, strict=False):
            gradients[place] = tf.cast(tf.reshape(own, self._shapes[place]), self._dtypes[place])
        for place, indices, values in zip(self._sparse, sparse[::2], sparse[1::2], strict=True):
            shape = tf.constant(self._shapes[place], tf.int64)
            gradients[place] = tf.IndexedSlices(tf.cast(values, self._dtypes[place]), indices, shape)
        return gradients

    def average(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """Return the mean over the ranks of what `pack` gave, in one all-reduce and one all-gather. Collective."""
        comm = self._comm
        if not self._is_shared:
            return tensors
        dense, *sparse = map(np.asarray, tensors)
        counts = np.zeros((comm.world_size, len(self._sparse)), np.float32)
        counts[comm.rank] = [len(indices) for indices in sparse[::2]]
        summed = np.concatenate([dense, counts.reshape(-1)])
        comm.all_reduce(summed)
        rows = summed[len(dense) :].reshape(counts.shape).astype(np.int64)
        with np.errstate(all="ignore"):
            return [summed[: len(dense)] / comm.world_size, *(self._gather(sparse, rows) if sparse else ())]

    def _gather(self, sparse: list[Array], rows: Array) -> list[Array]:
        """Join all ranks' indices and values in rank order. `rows` counts them, by rank and by table."""
        comm, shapes = self._comm, [self._shapes[place][1:] for place in self._sparse]
        widths = [width for shape in shapes for width in (_WORDS_AN_INDEX, math.prod(shape))]
        lengths = np.repeat(rows, 2, axis=1) * widths
        mine = np.concatenate([own.reshape(-1).view(np.float32) for own in sparse])
        pieces = np.split(comm.all_gather(mine, lengths.sum(axis=1).tolist()), np.cumsum(lengths)[:-1])
        result = []
        for table, shape in enumerate(shapes):
            indices, values = (pieces[2 * table + part :: len(sparse)] for part in (0, 1))
            means = aligned(sum(map(len, values)))
            for own, target in zip(
                values, np.split(means, np.cumsum(list(map(len, values)))[:-1]), strict=True
            ):
                np.divide(own, comm.world_size, out=target)
            result += [np.concatenate(indices).view(np.int64), means.reshape(-1, *shape)]
        return result
