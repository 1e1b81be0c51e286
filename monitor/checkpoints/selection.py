"""Selects the checkpoint of a run that inference, an export or a warm start uses."""

from dataclasses import dataclass
from pathlib import Path

from evenkeel.monitor.checkpoints.directory import CheckpointDirectory
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.reader import read_state


@dataclass(frozen=True)
class SelectedCheckpoint:
    path: Path
    step: int
    phrase: str
    """The checkpoint in words, such as `the last good checkpoint (step 300)`."""


def choose_checkpoint(folder: RunFolder, *, best: bool = False) -> SelectedCheckpoint:
    """Return the last good checkpoint, or the best model if that is asked for or the run stopped early."""
    ending = read_state(folder).ending
    bests, checkpoints = CheckpointDirectory(folder.best), CheckpointDirectory(folder.checkpoints)
    if (best or (ending and ending.stopped_early)) and (steps := bests.steps()):
        why = "" if best else ", since the run stopped early"
        return SelectedCheckpoint(bests.path(steps[-1]), steps[-1], f"the best model (step {steps[-1]}{why})")
    if best:
        raise InputError(f"{folder.path} has no best model: no evaluation on validation rows has chosen one.")
    step = max(filter(checkpoints.is_good, checkpoints.steps()), default=0)
    if not step:
        raise InputError(f"{folder.path} has no trained model: no checkpoint after step 0 is good.")
    return SelectedCheckpoint(checkpoints.path(step), step, f"the last good checkpoint (step {step})")
