"""Saves and restores on all ranks together, with the slow parts in the background."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.checkpoints.store import CheckpointStore, Save
from evenkeel.monitor.common.arrays import Arrays
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import CheckpointSettings
from evenkeel.monitor.distributed.communicator import Communicator, from_rank_zero
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.health.state_check import StateCheck, check_state
from evenkeel.monitor.journal.events import Publish

T = TypeVar("T")


class CheckpointManager:
    """Holds one staging copy of the state. Methods are local unless they say that they are collective.

    One worker thread does all checking and disk work, in the order asked, so outcomes never depend on timing.
    """

    def __init__(
        self, folder: RunFolder, settings: CheckpointSettings, comm: Communicator, publish: Publish
    ) -> None:
        self._settings = settings
        self._comm = comm
        self._store = CheckpointStore(folder, settings, publish) if comm.rank == 0 else None
        self._worker = ThreadPoolExecutor(1, "evenkeel-checkpoints")
        self._staging: Arrays = {}
        self._pending: tuple[Save, Future[StateCheck]] | None = None
        self._accepted: Future[str | None] | None = None
        self._on_probation: list[int] = []
        self._saved_at = time.monotonic()

    @property
    def pending_step(self) -> int | None:
        return self._pending[0].step if self._pending else None

    def is_checked(self) -> bool:
        """Return whether this rank is done with the pending save, so that `finish_save` would not wait."""
        return self._pending is not None and self._pending[1].done()

    def is_due_by_clock(self) -> bool:
        seconds = self._settings.seconds
        return seconds is not None and not self._pending and time.monotonic() - self._saved_at > seconds

    def is_due_at(self, step: int) -> bool:
        return self._settings.every_steps is not None and step % self._settings.every_steps == 0

    def start_save(
        self, step: int, arrays: Arrays, notes: Notes, *, is_checkpoint: bool, is_best: bool
    ) -> None:
        """Copy the state, and check and write the copy in the background. No save may be pending."""
        started_at = time.monotonic()
        self.stage(arrays)
        save = Save(step, notes, is_checkpoint, is_best, started_at, time.monotonic() - started_at)
        self._pending = save, self._worker.submit(self._check_and_write, save)
        if is_checkpoint:
            self._saved_at = started_at

    def stage(self, arrays: Arrays) -> Arrays:
        """Copy the state into the staging copy, and return that. No save may be pending."""
        for name, staging in self._staging_like(arrays).items():
            np.copyto(staging, arrays[name])
        return self._staging

    def finish_save(self, is_tolerated: Callable[[Fault], bool]) -> Fault | None:
        """Finish the pending save, unless its state is not finite or differs between ranks. Collective."""
        if self._pending is None:
            return None
        (save, checked), self._pending = self._pending, None
        fault = checked.result().fault(self._comm)
        if fault and not is_tolerated(fault):
            self._submit(CheckpointStore.remove_partial)
            return fault
        self._accepted = self._submit(lambda store: store.accept(save))
        if save.is_checkpoint:
            self._on_probation.append(save.step)
        return None

    def write_problem(self) -> str | None:
        """Wait for the disk, and return why the last save was not written, if it was not. Collective."""
        self._worker.submit(lambda: None).result()
        return self._comm.all_gather_object(self._accepted.result() if self._accepted else None)[0]

    def note_healthy(self, step: int, *, is_final: bool = False) -> None:
        """Record that all steps up to this one were healthy, and mark the checkpoints past probation as good."""
        passed = step if is_final else step - self._settings.probation_steps
        if self._on_probation and self._on_probation[0] <= passed:
            self._on_probation = [waiting for waiting in self._on_probation if waiting > passed]
            self._submit(lambda store: store.promote(passed))

    def load(self, like: Arrays, *, good_up_to: int | None) -> tuple[int, Arrays, Notes] | None:
        """Read a checkpoint on rank 0, and broadcast it. No save may be pending. Collective."""
        staging = self._staging_like(like)
        found, self._on_probation = self._on_rank_zero(
            lambda store: (store.load(staging, good_up_to=good_up_to), store.on_probation())
        )
        self._saved_at = time.monotonic()
        if found is None:
            return None
        for array in staging.values():
            self._comm.broadcast(array)
        return found[0], staging, found[1]

    def read(self, step: int, arrays: Arrays) -> Notes | None:
        """Fill the arrays from a checkpoint, and return its notes, or None if it is gone or damaged. Collective."""
        notes = self._on_rank_zero(lambda store: store.read(step, arrays))
        for array in () if notes is None else arrays.values():
            self._comm.broadcast(array)
        return notes

    def good_steps(self) -> list[int]:
        """Return the steps of the good checkpoints. Collective."""
        return self._on_rank_zero(CheckpointStore.good_steps)

    def close(self) -> None:
        self._worker.shutdown()

    def _check_and_write(self, save: Save) -> StateCheck:
        check = check_state(self._staging)
        if self._store and not check.nonfinite:
            self._store.write(save, self._staging, check.checksums)
        return check

    def _on_rank_zero(self, work: Callable[[CheckpointStore], T]) -> T:
        """Run the work after all that is queued, and give every rank its result. Collective."""

        def run() -> T:
            result = self._submit(work)
            assert result is not None
            return result.result()

        return from_rank_zero(self._comm, run)

    def _submit(self, work: Callable[[CheckpointStore], T]) -> Future[T] | None:
        return self._worker.submit(work, self._store) if self._store else None

    def _staging_like(self, arrays: Arrays) -> Arrays:
        if not self._staging:
            self._staging = {name: np.empty(array.shape, array.dtype) for name, array in arrays.items()}
        return self._staging
