"""The weights of a run's checkpoint. Of its tables, only the rows that a command needs are read."""

from collections.abc import Iterator
from contextlib import contextmanager

from evenkeel.monitor.checkpoints.format import DamagedCheckpoint
from evenkeel.monitor.checkpoints.selection import SelectedCheckpoint
from evenkeel.monitor.checkpoints.stored import StoredCheckpoint
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.retries import exists


class StoredWeights:
    """Pins the checkpoint, so that it stays readable if the run prunes it. Damage raises `InputError`."""

    def __init__(self, choice: SelectedCheckpoint) -> None:
        self.choice = choice
        with self._naming_damage():
            self._stored = stored = StoredCheckpoint(choice.path, pins=True)
            self.notes = stored.notes
            self.dense = stored.dense("weights/")
            self.tables = {name: stored.table(name) for name in stored.table_names}

    def read_rows(self, table: str, rows: Array) -> Array:
        with self._naming_damage():
            return self.tables[table].weights(rows)

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedCheckpoint as error:
            if not exists(self.choice.path):
                raise InputError(
                    f"{self.choice.path} was removed, as a run does when it prunes, while this command was reading "
                    "it. Run the command again. A user who may write to the run folder is safe from pruning."
                ) from None
            raise InputError(f"{self.choice.path} is damaged: {error}. Restore it from a copy.") from None
