"""The training loop."""

from time import perf_counter

from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.feed import Feed
from evenkeel.jobs.training.replayable_step import TrainingStep
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.jobs.training.validation import Validator
from evenkeel.jobs.training.validation_rows import check_serving_values
from evenkeel.monitor import Guard, Seconds


class Loop:
    """Each step reads rows, computes and exchanges gradients, and applies them only if the guard finds no fault."""

    def __init__(self, trainer: Trainer, feed: Feed, guard: Guard, validator: Validator) -> None:
        self._trainer, self._feed, self._guard = trainer, feed, guard
        self._validator = validator
        self._waited = self._updated = 0.0

    def run(self) -> None:
        """Train until the run is finished and saved, or raise `RunEnded`. The guard must have started."""
        check_serving_values(self._trainer)
        while True:
            if not self._is_over():
                self._step(self._guard.step)
            elif self._ends_healthy():
                return

    def _step(self, step: int) -> None:
        """Run one step. If it has a fault, the guard recovers and chooses the next step."""
        guard, validator = self._guard, self._validator
        rows = self._checked_rows(step)
        if rows is None:
            return
        started = perf_counter()
        self._trainer.update(step, guard.learning_rate)
        self._updated = perf_counter() - started
        guard.applied()
        validator.note_training_rows(step, rows)
        if not validator.is_due(step):
            guard.end_step()
        elif evaluation := validator.evaluate(step):
            guard.end_step(is_best=evaluation.best)

    def _checked_rows(self, step: int) -> Rows | None:
        """Measure a step on all ranks without changing anything. Return its rows, or None after a fault."""
        trainer, guard = self._trainer, self._guard
        started = perf_counter()
        rows, quarantined = self._feed.rows(step), guard.quarantined(step)
        rows = rows[:0] if guard.skips(step) else rows.without(quarantined)
        fed = perf_counter()
        waited_before = trainer.waited_seconds
        health = trainer.compute(step, rows, quarantined)
        computed = perf_counter()
        # Otherwise a rank that waits for a straggler's rows would look as slow as the straggler.
        waited = trainer.waited_seconds - waited_before
        seconds = Seconds(fed - started, computed - fed - waited + self._updated, self._waited + waited)
        slots = trainer.exchange_gradients(guard.slot(health, seconds))
        self._waited = perf_counter() - computed
        attempt = TrainingStep(trainer, step, rows, quarantined, split=trainer.last_split_batch)
        return rows if guard.clears(slots, attempt, is_last_step_again=step < guard.step) else None

    def _is_over(self) -> bool:
        trainer = self._trainer
        return self._guard.step > trainer.data.last_step or trainer.evaluations.is_out_of_patience(
            trainer.job.train
        )

    def _ends_healthy(self) -> bool:
        """Check, evaluate and save the final weights. No step follows them, so the last rows are run once more."""
        last = self._guard.step - 1
        if self._checked_rows(last) is None:
            return False
        needs_evaluation = self._trainer.data.validation and self._trainer.evaluations.evaluated_step != last
        if needs_evaluation and not self._validator.evaluate(last, may_be_best=False):
            return False
        check_serving_values(self._trainer)
        return self._guard.finish()
