"""Validation inside `fit`. A row on which the loss or the predictions are not finite does not count, and is named."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.formatting import counted, list_rows
from evenkeel.monitor.integrations.batches import Batch
from evenkeel.monitor.integrations.fit.batch_log import END_OF_DATA
from evenkeel.monitor.integrations.fit.inputs import FitInputs
from evenkeel.monitor.integrations.keras_api import steps_per_execution
from evenkeel.monitor.integrations.measured_function import Measurement
from evenkeel.monitor.integrations.step_functions import EvaluationStep
from evenkeel.monitor.journal.events import Incident, Row
from evenkeel.monitor.recovery.bisection import bisect_rows
from evenkeel.monitor.recovery.messages import place_of
from evenkeel.monitor.recovery.protocols import BadRow

_ROWS_IN_AN_EVENT = 1000


class Validation:
    """One pass over this rank's validation rows. `test_function` takes the place of the model's."""

    def __init__(self, model: Any, function: EvaluationStep, inputs: FitInputs, rank: int) -> None:
        self.rows = 0
        """How many rows were evaluated."""
        self.bad_rows: list[BadRow] = []
        self.has_bad_inputs = False
        """Whether one of `bad_rows` holds a value that is not finite."""
        self._model, self._function, self._inputs, self._rank = model, function, inputs, rank
        self._logs: dict[str, Any] = {}
        self._batches = 0

    def test_function(self, iterator: Any) -> dict[str, Any]:
        repeat_until_end(
            steps_per_execution(self._model),
            lambda: self._evaluate(self._inputs.validation_batch(next(iterator))),
        )
        return self._logs

    def _evaluate(self, batch: Batch) -> None:
        self._batches += 1
        measured, rows = self._function(batch.parts), batch.size
        if _is_faulty(measured):
            measured.undo()
            self._logs = self._logs or measured.result
            good = self._find_good_rows(batch)
            bad, rows = np.setdiff1d(np.arange(batch.size), good), len(good)
            self.bad_rows += batch.describe_rows(bad, self._rank, f"validation batch {self._batches}")
            self.has_bad_inputs |= not np.isfinite(batch.numbers()[bad]).all()
            if not rows:
                return
            measured = self._function(batch.select_rows(good))
        self._logs, self.rows = measured.result, self.rows + rows

    def _find_good_rows(self, batch: Batch) -> Array:
        def fails(rows: Array) -> bool:
            measured = self._function(batch.take_rows(rows))
            measured.undo()
            return _is_faulty(measured)

        finite = np.flatnonzero(np.isfinite(batch.numbers()).all(axis=1))
        if not len(finite) or (len(finite) < batch.size and not fails(finite)):
            return finite
        found = bisect_rows(batch.size, lambda rows, filler: fails(np.append(rows, filler)))
        return np.sort(found.healthy)


def repeat_until_end(count: int, run: Callable[[], None]) -> None:
    """Run the steps of one execution. The end of the data is passed on to Keras only if it comes before the first."""
    for number in range(count):
        try:
            run()
        except END_OF_DATA:
            if not number:
                raise
            return


def describe_left_out(step: int, rows: list[BadRow], *, has_bad_inputs: bool) -> Incident:
    """Report validation rows. They are blamed only for what they hold: sound weights may still overflow on them."""
    why = (
        "Inputs or labels among them are not finite."
        if has_bad_inputs
        else "Their inputs are finite, and so are the weights and the last training step."
    )
    lines = [
        f"step {step}: the loss or the predictions are NaN or infinity for {counted(len(rows), 'validation row')}:",
        *list_rows(list(map(place_of, rows[:_ROWS_IN_AN_EVENT])), len(rows)),
        f"{why} Such rows do not count in the validation metrics. Training is left alone.",
    ]
    return Incident(
        step=step,
        tensor="loss",
        cause="data",
        action="quarantine" if has_bad_inputs else "notice",
        rows=[Row(file=row.file, line=row.line) for row in rows[:_ROWS_IN_AN_EVENT]],
        evidence=[why],
        message="\n".join(lines),
    )


def _is_faulty(measured: Measurement) -> bool:
    loss, _, spread = measured.numbers[:3]
    return not math.isfinite(loss + spread)
