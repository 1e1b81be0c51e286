"""One stage of a script's training: its steps go through a `Guard` of its own, with checkpoints of its own.

Between two stages a script may change its optimizer, its loss and its data, so no rollback crosses from one to
another. A stage counts its steps from 1, and the journal counts on from the stages before it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError, RunEnded
from evenkeel.monitor.common.rank_status import RankStatus
from evenkeel.monitor.common.settings import MonitorSettings
from evenkeel.monitor.common.stop_requests import StopRequests
from evenkeel.monitor.distributed.communicator import all_gather_numbers
from evenkeel.monitor.guard import Guard, Seconds
from evenkeel.monitor.health.step_stats import Health, Slot
from evenkeel.monitor.integrations.batches import Batch, ReplayableBatch
from evenkeel.monitor.integrations.comm import ScriptCommunicator
from evenkeel.monitor.integrations.keras_state import KerasState
from evenkeel.monitor.integrations.learning_rates import LearningRates
from evenkeel.monitor.integrations.measured_function import MeasuredFunction, Measurement
from evenkeel.monitor.integrations.stage_log import StageLog
from evenkeel.monitor.journal.events import Event, Incident, Notice, Publish, Training
from evenkeel.monitor.recovery.policy import RunSize
from evenkeel.monitor.recovery.protocols import TrialSteps

_STEP_FIELDS = ("step", "last_step", "first", "last", "restored_step")
# Without an interval of the user's, a run saves each time that it has grown by half, from this step on, but no more
# often than keeps the writing below this many bytes a second. So a short run has more than step 0 to go back to.
_FIRST_EARLY_SAVE, _EARLY_SAVE_GROWTH, _EARLY_SAVE_BYTES_A_SECOND = 20, 1.5, 4 << 20


@dataclass
class Session:
    """What the stages of one `ModelGuard` share."""

    models: Sequence[Any]
    settings: MonitorSettings
    steps: int | None
    comm: ScriptCommunicator
    status: RankStatus
    publish: Publish
    stop_file: StopRequests | None
    rates: LearningRates
    log: StageLog
    stage: "Stage | None" = None

    @property
    def steps_done(self) -> int:
        return self.log.offset + (self.stage.guard.step - 1 if self.stage else 0)

    def notify(self, message: str) -> None:
        if self.comm.rank == 0:
            self.publish(Notice(message=message))

    @contextmanager
    def in_phase(self, phase: str) -> Iterator[None]:
        """Give the block the time limit of a phase, and so the next wait for a rank that is still in it."""
        with self.status.in_phase(phase):
            yield
        limits = self.settings.recovery.phase_seconds
        self.comm.allow_next_wait(limits.starting if phase == "compiling" else getattr(limits, phase))


class Stage:
    """Making one is collective, as are its methods. `start` resumes from its checkpoints."""

    def __init__(
        self,
        session: Session,
        state: KerasState,
        *,
        steps: int | None,
        is_adversarial: bool,
        trials: TrialSteps | None = None,
    ) -> None:
        self.state, self._session, self._comm = state, session, session.comm
        log, settings = session.log, session.settings
        self._number, self._offset, self._is_latest = log.number, log.offset, log.is_latest
        self.is_restored = log.record is not None and log.record.is_finished
        """Whether an earlier launch finished this stage, so that its final weights are only loaded."""
        self.guard = Guard(
            log.folder,
            _without_high_loss(settings) if is_adversarial else settings,
            train_state=state,
            size=RunSize(rows=None, steps=steps),
            comm=self._comm,
            publish=self._publish,
            trials=trials,
            status=session.status,
            spot_checks="spot_check_steps" in settings.recovery.model_fields_set,
        )
        self._open_step: ReplayableBatch | None = None
        self._returned_at = self._waited = 0.0
        self._saves_early = settings.checkpoint.every_steps is settings.checkpoint.every_seconds is None
        self._saved_step, self._saved_at = 0, perf_counter()
        self._is_starting = self._has_trained = False

    def start(self) -> None:
        self._session.stage, self._is_starting = self, True
        self.guard.start()
        self._session.status.phase = "training"
        self._is_starting, self._saved_step = False, self.guard.step - 1
        self._has_trained = self.guard.step > 1
        if self.is_restored:
            self._session.notify(
                f"{'This training' if self._number == 1 and self._is_latest else f'Stage {self._number}'} finished in "
                f"an earlier launch, at step {self._session.steps_done}. Its weights are restored, and nothing is "
                "trained. To train afresh, use another run folder."
            )

    def attempt(
        self,
        function: MeasuredFunction,
        batch: Batch,
        *,
        on_measured: Callable[[Measurement], None] | None = None,
        is_last_step_again: bool = False,
    ) -> ReplayableBatch | None:
        """Run the coming step and check it. Return None after a fault, from which the guard has recovered.

        Otherwise the step is open until `end_step`. Its measurement is None if nothing is to be applied.
        `is_last_step_again` checks the present weights on the last step's batch, and opens no step.
        """
        guard, state, started = self.guard, self.state, perf_counter()
        number = guard.step - is_last_step_again
        state.set_learning_rate_factor(guard.rate_factor)
        live = np.arange(0) if guard.skips(number) else batch.live_rows(guard.quarantined(number))
        step = ReplayableBatch(function, batch, self._comm.rank, live)
        step.measurement = state.pending = measured = function(step.parts, is_local=is_last_step_again)
        state.rate = measured.rates[0] / state.rates[0].factor
        if on_measured:
            on_measured(measured)
        seconds = Seconds(started - (self._returned_at or started), perf_counter() - started, self._waited)
        slot = [*guard.slot(measured.health(len(live)) if len(live) else Health(), seconds), 0]
        if self._saves_early and number >= max(_FIRST_EARLY_SAVE, _EARLY_SAVE_GROWTH * self._saved_step):
            is_due = started - self._saved_at > state.bytes / _EARLY_SAVE_BYTES_A_SECOND
            slot[Slot.WANTS_SAVE] = slot[Slot.WANTS_SAVE] or is_due
        slots = self._exchange(slot)
        columns = slots.T.tolist()
        state.rows_a_step = int(sum(columns[Slot.ROWS])) or state.rows_a_step
        is_clear = guard.clears(slots, step, undo=self._undo, is_last_step_again=is_last_step_again)
        self._returned_at, state.pending = perf_counter(), None
        if not is_clear:
            self._saved_step = min(self._saved_step, guard.step - 1)
            return None
        # A rank with no rows has no gradients for the exchange, so all ranks skip such a step.
        if is_last_step_again or not all(columns[Slot.ROWS]):
            measured.undo()
            step.measurement = None
        if not is_last_step_again:
            self._open_step = step
            self._has_trained |= step.measurement is not None
            if any(columns[Slot.WANTS_SAVE]):
                self._saved_step, self._saved_at = number, started
        return step

    def end_step(self) -> None:
        """End the open step, if there is one, once it has been applied. A save or a rollback may follow."""
        if self._open_step:
            self._open_step.measurement, self._open_step = None, None
            if self._session.stop_file and self._session.stop_file.is_made:
                self.guard.stop_requested = True
            self.guard.applied()
            self.guard.end_step()

    def check_trained(self) -> None:
        """Raise `RunEnded` if every step was skipped. A short run can end so before a budget is spent."""
        if self.guard.step > 1 and not self._has_trained:
            raise RunEnded("diverged", "Every step was skipped because of its rows, so nothing was trained.")

    def wait_for_ranks(self) -> None:
        """Wait for all ranks after a last step. Raise `InputError` if another rank has a further one."""
        self._exchange([*[0] * Guard.slot_width, 1])

    def close(self) -> None:
        """Wait for pending writes, and go on to the next stage."""
        self.guard.close()
        self._session.stage, self._session.status.step = None, 0
        self._session.log.advance()

    def _undo(self) -> None:
        if self.state.pending:
            self.state.pending.undo()
            self.state.pending = None

    def _exchange(self, slot: list[Any]) -> Array:
        """Return all ranks' slots. One more column says that a rank has no further step."""
        started = perf_counter()
        table = all_gather_numbers(self._comm, slot)
        self._waited = perf_counter() - started
        leaving = table[:, -1].tolist()
        if any(leaving) and not all(leaving):
            raise InputError(
                f"rank {leaving.index(1)} left the guard after step {self._session.steps_done}, and rank "
                f"{leaving.index(0)} goes on. Give every rank the same number of batches."
            )
        return table[:, :-1]

    def _publish(self, event: Event) -> None:
        if self.is_restored and self._is_starting and not (self._is_latest and isinstance(event, Training)):
            return
        changes: dict[str, Any] = {}
        if self._offset:
            steps = {name: getattr(event, name, None) for name in _STEP_FIELDS}
            changes = {name: step + self._offset for name, step in steps.items() if step is not None}
            if isinstance(event, Incident | Notice):
                changes["message"] = (
                    f"In stage {self._number}, whose steps are counted from step {self._offset} of the run: "
                    f"{event.message}"
                )
        if isinstance(event, Training) and self._session.steps:
            changes["last_step"] = self._session.steps
        self._session.publish(event.model_copy(update=changes) if changes else event)


def _without_high_loss(settings: MonitorSettings) -> MonitorSettings:
    """The losses of adversaries rise and fall in healthy training, so that detector is off unless the user set it."""
    recovery = settings.recovery
    if "high_loss" in recovery.detectors.model_fields_set:
        return settings
    detectors = recovery.detectors.model_copy(update={"high_loss": "off"})
    return settings.model_copy(update={"recovery": recovery.model_copy(update={"detectors": detectors})})
