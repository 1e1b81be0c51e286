"""Trains the steps of one `fit`, and trains again those that a rollback has lost."""

from collections.abc import Callable
from typing import Any

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.integrations import keras_api
from evenkeel.monitor.integrations.batches import Batch
from evenkeel.monitor.integrations.fit.batch_log import BatchLog
from evenkeel.monitor.integrations.fit.epoch_logs import Logs
from evenkeel.monitor.integrations.fit.replay import FitTrials, SettingsLog
from evenkeel.monitor.integrations.fit.weight_changes import WeightChanges
from evenkeel.monitor.integrations.keras_state import KerasState
from evenkeel.monitor.integrations.optimizers import refuse_unsupported_optimizer
from evenkeel.monitor.integrations.stage import Session, Stage
from evenkeel.monitor.integrations.step_functions import EvaluationStep, TrainStep
from evenkeel.monitor.journal.events import Notice


class CompiledSteps:
    """The traced steps of a model. Like Keras' own, they serve every `fit` until the model is compiled again."""

    def __init__(self, model: Any, session: Session) -> None:
        if not (getattr(model, "compiled", False) or getattr(model, "_is_compiled", False)):
            raise InputError("guard.fit needs the model compiled. Call model.compile first.")
        if model.optimizer is not None:
            refuse_unsupported_optimizer(model.optimizer)
        self.model, self._session, self._compilation = model, session, keras_api.compilation_of(model)
        self.evaluation = EvaluationStep(model, session.rates)
        self._training: list[tuple[Any, TrainStep]] = []

    def is_current(self) -> bool:
        return keras_api.compilation_of(self.model) is self._compilation

    def training(self, signature: Any, example: Batch) -> TrainStep:
        function = next((own for known, own in self._training if known == signature), None)
        if function is None:
            function = TrainStep(self.model, signature, self._session.rates, self._session.comm)
            function.prepare(example.parts)
            self._training.append((signature, function))
        return function


class FitTrainer:
    """Keeps the weights up to date with the batches that Keras has asked for. Making one is collective."""

    def __init__(
        self,
        session: Session,
        function: TrainStep,
        state: KerasState,
        batches: BatchLog,
        *,
        planned_steps: int | None,
        is_shuffled: bool,
    ) -> None:
        self._session, self._function, self._batches = session, function, batches
        self.settings = SettingsLog(state, function.controls)
        self.weight_changes = WeightChanges(state, function.controls, session.status)
        trials = FitTrials(function, state, batches, self.settings, session.comm, is_shuffled=is_shuffled)
        steps = min(session.comm.all_gather_object(planned_steps or 0)) or None
        self.stage = Stage(session, state, steps=steps, is_adversarial=function.is_adversarial, trials=trials)
        self.logs: Logs = {}
        """The logs of the last step that was applied."""

    def catch_up(self, *, is_new: bool = False) -> None:
        """Train until the weights hold every step that Keras has asked for. With `is_new`, the last has not run."""
        stage, batches, function = self.stage, self._batches, self._function
        while (number := stage.guard.step) <= batches.handed:
            if is_new:
                is_new, record = False, lambda measured: self.settings.record(batches.handed, measured)
            else:
                record = None
                self._prepare_replay(number)
            if step := stage.attempt(function, batches.get(number), on_measured=record):
                if step.measurement:
                    function.apply(step.measurement)
                    self.logs = function.logs_of(step.measurement)
                stage.end_step()

    def retrain_until(self, passes: Callable[[], bool], after: Callable[[], None] = lambda: None) -> None:
        """Between two steps, train the lost ones again whenever a check rolls back, and call `after` each time.

        Callbacks may have changed the settings since the last step, and the next one must find them so.
        """
        settings = self.settings.read()
        while not passes():
            self.catch_up()
            self.settings.assign(settings)
            after()

    def check_last_step(self) -> bool:
        """Run the last batch once more, on the weights that it led to. Return False after a rollback."""
        stage, last = self.stage, self._batches.handed
        while stage.guard.step > last:
            if stage.attempt(self._function, self._batches.get(last), is_last_step_again=True):
                return True
        return False

    def _prepare_replay(self, number: int) -> None:
        self.settings.apply(number)
        if self.weight_changes.take_lost(number):
            message = (
                f"A callback changed the model's weights after step {number - 1}. The rollback went back before that, "
                "and callbacks are not called again, so the change is lost. To keep it, make it between two calls of "
                "guard.fit."
            )
            self.stage.guard.publish(Notice(message=message))
        if self._batches.position_of(number)[1] == 0:
            self._function.models[0].reset_metrics()
        if self._batches.is_lost(number) and not self._batches.is_lost(number + 1):
            self._session.notify(
                "A generator cannot be read again, so recent batches stood in for the oldest steps that the rollback "
                "lost. Pass arrays or a tf.data.Dataset, or save more often."
            )
