"""One rank's share of a step, which diagnosis can run again after a fault."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenkeel.jobs.data.features import Layout, Rows
from evenkeel.jobs.data.row_set import RowSet
from evenkeel.jobs.execution.nan_origin import first_nonfinite
from evenkeel.jobs.execution.network import PassResult
from evenkeel.jobs.models.batches import Batch, SplitBatch, concat_rows
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.monitor import Health
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.recovery.protocols import BadRow, Fingerprint, IsFaulty
from evenkeel.monitor.recovery.spot_checks import fingerprint_of

# Trying every column costs a run each, so later rows try only the columns that earlier ones blamed.
_ROWS_THAT_TRY_EVERY_COLUMN = 4
_ROWS_FOR_AN_EAGER_RUN = 16


@dataclass
class TrainingStep:
    trainer: Trainer
    step: int
    own: Rows
    quarantined: Array
    reads_other_rows: bool = True
    """False for rows that were picked for an experiment, and are no step of the run."""
    split: SplitBatch | None = None
    """The batch that training ran, if the ranks divided the step's work."""

    @property
    def is_divided(self) -> bool:
        return self.split is not None and self.split.messages is not None

    @cached_property
    def rows(self) -> Rows:
        """The rank's own rows, and those that the step takes negatives from, since they can be bad too."""
        rank, own = self.trainer.comm.rank, self.own
        return (
            concat_rows(own, self.trainer.batcher.extra_rows(self.step, own, self.quarantined, rank))
            if len(own) and self.reads_other_rows
            else own
        )

    @property
    def size(self) -> int:
        return len(self.rows)

    def rerun(self) -> Health:
        return self._health(self._batch(), len(self.own)) if len(self.own) else Health()

    def rerun_divided(self) -> Health:
        split = self.trainer.split_batch(self.step, self.own, self.quarantined)
        if split:
            return self._health(split, len(self.own))
        self.trainer.run_without_rows(self.own, split)
        return Health()

    def measure(self, rows: Array, filler: Array) -> Health:
        """Run the rows in as many batches as they need, and return the worst result."""
        turns = np.array_split(rows, max(1, -(-len(rows) // self.trainer.capacity)))
        return _worst([self._measure(self.rows[turn], self.rows[filler]) for turn in turns])

    def numbers(self) -> Array:
        return self.rows.numbers

    def describe_rows(self, rows: Array, healthy: Array, is_faulty: IsFaulty) -> list[BadRow]:
        data, bad_rows = self.trainer.data, []
        blamed: dict[str, None] = {}
        for number, row in enumerate(rows.tolist()):
            candidates = data.layout.spans if number < _ROWS_THAT_TRY_EVERY_COLUMN else blamed
            feature = (
                self._feature_at_fault(row, list(candidates), healthy, is_faulty) if len(healthy) else None
            )
            if feature:
                blamed[feature] = None
            bad_rows.append(describe_row(data.train, data.layout, int(self.rows.keys[row]), feature))
        return bad_rows

    def find_nonfinite_op(self, rows: Array, filler: Array) -> str | None:
        trainer = self.trainer
        size = max(len(rows), min(_ROWS_FOR_AN_EAGER_RUN, trainer.capacity))
        batch = trainer.batcher.isolated_batch(self.step, self.rows[rows], self.rows[filler], size)
        return first_nonfinite(
            trainer.network, trainer.embeddings.look_up(batch.ids), batch, trainer.seed_of(self.step)
        )

    def replay_tensors(self) -> dict[str, Arrays]:
        if not len(self.own):
            return {}
        trainer, batch = self.trainer, self._batch()
        seed = np.array([trainer.seed_of(self.step)])
        weights = {"dense": trainer.weights.dense, "state": trainer.weights.state}
        return {
            "batch": {field: getattr(batch, field) for field in Batch.__slots__} | {"seed": seed},
            "weights": {name: array.copy() for name, array in weights.items()}
            | {"embedded": trainer.embeddings.look_up(batch.ids)},
        }

    def fingerprint(self) -> Fingerprint:
        assert self.trainer.last_result
        return _fingerprint(self.trainer.last_result)

    def share(self) -> tuple[int, int, Batch | None]:
        return self.step, self.trainer.comm.rank, (self.split or self._batch()) if len(self.own) else None

    def compute_share(self, share: tuple[int, int, Batch | None]) -> Fingerprint:
        step, rank, batch = share
        return (
            Fingerprint(0, 0, 0)
            if batch is None
            else _fingerprint(self.trainer.forward_backward(step, batch, rank))
        )

    def with_feature(self, row: int, lender: int, feature: str) -> Rows:
        """Return a copy of a row in which one feature has another row's value."""
        layout, mixed = self.trainer.data.layout, self.rows[np.array([row])]
        mixed.cells(layout, feature)[0] = self.rows.cells(layout, feature)[lender]
        return mixed

    def _batch(self) -> Batch:
        return self.trainer.batcher.batch(self.step, self.own, self.quarantined)

    def _health(self, batch: Batch, live: int) -> Health:
        return self.trainer.measure_health(self.trainer.forward_backward(self.step, batch), batch, live)[0]

    def _measure(self, rows: Rows, filler: Rows) -> Health:
        if not len(rows):
            return Health()
        trials = self.trainer.batcher.isolated_batches(self.step, rows, filler)
        return _worst([self._health(batch, len(rows)) for batch in trials])

    def _feature_at_fault(
        self, row: int, features: list[str], healthy: Array, is_faulty: IsFaulty
    ) -> str | None:
        """Return the one feature whose healthy value fixes the row, or whose value breaks a healthy row."""
        filler = self.rows[healthy]

        def fails_with(base: int, lender: int, feature: str) -> bool:
            return is_faulty(self._measure(self.with_feature(base, lender, feature), filler))

        donor = int(healthy[0])
        suspects = [feature for feature in features if not fails_with(row, donor, feature)]
        if len(suspects) > 1:
            suspects = [feature for feature in suspects if fails_with(donor, row, feature)]
        return suspects[0] if len(suspects) == 1 else None


def describe_row(rows: RowSet, layout: Layout, key: int, feature: str | None) -> BadRow:
    """Name a row, and the feature or the task's label that is at fault, if one is."""
    column, value = rows.cell(key, feature) if feature else (None, None)
    return BadRow(key, *rows.place(key), column, value, task=layout.task_of_label.get(feature or ""))


def _fingerprint(result: PassResult) -> Fingerprint:
    # An output that is not finite need not show in the loss.
    loss = float(result.loss) if np.isfinite(result.outputs).all() else math.nan
    return fingerprint_of(loss, [result.dense_grads, result.embedding_grads])


def _worst(healths: list[Health]) -> Health:
    for health in healths:
        if (
            health.nonfinite_predictions
            or not math.isfinite(health.loss + health.gradient_norm)
            or health.nonfinite_state
        ):
            return health
    steepest = max(health.gradient_norm for health in healths)
    return max(healths, key=lambda health: health.loss)._replace(
        gradient_norm=steepest, statistics_growth=max(health.statistics_growth for health in healths)
    )
