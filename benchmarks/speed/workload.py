"""The reference workload: a generated click log in Parquet, and its job file. Both are made once and kept."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from evenkeel.monitor.common.arrays import Array

ROWS_A_RANK = 1024
# The weights of the two towers.
DENSE_WEIGHTS = 117_634
BAD_LINES = (2, 5, 7)

_VERSION = 1
_CATEGORIES, _HISTORY, _NUMBERS, _ZIPF = 100, 20, 8, 1.2
_CHUNK_ROWS = 1 << 18
# The list of all ids must lie beyond the last step that is measured, so the log comes this often before it.
_PASSES_BEFORE_THE_ID_LIST = 6


def home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "evenkeel-benchmarks"


@dataclass(frozen=True)
class Workload:
    """A vocabulary holds only the ids that occur, so every user and item occurs at least once."""

    users: int = 1_000_000
    items: int = 200_000
    rows: int = 1_200_000

    def scaled(self, factor: float) -> "Workload":
        return Workload(*(max(1, round(size * factor)) for size in (self.users, self.items, self.rows)))

    def job(self) -> Path:
        return self._job("job", [self._log()])

    def job_for_retrieval(self) -> Path:
        """Every row of the log counts as a click, and trains with the in-batch softmax."""
        job = yaml.safe_load(self.job().read_text())
        job["data"]["train"] = [{"files": job["data"]["train"], "label": 1}]
        job["model"]["loss"] = "softmax"
        path = self.job().with_name("retrieval.yaml")
        path.write_text(yaml.safe_dump(job, sort_keys=False))
        return path

    def job_for_ranking(self) -> Path:
        """The same features in a ranker, with a purchase and a watch time for the rows that were clicked."""
        job = yaml.safe_load(self.job().read_text())
        job["data"] |= {
            "train": self._file("tasks.parquet", self._write_log_with_tasks).name,
            "label": "label",
        }
        job["model"] = {
            "kind": "ranker",
            "features": job["model"]["user"] | job["model"]["item"],
            "embedding_dim": 32,
            "cross_layers": 2,
            "experts": 4,
            "tasks": {
                "click": {"label": "clicked"},
                "buy": {"label": "bought", "given": "click"},
                "watch": {"label": "seconds", "given": "click", "loss": "mse"},
            },
        }
        path = self.job().with_name("ranking.yaml")
        path.write_text(yaml.safe_dump(job, sort_keys=False))
        return path

    def job_with_bad_rows(self) -> Path:
        """Beside the log, a short file whose `BAD_LINES` hold numbers that are finite but overflow in a tower."""
        return self._job("bad-rows", [self._log(), self._file("bad-rows.parquet", self._write_bad_rows)])

    def job_with_tables_times(self, times: float) -> Path:
        """The same number of rows, drawn from larger tables. A last file, never reached, names every id."""
        large = Workload(round(self.users * times), round(self.items * times), self.rows)
        id_list = large._file("ids.parquet", large._write_id_list)
        return large._job("in-order", [*[large._log()] * _PASSES_BEFORE_THE_ID_LIST, id_list], order="files")

    def steps_before_the_id_list(self, batch_size: int) -> int:
        return self.rows * _PASSES_BEFORE_THE_ID_LIST // batch_size

    def _job(self, name: str, files: list[Path], order: str = "shuffled") -> Path:
        job: dict[str, Any] = {
            "name": "reference",
            "ranks": 2,
            "data": {
                "train": [file.name for file in files],
                "label": "clicked",
                "validation": 0,
                "order": order,
                "cache": "cache",
            },
            "model": {
                "kind": "dssm",
                "user": {
                    "user": "id",
                    "history": {"kind": "ids", "table": "item"},
                    "numbers": {"kind": "numbers", "normalize": "none"},
                },
                "item": {"item": "id", "category": "id"},
                "embedding_dim": 32,
                "layers": [256, 128, 64],
                "biases": False,
            },
            "train": {
                "epochs": 1000,
                "batch_size": 2 * ROWS_A_RANK,
                "optimizer": {"kind": "adagrad", "learning_rate": 0.01},
            },
        }
        path = files[0].with_name(f"{name}.yaml")
        path.write_text(yaml.safe_dump(job, sort_keys=False))
        return path

    def _log(self) -> Path:
        return self._file("log.parquet", self._write_log)

    def _file(self, name: str, write: Callable[[Path], None]) -> Path:
        path = home() / f"v{_VERSION}-{self.users}-users-{self.items}-items-{self.rows}-rows" / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}")
            write(partial)
            shutil.move(partial, path)
        return path

    def _write_log(self, path: Path) -> None:
        pq.write_table(_table(**self._columns(self.rows)), path, row_group_size=_CHUNK_ROWS)

    def _write_log_with_tasks(self, path: Path) -> None:
        columns, random = self._columns(self.rows), np.random.default_rng(1)
        first, second = columns["numbers"][:, :2].T
        columns["bought"] = (random.logistic(size=self.rows) < first - 2).astype(np.int32)
        columns["seconds"] = random.lognormal(3 + 0.5 * second, 0.5).astype(np.float32)
        pq.write_table(_table(**columns), path, row_group_size=_CHUNK_ROWS)

    def _write_bad_rows(self, path: Path) -> None:
        columns = self._columns(10)
        columns["numbers"][np.array(BAD_LINES) - 1] = 3e38
        pq.write_table(_table(**columns), path)

    def _write_id_list(self, path: Path) -> None:
        schema = _table(**self._columns(1)).schema
        with pq.ParquetWriter(path, schema) as writer:
            for start in range(0, self.users, _CHUNK_ROWS):
                users = np.arange(start, min(start + _CHUNK_ROWS, self.users), dtype=np.int32)
                known = {"user": users, "item": users % self.items, "clicked": users % 2}
                columns = [known.get(field.name, pa.nulls(len(users), field.type)) for field in schema]
                writer.write_table(pa.table(columns, schema=schema))

    def _columns(self, rows: int) -> dict[str, Array]:
        random = np.random.default_rng(0)
        popularity = np.cumsum(np.arange(1, self.items + 1) ** -_ZIPF)
        # Popular items lie anywhere in the table.
        names = random.permutation(self.items).astype(np.int32)
        items = names[np.searchsorted(popularity, random.random((rows, _HISTORY + 1)) * popularity[-1])]
        seeded = min(rows, self.items)
        items[random.permutation(rows)[:seeded], 1] = names[:seeded]
        item = items[:, 0]
        category = random.integers(_CATEGORIES, size=self.items, dtype=np.int32)[item]
        numbers = random.standard_normal((rows, _NUMBERS), np.float32)
        appeal = random.standard_normal(self.items)[item]
        taste = (numbers * random.standard_normal((_CATEGORIES, _NUMBERS))[category]).sum(axis=1)
        return {
            "user": (random.permutation(max(rows, self.users))[:rows] % self.users).astype(np.int32),
            "history": items[:, 1:],
            "numbers": numbers,
            "item": item,
            "category": category,
            "clicked": (random.logistic(size=rows) < appeal + 0.6 * taste - 0.5).astype(np.int32),
        }


def _table(**columns: Array) -> pa.Table:
    def listed(matrix: Array) -> pa.Array:
        offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
        return pa.ListArray.from_arrays(offsets, matrix.ravel())

    return pa.table(
        {name: listed(values) if values.ndim == 2 else values for name, values in columns.items()}
    )


if __name__ == "__main__":
    print(Workload().job())
