"""`ModelGuard`, the guard for Keras models in a user's own training script."""

import hashlib
import signal
import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from itertools import count
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from evenkeel.monitor.common.errors import EXIT_BAD_INPUT, EXIT_STATUS, InputError, RunEnded
from evenkeel.monitor.common.guard_folders import claim_guard_folder
from evenkeel.monitor.common.rank_status import RankStatus
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.stop_requests import StopRequests
from evenkeel.monitor.distributed.communicator import from_rank_zero
from evenkeel.monitor.integrations import event_sink, keras_api, metrics
from evenkeel.monitor.integrations.batches import Batch
from evenkeel.monitor.integrations.comm import ScriptCommunicator
from evenkeel.monitor.integrations.fit.guarded_fit import GuardedFit
from evenkeel.monitor.integrations.fit.trainer import CompiledSteps
from evenkeel.monitor.integrations.learning_rates import LearningRates
from evenkeel.monitor.integrations.loop import GuardedLoop
from evenkeel.monitor.integrations.optimizers import refuse_unsupported_optimizer
from evenkeel.monitor.integrations.stage import Session
from evenkeel.monitor.integrations.stage_log import StageLog
from evenkeel.monitor.integrations.step_functions import ForwardBackward, ScriptStep
from evenkeel.monitor.journal.crashes import report_crash
from evenkeel.monitor.journal.events import Ended, GuardEntered, Publish, Scores
from evenkeel.monitor.journal.heartbeats import Position
from evenkeel.monitor.journal.launcher_link import report_to_launcher, with_library_phase
from evenkeel.monitor.open_run import RunOpener

Section = Mapping[str, Any] | None

_UNNAMED_GUARDS = count(1)


class Step(NamedTuple):
    """A step that all ranks found healthy, as `ModelGuard.step` returns it. Apply its gradients to the model."""

    loss: Any
    """This rank's mean loss, as the step function returned it."""
    predictions: Any
    """This rank's predictions, as the step function returned them."""
    gradients: Any
    """The gradients as the step function returned them. The guard does not average them over the ranks."""
    batch: tuple[Any, ...]
    """The batch as it ran. A copy of a healthy row replaces each quarantined row, so take the labels from here."""


class ModelGuard:
    """Guards the training of a Keras model in your own script, with `fit` or with a custom training loop.

    Use it as a context manager. Every rank makes one and calls it equally often. All ranks get rank 0's weights
    before the first step. Training resumes from the run folder, and training that has already finished there only
    gets its final weights back.

    - `model` is a Keras model or a list of them. `optimizer` is one or a list too, by default the compiled one.
    - `run_dir` is the run folder, by default `runs/` and the script's name. Under `evenkeel run`, the launcher
      chooses the folder, and `run_dir` only names this guard within it.
    - `steps` is the planned number of steps, which gives the time left. Raise it to train a finished loop further.
    - `checkpoint`, `recovery`, `metrics` and `alerts` are dictionaries with the keys of those sections of a job file.
      Under `evenkeel run`, give `metrics`, `alerts` and the time limits of `recovery` with `--set` instead.

    Wrong settings or wrong use raise `InputError`. If the run ends early, leaving the block raises `SystemExit`.
    Its status is 3 if recovery gave up, 4 if the storage failed, and 75 after a stop from which the run can resume.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any = None,
        *,
        run_dir: str | Path | None = None,
        steps: int | None = None,
        checkpoint: Section = None,
        recovery: Section = None,
        metrics: Section = None,
        alerts: Section = None,
    ) -> None:
        self._models, self._optimizers = _as_list(model), _as_list(optimizer)
        self._steps = steps
        self._launch = event_sink.launcher_options()
        self._sections = {
            "checkpoint": checkpoint,
            "recovery": recovery,
            "metrics": metrics,
            "alerts": alerts,
        }
        self._settings = event_sink.settings_from(self._sections, self._launch)
        path = self._launch["run_dir"] if self._launch else run_dir or event_sink.default_run_dir(sys.argv[0])
        self._folder, self._key = RunFolder(Path(path)), str(run_dir or "")
        self._stack = ExitStack()
        self._publish: Publish = lambda event: None
        self._status = RankStatus(phase="starting")
        self._started: Session | None = None
        self._stop_file: StopRequests | None = None
        self._loop: GuardedLoop | None = None
        self._compiled: CompiledSteps | None = None
        self._fit: GuardedFit | None = None
        """The call of `fit` that has not returned, if there is one."""
        self._ending: RunEnded | None = None

    @property
    def next_step(self) -> int:
        """The number of the next step, from 1. A rollback lowers it, so a loop that can seek should read that batch."""
        record = self._session.log.record
        if self._loop is None and record and record.kind == "loop":
            self._loop = GuardedLoop(self._session, self._loop_optimizers())
        if self._loop:
            self._loop.end_step()
        return self._session.steps_done + 1

    def step(self, function: ForwardBackward, *batch: Any, row_names: Any = None) -> Step | None:
        """Run `function(*batch)` and check the result on all ranks. Return a `Step` if its gradients may be applied.

        - `function` returns this rank's mean loss, predictions and gradients. After a fault it runs again on parts
          of the batch, so it must not update the weights, and may reach other ranks only through Horovod's reductions.
        - `batch` is any nest of tensors or arrays whose first axis is the rows.
        - `row_names` has a name for each row, such as `clicks.csv:17`, by which an incident reports a bad row.

        It returns `None` if there is nothing to apply: the weights were rolled back, the step is skipped, or an
        earlier launch has finished this loop.
        """
        session, rows = self._session, Batch.of(batch, row_names)
        if self._loop is None:
            self._close_interrupted_fit()
            if not all(model.built for model in self._models):
                ScriptStep(function, self._models, [], session.rates).prepare(batch)
            self._loop = GuardedLoop(session, self._loop_optimizers())
        step = self._loop.step(function, rows)
        if not (step and step.measurement):
            return None
        loss, predictions, gradients = step.measurement.result
        return Step(loss, predictions, gradients, step.parts)

    def fit(self, *arguments: Any, **options: Any) -> Any:
        """Run `model.fit` with the same arguments, check every step, and return Keras' `History`.

        The guard must have one model, which is compiled. Each rank passes its own rows, in the same number of
        batches, and the gradients are averaged over the ranks. Each call has its own checkpoints.
        """
        session, model = self._session, self._models[0]
        if len(self._models) > 1:
            raise InputError("guard.fit needs a guard of one model, the one whose fit it runs.")
        self._close_interrupted_fit()
        if self._loop and not self._loop.calls and not self._loop.is_certain:
            self._loop.abandon()
        elif self._loop:
            self._loop.finish()
        self._loop = None
        if self._compiled is None or not self._compiled.is_current():
            self._compiled = CompiledSteps(model, session)
        self._fit = GuardedFit(session, self._compiled, arguments, options)
        try:
            history = self._fit.run()
        except RunEnded as ending:
            self._ending = ending
            raise
        self._fit = None
        # A script often evaluates or saves after fit.
        self._status.phase = "evaluating"
        return history

    def score(self, labels: Any, probabilities: Any, name: str = "validation") -> Scores:
        """Compute binary classification metrics over all ranks' rows, and return them by name. Call it on all ranks.

        `labels` are 0 or 1, and `probabilities` lie from 0 to 1. The result has `auc`, `logloss`, `rows`, `positives`,
        `negatives` and `left_out_rows`, the number of predictions that are not finite and do not count in the metrics.
        It also appears in the run's summary, in `/metrics` and on the live page, as the validation set `name`.
        """
        session = self._session
        if self._loop:
            self._loop.end_step()
        step = session.stage.guard.step - 1 if session.stage else session.steps_done
        event = metrics.evaluate(session.comm, step, name, labels, probabilities)
        if session.stage:
            session.stage.guard.publish(event)
        elif session.comm.rank == 0:
            self._publish(event)
        return event.metrics[name]

    def evaluating(self) -> AbstractContextManager[None]:
        """Return a context manager with the time limit `recovery.phase_seconds.evaluating`. Enter it on all ranks."""
        return self._session.in_phase("evaluating")

    def saving(self) -> AbstractContextManager[None]:
        """Return a context manager with the time limit `recovery.phase_seconds.saving`. Enter it on all ranks."""
        return self._session.in_phase("saving")

    def __enter__(self) -> "ModelGuard":
        try:
            self._start()
        except BaseException as error:
            self._fail(error)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._finish()
        except BaseException as late:
            self._fail(late)
            raise
        if error is not None:
            self._fail(error)

    @property
    def _session(self) -> Session:
        if self._started is None:
            raise InputError("The guard works only inside its block: with ModelGuard(...) as guard:")
        return self._started

    def _close_interrupted_fit(self) -> None:
        """A script may catch an exception of `fit`, such as Ctrl-C, and go on. It may not go on after the run's end."""
        if self._ending:
            raise self._ending
        if self._fit and self._session.stage:
            self._fit.finish(is_interrupted=True)
        self._fit = None

    def _loop_optimizers(self) -> list[Any]:
        compiled = (getattr(model, "optimizer", None) for model in self._models)
        return self._optimizers or [optimizer for optimizer in compiled if optimizer is not None]

    def _start(self) -> None:
        if self._launch:
            self._publish = self._stack.enter_context(report_to_launcher(self._position))
        self._comm = comm = ScriptCommunicator(None if self._launch else self._settings.recovery.hang_seconds)
        self._stack.callback(comm.close)
        for model in self._models or [None]:
            keras_api.refuse_unsupported_model(model)
        for optimizer in self._optimizers:
            refuse_unsupported_optimizer(optimizer)
        self._folder = RunFolder(self._folder.path, from_rank_zero(comm, self._open_folder))
        rates, log = LearningRates(), StageLog(self._folder, comm)
        self._stack.callback(rates.close)
        self._started = session = Session(
            self._models,
            self._settings,
            self._steps,
            comm,
            self._status,
            self._publish,
            self._stop_file,
            rates,
            log,
        )
        if threading.current_thread() is threading.main_thread():
            self._stack.callback(self._restore_signal_handler, signal.signal(signal.SIGUSR1, self._on_signal))
        is_built = all(model.built for model in self._models) and keras_api.trainable_variables(self._models)
        if is_built and log.record and log.record.kind != "fit" and self._loop_optimizers():
            self._loop = GuardedLoop(session, self._loop_optimizers())
        elif is_built and comm.world_size > 1:
            for variable in keras_api.trainable_variables(self._models):
                values = np.array(variable.numpy())
                comm.broadcast(values)
                variable.assign(values)
        if self._launch and (self._sections["metrics"] or self._sections["alerts"]):
            session.notify("The launcher serves metrics and sends alerts: give it those settings with --set.")

    def _on_signal(self, number: int, frame: object) -> None:
        self._status.request_stop()

    def _restore_signal_handler(self, earlier: Any) -> None:
        # A guard that was entered later may still be running.
        if signal.getsignal(signal.SIGUSR1) == self._on_signal:
            signal.signal(signal.SIGUSR1, earlier or signal.SIG_DFL)

    def _open_folder(self) -> int:
        """Open the journal unless the launcher has, and return this guard's number in the run folder."""
        if not self._launch:
            opener = RunOpener(
                self._folder, self._settings, event_sink.StderrConsole(), self._comm.world_size
            )
            journal = self._stack.enter_context(opener.open())
            assert journal
            journal.own_position = lambda: with_library_phase(self._position())
            self._publish, self._stop_file = journal.publish, StopRequests(self._folder)
        number = 1
        if self._launch or not self._key:
            number = claim_guard_folder(self._folder, self._key or f"#{next(_UNNAMED_GUARDS)}").guard
        self._publish(GuardEntered(number=number, name=self._key or self._models[0].name))
        return number

    def _position(self) -> Position:
        session = self._started
        if session is None:
            return Position(0, self._status.phase, 0)
        return Position(session.log.offset + self._status.step, self._status.phase, session.comm.calls)

    def _finish(self) -> None:
        session = self._session
        self._close_interrupted_fit()
        if self._loop:
            self._loop.finish()
        if not session.steps_done:
            raise InputError(
                "No step went through the guard, so it guarded nothing. Call guard.step or guard.fit."
            )
        digest = hashlib.sha256()
        for variable in (
            own for model in self._models for own in model.weights if keras_api.is_variable(own)
        ):
            digest.update(np.asarray(variable.numpy()).tobytes())
        self._end(
            Ended(state="finished", exit_status=0, step=session.steps_done, weights_sha256=digest.hexdigest())
        )

    def _fail(self, error: BaseException) -> None:
        """End the run. A `RunEnded` is raised on all ranks, and any other error may be this rank's alone."""
        if isinstance(error, RunEnded):
            session = self._session
            step = session.log.offset + error.step if error.step is not None else session.steps_done
            self._end(Ended(state=error.state, exit_status=error.exit_status, message=str(error), step=step))
            raise SystemExit(error.exit_status) from None
        if not hasattr(self, "_comm") or (self._started is None and isinstance(error, SystemExit)):
            return
        crash = report_crash(self._comm.rank, error)
        status = EXIT_BAD_INPUT if crash.is_input_error else EXIT_STATUS["failed"]
        self._publish(crash)
        self._end(None if self._launch else Ended(state="failed", exit_status=status, message=crash.summary))
        self._comm.abandon(status)
        if crash.is_storage_error:
            event_sink.StderrConsole().say(crash.message)
            raise SystemExit(status) from None

    def _end(self, ending: Ended | None) -> None:
        if self._started and self._started.stage:
            self._started.stage.guard.close()
        if ending and self._comm.rank == 0:
            self._publish(ending)
        self._started = self._loop = self._compiled = None
        self._stack.close()
        # One rank's exit may kill the others, so none leaves before the ending is on disk.
        if ending and ending.state != "failed":
            self._comm.all_gather_object(None)


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
