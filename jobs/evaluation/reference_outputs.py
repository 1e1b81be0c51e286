"""A few rows and a custom model's outputs for them, stored with a checkpoint.

Weights mean nothing without the code that reads them, and that code can import anything. So whatever loads the
checkpoint computes the outputs again, and knows from them whether it has the function that was trained.
"""

import base64
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.jobs.data.features import Layout, Rows
from evenkeel.jobs.evaluation.predictor import Predictor
from evenkeel.jobs.execution.weights import Weights
from evenkeel.monitor.checkpoints.format import MODEL_KEY, Notes
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

REFERENCE_KEY = "reference_outputs"
_MAX_ROWS, _MIN_ROWS, _MAX_VALUES = 64, 8, 8192

# How far rounding may move an output, relative to its size. A GPU multiplies float32 with 10 bits of precision.
_TOLERANCE, _GPU_TOLERANCE, _16_BIT_TOLERANCE = 1e-4, 1e-2, 5e-2
_ABSOLUTE_TOLERANCE = 1e-6
# To see how much the model amplifies rounding, its weights are moved by about 16 units in the last place.
_JITTER, _JITTER_RUNS = 2e-6, 4
_REPEATS, _NOISE_MARGIN = 3, 3.0


@dataclass(frozen=True, kw_only=True)
class ReferenceOutputs:
    rows: Rows
    outputs: Array
    """The outputs, with a column for each task. Values that are not finite are not compared."""
    noise: Array
    """For each column, the root mean square of the change from one call to the next. It is zero for most models."""
    tolerance: float
    batch_size: int
    """The batch size that gave the outputs. It matters for a model that mixes its rows."""

    @classmethod
    def measure(cls, predictor: Predictor, rows: Rows, embedded: Array) -> "ReferenceOutputs | None":
        """Compute the outputs of the rows, or of a subset if a bad row breaks the batch. Return None if all fail."""
        for size in (len(rows), len(rows) // 4, 1):
            for start in range(0, len(rows), size)[:4] if size else ():
                part = slice(start, start + size)
                # An assertion in the model may reject a row that training has not reached yet.
                with suppress(InputError):
                    outputs = _compute(predictor, rows[part], embedded[part])
                    if np.isfinite(outputs).any():
                        return cls(
                            rows=rows[part],
                            outputs=outputs,
                            noise=_measure_noise(predictor, rows[part], embedded[part], outputs),
                            tolerance=_find_tolerance(predictor),
                            batch_size=predictor.rows,
                        )
        return None

    def find_difference(self, predictor: Predictor, weights: Weights, embedded: Array) -> str | None:
        """Describe how the model's outputs differ from these, or return None if rounding or noise explains it."""
        if predictor.rows != self.batch_size:
            predictor = predictor.with_batch_size(self.batch_size)
        is_known = np.isfinite(self.outputs)

        def compute(own: Array = embedded) -> Array:
            return np.where(is_known, _compute(predictor, self.rows, own), 0).astype(np.float64)

        stored, found = np.where(is_known, self.outputs, 0).astype(np.float64), compute()
        gaps = np.where(np.isfinite(found), np.abs(found - stored), np.inf)
        sizes = np.abs(stored) + np.median(np.abs(stored), axis=0)
        allowed = max(self.tolerance, _find_tolerance(predictor)) * sizes + _ABSOLUTE_TOLERANCE
        is_noise = _root_mean_square(gaps, is_known) <= _NOISE_MARGIN * self.noise
        is_wrong = (gaps > allowed) & ~is_noise
        # Only deterministic outputs are jittered. Otherwise new randomness would be mistaken for rounding.
        if is_wrong.any() and np.isfinite(found).all() and np.array_equal(compute(), found):
            dense, random = weights.dense.copy(), np.random.default_rng(0)
            try:
                for _ in range(_JITTER_RUNS):
                    weights.dense[:] = _jitter(dense, random)
                    is_wrong &= ~(
                        gaps <= allowed + _NOISE_MARGIN * np.abs(compute(_jitter(embedded, random)) - found)
                    )
            finally:
                weights.dense[:] = dense
        if not is_wrong.any():
            return None
        worst = np.unravel_index(np.where(is_wrong, gaps, -1).argmax(), gaps.shape)
        return (
            f"{is_wrong.any(axis=1).sum()} of the {len(self.rows)} rows that were stored with the checkpoint get "
            f"other outputs, such as {found[worst]:.6g} in place of {stored[worst]:.6g}"
        )

    def in_layout(self, before: Layout, now: Layout) -> "ReferenceOutputs":
        """Return the same rows for a model that has gained features, which are blank, or tasks, which are unknown."""
        rows = Rows.blank(now, len(self.rows))
        for name in before.features.keys() & now.features.keys():
            old, new = self.rows.cells(before, name), rows.cells(now, name)
            width = min(old.shape[1], new.shape[1])
            new[:, :width] = old[:, :width]
        # The output of a parent without tasks becomes the first task.
        columns = [list(now.tasks).index(name) for name in before.tasks] or [0]
        noise = np.zeros(max(1, len(now.tasks)))
        outputs = np.full((len(rows), len(noise)), np.nan, np.float32)
        outputs[:, columns], noise[columns] = self.outputs, self.noise
        return replace(self, rows=rows, outputs=outputs, noise=noise)

    def to_notes(self) -> Notes:
        arrays = {"ids": self.rows.ids, "numbers": self.rows.numbers, "outputs": self.outputs}
        return {
            "rows": len(self.rows),
            **{name: base64.b64encode(own.tobytes()).decode() for name, own in arrays.items()},
            "noise": self.noise.tolist(),
            "tolerance": self.tolerance,
            "batch_size": self.batch_size,
        }

    @classmethod
    def from_notes(cls, notes: Notes) -> "ReferenceOutputs | None":
        """Read a checkpoint's notes. Those of a built-in model, or of an earlier release, have no outputs."""
        if not (stored := notes.get(MODEL_KEY, {}).get(REFERENCE_KEY)):
            return None
        count = stored["rows"]

        def decode(name: str, dtype: Any) -> Array:
            values = np.frombuffer(base64.b64decode(stored[name]), dtype)
            return values.reshape(count, len(values) // count).copy()

        ids, numbers = decode("ids", np.int32), decode("numbers", np.float32)
        return cls(
            rows=Rows(
                np.arange(count), ids, numbers, np.zeros(count, np.float32), np.ones(count, np.float32)
            ),
            outputs=decode("outputs", np.float32),
            noise=np.array(stored["noise"]),
            tolerance=stored["tolerance"],
            batch_size=stored["batch_size"],
        )


def count_reference_rows(layout: Layout, batch_size: int) -> int:
    """Return how many rows to store. Wide rows would swell every manifest, so there are fewer of them."""
    fitting = _MAX_VALUES // (layout.id_width + layout.number_width)
    return min(_MAX_ROWS, max(_MIN_ROWS, fitting), batch_size)


def _compute(predictor: Predictor, rows: Rows, embedded: Array) -> Array:
    found = predictor.predict_embedded(replace(rows, labels=np.zeros_like(rows.labels)), embedded)
    return np.asarray(found.get("tasks", found["output"]), np.float32).reshape(len(rows), -1)


def _measure_noise(predictor: Predictor, rows: Rows, embedded: Array, outputs: Array) -> Array:
    """Run the rows again in other places of the batch, since seeded dropout goes by the place."""
    noise = np.zeros(outputs.shape[1])
    for shift in range(1, _REPEATS + 1):
        order = np.roll(np.arange(len(rows)), shift)
        again, before = _compute(predictor, rows[order], embedded[order]), outputs[order]
        is_known = np.isfinite(again) & np.isfinite(before)
        changes = np.where(is_known, again, 0).astype(np.float64) - np.where(is_known, before, 0)
        noise = np.maximum(noise, _root_mean_square(changes, is_known))
    return noise


def _root_mean_square(values: Array, is_known: Array) -> Array:
    return np.asarray(np.sqrt((values**2).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)))


def _jitter(values: Array, random: np.random.Generator) -> Array:
    return values * (1 + _JITTER * random.standard_normal(values.shape, np.float32))


def _find_tolerance(predictor: Predictor) -> float:
    if predictor.has_16_bit_floats:
        return _16_BIT_TOLERANCE
    return _GPU_TOLERANCE if tf.config.get_visible_devices("GPU") else _TOLERANCE
