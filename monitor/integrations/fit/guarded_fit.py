"""One call of `guard.fit`.

Keras' own `fit` runs the epochs and the callbacks, and asks this module for each step. So callbacks see every epoch
and batch once, whatever recovery does: after a rollback, the lost steps are trained again inside the call for the
step that failed. A resume lets Keras run from its first epoch, and passes over the steps that the checkpoint holds.
"""

from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import tensorflow as tf

from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.integrations import keras_api
from evenkeel.monitor.integrations.batches import Batch
from evenkeel.monitor.integrations.fit.batch_log import BatchLog
from evenkeel.monitor.integrations.fit.epoch_check import EpochCheck
from evenkeel.monitor.integrations.fit.epoch_logs import Logs, to_plain
from evenkeel.monitor.integrations.fit.horovod_callbacks import horovod_callbacks_adapted
from evenkeel.monitor.integrations.fit.inputs import FitInputs
from evenkeel.monitor.integrations.fit.trainer import CompiledSteps, FitTrainer
from evenkeel.monitor.integrations.fit.user_callbacks import UserCallbacks
from evenkeel.monitor.integrations.fit.validation import repeat_until_end
from evenkeel.monitor.integrations.keras_api import patched
from evenkeel.monitor.integrations.keras_state import KerasState
from evenkeel.monitor.integrations.stage import Session
from evenkeel.monitor.journal.events import Evaluated


class _WeightsRestored(BaseException):
    """Leaves Keras' `fit` once a finished stage has its weights back."""


class GuardedFit:
    """Hooks the guard into Keras' `fit`, and resumes it. Its methods are collective."""

    def __init__(
        self, session: Session, compiled: CompiledSteps, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        self._session, self._comm = session, session.comm
        self._compiled, self._model = compiled, compiled.model
        self._inputs = FitInputs(self._model, arguments, options, self._comm)
        self._epochs: int = self._inputs.options.get("epochs", 1)
        given = self._inputs.options.get("callbacks")
        self._callbacks = [
            own for own in tf.nest.flatten(getattr(given, "callbacks", given)) if own is not None
        ]
        self._user_callbacks = UserCallbacks(self._model, self._callbacks, session.log.folder, self._comm)
        self._batches = BatchLog(self._inputs)
        self._evaluate_unguarded = self._model.evaluate
        self._epoch = EpochCheck(session, compiled, self._inputs, self._evaluate_unguarded)
        self._has_started = False
        """Whether `_trainer` exists. It is made from the first batch."""
        self._trainer: FitTrainer
        self._planned_steps: int | None = None
        self._history: dict[int, Logs] = {}
        self._resumed_steps = 0
        """How many steps the checkpoint of a resume holds."""
        self._resumed: Notes = {}
        self._restored: Notes | None = None
        """The notes on this `fit` in the checkpoint that was restored last."""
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
        return self._trainer.logs

    def _train_next(self, iterator: Any) -> None:
        batches = self._batches
        if batches.handed < self._resumed_steps:
            self._pass_over(iterator)
        else:
            batch = batches.take(iterator)
            if not self._has_started:
                self._start_stage(self._inputs.signature(iterator), batch)
        if (
            self._user_callbacks.is_silent
            and batches.handed >= self._resumed_steps
            and batches.epochs[-1] not in self._history
        ):
            self._resume_mid_epoch()
        if batches.handed > self._resumed_steps:
            self._epoch.rows += batches.get(batches.handed).size
            self._trainer.weight_changes.before_step(batches.handed)
            self._trainer.catch_up(is_new=True)
            self._compiling.close()

    # Starting, resuming and finishing.

    def _start_stage(self, signature: Any, example: Batch) -> None:
        session = self._session
        function = self._compiled.training(signature, example)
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
        self._trainer = FitTrainer(
            session,
            function,
            state,
            self._batches,
            planned_steps=self._planned_steps,
            is_shuffled=self._inputs.is_shuffled,
        )
        self._has_started = True
        self._trainer.stage.start()
        self._trainer.settings.restore_controls((self._restored or {}).get("controls", []))
        if self._trainer.stage.is_restored:
            raise _WeightsRestored
        self._resumed_steps = self._trainer.stage.guard.step - 1
        if self._resumed_steps:
            self._resumed = self._restored or {}
            self._history = dict(self._resumed.get("history", []))
            self._trainer.settings.restore(self._resumed.get("settings", [[], []]))
            self._user_callbacks.restore(self._resumed.get("callbacks", {}))
            self._resumed_rates = [(rate, rate.factor, rate.asked()) for rate in state.rates]
        self._compiling.enter_context(session.in_phase("compiling"))
        self._comm.allow_next_wait(session.settings.recovery.phase_seconds.starting)

    def _pass_over(self, iterator: Any) -> None:
        """Count a step that the checkpoint holds. Its batch is read only where later ones would differ otherwise."""
        batches, first_steps = self._batches, self._resumed.get("first_steps", [])
        self._trainer.logs = self._resumed.get("logs", {})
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

    def _resume_mid_epoch(self) -> None:
        """Go on in the middle of an epoch, with the metrics and the settings that it had."""
        self._user_callbacks.end_silence(self._batches.position_of(self._execution_begins))
        if self._resumed_steps:
            for rate, factor, asked in self._resumed_rates:
                rate.set(factor, asked)
            self._trainer.settings.restore_controls(self._resumed.get("controls", []))
            self._note_restored(self._resumed)
            self._trainer.logs, self._epoch.rows = self._resumed.get("logs", {}), self._resumed.get("rows", 1)

    def _notes(self) -> Notes:
        next_step, handed = self._trainer.stage.guard.step, self._batches.handed
        step = min(next_step, handed)
        epoch, is_over = self._batches.position_of(step)[0], next_step > handed
        return {
            "first_steps": [first for first in self._batches.first_steps if first <= step],
            "history": [[own, logs] for own, logs in self._history.items() if own < epoch or is_over],
            "logs": to_plain(self._trainer.logs),
            "rows": self._epoch.rows,
            "metrics": [own.numpy().tolist() for own in keras_api.metric_variables([self._model])],
            "settings": self._trainer.settings.saved(step),
            "controls": self._trainer.settings.changed_controls(),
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
        self._trainer.stage.close()

    def finish(self, *, is_interrupted: bool = False) -> None:
        """Save the final weights. `is_interrupted` means that the script caught an exception of `fit`, and goes on."""
        if not self._has_started:
            raise InputError("fit ended before its first step, so the guard guarded nothing.")
        stage = self._trainer.stage
        stage.check_trained()
        self._trainer.retrain_until(lambda: stage.guard.finish(may_have_changed=True))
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
        self._epoch.begin_epoch()
        is_past_checkpoint = self._has_started and self._batches.handed >= self._resumed_steps
        if self._user_callbacks.is_silent and is_past_checkpoint:
            self._user_callbacks.end_silence()
        self._show_uncut_rates()

    def _show_uncut_rates(self, batch: int = 0, logs: Logs | None = None) -> None:
        """Let a scheduler read and set the learning rate without recovery's cuts. The next step applies them again."""
        if self._has_started and not self._user_callbacks.is_silent:
            for rate in self._trainer.stage.state.rates:
                rate.set(1.0)

    def _evaluate(self, *arguments: Any, **options: Any) -> Any:
        """Stand in for `model.evaluate`. A call from a callback is passed on as it is."""
        if not options.get("_use_cached_eval_dataset"):
            return self._evaluate_unguarded(*arguments, **options)
        if self._user_callbacks.is_silent:
            return {}
        return self._epoch.validate(self._trainer.logs if self._has_started else {}, options)

    def _check_epoch(self, epoch: int, logs: Logs) -> None:
        """Before the script's callbacks see an epoch's logs, make them those of all ranks, on sound weights."""
        if self._user_callbacks.is_silent:
            logs.clear()
            logs.update(self._history.get(epoch, {}))
            return
        if not self._has_started or self._model.train_function is not self._train_function:
            raise InputError(
                "The epoch had no batch, or a callback replaced the model's train_function, which takes the guard out. "
                "To change the model during training, compile it between two calls of guard.fit."
            )
        self._epoch.check(self._trainer, logs, is_last=epoch == self._epochs - 1)
        self._trainer.stage.guard.publish(Evaluated.from_keras_logs(self._batches.handed, epoch, logs))
        self._trainer.weight_changes.before_callbacks()
        self._saving.enter_context(self._session.in_phase("saving"))

    def _end_epoch(self, epoch: int, logs: Logs) -> None:
        """After the script's callbacks, agree on whether to stop: a callback may exist on one rank only."""
        if self._user_callbacks.is_silent:
            return
        self._history[epoch] = to_plain(logs)
        self._user_callbacks.save_best_weights()
        self._saving.close()
        self._model.stop_training = any(self._comm.all_gather_object(bool(self._model.stop_training)))
        if self._model.stop_training and epoch < self._epochs - 1:
            self._trainer.retrain_until(self._trainer.check_last_step)
