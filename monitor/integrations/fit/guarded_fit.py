"""One call of `guard.fit`.

Keras' own `fit` runs the epochs and the callbacks, and asks this module for each step. So callbacks see every epoch
and batch once, whatever recovery does: after a rollback, the lost steps are trained again inside the call for the
step that failed. A resume lets Keras run from its first epoch, and passes over the steps that the checkpoint holds.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.integrations import keras_api
from evenkeel.monitor.integrations.batches import Batch
from evenkeel.monitor.integrations.fit.batch_log import BatchLog
from evenkeel.monitor.integrations.fit.epoch_logs import Logs, RankLogs, join_logs, to_plain
from evenkeel.monitor.integrations.fit.horovod_callbacks import horovod_callbacks_adapted
from evenkeel.monitor.integrations.fit.inputs import FitInputs
from evenkeel.monitor.integrations.fit.replay import FitTrials, SettingsLog
from evenkeel.monitor.integrations.fit.user_callbacks import UserCallbacks
from evenkeel.monitor.integrations.fit.validation import Validation, describe_left_out, repeat_until_end
from evenkeel.monitor.integrations.fit.weight_changes import WeightChanges
from evenkeel.monitor.integrations.keras_api import patched
from evenkeel.monitor.integrations.keras_state import KerasState
from evenkeel.monitor.integrations.optimizers import refuse_unsupported_optimizer
from evenkeel.monitor.integrations.stage import Session, Stage
from evenkeel.monitor.integrations.step_functions import EvaluationStep, TrainStep
from evenkeel.monitor.journal.events import Evaluated, Notice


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


class _WeightsRestored(BaseException):
    """Leaves Keras' `fit` once a finished stage has its weights back."""


class GuardedFit:
    def __init__(
        self, session: Session, compiled: CompiledSteps, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        self._session, self._compiled, self._model, self._comm = (
            session,
            compiled,
            compiled.model,
            session.comm,
        )
        self._inputs = FitInputs(self._model, arguments, options, self._comm)
        self._epochs: int = self._inputs.options.get("epochs", 1)
        given = self._inputs.options.get("callbacks")
        self._callbacks = [
            own for own in tf.nest.flatten(getattr(given, "callbacks", given)) if own is not None
        ]
        self._user_callbacks = UserCallbacks(self._model, self._callbacks, session.log.folder, self._comm)
        self._batches = BatchLog(self._inputs)
        self._stage: Stage
        self._function: TrainStep | None = None
        self._planned_steps: int | None = None
        self._logs: Logs = {}
        self._history: dict[int, Logs] = {}
        self._done = 0
        """How many steps the checkpoint of a resume holds."""
        self._resumed: Notes = {}
        self._restored: Notes | None = None
        """What the state that was restored last held of this `fit`."""
        self._epoch_rows = 0
        self._training_logs: RankLogs | None = None
        self._validation: tuple[Validation, RankLogs, dict[str, Any]] | None = None
        self._saving, self._compiling = ExitStack(), ExitStack()

    def run(self) -> Any:
        session, log = self._session, self._session.log
        if self._epochs <= self._inputs.options.get("initial_epoch", 0):
            return self._history_of([])
        record = log.begin("fit", self._epochs)
        self._is_resuming = log.has_trained()
        if self._model.optimizer is not None:
            session.rates.of([self._model.optimizer])
        session.rates.begin_stage()
        session.status.phase = "compiling"
        if record.is_finished:
            self._restore_finished()
            return self._history_of(record.history)
        with ExitStack() as stack:
            stack.enter_context(horovod_callbacks_adapted(self._model, self._callbacks))
            stack.enter_context(self._user_callbacks.resuming() if self._is_resuming else nullcontext())
            stack.enter_context(self._compiling)
            stack.enter_context(self._saving)
            first, last = self._make_callbacks()
            history = self._call_fit(callbacks=[first, *self._callbacks, last])
        self.finish()
        return history

    def _call_fit(self, **changes: Any) -> Any:
        model, self._train_function = self._model, self._train_execution
        self._evaluate_unguarded = model.evaluate
        with (
            patched(model, "train_function", self._train_function),
            patched(model, "evaluate", self._evaluate),
        ):
            return model.fit(**(self._inputs.options | changes))

    def _make_callbacks(self) -> tuple[Any, Any]:
        """Return the callbacks that go before and after the script's own."""
        first, last = (keras_api.keras_of(self._model).callbacks.Callback() for _ in range(2))
        vars(first).update(
            set_params=self._note_params,
            on_epoch_begin=self._begin_epoch,
            on_train_batch_begin=self._show_uncut_rates,
            on_epoch_end=self._check_epoch,
            on_train_end=lambda logs=None: self._saving.enter_context(self._session.in_phase("saving")),
            _supports_tf_logs=True,
        )
        vars(last).update(
            on_train_begin=self._begin_training, on_epoch_end=self._end_epoch, _supports_tf_logs=True
        )
        return first, last

    # The steps.

    def _train_execution(self, iterator: Any) -> Logs:
        count = keras_api.steps_per_execution(self._model)
        self._execution_begins = self._batches.handed + 1
        repeat_until_end(count, lambda: self._train_next(iterator))
        return self._logs

    def _train_next(self, iterator: Any) -> None:
        batches = self._batches
        if batches.handed < self._done:
            self._pass_over(iterator)
        else:
            batch = batches.take(iterator)
            if self._function is None:
                self._start_stage(self._inputs.signature(iterator), batch)
        if (
            self._user_callbacks.is_silent
            and batches.handed >= self._done
            and batches.epochs[-1] not in self._history
        ):
            self._wake_up()
        if batches.handed > self._done:
            self._epoch_rows += batches.get(batches.handed).size
            self._weight_changes.before_step(batches.handed)
            self._train_on(is_new=True)
            self._compiling.close()

    def _train_on(self, *, is_new: bool = False) -> None:
        """Train until the weights hold every step that Keras has asked for. With `is_new`, the last has not run."""
        stage, batches, function = self._stage, self._batches, self._function
        assert function
        while (number := stage.guard.step) <= batches.handed:
            if is_new:
                is_new, record = False, lambda measured: self._settings.record(batches.handed, measured)
            else:
                record = None
                self._prepare_replay(number)
            if step := stage.attempt(function, batches.get(number), on_measured=record):
                if step.measurement:
                    function.apply(step.measurement)
                    self._logs = function.logs_of(step.measurement)
                stage.end_step()

    def _retrain_until(self, passes: Callable[[], bool], after: Callable[[], None] = lambda: None) -> None:
        """Between two steps, train the lost ones again whenever a check rolls back, and call `after` each time.

        Callbacks may have changed the settings since the last step, and the next one must find them so.
        """
        settings = self._settings.read()
        while not passes():
            self._train_on()
            self._settings.assign(settings)
            after()

    def _prepare_replay(self, number: int) -> None:
        self._settings.apply(number)
        if self._weight_changes.take_lost(number):
            message = (
                f"A callback changed the model's weights after step {number - 1}. The rollback went back before that, "
                "and callbacks are not called again, so the change is lost. To keep it, make it between two calls of "
                "guard.fit."
            )
            self._stage.guard.publish(Notice(message=message))
        if self._batches.position_of(number)[1] == 0:
            self._model.reset_metrics()
        if self._batches.is_lost(number) and not self._batches.is_lost(number + 1):
            self._session.notify(
                "A generator cannot be read again, so recent batches stood in for the oldest steps that the rollback "
                "lost. Pass arrays or a tf.data.Dataset, or save more often."
            )

    # Starting, resuming and finishing.

    def _start_stage(self, signature: Any, example: Batch) -> None:
        session, batches = self._session, self._batches
        self._function = function = self._compiled.training(signature, example)
        # The checkpoints of release 0.2.0 hold no variable from outside the model.
        has_all = session.log.record is None or session.log.record.has_all_optimizers
        state = KerasState(
            [self._model],
            function.optimizers,
            session.rates,
            self._comm,
            updated=function.updated if has_all else (),
            outside_state=function.outside_state if has_all else (),
        )
        state.get_fit_notes, state.on_restore = self._notes, self._note_restored
        self._settings = SettingsLog(state, function.controls)
        self._weight_changes = WeightChanges(state, function.controls, session.status)
        trials = FitTrials(
            function, state, batches, self._settings, self._comm, is_shuffled=self._inputs.is_shuffled
        )
        steps = min(self._comm.all_gather_object(self._planned_steps or 0)) or None
        self._stage = Stage(
            session, state, steps=steps, is_adversarial=function.is_adversarial, trials=trials
        )
        self._stage.start()
        self._settings.restore_controls((self._restored or {}).get("controls", []))
        if self._stage.is_restored:
            raise _WeightsRestored
        self._done = self._stage.guard.step - 1
        if self._done:
            self._resumed = self._restored or {}
            self._history = dict(self._resumed.get("history", []))
            self._settings.restore(self._resumed.get("settings", [[], []]))
            self._user_callbacks.restore(self._resumed.get("callbacks", {}))
            self._resumed_rates = [(rate.factor, rate.asked()) for rate in state.rates]
        self._compiling.enter_context(session.in_phase("compiling"))
        self._comm.allow_next_wait(session.settings.recovery.phase_seconds.starting)

    def _pass_over(self, iterator: Any) -> None:
        """Count a step that the checkpoint holds. Its batch is read only where later ones would differ otherwise."""
        batches, first_steps = self._batches, self._resumed.get("first_steps", [])
        self._logs = self._resumed.get("logs", {})
        next_epoch = len(batches.epochs)
        if next_epoch >= len(first_steps) or not self._inputs.starts_each_epoch_anew:
            batches.take(iterator)
        elif batches.handed + 1 == first_steps[next_epoch]:
            raise StopIteration
        elif batches.handed + 1 == batches.first_steps[-1]:
            # A dataset draws the seed of its next shuffle when it is first read.
            batches.take(iterator)
        else:
            batches.pass_over()

    def _wake_up(self) -> None:
        """Go on in the middle of an epoch, with the metrics and the settings that it had."""
        self._user_callbacks.end_silence(self._batches.position_of(self._execution_begins))
        if self._done:
            for rate, (factor, asked) in zip(self._stage.state.rates, self._resumed_rates, strict=True):
                rate.set(factor, asked)
            self._settings.restore_controls(self._resumed.get("controls", []))
            self._note_restored(self._resumed)
            self._logs, self._epoch_rows = self._resumed.get("logs", {}), self._resumed.get("rows", 1)

    def _notes(self) -> Notes:
        step = min(self._stage.guard.step, self._batches.handed)
        epoch, is_over = self._batches.position_of(step)[0], self._stage.guard.step > self._batches.handed
        return {
            "first_steps": [first for first in self._batches.first_steps if first <= step],
            "history": [[own, logs] for own, logs in self._history.items() if own < epoch or is_over],
            "logs": to_plain(self._logs),
            "rows": self._epoch_rows,
            "metrics": [own.numpy().tolist() for own in keras_api.metric_variables([self._model])],
            "settings": self._settings.saved(step),
            "controls": self._settings.changed_controls(),
            "callbacks": self._user_callbacks.saved(),
        }

    def _note_restored(self, notes: Notes | None) -> None:
        self._restored, variables = notes, keras_api.metric_variables([self._model])
        if notes and len(notes["metrics"]) == len(variables):
            keras_api.assign_all(variables, notes["metrics"])

    def _restore_finished(self) -> None:
        session, log = self._session, self._session.log
        if notice := log.compare_arrays(self._comm.all_gather_object(self._inputs.digest)[0]):
            session.notify(notice)
        if not self._is_resuming:
            session.notify(
                f"Stage {log.number} finished in an earlier launch. Its weights are no longer kept, so the model does "
                "not hold them now. A later stage restores its own."
            )
            log.advance()
            return
        self._batches.begin_epoch(0)
        with suppress(_WeightsRestored):
            self._call_fit(callbacks=None, verbose=0)
        self._stage.close()

    def finish(self, *, is_interrupted: bool = False) -> None:
        """Save the final weights. `is_interrupted` means that the script caught an exception of `fit`, and goes on."""
        if self._function is None:
            raise InputError("fit ended before its first step, so the guard guarded nothing.")
        stage = self._stage
        stage.check_trained()
        self._retrain_until(lambda: stage.guard.finish(may_have_changed=True))
        self._session.log.finish(
            steps=stage.guard.step - 1,
            planned=None if is_interrupted or self._model.stop_training else self._epochs,
            history=list(self._history.items()),
            arrays=self._comm.all_gather_object(self._inputs.digest)[0],
        )
        stage.close()

    def _history_of(self, epochs: list[tuple[int, Logs]]) -> Any:
        history = keras_api.keras_of(self._model).callbacks.History()
        history.set_model(self._model)
        history.on_train_begin()
        for epoch, logs in epochs:
            history.on_epoch_end(epoch, logs)
        return history

    # The epochs.

    def _note_params(self, params: dict[str, Any]) -> None:
        self._batches.steps_per_epoch = steps = params.get("steps")
        self._planned_steps = steps and steps * (self._epochs - self._inputs.options.get("initial_epoch", 0))

    def _begin_training(self, logs: Logs | None = None) -> None:
        if self._is_resuming:
            self._user_callbacks.begin_silence()

    def _begin_epoch(self, epoch: int, logs: Logs | None = None) -> None:
        self._batches.begin_epoch(epoch)
        self._epoch_rows, self._training_logs, self._validation = 0, None, None
        if self._user_callbacks.is_silent and self._function and self._batches.handed >= self._done:
            self._user_callbacks.end_silence()
        self._show_uncut_rates()

    def _show_uncut_rates(self, batch: int = 0, logs: Logs | None = None) -> None:
        """A scheduler reads and sets the rate that the script asks for. The next step applies the cuts to it."""
        for rate in self._stage.state.rates if self._function and not self._user_callbacks.is_silent else ():
            rate.set(1.0)

    def _evaluate(self, *arguments: Any, **options: Any) -> Any:
        """Stand in for `model.evaluate`. A call from a callback is passed on as it is."""
        if not options.get("_use_cached_eval_dataset"):
            return self._evaluate_unguarded(*arguments, **options)
        if self._user_callbacks.is_silent:
            return {}
        model = self._model
        self._training_logs = RankLogs.capture(model, self._logs, self._epoch_rows)
        validation = Validation(model, self._compiled.evaluation, self._inputs, self._comm.rank)
        with self._session.in_phase("evaluating"), patched(model, "test_function", validation.test_function):
            logs = self._evaluate_unguarded(**options)
        self._validation = validation, RankLogs.capture(model, logs, validation.rows), options
        return logs

    def _check_epoch(self, epoch: int, logs: Logs) -> None:
        """Before the script's callbacks see an epoch's logs, make them those of all ranks, on sound weights."""
        if self._user_callbacks.is_silent:
            logs.clear()
            logs.update(self._history.get(epoch, {}))
            return
        if self._function is None or self._model.train_function is not self._train_function:
            raise InputError(
                "The epoch had no batch, or a callback replaced the model's train_function, which takes the guard out. "
                "To change the model during training, compile it between two calls of guard.fit."
            )
        self._stage.meet()
        rollbacks = self._session.status.rollbacks
        self._retrain_until(
            lambda: self._weights_stand(is_last=epoch == self._epochs - 1), self._measure_again
        )
        mine = self._training_logs or RankLogs.capture(self._model, self._logs, self._epoch_rows)
        has_left_out = self._validation and self._validation[0].bad_rows
        if self._comm.world_size > 1 or has_left_out or self._session.status.rollbacks > rollbacks:
            by_rank = self._comm.all_gather_object((mine, self._validation and self._validation[1]))
            training, validation = (join_logs(self._model, list(own)) for own in zip(*by_rank, strict=True))
            logs.update(training | {f"val_{key}": value for key, value in validation.items()})
        self._stage.guard.publish(Evaluated.from_keras_logs(self._batches.handed, epoch, logs))
        self._weight_changes.before_callbacks()
        self._saving.enter_context(self._session.in_phase("saving"))

    def _measure_again(self) -> None:
        self._training_logs = None
        if self._validation:
            self._evaluate(**(self._validation[2] | {"callbacks": None, "verbose": 0}))

    def _weights_stand(self, *, is_last: bool) -> bool:
        """Check the weights, and closely if no step follows or validation has failed. Return False after a rollback."""
        guard, validation = self._stage.guard, self._validation[0] if self._validation else None
        # A finite loss does not prove finite weights: on some processors ReLU turns NaN into zero.
        is_finite = all(
            self._comm.all_gather_object(bool(np.isfinite(self._stage.state.weight_norms()).all()))
        )
        found = self._comm.all_gather_object(
            (validation.bad_rows, validation.has_bad_inputs) if validation else ([], False)
        )
        rows = {row.key: row for own, _ in found for row in own}
        new = guard.unreported("validation", list(rows))
        if (is_last or new) and not self._last_step_passes():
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

    def _last_step_passes(self) -> bool:
        """Run the last batch once more, on the weights that it led to. Return False after a rollback."""
        stage, last = self._stage, self._batches.handed
        assert self._function
        while stage.guard.step > last:
            if stage.attempt(self._function, self._batches.get(last), is_last_step_again=True):
                return True
        return False

    def _end_epoch(self, epoch: int, logs: Logs) -> None:
        """After the script's callbacks, agree on whether to stop: a callback may exist on one rank only."""
        if self._user_callbacks.is_silent:
            return
        self._history[epoch] = to_plain(logs)
        self._user_callbacks.save_best_weights()
        self._saving.close()
        self._model.stop_training = any(self._comm.all_gather_object(bool(self._model.stop_training)))
        if self._model.stop_training and epoch < self._epochs - 1:
            self._retrain_until(self._last_step_passes)
