"""The catalogue of a run folder: the stored one, or else one that is made from the run's files."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import xxhash

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.artifacts.new_rows import apply_vocabularies
from evenkeel.jobs.data.artifacts.read_options import existing_files
from evenkeel.jobs.data.cache.open_tables import open_tables
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.preprocessing.row_checks import check_rows
from evenkeel.jobs.data.preprocessing.row_weights import RowWeighting
from evenkeel.jobs.data.retrieval.log import InteractionLog
from evenkeel.jobs.data.retrieval.stored import RECORD, StoredCatalogue
from evenkeel.jobs.data.row_set import RowSet
from evenkeel.jobs.data.run_dataset import dataset_of_run
from evenkeel.jobs.data.sources.changes import changed_files, file_record, recorded_files
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.spec.data import Source
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.checkpoints.parent import ParentFiles
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError, writing_to
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.retries import exists
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import commit
from evenkeel.monitor.common.temporary import temporary_folder
from evenkeel.monitor.recovery.state import LeftOutRows, RecoveryState


class LogIsGone(InputError):
    """None of the training files that something needs exists any more."""


class RunCatalogue:
    """A run's catalogue and its log, each opened on first use. `notify` shows a message to the user."""

    def __init__(
        self, folder: RunFolder, job: Job, features: StoredFeatures, notify: Callable[[str], None]
    ) -> None:
        assert isinstance(job.model, DssmSpec)
        self.spec = job.model
        self._folder, self._job, self._features, self._notify = folder, job, features, notify
        self._differences: list[str] = []

    @cached_property
    def stored(self) -> StoredCatalogue:
        """The run's own copy. A run that has none, such as an unfinished one, needs its training files."""
        return StoredCatalogue.find(self._folder.features) or StoredCatalogue(self._build())

    @property
    def differences(self) -> list[str]:
        """Why `stored` may differ from the catalogue that the run was trained with. It raises `LogIsGone`."""
        is_from_files = not exists(self._folder.features / RECORD) and self.log
        return self._differences if is_from_files else []

    @cached_property
    def log(self) -> InteractionLog:
        """The training files that still exist. It raises `LogIsGone` if there are none."""
        with suppress(InputError):
            data = dataset_of_run(self._job, self._folder, inherit_from=self._folder.features)
            changes = changed_files(recorded_files(self._folder), file_record(data.tables))
            if not changes and data.layout.features == self._features.layout.features:
                return InteractionLog.of(self.spec, data)
        return self._open_remaining_files()

    def store_in(self, features: Path) -> None:
        """Make the catalogue from the run's files, and put it into a folder of features."""
        _store(self.log, self.quarantined(), features)

    def _build(self) -> Path:
        log, quarantined = self.log, self.quarantined()
        if log.data:
            spec = self.spec
            keys = [
                [*spec.user],
                [*spec.item],
                spec.user_key_features,
                spec.item_key_feature,
                spec.max_age_runs,
            ]
            key = [
                "catalogue",
                *keys,
                log.parent and log.parent.digest,
                xxhash.xxh3_128_hexdigest(quarantined.data),
            ]
            return log.data.derived(key, partial(log.write, quarantined=quarantined))
        with writing_to(folder := Path(self._scratch.name) / "catalogue"):
            folder.mkdir()
            log.write(folder, quarantined)
        return folder

    def quarantined(self) -> Array:
        """Return `read_quarantined`, or no keys if files are lost, since the keys would then name other rows."""
        return read_quarantined(self._folder) if self.log.data else np.empty(0, np.int64)

    @cached_property
    def _scratch(self) -> TemporaryDirectory[str]:
        return temporary_folder("rows")

    def _open_remaining_files(self) -> InteractionLog:
        features, data = self._features, self._job.data
        if not (train := self._existing_sources("train", data.train)):
            raise LogIsGone(f"The training log {data.train[0].files[0]} is gone.")
        sets = {name: self._existing_sources(f"set {name}", s) for name, s in data.validation.sets.items()}
        validation = data.validation.model_copy(update={"sets": {name: s for name, s in sets.items() if s}})
        data = data.model_copy(update={"train": train, "validation": validation})
        copies = {
            number: copy
            for number, join in enumerate(data.join)
            if not existing_files([join]) and (copy := features.side_copy(number, join))
        }
        cache = Cache(data.cache)
        tables = open_tables(self._job.model_copy(update={"data": data}), cache, lambda path: None, copies)
        recorded = {
            path: content for files in recorded_files(self._folder).values() for path, content in files
        }
        for file in (file for table in tables.all for file in table.files):
            if file.index.get("fingerprint") not in (None, recorded.get(str(file.path))):
                self._report(f"{file.path} has changed since the run read it.")
        context, _ = apply_vocabularies(features, tables, Path(self._scratch.name), labels=True)
        widths = {name: feature.width for name, feature in features.layout.features.items()}
        bad = check_rows(tables, context.label_encoder, context.task_labels, widths, context.remaps)
        rows, *others = (RowSet(own, context, RowWeighting(), bad[own.name].rows) for own in tables.labelled)
        parent = StoredCatalogue.find(ParentFiles(self._folder).features)
        return InteractionLog(self.spec, features, tables, cache, rows, others, parent)

    def _existing_sources(self, table: str, sources: Sequence[Source]) -> list[Source]:
        """Keep the files that the run began with and did not exclude. The globs may match more by now."""
        masked = Exclusions.load(self._folder).masked.get(table, [])
        recorded = {
            path for n, (path, _) in enumerate(recorded_files(self._folder)[table]) if n not in masked
        }
        listed = [(source, [p for p in existing_files([source]) if str(p) in recorded]) for source in sources]
        gone = recorded.difference(*(map(str, paths) for _, paths in listed))
        if gone and (gone != recorded or table != "train"):
            self._report(f"The run's data has lost {counted(len(gone), 'file')}, such as {min(gone)}.")
        return [source.with_files(paths) for source, paths in listed if paths]

    def _report(self, difference: str) -> None:
        self._differences.append(difference)
        self._notify(difference)


def read_quarantined(folder: RunFolder) -> Array:
    """Return the sorted keys of all training rows that recovery has quarantined or excluded."""
    return LeftOutRows(RecoveryState.load(folder.recovery_state)).at(1 << 61)


def store_catalogue(folder: RunFolder, spec: DssmSpec, data: Dataset) -> None:
    """Store the catalogue of a run whose training is over. `data` is as its ranks had it."""
    _store(InteractionLog.of(spec, data), read_quarantined(folder), folder.features)


def discard_catalogue(folder: RunFolder) -> None:
    """Remove the catalogue of a run that trains again, since recovery may quarantine other rows."""
    (folder.features / RECORD).unlink(missing_ok=True)
    for path in folder.features.glob("catalogue-*"):
        path.unlink()


def _store(log: InteractionLog, quarantined: Array, features: Path) -> None:
    """Write the catalogue's files one by one, and its record last. The caller holds the run folder's lock."""
    scratch = features / ".catalogue.partial"
    with writing_to(features):
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            scratch.mkdir()
            log.write(scratch, quarantined)
            for path in sorted(scratch.iterdir(), key=lambda path: path.name == RECORD):
                commit(path, features / path.name, durable=True)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
