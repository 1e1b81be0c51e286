"""Writes, prunes and loads a run's checkpoints and best models."""

import time
from contextlib import suppress
from dataclasses import dataclass

from evenkeel.monitor.checkpoints import format as checkpoint_format
from evenkeel.monitor.checkpoints.directory import CheckpointDirectory, bests_to_keep, checkpoints_to_keep
from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.common.arrays import Arrays
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import CheckpointSettings
from evenkeel.monitor.journal.events import Checkpoint, Publish


@dataclass
class Save:
    step: int
    notes: Notes
    is_checkpoint: bool
    is_best: bool
    started_at: float
    pause_seconds: float


class CheckpointStore:
    """Exists on rank 0 only, and is called from one thread at a time."""

    def __init__(self, folder: RunFolder, settings: CheckpointSettings, publish: Publish) -> None:
        self._checkpoints, self._bests = (
            CheckpointDirectory(folder.checkpoints),
            CheckpointDirectory(folder.best),
        )
        self._settings = settings
        self._publish = publish
        self._write_error: str | None = None

    def write(self, save: Save, arrays: Arrays, checksums: dict[str, str]) -> None:
        """Write partial folders. A failure is reported when the ranks have agreed, by `accept`."""
        first, *others = self._directories_for(save)
        self._write_error = None
        try:
            checkpoint_format.write(first.partial_path(save.step), arrays, checksums, save.notes)
            for directory in others:
                directory.link_partial(save.step, first.partial_path(save.step))
        except OSError as error:
            self._write_error = error.strerror or str(error)

    def accept(self, save: Save) -> str | None:
        """Put the save in place. Returns what went wrong, if it could not be written."""
        problem = self._write_error
        try:
            for directory in self._directories_for(save) if problem is None else ():
                directory.publish(save.step)
        except OSError as error:
            problem = error.strerror or str(error)
        if problem:
            self.remove_partial()
            problem = f"checkpoint {save.step} could not be written: {problem}. Older checkpoints stay."
            self._publish(Checkpoint(step=save.step, status="failed", message=problem))
            return problem
        if save.is_checkpoint:
            seconds = time.monotonic() - save.started_at
            self._publish(
                Checkpoint(step=save.step, status="saved", seconds=seconds, pause_seconds=save.pause_seconds)
            )
        if save.step == 0:
            self._publish(Checkpoint(step=0, status="good"))
        self._prune()
        return None

    def remove_partial(self) -> None:
        self._checkpoints.remove_partial()
        self._bests.remove_partial()

    def promote(self, up_to_step: int) -> None:
        """Mark every checkpoint up to that step as good."""
        for step in self._checkpoints.steps():
            if step <= up_to_step and not self._checkpoints.is_good(step):
                with suppress(OSError):
                    self._checkpoints.mark_good(step)
                    self._publish(Checkpoint(step=step, status="good"))
        self._prune()

    def on_probation(self) -> list[int]:
        return [step for step in self._checkpoints.steps() if not self._checkpoints.is_good(step)]

    def good_steps(self) -> list[int]:
        return list(filter(self._checkpoints.is_good, self._checkpoints.steps()))

    def read(self, step: int, arrays: Arrays) -> Notes | None:
        """Read a checkpoint and change nothing on the disk. Return None if it is gone or damaged."""
        try:
            return checkpoint_format.read_into(self._checkpoints.path(step), arrays)
        except checkpoint_format.DamagedCheckpoint:
            return None

    def load(self, arrays: Arrays, *, good_up_to: int | None) -> tuple[int, Notes] | None:
        """Read a checkpoint and remove all later ones. None means that the run starts from fresh weights.

        A resume takes the newest intact one. A rollback takes the newest good one up to a step, or else the
        oldest good one after it, unless it asks for step 0.
        """
        self.remove_partial()
        steps = self._checkpoints.steps()[::-1]
        if good_up_to is not None:
            good = self.good_steps()[::-1]
            later = [step for step in reversed(good) if step > good_up_to > 0]
            steps = [step for step in good if step <= good_up_to] + later
        damaged: dict[int, str] = {}
        found = None
        for step in steps:
            try:
                found = step, checkpoint_format.read_into(self._checkpoints.path(step), arrays)
                break
            except checkpoint_format.DamagedCheckpoint as error:
                damaged[step] = f"checkpoint {step} is damaged ({error})"
        if found is None and good_up_to is None and max(damaged, default=0) > 0:
            raise InputError(
                f"No checkpoint in {self._checkpoints.path(0).parent} is intact: {'; '.join(damaged.values())}. "
                "Restore one from a backup, or start again with another --run-dir."
            )
        for step, problem in damaged.items():
            self._checkpoints.mark_damaged(step)
            self._publish(Checkpoint(step=step, status="damaged", message=f"{problem}; taking another"))
        for directory in (self._checkpoints, self._bests):
            directory.remove_after(found[0] if found else -1)
        return found

    def _prune(self) -> None:
        steps = self._checkpoints.steps()
        kept = checkpoints_to_keep(steps, set(filter(self._checkpoints.is_good, steps)), self._settings.keep)
        kept_bests = bests_to_keep(self._bests.steps(), kept)
        with suppress(OSError):
            for directory, wanted in ((self._checkpoints, kept), (self._bests, kept_bests)):
                for step in set(directory.steps()) - wanted:
                    directory.remove(step)

    def _directories_for(self, save: Save) -> list[CheckpointDirectory]:
        wanted = ((self._checkpoints, save.is_checkpoint), (self._bests, save.is_best))
        return [directory for directory, is_wanted in wanted if is_wanted]
