"""Swaps earlier weights into the model for an experiment, and the present ones back in afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

from evenkeel.monitor.checkpoints.format import TRAIN_STATE_KEY, Notes
from evenkeel.monitor.checkpoints.manager import CheckpointManager
from evenkeel.monitor.checkpoints.undo_log import UndoLog
from evenkeel.monitor.common.arrays import Arrays
from evenkeel.monitor.recovery.protocols import TrainState


class WeightLoader:
    """All methods are collective, and no save may be pending. No checkpoint is written or removed.

    The present state waits in the checkpoints' staging copy, and the rows that experiments change in tracked tables
    wait in an undo log. So experiments need no more memory than a save.
    """

    def __init__(self, checkpoints: CheckpointManager, train_state: TrainState) -> None:
        self._checkpoints, self._train_state = checkpoints, train_state
        self._present: tuple[Arrays, Notes, UndoLog] | None = None

    @contextmanager
    def experiments(self) -> Iterator[None]:
        """Leave the state after the block as it was before, bit for bit."""
        yield
        if self._present:
            self.load_present()
            self._present[2].close()
        self._present = None

    def good_steps(self) -> list[int]:
        """Return the steps that a rollback can go to, in rising order. Step 0 is always one of them."""
        return sorted({0, *self._checkpoints.good_steps()})

    def end_probation(self, up_to: int) -> None:
        """Mark the checkpoints up to a step as good, since spot checks have vouched for them."""
        self._checkpoints.note_healthy(up_to, is_final=True)

    def load_present(self) -> None:
        arrays, notes, undo_log = self._stash()
        undo_log.undo()
        self._train_state.restore(arrays, notes)

    def load_checkpoint(self, step: int) -> bool:
        """Load a checkpoint, or fresh weights for step 0. If it is gone or damaged, load the present ones."""
        self._stash()
        arrays = self._train_state.arrays()
        notes = self._checkpoints.read(step, arrays)
        if notes is not None:
            self._train_state.restore(arrays, notes[TRAIN_STATE_KEY])
        elif step == 0:
            self.reset()
        else:
            self.load_present()
        return notes is not None or step == 0

    def reset(self) -> None:
        """Load fresh weights."""
        tracked = self._checkpoints.tracked
        tracked.touch_all()
        self._train_state.reset()
        for table in tracked.tables:
            table.compute_checksums()

    def _stash(self) -> tuple[Arrays, Notes, UndoLog]:
        if self._present is None:
            arrays = self._checkpoints.stage(self._train_state.arrays())
            self._present = arrays, self._train_state.notes(), self._checkpoints.open_undo_log()
        return self._present
