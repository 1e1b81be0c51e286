"""What a run keeps of the run that it started from, so that it never needs that run's folder again."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from evenkeel.monitor.checkpoints.directory import link_or_copy
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import read_record, sync, write_record

PARENT_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Parent:
    run: str
    """Its folder, with links resolved."""
    named_as: str
    """The value of `train.init_from`."""
    step: int
    taken: str
    """Which checkpoint, in words."""
    digest: str
    updates: int
    """How many the weights have had, those of all earlier runs included."""


class Inheritance:
    """Laid out like a run folder as far as `features` goes, so that it can stand in for the parent's."""

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.inherited
        self.checkpoint = self.path / "checkpoint"
        self.features = RunFolder(self.path).features
        self._record = self.path / "parent.json"

    def parent(self) -> Parent | None:
        return Parent(**read_record(self._record, PARENT_FORMAT)) if self._record.exists() else None

    def take(self, parent: Parent, checkpoint: Path) -> None:
        """The record comes last, so half an inheritance is none."""
        shutil.rmtree(self.path, ignore_errors=True)
        shutil.copytree(checkpoint, self.checkpoint, copy_function=link_or_copy)
        self.features.mkdir()
        # Its subfolders are copies of side tables, and each run reads its own.
        for path in filter(Path.is_file, RunFolder(Path(parent.run)).features.iterdir()):
            shutil.copyfile(path, self.features / path.name)
        for path in (*self.features.iterdir(), self.features, self.checkpoint):
            sync(path)
        write_record(self._record, PARENT_FORMAT, asdict(parent))
