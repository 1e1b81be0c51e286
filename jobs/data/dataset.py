"""A job's data, prepared: its features, its training rows in order, and its validation sets."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from evenkeel.jobs.data.cache import Cache, map_columns
from evenkeel.jobs.data.features import Feature, Layout
from evenkeel.jobs.data.fitting import fit
from evenkeel.jobs.data.labels import LabelRule, refuse_needless_keys
from evenkeel.jobs.data.order import Order
from evenkeel.jobs.data.parts import Flaw
from evenkeel.jobs.data.remaps import Remaps
from evenkeel.jobs.data.row_set import Fitted, RowSet
from evenkeel.jobs.data.selection import split_of
from evenkeel.jobs.data.tables import open_tables
from evenkeel.jobs.data.weighing import Weighing
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.collectives import Array
from evenkeel.monitor.storage import write_record

FEATURES_FORMAT = 2
FEATURES_FILE = "features.json"


@dataclass(frozen=True)
class ValidationSet:
    rows: RowSet
    size: int
    keys: Callable[[Array], Array]
    """From positions in the set to keys in `rows`."""


class Dataset:
    """Making one reads the files that the cache lacks. Raises `InputError`."""

    def __init__(self, job: Job, on_file: Callable[[Path], None] = lambda path: None) -> None:
        cache, specs = Cache(job.data.cache), job.model.inputs()
        refuse_needless_keys(job)
        self.tables = tables = open_tables(job, cache, on_file)
        key = {
            "files": [
                [(str(f.path), f.folder.name, f.options.model_dump()) for f in t.files] for t in tables.all
            ],
            "features": [(name, spec.model_dump()) for name, spec in specs.items()],
            "data": job.data.model_dump(exclude={"order", "cache"}),
            "sets": list(tables.sets),
            "seed": job.seed,
            "labels": job.model.labels(),
        }
        self._folder, self._index = cache.entry("fitted", key, lambda to: fit(to, tables, job))
        split = split_of(self._folder, tables, job.data, job.seed)

        self.layout = Layout([Feature(**feature) for feature in self._index["features"]])
        self.order = Order(split, job.train.batch_size, shuffled=job.data.order == "shuffled")
        self.last_step = job.train.last_step(self.order.steps_per_epoch)
        label = self._index["label"]
        rule = LabelRule(tables.label, label["at_least"], label["negative"], tuple(label["names"]))
        self.classes = rule.classes
        """Their names. Of two, the positive one is last. Empty if the model has no labels."""
        self.class_rows: list[int] = self._index["class_rows"]
        """How many training rows each class has."""
        self.unlabelled_rows: int = self._index["unlabelled_rows"]
        self.positive_share: float = self._index["positive_share"]
        self.missing: dict[str, int] = self._index["missing"]
        self.first_missing: dict[str, str] = self._index["first_missing"]
        self.remarks: list[str] = self._index["remarks"]
        self.set_aside: int = self._index["set_aside"]
        self.flaws = [Flaw(*flaw) for flaw in self._index["flaws"]]

        fitted = Fitted(tables, self.layout, Remaps(self._folder), rule)
        held, *others = (
            RowSet(table, fitted, Weighing(), self._set_aside_rows(number))
            for number, table in enumerate(tables.labelled)
        )
        self.train = RowSet(tables.train, fitted, Weighing(**self._index["weighing"]), held.set_aside)
        self.validation = (
            {"validation": ValidationSet(held, split.held, split.held_rows)} if split.held else {}
        )
        for name, rows in zip(tables.sets, others, strict=True):
            self.validation[name] = ValidationSet(rows, rows.size, lambda positions: positions)

    @property
    def cached_bytes(self) -> int:
        indexes = [self._index, *(file.index for table in self.tables.all for file in table.files)]
        return sum(size for index in indexes for size in index["sizes"].values())

    def store_features(self, folder: Path) -> None:
        """Keep what a model needs to read new rows: how cells are read, vocabularies and transforms."""
        folder.mkdir(exist_ok=True)
        for name in self._index["vocabularies"].values():
            shutil.copyfile(self._folder / name, folder / name)
        record = {
            key: self._index[key] for key in ("features", "columns", "vocabularies", "label", "label_column")
        }
        write_record(folder / FEATURES_FILE, FEATURES_FORMAT, record)

    def _set_aside_rows(self, number: int) -> Array:
        rows: Array = map_columns(self._folder / f"set-aside-{number}.arrow")[0].to_numpy()
        return rows
