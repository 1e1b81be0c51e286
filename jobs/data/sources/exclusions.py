"""The files that the user has excluded from a run."""

from dataclasses import asdict, dataclass, field

import numpy as np

from evenkeel.jobs.data.cache.tables import Table
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.retries import exists
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import read_record, write_record

EXCLUSIONS_FORMAT = 1


@dataclass(frozen=True)
class Exclusions:
    unread: list[str] = field(default_factory=list)
    """Files that were excluded before the run began, so they are no part of its data."""
    masked: dict[str, list[int]] = field(default_factory=dict)
    """For each table, the numbers of the files that were excluded later.

    Their rows keep their positions in the order, so that checkpoints and quarantined rows stay valid, but no step
    or evaluation gets them.
    """

    @classmethod
    def load(cls, folder: RunFolder) -> "Exclusions":
        return cls(**read_record(folder.excluded, EXCLUSIONS_FORMAT)) if exists(folder.excluded) else cls()

    def save(self, folder: RunFolder) -> None:
        write_record(folder.excluded, EXCLUSIONS_FORMAT, asdict(self), keeps_copy=True)

    def rows_of(self, table: Table) -> Array:
        """Return the sorted keys of the table's masked rows."""
        files = {id(table.files[number]) for number in self.masked.get(table.name, ())}
        spans = [np.arange(span.start, span.stop) for part, span in table.spans() if id(part.file) in files]
        return np.concatenate([np.empty(0, np.int64), *spans])

    def apply_to(self, data: Dataset) -> None:
        for table in data.tables.labelled:
            if self.masked.get(table.name):
                data.exclude_rows(table, self.rows_of(table))
