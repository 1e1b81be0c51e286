"""A job's prepared data: its features, its training rows in order, and its validation sets."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from evenkeel.jobs.data.artifacts.features import FEATURES_FILE, StoredFeatures, store_features
from evenkeel.jobs.data.cache.open_tables import open_tables
from evenkeel.jobs.data.cache.parts import RowError
from evenkeel.jobs.data.cache.store import Cache, map_columns
from evenkeel.jobs.data.cache.tables import Table
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.files import DataFile, file_key, find_files
from evenkeel.jobs.data.order import Order
from evenkeel.jobs.data.preprocessing.fit import fit
from evenkeel.jobs.data.preprocessing.fitted_features import FittedFeatures
from evenkeel.jobs.data.preprocessing.labels import check_label_keys
from evenkeel.jobs.data.preprocessing.remaps import Remaps
from evenkeel.jobs.data.preprocessing.row_weights import RowWeighting
from evenkeel.jobs.data.preprocessing.splits import load_split
from evenkeel.jobs.data.preprocessing.task_labels import TaskCounts
from evenkeel.jobs.data.preprocessing.warm_start import check_model_matches
from evenkeel.jobs.data.row_set import RowSet, RowSetContext
from evenkeel.jobs.data.waivers import check_waivers
from evenkeel.jobs.spec.data import CACHE_KEYS, LISTING_KEYS, Files
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder


@dataclass(frozen=True)
class ValidationSet:
    rows: RowSet
    size: int
    keys: Callable[[Array], Array]
    """Maps positions in the set to keys in `rows`."""


class Dataset:
    """The constructor reads the files that the cache lacks, and fits the features. It raises `InputError`.

    `inherit_from` is a folder of stored features to start from, by default that of `train.init_from`. The
    features that this job stored itself give the same data again, so a run outlives its parent.
    """

    def __init__(
        self,
        job: Job,
        on_file: Callable[[DataFile], None] = lambda path: None,
        inherit_from: Path | None = None,
    ) -> None:
        cache, specs = Cache(job.data.cache), job.model.inputs()
        self.cache = cache
        """The cache is held so that none of this data's entries is evicted."""
        self._exclusions: list[tuple[str, str]] = []
        check_label_keys(job)
        if parent := _load_parent(job, inherit_from):
            check_model_matches(parent, job.model)
        self.parent_features = parent.folder if parent else None
        """The folder that holds the parent's features, and its catalogue."""
        vectors = [Files(files=[spec.pretrained]) for spec in specs.values() if spec.pretrained]
        self.tables = tables = open_tables(job, cache, on_file)
        check_waivers(job.accept.waive, tables)
        key = {
            "files": [
                [(str(f.path), f.folder.name, f.options.model_dump(exclude=LISTING_KEYS)) for f in t.files]
                for t in tables.all
            ],
            "features": [(name, spec.model_dump()) for name, spec in specs.items()],
            "data": job.data.model_dump(exclude={"order", "shuffle_window", *CACHE_KEYS}),
            "sets": list(tables.sets),
            "seed": job.seed,
            "parent": parent and parent.fingerprint,
            "pretrained": [file_key(file, source) for source in vectors for file in find_files(source)],
            "labels": job.model.labels(),
            "tasks": [(name, task.model_dump()) for name, task in job.model.task_specs().items()],
        }
        if parent and tables.train.histories:
            key["max_age_runs"] = job.model.age_limit()
        self._folder, self._index = cache.entry(
            "fitted", key, lambda folder: fit(folder, tables, job, parent)
        )
        split = load_split(self._folder, tables, job.data, job.seed)

        self.features = FittedFeatures(self._folder, self._index)
        self.layout = self.features.layout
        self.order = Order(split, job.train.batch_size, job.data.order == "shuffled", job.data.shuffle_window)
        self.last_step = job.train.last_step(self.order.steps_per_epoch)
        self.classes = self.features.classes
        """The class names. Of two classes, the positive one is last. The list is empty if the model has no labels."""
        self.class_rows: list[int] = self._index["class_rows"]
        """The number of training rows in each class."""
        self.unlabelled_rows: int = self._index["unlabelled_rows"]
        self.positive_share: float = self._index["positive_share"]
        self.task_counts = {name: TaskCounts(**own) for name, own in self._index["task_counts"].items()}
        self.missing: dict[str, int] = self._index["missing"]
        self.first_missing: dict[str, str] = self._index["first_missing"]
        self.remarks: list[str] = self._index["remarks"]
        self.invalid_rows: int = self._index["set_aside"]
        """The number of rows, in all tables, that were quarantined when the files were read."""
        self.row_errors = [RowError(*error) for error in self._index["flaws"]]

        own = self.features
        context = RowSetContext(
            tables,
            self.layout,
            Remaps(self._folder),
            own.label_encoder,
            own.task_labels,
            own.history_indexes,
            own.histories,
        )
        held_out, *others = (
            RowSet(table, context, RowWeighting(), self._read_quarantined(number))
            for number, table in enumerate(tables.labelled)
        )
        weighting = RowWeighting(**self._index["weighing"])
        self.train = RowSet(tables.train, context, weighting, held_out.masked_keys)
        self.validation: dict[str, ValidationSet] = {}
        if split.held:
            self.validation["validation"] = ValidationSet(held_out, split.held, split.held_rows)
        for name, rows in zip(tables.sets, others, strict=True):
            self.validation[name] = ValidationSet(rows, rows.size, lambda positions: positions)
        if (cap := job.data.cache_gigabytes) and (size := cache.trim(cap * 1e9) / 1e9) > cap:
            self.remarks.append(
                f"Live runs use {size:.3g} GB of the cache, which is over data.cache_gigabytes."
            )

    def exclude_rows(self, table: Table, keys: Array) -> None:
        """Mask these rows. They keep their positions in the order, but no step or evaluation gets them."""
        row_sets = [
            validation.rows
            for name, validation in self.validation.items()
            if self.tables.sets.get(name, self.tables.train) is table
        ]
        if table is self.tables.train:
            row_sets.append(self.train)
        merged = np.union1d(row_sets[0].masked_keys, keys)
        for rows in row_sets:
            rows.masked_keys = merged
        self._exclusions.append((table.name, xxhash.xxh3_128_hexdigest(keys.data)))

    def derived(self, key: object, write: Callable[[Path], dict[str, Any]]) -> Path:
        """Return a cache folder for something computed from these rows, such as a catalogue. `write` fills it once."""
        return self.cache.entry("derived", [self._folder.name, self._exclusions, key], write)[0]

    @property
    def pretrained(self) -> dict[str, tuple[Array, Array]]:
        """For each embedding table with pretrained vectors, the rows that have one and those vectors."""
        found = {}
        for table, name in self._index["pretrained"].items():
            rows, vectors = map_columns(self.features.folder / name).columns
            found[table] = rows.to_numpy(), vectors.values.to_numpy().reshape(-1, vectors.type.list_size)
        return found

    @property
    def cached_bytes(self) -> int:
        indexes = [self._index, *(file.index for table in self.tables.all for file in table.files)]
        return sum(size for index in indexes for size in index["sizes"].values())

    def store_features(self, folder: Path) -> None:
        """Keep what a model needs to read new rows: how cells are read, vocabularies and transforms."""
        store_features(self.features, folder, self.tables)

    def _read_quarantined(self, number: int) -> Array:
        rows: Array = map_columns(self._folder / f"set-aside-{number}.arrow")[0].to_numpy()
        return rows

    def sample_training_rows(self, count: int = 1024) -> Rows:
        """Return up to `count` evenly spaced training rows, without the masked ones."""
        split = self.order.split
        positions = np.unique(np.linspace(0, split.kept - 1, count, dtype=np.int64))
        return self.train.read(split.kept_rows(positions)).without(self.train.masked_keys)


def _load_parent(job: Job, folder: Path | None) -> StoredFeatures | None:
    if folder is None and job.train.init_from:
        folder = RunFolder(Path(job.train.init_from)).features
        if not (folder / FEATURES_FILE).is_file():
            raise InputError(
                f"train.init_from: {job.train.init_from} is not a run folder: it has no features/{FEATURES_FILE}."
            )
    return None if folder is None else StoredFeatures(folder)
