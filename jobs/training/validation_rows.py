"""Finds out why the model gives NaN or infinity for some validation rows: the rows, or the weights."""

from dataclasses import dataclass

import numpy as np

from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.training.replayable_step import describe_row
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.monitor import Guard, InputError
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.formatting import counted, list_evidence, list_rows
from evenkeel.monitor.health.statistics import range_excess
from evenkeel.monitor.journal.events import Incident, Row
from evenkeel.monitor.recovery.messages import place_of
from evenkeel.monitor.recovery.protocols import BadRow

_MIN_EXCESS = 2.0


@dataclass(frozen=True)
class FailedRows:
    """What the experiments showed about validation rows whose predictions are not finite."""

    set_name: str
    bad_rows: list[BadRow]
    """The rows that are at fault themselves."""
    innocent: int
    """The number of rows that fail only on the present weights."""
    is_training_healthy: bool
    evidence: tuple[str, ...]
    tasks: list[str]
    """The tasks whose predictions are not finite."""

    def incidents(self, step: int, total: int) -> list[Incident]:
        """Return an incident for each cause. `total` counts all new failing rows, also those that were not examined."""
        found = []
        ending = [
            *list_evidence(self.evidence),
            "Such rows do not count in the metrics. Their number is reported as left_out_rows.",
        ]
        common = {"step": step, "tensor": "predictions", "evidence": list(self.evidence)}
        common["task"] = self.tasks[0] if len(self.tasks) == 1 else None
        for count, cause in ((len(self.bad_rows), "data"), (self.innocent, "divergence")):
            count = count if self.bad_rows and self.innocent else count and total
            heading = f"step {step}: the model gives NaN or infinity for {counted(count, 'row')}"
            heading += f" of the set {self.set_name}"
            heading += f", in the task {' and '.join(self.tasks)}" if self.tasks else ""
            if count and cause == "data":
                lines = [
                    f"{heading}:",
                    *list_rows(list(map(place_of, self.bad_rows)), count),
                    *ending,
                    "Training is not affected.",
                ]
                rows = [Row(file=row.file, line=row.line, column=row.column) for row in self.bad_rows]
                found.append(
                    {"cause": cause, "action": "quarantine", "rows": rows, "message": "\n".join(lines)}
                )
            elif count:
                lines = [
                    f"{heading}. The weights cause it, and not the rows.",
                    *ending,
                    "The model will fail on such rows in use.",
                ]
                found.append({"cause": cause, "action": "notice", "message": "\n".join(lines)})
        return [Incident.model_validate(common | own) for own in found]


def examine_failed_rows(trainer: Trainer, guard: Guard, set_name: str, keys: list[int]) -> FailedRows | None:
    """Run the rows on fresh weights, and training rows on the present ones. Collective.

    Return None if a pending save was faulty, and recovery has run instead.
    """
    data, row_set = trainer.data, trainer.data.validation[set_name].rows
    rows = row_set.read(np.array(keys))
    training = data.sample_training_rows().without(guard.quarantined(guard.step))
    is_healthy = ~_fails(trainer, training)
    fails_fresh = guard.on_fresh_weights(lambda: _fails(trainer, rows))
    if fails_fresh is None:
        return None
    is_extreme = range_excess(rows.numbers, training.numbers) >= _MIN_EXCESS
    bad = rows[fails_fresh | is_extreme]
    features = (
        _features_at_fault(trainer, bad, training[is_healthy][:1])
        if len(bad) and is_healthy.any()
        else [None] * len(bad)
    )
    bad_rows = [
        describe_row(row_set, data.layout, key, feature)
        for key, feature in zip(bad.keys.tolist(), features, strict=True)
    ]
    evidence = [
        f"On the same weights, {is_healthy.sum():,} of {len(training):,} training rows get a finite prediction.",
        f"On fresh weights, {fails_fresh.sum():,} of {len(rows):,} failing rows of the set {set_name} fail too.",
    ]
    if count := int((is_extreme & ~fails_fresh).sum()):
        evidence.append(
            f"Of the others, {count:,} have an input far beyond the range of its column in training."
        )
    tasks = _failing_tasks(trainer, rows) or list(dict.fromkeys(filter(None, (row.task for row in bad_rows))))
    return FailedRows(
        set_name, bad_rows, len(rows) - len(bad), bool(is_healthy.mean() > 0.5), tuple(evidence), tasks
    )


def check_serving_values(trainer: Trainer) -> None:
    """Raise `InputError` if the serving values make most predictions NaN, which training never sees. Collective."""
    layout = trainer.data.layout
    if not layout.serving_values:
        return
    rows = trainer.data.sample_training_rows()
    is_healthy = ~_fails(trainer, rows)
    failing = int((_fails(trainer, rows.as_served(layout)) & is_healthy).sum())
    if 2 * failing > is_healthy.sum():
        raise InputError(
            f"With the `serving_value` of {' and '.join(layout.serving_values)}, the model gives NaN or infinity for "
            f"{failing:,} of {is_healthy.sum():,} training rows that are healthy with their own. Choose another value."
        )


def _failing_tasks(trainer: Trainer, rows: Rows) -> list[str]:
    names = list(trainer.data.layout.tasks)
    if not names:
        return []
    outputs = trainer.predict(rows)["tasks"].T
    return [name for name, own in zip(names, outputs, strict=True) if not np.isfinite(own).all()]


def _fails(trainer: Trainer, rows: Rows) -> Array:
    """Return which rows fail on every rank, so that one wrong rank cannot make a row look bad."""
    predictions = trainer.predict(rows)
    mine = ~(np.isfinite(predictions["output"]) & np.isfinite(predictions["loss"]))
    return np.asarray(np.all(trainer.comm.all_gather_object(mine), axis=0))


def _features_at_fault(trainer: Trainer, rows: Rows, donor: Rows) -> list[str | None]:
    """Return for each row the one feature whose value from a healthy row fixes it."""
    layout, fixes = trainer.data.layout, {}
    for name in layout.spans:
        mixed = rows[np.arange(len(rows))]
        mixed.cells(layout, name)[:] = donor.cells(layout, name)
        fixes[name] = ~_fails(trainer, mixed)
    by_row = ([name for name in fixes if fixes[name][row]] for row in range(len(rows)))
    return [names[0] if len(names) == 1 else None for names in by_row]
