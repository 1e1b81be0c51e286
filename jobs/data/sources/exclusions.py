"""Files that a run's owner has ruled out."""

from dataclasses import asdict, dataclass, field

import numpy as np

from evenkeel.jobs.data.cache.tables import Table
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import read_record, write_record

EXCLUSIONS_FORMAT = 1


@dataclass(frozen=True)
class Exclusions:
    unread: list[str] = field(default_factory=list)
    """Ruled out before the run began, so they are no part of its data."""
    masked: dict[str, list[int]] = field(default_factory=dict)
    """Ruled out later: for each table, the numbers of its files. Their rows keep their places in the order,
    so that checkpoints and quarantined rows keep their meaning, and no step or evaluation gets them."""

    @classmethod
    def load(cls, folder: RunFolder) -> "Exclusions":
        return cls(**read_record(folder.excluded, EXCLUSIONS_FORMAT)) if folder.excluded.exists() else cls()

    def save(self, folder: RunFolder) -> None:
        write_record(folder.excluded, EXCLUSIONS_FORMAT, asdict(self))

    def rows_of(self, table: Table) -> Array:
        """The keys of the masked rows, sorted."""
        files = {id(table.files[number]) for number in self.masked.get(table.name, ())}
        spans = [np.arange(span.start, span.stop) for part, span in table.spans() if id(part.file) in files]
        return np.concatenate([np.empty(0, np.int64), *spans])

    def apply_to(self, data: Dataset) -> None:
        for table in data.tables.labelled:
            if self.masked.get(table.name):
                data.leave_out(table, self.rows_of(table))
