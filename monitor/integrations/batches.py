"""A batch from the user's own pipeline, and the rows in it."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import xxhash

from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.health.step_stats import Health
from evenkeel.monitor.integrations.measured_function import MeasuredFunction, Measurement
from evenkeel.monitor.recovery.protocols import BadRow, Fingerprint, IsFaulty

_MAX_COLUMNS = 512
_BYTES_A_STRING = 24
_INDEX_BITS, _RANK_BITS = 36, 13


class ArrayIndices(NamedTuple):
    """Where a batch's rows are in the arrays that one rank passed to `fit`."""

    values: Any
    argument: str
    """The argument of `fit` that holds the arrays."""
    rank: int
    world_size: int

    def keys(self) -> Array:
        """Each rank has arrays of its own, and with another number of ranks they hold other rows."""
        arrays = (self.world_size << _RANK_BITS) + self.rank
        return np.asarray(np.asarray(self.values) + (arrays << _INDEX_BITS))


@dataclass(slots=True)
class Batch:
    """Any nest of tensors or arrays. Those as long as the first have one entry a row."""

    parts: tuple[Any, ...]
    names: Any
    size: int
    indices: ArrayIndices | None = None

    @classmethod
    def of(cls, parts: tuple[Any, ...], names: Any = None, indices: ArrayIndices | None = None) -> "Batch":
        shapes: list[Any] = [getattr(leaf, "shape", ()) for leaf in tf.nest.flatten(parts)]
        size = next((shape[0] for shape in shapes if len(shape)), None)
        if not size:
            raise InputError(
                "Pass the batch to guard.step after the function, as tensors or arrays with rows."
            )
        if names is not None and len(names) != size:
            raise InputError(f"row_names has {len(names)} names for a batch of {size} rows.")
        return cls(parts, names, size, indices)

    def take_rows(self, rows: Array) -> tuple[Any, ...]:
        """Return a batch of the same size that repeats the given rows, so that nothing is traced again."""
        return self.select_rows(np.resize(rows, self.size))

    def select_rows(self, rows: Array) -> tuple[Any, ...]:
        def take(leaf: Any) -> Any:
            if not self._has_rows(leaf):
                return leaf
            if isinstance(leaf, tf.SparseTensor):
                single = tf.sparse.split(leaf, self.size, axis=0)
                return tf.sparse.concat(0, [single[row] for row in rows.tolist()])
            return leaf[rows] if isinstance(leaf, np.ndarray) else tf.gather(leaf, rows)

        return tuple(tf.nest.map_structure(take, self.parts))

    def row_names(self) -> list[str]:
        names = np.asarray(self.names).tolist()
        return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names]

    def keys(self) -> Array:
        """Return a key for each row, from the rows' indices or names, or else from their content."""
        if self.indices is not None:
            return self.indices.keys()
        if self.names is not None:
            rows: Any = [label.encode() for label in self.row_names()]
        else:
            columns = [own.reshape(self.size, -1).view(np.uint8) for own in self.arrays().values()]
            rows = np.concatenate(columns, axis=1)
        return np.array([xxhash.xxh3_64_intdigest(row) >> 1 for row in rows], np.int64)

    def live_rows(self, left_out: Array) -> Array:
        """Return the positions of the rows whose keys are not among `left_out`."""
        return np.flatnonzero(~np.isin(self.keys(), left_out)) if len(left_out) else np.arange(self.size)

    def numbers(self) -> Array:
        """Return the floating-point values. Of a wide part, such as an image, only each row's largest counts."""
        parts = [own.reshape(self.size, -1) for own in self.arrays().values() if own.dtype.kind == "f"]
        columns = [
            own if own.shape[1] <= _MAX_COLUMNS else np.abs(own).max(axis=1, keepdims=True) for own in parts
        ]
        return np.concatenate([np.empty((self.size, 0)), *columns], axis=1)

    def describe_rows(self, rows: Array, rank: int, batch_name: str = "the batch") -> list[BadRow]:
        keys, row_names = self.keys().tolist(), None if self.names is None else self.row_names()
        bad_rows = []
        for row in rows.tolist():
            if self.indices is not None:
                index, arrays = int(self.indices.values[row]), self.indices.argument
                arrays += f" on rank {rank}" if self.indices.world_size > 1 else ""
                bad_rows.append(BadRow(keys[row], arrays, index, description=f"index {index} of {arrays}"))
            elif row_names is None:
                batch = f"{batch_name} of rank {rank}"
                bad_rows.append(BadRow(keys[row], batch, row, description=f"index {row} of {batch}"))
            elif place := re.fullmatch(r"(.+):([0-9]{1,18})", row_names[row]):
                bad_rows.append(BadRow(keys[row], place[1], int(place[2])))
            else:
                bad_rows.append(BadRow(keys[row], row_names[row], row, description=row_names[row]))
        return bad_rows

    def count_bytes(self) -> int:
        leaves = filter(tf.is_tensor, tf.nest.flatten(self.parts, expand_composites=True))
        return sum(
            int(tf.reduce_sum(tf.strings.length(leaf))) + leaf.shape.num_elements() * _BYTES_A_STRING
            if leaf.dtype == tf.string
            else leaf.shape.num_elements() * leaf.dtype.size
            for leaf in leaves
        )

    def arrays(self) -> Arrays:
        """Return the batch as arrays. Text becomes rows of bytes, padded with zeros."""
        found = {}
        for number, leaf in enumerate(filter(self._has_rows, tf.nest.flatten(self.parts))):
            dense = tf.sparse.to_dense(leaf) if isinstance(leaf, tf.SparseTensor) else leaf
            array = np.asarray(dense.to_tensor() if isinstance(dense, tf.RaggedTensor) else dense)
            if array.dtype.kind in "OSU":
                text = np.char.encode(array) if array.dtype.kind == "U" else array.astype(bytes)
                array = np.ascontiguousarray(text)[..., None].view(np.uint8)
            found[f"part-{number}"] = np.ascontiguousarray(array)
        return found

    def _has_rows(self, leaf: Any) -> bool:
        return bool(len(getattr(leaf, "shape", ())) and leaf.shape[0] == self.size)


@dataclass(slots=True)
class ReplayableBatch:
    function: MeasuredFunction
    batch: Batch
    rank: int
    live: Array
    """The rows that are not quarantined."""
    measurement: Measurement | None = None
    """The pass that training made. It is dropped once the step is applied, since it holds the gradients."""

    @property
    def size(self) -> int:
        return len(self.live)

    def rerun(self) -> Health:
        return self.measure(np.arange(self.size), np.empty(0, np.int64))

    @property
    def parts(self) -> tuple[Any, ...]:
        """The batch as it runs: a copy of a healthy row stands in for each quarantined one."""
        return self.batch.take_rows(self.live) if 0 < self.size < self.batch.size else self.batch.parts

    def numbers(self) -> Array:
        return np.asarray(self.batch.numbers()[self.live])

    def fingerprint(self) -> Fingerprint:
        assert self.measurement
        return self.function.fingerprint(self.measurement, self.parts)

    def share(self) -> tuple[list[Any], tuple[Any, ...]]:
        return self.measurement.before if self.measurement else self.function.moving_values(), self.parts

    def compute_share(self, share: tuple[list[Any], tuple[Any, ...]]) -> Fingerprint:
        return self.function.fingerprint_from(*share)

    def measure(self, rows: Array, filler: Array) -> Health:
        if not len(rows):
            return Health()
        # The user's loss knows no weights. Healthy rows count in it, as they would in any batch.
        filler = np.resize(filler, self.batch.size - len(rows)) if len(filler) else filler
        measured = self.function(self.batch.take_rows(self.live[np.append(rows, filler)]), is_local=True)
        measured.undo()
        return measured.health(len(rows) + len(filler))

    def describe_rows(self, rows: Array, healthy: Array, is_faulty: IsFaulty) -> list[BadRow]:
        return self.batch.describe_rows(self.live[rows], self.rank)

    def find_nonfinite_op(self, rows: Array, filler: Array) -> str | None:
        return None

    def replay_tensors(self) -> dict[str, Arrays]:
        return {"batch": self.batch.arrays()}
