"""The end of an epoch of `fit`: validation, a check of the weights, and the logs of all ranks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from evenkeel.monitor.integrations.fit.epoch_logs import Logs, RankLogs, join_logs
from evenkeel.monitor.integrations.fit.inputs import FitInputs
from evenkeel.monitor.integrations.fit.trainer import CompiledSteps, FitTrainer
from evenkeel.monitor.integrations.fit.validation import Validation, describe_left_out
from evenkeel.monitor.integrations.keras_api import patched
from evenkeel.monitor.integrations.stage import Session


class EpochCheck:
    """Collects what one epoch measured on this rank. `evaluate` is the model's own method."""

    def __init__(
        self, session: Session, compiled: CompiledSteps, inputs: FitInputs, evaluate: Callable[..., Any]
    ) -> None:
        self._session, self._comm, self._inputs = session, session.comm, inputs
        self._model, self._test_step, self._evaluate = compiled.model, compiled.evaluation, evaluate
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.rows = 0
        """How many rows this rank has trained on in the epoch."""
        self._training_logs: RankLogs | None = None
        self._validation: tuple[Validation, RankLogs, dict[str, Any]] | None = None

    def validate(self, training_logs: Logs, options: dict[str, Any]) -> Any:
        """Run Keras' validation with its `options`, and return this rank's logs."""
        model = self._model
        self._training_logs = RankLogs.capture(model, training_logs, self.rows)
        validation = Validation(model, self._test_step, self._inputs, self._comm.rank)
        with self._session.in_phase("evaluating"), patched(model, "test_function", validation.test_function):
            logs = self._evaluate(**options)
        self._validation = validation, RankLogs.capture(model, logs, validation.rows), options
        return logs

    def check(self, trainer: FitTrainer, logs: Logs, *, is_last: bool) -> None:
        """Train again after any fault of the weights, and then update `logs` to those of all ranks. Collective."""
        trainer.stage.wait_for_ranks()
        rollbacks = self._session.status.rollbacks
        trainer.retrain_until(
            lambda: self._check_weights(trainer, is_last=is_last), lambda: self._measure_again(trainer)
        )
        mine = self._training_logs or RankLogs.capture(self._model, trainer.logs, self.rows)
        has_bad_rows = self._validation and self._validation[0].bad_rows
        if self._comm.world_size > 1 or has_bad_rows or self._session.status.rollbacks > rollbacks:
            by_rank = self._comm.all_gather_object((mine, self._validation and self._validation[1]))
            training, validation = (join_logs(self._model, list(own)) for own in zip(*by_rank, strict=True))
            logs.update(training | {f"val_{key}": value for key, value in validation.items()})

    def _measure_again(self, trainer: FitTrainer) -> None:
        self._training_logs = None
        if self._validation:
            self.validate(trainer.logs, self._validation[2] | {"callbacks": None, "verbose": 0})

    def _check_weights(self, trainer: FitTrainer, *, is_last: bool) -> bool:
        """Check the weights, and closely if no step follows or validation has failed. Return False after a rollback."""
        guard, validation = trainer.stage.guard, self._validation[0] if self._validation else None
        # A finite loss does not prove finite weights: on some processors ReLU turns NaN into zero.
        is_finite = all(
            self._comm.all_gather_object(bool(np.isfinite(trainer.stage.state.weight_norms()).all()))
        )
        found = self._comm.all_gather_object(
            (validation.bad_rows, validation.has_bad_inputs) if validation else ([], False)
        )
        rows = {row.key: row for own, _ in found for row in own}
        new = guard.unreported("validation", list(rows))
        if (is_last or new) and not trainer.check_last_step():
            return False
        if (new or not is_finite) and not guard.state_is_sound():
            return False
        if new:
            has_bad_inputs = any(flag for _, flag in found)
            incident = describe_left_out(
                guard.step - 1, [rows[key] for key in new], has_bad_inputs=has_bad_inputs
            )
            guard.report_left_out("validation", new, incident)
        return True
