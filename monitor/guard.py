"""The guard, which a training loop calls around each step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import psutil

from evenkeel.monitor.checkpoints.format import MODEL_KEY, TRAIN_STATE_KEY, Notes
from evenkeel.monitor.checkpoints.manager import CheckpointManager
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import RunEnded
from evenkeel.monitor.common.rank_status import RankStatus
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import MonitorSettings
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.distributed.table import Table
from evenkeel.monitor.health.checker import HealthChecker
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.health.resync import resync
from evenkeel.monitor.health.step_stats import SLOT_WIDTH, Health, Slot, pack_slot, slot_width
from evenkeel.monitor.health.step_windows import StepWindows
from evenkeel.monitor.journal.events import Event, Incident, Notice, Publish, Training
from evenkeel.monitor.recovery.manager import RecoveryManager
from evenkeel.monitor.recovery.policy import RunSize
from evenkeel.monitor.recovery.protocols import ReplayableStep, TrainState, TrialSteps
from evenkeel.monitor.recovery.spot_checks import Mismatch, SpotChecker
from evenkeel.monitor.recovery.weight_loader import WeightLoader

T = TypeVar("T")

_STEPS_BETWEEN_MEMORY_READINGS = 64
_STEPS_BETWEEN_UPDATE_RATIOS, _EARLY_UPDATE_RATIOS = 200, (1, 10, 50)
_MISMATCH = Fault(kind="mismatch", tensor="gradients", what="gave a wrong result in a spot check")


class Seconds(NamedTuple):
    """How a rank spent its time since its last step."""

    data: float = 0.0
    """The seconds spent reading data."""
    compute: float = 0.0
    """The seconds spent computing."""
    wait: float = 0.0
    """The seconds spent waiting for other ranks."""


class Guard:
    """The core of the guard: it checks each step before the update, recovers from faults, and keeps the checkpoints.

    `ModelGuard` and the training loop of job files both call it. Its constructor is not public, so scripts use
    `ModelGuard`. Unless a method says otherwise, all ranks call it at the same point:

        guard.start()
        while guard.step <= last_step:
            health = ...                        # forward and backward, changing nothing
            slots[rank] = guard.slot(health)    # the other ranks' rows stay zero
            ...                                 # all-reduce `slots`, with the gradients
            if guard.clears(slots, attempt):
                ...                             # update at guard.learning_rate
                guard.applied()
                guard.end_step()

    After a fault, `step` is the step to run next. If recovery gives up, all ranks raise `RunEnded`.
    """

    slot_width = SLOT_WIDTH

    def __init__(
        self,
        folder: RunFolder,
        settings: MonitorSettings,
        *,
        train_state: TrainState,
        size: RunSize,
        comm: Communicator,
        publish: Publish,
        trials: TrialSteps | None = None,
        status: RankStatus | None = None,
        spot_checks: bool = True,
        tables: Sequence[Table] = (),
        tasks: Sequence[str] = (),
        describe_model: Callable[[], Notes] | None = None,
    ) -> None:
        """`tasks` names the tasks of a multi-task model, as in `Health.with_tasks`. Each one widens `slot_width`.

        All ranks call `describe_model` at each save, and rank 0's result is stored with the weights.
        """
        self._describe_model = describe_model
        self.slot_width = slot_width(tasks)
        """How many numbers `slot` returns. The attribute of the class is that for a model without tasks."""
        self._status = status or RankStatus()
        self._status.step = 1
        self._train_state = train_state
        self._tables = tables
        self._size = size
        self._comm = comm
        self._publish = publish if comm.rank == 0 else lambda event: None
        self._checkpoints = CheckpointManager(folder, settings.checkpoint, comm, self._publish, tables)
        self._checker = HealthChecker(settings.recovery.detectors, self._publish, self._resync, tables, tasks)
        self._spot_checker = SpotChecker(settings.recovery.spot_check_steps if spot_checks else 0, comm)
        self._weights = WeightLoader(self._checkpoints, train_state)
        self._recovery = RecoveryManager(
            folder,
            settings.recovery,
            train_state=train_state,
            trials=trials,
            size=size,
            checker=self._checker,
            spot_checker=self._spot_checker,
            weights=self._weights,
            roll_back=self._roll_back,
            comm=comm,
            publish=publish,
        )
        self._windows = (
            StepWindows(self._publish, self._checker.detectors.thresholds, tasks) if comm.rank == 0 else None
        )
        self._process = psutil.Process()
        self._memory_bytes = 0
        self._reported_bytes = self._slot_bytes = 0
        self._checkpointed_step = 0
        self._slots: Array
        self._replayable: ReplayableStep | None = None
        # Only rank 0 reports update ratios, but it needs the other ranks for the rows of sharded tables.
        self._watches_updates = comm.rank == 0 or any(table.placement.is_sharded for table in tables)
        self._update_ratios: Callable[[], dict[str, float]] | None = None

    @property
    def step(self) -> int:
        """The step to run next, counted from 1."""
        return self._status.step

    @property
    def stop_requested(self) -> bool:
        """Whether a stop is requested. If any rank or signal handler sets it, all ranks save and stop after a step."""
        return self._status.stop_requested

    @stop_requested.setter
    def stop_requested(self, value: bool) -> None:
        self._status.stop_requested = value

    @property
    def learning_rate(self) -> float:
        """The learning rate of this step: the scheduled one times `rate_factor`."""
        return self._recovery.learning_rate(self.step)

    @property
    def rate_factor(self) -> float:
        """The factor by which recovery has cut the learning rate."""
        return self._recovery.state.rate_factor(self.step)

    def skips(self, step: int) -> bool:
        """Return whether recovery has decided to skip a step. One rank may call it alone."""
        return self._recovery.state.is_skipped(step)

    def quarantined(self, step: int) -> Array:
        """Return the sorted keys of the rows that are quarantined or excluded at a step. One rank may call it alone."""
        return self._recovery.quarantined(step)

    def start(self) -> None:
        """Resume from the newest intact checkpoint, or save the fresh state as checkpoint 0."""
        done = self._restore(None)
        if done:
            self._publish(Notice(message=f"Resuming from checkpoint {done}."))
        hosts = self._recovery.hosts
        held = sum(table.weights.nbytes + table.slots.nbytes for table in self._tables)
        self._publish(
            Training(
                step=done,
                last_step=self._size.steps,
                hosts=hosts,
                learning_rate=self.learning_rate,
                table_bytes=self._comm.all_gather_object(held) if self._tables else [],
            )
        )
        if self._windows:
            self._windows.start_clock()

    def slot(self, health: Health, seconds: Seconds | None = None) -> tuple[float, ...]:
        """Return this rank's slot: the `slot_width` numbers that it contributes to the step's all-reduce."""
        if not self._memory_bytes or self.step % _STEPS_BETWEEN_MEMORY_READINGS == 0:
            self._memory_bytes = self._process.memory_info().rss
        requests = self.stop_requested, self._checkpoints.is_due_by_clock(), self._checkpoints.is_checked()
        # Only what is new travels, since float32 could not hold the total.
        self._slot_bytes = self._comm.exchanged_bytes
        exchanged = self._slot_bytes - self._reported_bytes
        own = (*requests, *(seconds or Seconds()), self._memory_bytes, exchanged)
        return pack_slot(health, self._checker.tasks, own)

    def clears(
        self,
        slots: Array,
        attempt: ReplayableStep | None,
        undo: Callable[[], None] | None = None,
        *,
        is_last_step_again: bool = False,
    ) -> bool:
        """Return whether the step's update may be applied. If it may not, recovery has already run.

        - `slots` has one row for each rank, which holds the result of its `slot`.
        - `attempt` lets diagnosis run this rank's part of the step again.
        - `undo` is called before a diagnosis, to revert what the forward pass has changed.
        - `is_last_step_again` marks the check of the final weights on the rows of the last step.
        """
        self._slots, self._update_ratios = slots.copy(), None
        fault = self._checker.verdict(self.step, self._slots, is_final=is_last_step_again)
        if fault is None and self._checkpoints.pending_step is not None and slots[:, Slot.SAVE_CHECKED].all():
            fault = self._pending_save_fault()
        mismatch = None if fault or attempt is None else self._spot_check(attempt)
        if fault or mismatch:
            if undo:
                undo()
            self._recover(self.step - is_last_step_again, fault or _MISMATCH, attempt, mismatch)
            return False
        self._replayable, step = attempt, self.step
        if self._watches_updates and (
            step % _STEPS_BETWEEN_UPDATE_RATIOS == 0 or step in _EARLY_UPDATE_RATIOS
        ):
            self._update_ratios = self._train_state.watch_update()
        return True

    def applied(self) -> None:
        """Record that the step's update has been applied. An evaluation may follow, and then `end_step`."""
        self._checker.learn()
        self._reported_bytes = self._slot_bytes
        if self._replayable and self._checker.stats.weight:
            self._recovery.note_applied(self.step, self._replayable)
        ratios = self._update_ratios() if self._update_ratios else None
        if self._windows:
            if ratios is not None:
                self._windows.note_update_ratios(ratios)
            self._windows.add(self.step, self._slots, self.learning_rate)

    def end_step(self, *, is_best: bool = False) -> None:
        """Go on to the next step, after saving a checkpoint if one is due, and the best model if `is_best`.

        If a stop was requested, it saves and raises `RunEnded`.
        """
        step = self.step
        requests = self._slots[:, Slot.WANTS_STOP : Slot.WANTS_SAVE + 1].max(axis=0).tolist()
        wants_stop = requests[0] and step != self._size.steps
        is_due = any(requests) or self._checkpoints.is_due_at(step)
        if (is_due or is_best) and not self._save(
            step, is_checkpoint=is_due, is_best=is_best, is_urgent=bool(wants_stop)
        ):
            return
        if wants_stop:
            if not self._make_durable():
                return
            raise RunEnded("stopped", f"stopped on request after step {step}; the same command resumes", step)
        self._checkpoints.note_healthy(step)
        self._recovery.note_progress(step)
        self._status.step += 1

    def finish(self, *, may_have_changed: bool = False) -> bool:
        """Save the final checkpoint. Return `False` if the state was faulty and was rolled back, so training goes on.

        Pass `may_have_changed` if the loop can change the state after its last step, so that it is saved again.
        """
        last = self.step - 1
        is_unsaved = may_have_changed or last != self._checkpointed_step
        if is_unsaved and not self._save(last, is_checkpoint=True, is_best=False):
            return False
        if not self._make_durable() or not self._verify_chain(last):
            return False
        with self._status.in_phase("saving"):
            if problem := self._checkpoints.mark_final(last):
                raise RunEnded("failed", problem)
        return True

    def state_is_sound(self) -> bool:
        """Return whether all weights and slots are finite and agree across ranks. If not, recovery has run."""
        self._checkpoints.wait()
        if fault := self._checker.check_weights(self._train_state.arrays(), self._comm):
            self.recover(fault)
        return fault is None

    def recover(self, fault: Fault, attempt: ReplayableStep | None = None) -> None:
        """Diagnose a fault that all ranks agree on, such as one that an evaluation found, and recover from it."""
        # A fault that shows only after the last update belongs to the last step.
        self._recover(self.step - (self.step - 1 == self._size.steps), fault, attempt, None)

    def on_fresh_weights(self, experiment: Callable[[], T]) -> T | None:
        """Return the result of `experiment()` on the weights from before the first step, and restore the present ones.

        Return `None` if the checkpoint that was being saved proves faulty, and recovery has run instead.
        """
        if not self._finish_save():
            return None
        with self._status.in_phase("recovering"), self._weights.experiments():
            self._weights.load_checkpoint(0)
            return experiment()

    def unreported(self, rows_of: str, keys: list[int]) -> list[int]:
        """Return the row keys among `keys` that no incident has named yet, for the validation set `rows_of`."""
        known = set(self._recovery.state.reported.get(rows_of, ()))
        return [key for key in keys if key not in known]

    def report_left_out(self, rows_of: str, keys: list[int], incident: Incident) -> None:
        """Report an incident about rows of the validation set `rows_of` whose predictions are not finite."""
        self._recovery.report_left_out(rows_of, keys, incident)

    def publish(self, event: Event) -> None:
        """Write an event to the journal, after the steps that came before it. Only rank 0's call has an effect."""
        self._flush()
        self._publish(event)

    def _flush(self) -> None:
        if self._windows:
            self._windows.flush()

    def close(self) -> None:
        """Wait until pending checkpoints are written. One rank may call it alone."""
        self._flush()
        with self._status.in_phase("saving"):
            self._checkpoints.close()

    def _recover(
        self, step: int, fault: Fault, attempt: ReplayableStep | None, mismatch: Mismatch | None
    ) -> None:
        self._flush()
        # The pending save is finished first, so that where the run lands does not depend on the disk's speed.
        self._pending_save_fault()
        self._checkpoints.note_healthy(self.step - 1)
        with self._status.in_phase("recovering"):
            self._recovery.recover(step, self.step - 1, fault, attempt, mismatch)

    def _spot_check(self, attempt: ReplayableStep) -> Mismatch | None:
        """Check the ranks against each other if that is due, as it is on the weights of each new checkpoint."""
        if not self._spot_checker.is_on:
            return None
        checkpoint = self._checkpointed_step if self._checkpointed_step == self.step - 1 else None
        owner = self._spot_checker.due_owner(self._checker.healths, follows_checkpoint=checkpoint is not None)
        if owner is None:
            return None
        original = attempt.fingerprint() if owner == self._comm.rank else None
        return self._spot_checker.check(self.step, attempt, owner, original, checkpoint=checkpoint)

    def _resync(self) -> float | None:
        arrays = self._train_state.arrays()
        with self._status.in_phase("saving"):
            self._checkpoints.wait()
            difference = resync(arrays, self._checkpoints.tracked.tables, self._comm)
        if difference is not None:
            self._train_state.restore(arrays, self._train_state.notes())
        return difference

    def _pending_save_fault(self) -> Fault | None:
        with self._status.in_phase("saving"):
            return self._checkpoints.finish_save(self._checker.is_tolerated)

    def _finish_save(self) -> bool:
        """Finish the pending save. Return False if its state was faulty, and recovery has run."""
        if fault := self._pending_save_fault():
            self.recover(fault)
        return fault is None

    def _save(self, step: int, *, is_checkpoint: bool, is_best: bool, is_urgent: bool = False) -> bool:
        if not self._finish_save():
            return False
        notes = {
            "step": step,
            "detectors": self._checker.detectors.saved(),
            TRAIN_STATE_KEY: self._train_state.notes(),
        }
        with self._status.in_phase("saving"):
            if self._describe_model:
                notes[MODEL_KEY] = self._describe_model()
            self._checkpoints.start_save(
                step,
                self._train_state.arrays(),
                notes,
                is_checkpoint=is_checkpoint,
                is_best=is_best,
                is_urgent=is_urgent,
            )
        if is_checkpoint:
            self._checkpointed_step = step
        return True

    def _make_durable(self) -> bool:
        self._flush()
        # No later step will check the ranks that computed the weights which this launch leaves behind.
        if self._spot_checker.is_on and self._recovery.recent:
            last, rollbacks = self._recovery.recent[-1], self._status.rollbacks
            if mismatch := self._spot_checker.check(self.step, last, 0, None):
                self._recover(min(self.step, self._size.steps or self.step), _MISMATCH, last, mismatch)
            if self._status.rollbacks > rollbacks:
                return False
        if not self._finish_save():
            return False
        with self._status.in_phase("saving"):
            problem = self._checkpoints.write_problem()
        if problem:
            raise RunEnded("failed", problem)
        return True

    def _verify_chain(self, step: int) -> bool:
        """Save in full if the final incremental checkpoint is damaged. Return False if recovery has run."""
        with self._status.in_phase("saving"):
            if not self._checkpoints.ends_in_increment():
                return True
            # An increment has checked only its own rows.
            if not self.state_is_sound():
                return False
            problem = self._checkpoints.verify(step)
        if problem is None:
            return True
        self._publish(
            Notice(message=f"Checkpoint {step} is damaged ({problem}), and is saved again in full.")
        )
        return self._save(step, is_checkpoint=True, is_best=False) and self._make_durable()

    def _roll_back(self, up_to: int) -> int:
        self._status.rollbacks += 1
        return self._restore(up_to)

    def _restore(self, good_up_to: int | None) -> int:
        with self._status.in_phase("saving"):
            found = self._checkpoints.load(self._train_state.arrays(), good_up_to=good_up_to)
        if found:
            done, arrays, notes = found
            self._train_state.restore(arrays, notes[TRAIN_STATE_KEY])
            self._checker.detectors.restore(notes["detectors"])
        else:
            done = 0
            self._weights.reset()
            self._checker.detectors.restore({})
            self._save(0, is_checkpoint=True, is_best=False)
        self._status.step, self._checkpointed_step = done + 1, done
        return done
