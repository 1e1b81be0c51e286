"""`ModelGuard`, the guard for a Keras model in a user's own training script."""

import hashlib
import signal
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from itertools import count
from pathlib import Path
from time import perf_counter
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import EXIT_BAD_INPUT, EXIT_STATUS, InputError, RunEnded
from evenkeel.monitor.common.guard_folders import claim_guard_folder
from evenkeel.monitor.common.rank_status import RankStatus
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.stop_requests import StopRequests
from evenkeel.monitor.distributed.communicator import from_rank_zero
from evenkeel.monitor.guard import Guard, Seconds
from evenkeel.monitor.health.step_stats import Health, Slot
from evenkeel.monitor.integrations import event_sink, keras_fit, metrics
from evenkeel.monitor.integrations.batches import Batch, ReplayableBatch
from evenkeel.monitor.integrations.comm import ScriptCommunicator
from evenkeel.monitor.integrations.forward_backward import ForwardBackward, MeasuredFunction
from evenkeel.monitor.integrations.keras_state import KerasState
from evenkeel.monitor.integrations.usage_checks import UsageChecks
from evenkeel.monitor.journal.crashes import report_crash
from evenkeel.monitor.journal.events import Ended, GuardEntered, Notice, Publish, Scores
from evenkeel.monitor.journal.heartbeats import Position
from evenkeel.monitor.journal.launcher_link import report_to_launcher
from evenkeel.monitor.journal.pipe import send_reply
from evenkeel.monitor.open_run import RunOpener
from evenkeel.monitor.recovery.policy import RunSize

Section = Mapping[str, Any] | None

_UNNAMED_GUARDS = count(1)


class Step(NamedTuple):
    """A step that all ranks found healthy. Apply its gradients, and update metrics from it."""

    loss: Any
    predictions: Any
    gradients: Any
    batch: tuple[Any, ...]
    """The batch as it ran: a copy of a healthy row stands in for each quarantined one."""


class ModelGuard:
    """Guards a Keras model and its optimizer, in a loop of one's own or in `fit`.

    Every rank makes one and calls it equally often. Entering it resumes from the run folder, or gives all ranks
    rank 0's weights. When the run cannot or should not go on, leaving it raises `SystemExit` with the status.

    `optimizer` defaults to the compiled one, and `run_dir` to `runs/` and the script's name. `steps`, the length
    of the run, gives a time left. The other arguments take the keys of the job file's sections of those names.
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
        self._model, self._optimizer = model, optimizer or getattr(model, "optimizer", None)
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
        self._folder = RunFolder(Path(path))
        self._key = str(run_dir or "")
        self._stack = ExitStack()
        self._publish: Publish = lambda event: None
        self._status = RankStatus(phase="starting")
        self._started: Guard | None = None
        self._stop_file: StopRequests | None = None
        self._measured: MeasuredFunction | None = None
        self._open_step: ReplayableBatch | None = None
        self._returned_at = self._waited = 0.0

    @property
    def next_step(self) -> int:
        """The number of the coming step, from 1. It goes back after a rollback: seek by it, if you can."""
        self._close_step()
        return self._guard.step

    def step(self, function: ForwardBackward, *batch: Any, row_names: Any = None) -> Step | None:
        """Run `function(*batch)`, which returns this rank's (mean loss, predictions, gradients), and check it.

        None means that nothing is to be applied: the weights were rolled back, or the batch is skipped.
        After a fault the function runs again on parts of the batch, so it must neither update nor communicate.
        `row_names`, such as "clicks.csv:17", name bad rows and keep them out of later epochs.
        """
        self._close_step()
        guard, state, rows = self._guard, self._state, Batch.of(batch, row_names)
        if self._measured is None or self._measured.function != function:
            self._measured = MeasuredFunction(function, state, batch)
        rollbacks, is_retry = self._status.rollbacks, False
        while self._status.rollbacks == rollbacks:
            started = perf_counter()
            state.set_learning_rate_factor(guard.rate_factor)
            live = self._live_rows(rows, is_retry)
            parts = rows.take_rows(live) if 0 < len(live) < rows.size else batch
            with nullcontext() if self._usage_checks.is_proven else self._usage_checks.checked():
                measured = self._measured(parts)
            seconds = Seconds(
                started - (self._returned_at or started), perf_counter() - started, self._waited
            )
            slots = self._exchange(guard.slot(measured.health(len(live)) if len(live) else Health(), seconds))
            self._open_step = ReplayableBatch(self._measured, rows, self._comm.rank, live, measured)
            if guard.clears(slots, self._open_step, undo=measured.undo):
                self._returned_at = perf_counter()
                rows_by_rank = slots[:, Slot.ROWS].tolist()
                state.rows_a_step = int(sum(rows_by_rank)) or state.rows_a_step
                # A rank with no rows has no gradients for the script's exchange, so all ranks skip this step.
                if all(rows_by_rank):
                    return Step(measured.loss, measured.predictions, measured.gradients, parts)
                measured.undo()
                break
            self._open_step, is_retry = None, True
        return None

    def fit(self, *arguments: Any, **options: Any) -> Any:
        """`model.fit` with every step guarded, and gradients averaged over the ranks. Returns its history."""
        return keras_fit.fit(self.step, self._state, self._comm, self._guard.publish, arguments, options)

    def score(self, labels: Any, probabilities: Any, name: str = "validation") -> Scores:
        """Return the AUC and log loss of all ranks' rows together. They go to the summary, /metrics and the page."""
        event = metrics.evaluate(self._comm, self.next_step - 1, name, labels, probabilities)
        self._guard.publish(event)
        return event.metrics[name]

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
    def _guard(self) -> Guard:
        if self._started is None:
            raise InputError("The guard works only inside its block: with ModelGuard(...) as guard:")
        return self._started

    def _start(self) -> None:
        if self._launch and self._launch.get("report_steps"):
            # The launcher only wants to know whether a finished run was made longer.
            send_reply(int(self._steps or 0))
            raise SystemExit(0)
        if self._launch:
            self._publish = self._stack.enter_context(report_to_launcher(self._position))
        self._comm = comm = ScriptCommunicator(None if self._launch else self._settings.recovery.hang_seconds)
        self._stack.callback(comm.close)
        self._state = KerasState(self._model, self._optimizer, comm)
        self._usage_checks = UsageChecks(self._state)
        self._stack.callback(self._state.restore_schedule)
        if not self._launch and not from_rank_zero(comm, self._open_journal):
            self._stack.close()
            raise SystemExit(0)
        if self._launch:
            key = self._key or f"#{next(_UNNAMED_GUARDS)}"
            number = from_rank_zero(comm, lambda: claim_guard_folder(self._folder, key).guard)
            self._folder = RunFolder(self._folder.path, number)
        if comm.rank == 0:
            self._publish(GuardEntered(number=self._folder.guard, name=self._key or self._model.name))
        size = RunSize(rows=None, steps=self._steps)
        guard = Guard(
            self._folder,
            self._settings,
            train_state=self._state,
            size=size,
            comm=comm,
            publish=self._publish,
            status=self._status,
            spot_checks="spot_check_steps" in self._settings.recovery.model_fields_set,
        )
        self._started, self._status.phase = guard, "training"
        if threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGUSR1, lambda number, frame: self._status.request_stop())
            self._stack.callback(signal.signal, signal.SIGUSR1, handler or signal.SIG_DFL)
        guard.start()
        if self._launch and (self._sections["metrics"] or self._sections["alerts"]):
            guard.publish(
                Notice(
                    message="The launcher serves metrics and sends alerts: give it those settings with --set."
                )
            )

    def _open_journal(self) -> bool:
        console, ranks = event_sink.StderrConsole(), self._comm.world_size
        opener = RunOpener(self._folder, self._settings, console, ranks, lambda: self._steps)
        if journal := self._stack.enter_context(opener.open()):
            self._publish, self._stop_file = journal.publish, StopRequests(self._folder)
        return journal is not None

    def _position(self) -> Position:
        return Position(self._status.step, self._status.phase, self._comm.calls if self._started else 0)

    def _close_step(self) -> None:
        """End the last step, which the script has applied by the time that it calls the guard again."""
        if self._open_step:
            self._open_step.measurement, self._open_step = None, None
            if self._stop_file and self._stop_file.is_made:
                self._guard.stop_requested = True
            self._guard.applied()
            self._guard.end_step()

    def _live_rows(self, batch: Batch, is_retry: bool) -> Array:
        guard, rows = self._guard, np.arange(batch.size)
        if guard.skips(guard.step):
            return rows[:0]
        left_out = guard.quarantined(guard.step)
        # Without names, rows are known by their content, which is too slow to hash in every step.
        if len(left_out) and (is_retry or batch.names is not None):
            return np.asarray(rows[~np.isin(batch.keys(), left_out)])
        return rows

    def _exchange(self, slot: tuple[float, ...] | None) -> Array:
        """Return all ranks' slots. A rank that is leaving the guard has none, and says so in one more column."""
        started, comm = perf_counter(), self._comm
        table = np.zeros((comm.world_size, Guard.slot_width + 1), np.float32)
        with np.errstate(over="ignore"):
            table[comm.rank] = (*slot, 0) if slot else (*[0] * Guard.slot_width, 1)
        comm.all_reduce(table)
        self._waited = perf_counter() - started
        leaving = table[:, -1].tolist()
        if any(leaving) and not all(leaving):
            raise InputError(
                f"rank {leaving.index(1)} left the guard after step {self._guard.step - 1}, and rank "
                f"{leaving.index(0)} goes on. Give every rank the same number of batches."
            )
        return table[:, :-1]

    def _finish(self) -> None:
        self._close_step()
        self._exchange(None)
        self._usage_checks.check_at_the_end(self._guard.step - 1)
        while not self._guard.finish():
            pass
        digest = hashlib.sha256()
        for variable in self._model.weights:
            digest.update(variable.numpy().tobytes())
        self._end(
            Ended(
                state="finished", exit_status=0, step=self._guard.step - 1, weights_sha256=digest.hexdigest()
            )
        )

    def _fail(self, error: BaseException) -> None:
        """End the run. A `RunEnded` is raised on all ranks, and any other error may be this rank's alone."""
        if isinstance(error, RunEnded):
            step = error.step if error.state == "stopped" else self._guard.step - 1
            self._end(Ended(state=error.state, exit_status=error.exit_status, message=str(error), step=step))
            raise SystemExit(error.exit_status) from None
        if not hasattr(self, "_comm") or (self._started is None and isinstance(error, SystemExit)):
            return
        crash = report_crash(self._comm.rank, error)
        status = EXIT_BAD_INPUT if crash.is_input_error else EXIT_STATUS["failed"]
        self._publish(crash)
        self._end(None if self._launch else Ended(state="failed", exit_status=status, message=crash.summary))
        self._comm.abandon(status)

    def _end(self, ending: Ended | None) -> None:
        if self._started:
            self._started.close()
        if ending and self._comm.rank == 0:
            self._publish(ending)
        self._started = None
        self._stack.close()
        # One rank's exit may kill the others, so none leaves before the ending is on disk.
        if ending and ending.state != "failed":
            self._comm.all_gather_object(None)
