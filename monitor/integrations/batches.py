"""A batch from the user's own pipeline, and the rows in it."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash

from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.health.step_stats import Health
from evenkeel.monitor.integrations.forward_backward import MeasuredFunction, Measurement
from evenkeel.monitor.recovery.protocols import BadRow, Fingerprint, IsFaulty

_MAX_COLUMNS = 512


@dataclass(slots=True)
class Batch:
    """Any nest of tensors or arrays. Those as long as the first have one entry a row."""

    parts: tuple[Any, ...]
    names: Any
    size: int

    @classmethod
    def of(cls, parts: tuple[Any, ...], names: Any) -> "Batch":
        size = next(
            (leaf.shape[0] for leaf in tf.nest.flatten(parts) if len(getattr(leaf, "shape", ()))), None
        )
        if not size:
            raise InputError(
                "Pass the batch to guard.step after the function, as tensors or arrays with rows."
            )
        if names is not None and len(names) != size:
            raise InputError(f"row_names has {len(names)} names for a batch of {size} rows.")
        return cls(parts, names, size)

    def take_rows(self, rows: Array) -> tuple[Any, ...]:
        """Return a batch of the same size that repeats the given rows, so that nothing is traced again."""
        filled = np.resize(rows, self.size)

        def take(leaf: Any) -> Any:
            if not self._has_rows(leaf):
                return leaf
            return leaf[filled] if isinstance(leaf, np.ndarray) else tf.gather(leaf, filled)

        return tuple(tf.nest.map_structure(take, self.parts))

    def row_names(self) -> list[str]:
        names = np.asarray(self.names).tolist()
        return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names]

    def keys(self) -> Array:
        """Return a key for each row, from the rows' names, or else from their content."""
        if self.names is not None:
            rows = [label.encode() for label in self.row_names()]
        else:
            columns = list(self.arrays().values())
            rows = [b"".join(column[row].tobytes() for column in columns) for row in range(self.size)]
        return np.array([xxhash.xxh3_64_intdigest(row) >> 1 for row in rows], np.int64)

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
    measurement: Measurement | None
    """The pass that training made. It is dropped once the step is applied, since it holds the gradients."""

    @property
    def size(self) -> int:
        return len(self.live)

    def rerun(self) -> Health:
        return self.measure(np.arange(self.size), np.empty(0, np.int64))

    def numbers(self) -> Array:
        """Return the floating-point values. Of a wide part, such as an image, only each row's largest counts."""
        parts = (
            [
                own[self.live].reshape(self.size, -1)
                for own in self.batch.arrays().values()
                if own.dtype.kind == "f"
            ]
            if self.size
            else []
        )
        columns = [
            own if own.shape[1] <= _MAX_COLUMNS else np.abs(own).max(axis=1, keepdims=True) for own in parts
        ]
        return np.concatenate([np.empty((self.size, 0)), *columns], axis=1)

    def fingerprint(self) -> Fingerprint:
        assert self.measurement
        return self.measurement.fingerprint()

    def share(self) -> tuple[list[Any], tuple[Any, ...]]:
        parts = self.batch.take_rows(self.live) if 0 < self.size < self.batch.size else self.batch.parts
        return self.measurement.before if self.measurement else self.function.moving_values(), parts

    def compute_share(self, share: tuple[list[Any], tuple[Any, ...]]) -> Fingerprint:
        return self.function.fingerprint_from(*share)

    def measure(self, rows: Array, filler: Array) -> Health:
        if not len(rows):
            return Health()
        # The user's loss knows no weights. Healthy rows count in it, as they would in any batch.
        filler = np.resize(filler, self.batch.size - len(rows)) if len(filler) else filler
        measured = self.function(self.batch.take_rows(self.live[np.append(rows, filler)]))
        measured.undo()
        return measured.health(len(rows) + len(filler))

    def describe_rows(self, rows: Array, healthy: Array, is_faulty: IsFaulty) -> list[BadRow]:
        keys, row_names = (
            self.batch.keys().tolist(),
            None if self.batch.names is None else self.batch.row_names(),
        )
        bad_rows = []
        for row in self.live[rows].tolist():
            if row_names is None:
                description = f"index {row} of the batch of rank {self.rank}"
                bad_rows.append(
                    BadRow(keys[row], f"the batch of rank {self.rank}", row, description=description)
                )
            elif place := re.fullmatch(r"(.+):([0-9]{1,18})", row_names[row]):
                bad_rows.append(BadRow(keys[row], place[1], int(place[2])))
            else:
                bad_rows.append(BadRow(keys[row], row_names[row], row, description=row_names[row]))
        return bad_rows

    def find_nonfinite_op(self, rows: Array, filler: Array) -> str | None:
        return None

    def replay_tensors(self) -> dict[str, Arrays]:
        return {"batch": self.batch.arrays()}
