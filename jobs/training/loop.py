"""The training loop."""

from time import perf_counter

from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.feed import Feed
from evenkeel.jobs.training.replayable_step import TrainingStep
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.jobs.training.validation import Validator
from evenkeel.monitor import Guard, Seconds


class Loop:
    """rows -> forward and backward -> exchange -> verdict -> update, AUC, checkpoints"""

    def __init__(self, trainer: Trainer, feed: Feed, guard: Guard) -> None:
        self._trainer, self._feed, self._guard = trainer, feed, guard
        self._scorer = Validator(trainer, guard)
        self._waited = self._updated = 0.0

    def run(self) -> None:
        """Returns when the run is finished and saved, or raises `RunEnded`."""
        self._guard.start()
        while True:
            if not self._is_over():
                self._step(self._guard.step)
            elif self._ends_healthy():
                return

    def _step(self, step: int) -> None:
        """After a fault the guard has chosen the next step, so there is nothing left to do here."""
        guard, scorer = self._guard, self._scorer
        rows = self._cleared_rows(step)
        if rows is None:
            return
        started = perf_counter()
        self._trainer.update(step, guard.learning_rate)
        self._updated = perf_counter() - started
        guard.applied()
        scorer.note_training_rows(step, rows)
        if not scorer.is_due(step):
            guard.end_step()
        elif evaluation := scorer.evaluate(step):
            guard.end_step(is_best=evaluation.best)

    def _cleared_rows(self, step: int) -> Rows | None:
        """Measure a step on all ranks without changing anything. None if the guard found a fault."""
        trainer, guard = self._trainer, self._guard
        started = perf_counter()
        rows, left_out = self._feed.rows(step), guard.quarantined(step)
        rows = rows[:0] if guard.skips(step) else rows.without(left_out)
        fed = perf_counter()
        health = trainer.compute(step, rows, left_out)
        computed = perf_counter()
        slots = trainer.share(
            guard.slot(health, Seconds(fed - started, computed - fed + self._updated, self._waited))
        )
        self._waited = perf_counter() - computed
        return rows if guard.clears(slots, TrainingStep(trainer, step, rows, left_out)) else None

    def _is_over(self) -> bool:
        trainer = self._trainer
        return self._guard.step > trainer.data.last_step or trainer.scoreboard.is_out_of_patience(
            trainer.job.train
        )

    def _ends_healthy(self) -> bool:
        """No step follows the last update to check it, so the last rows are measured once more."""
        last = self._guard.step - 1
        if self._cleared_rows(last) is None:
            return False
        is_unscored = self._trainer.data.validation and self._trainer.scoreboard.evaluated_step != last
        if is_unscored and not self._scorer.evaluate(last, may_be_best=False):
            return False
        return self._guard.finish()
