"""Small days of a click log, and a chain of runs that checks them without training."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.data_checks.chain import check_day

FEATURES = {"user": "id", "item": "id", "device": "id", "price": "number", "age": "number", "dwell": "number"}
FILES = 6
_APPEAL = np.random.default_rng(99).normal(size=200)


def log(seed, rows=1500):
    rng = np.random.default_rng(seed)
    item, price = rng.integers(0, 200, rows), rng.lognormal(3, 0.6, rows).round(2)
    logit = 0.5 * _APPEAL[item] - 1.5 * (np.log(price) - 3) - 1.5
    return {
        "user": np.char.add("u", rng.integers(0, 1000, rows).astype(str)),
        "item": np.char.add("i", item.astype(str)),
        "device": rng.choice(["phone", "desktop", "tablet"], rows, p=[0.6, 0.3, 0.1]),
        "price": price,
        "age": rng.uniform(18, 70, rows).round(),
        "dwell": rng.exponential(5, rows).round(1),
        "label": (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(int),
    }


def day(number, fault=None, files=range(FILES), size=FILES, rows=1500):
    """A list of files. Those with the numbers in `files` have the fault."""
    logs = [log([number, file], rows) for file in range(size)]
    return [fault(own) if fault and file in files else own for file, own in enumerate(logs)]


def changed(column, change):
    return lambda columns: columns | {column: change(columns[column])}


def taken(choose):
    """A fault that keeps the rows that `choose` picks from the labels."""
    return lambda columns: {name: values[choose(columns["label"])] for name, values in columns.items()}


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for number, columns in enumerate(files):
        table = pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})
        pyarrow.parquet.write_table(table, folder / f"{number:02}.parquet")
    return str(folder)


class Chain:
    def __init__(self, folder, features=FEATURES):
        self.folder, self.features, self.runs = folder, features, []

    def check(self, files, parent=None, accept=None, excluded=0, **data):
        """Check the files as a run from `parent`, and return the report. The run is `self.runs[-1]`."""
        self.runs.append(self.folder / f"run-{len(self.runs)}")
        train = write_files(self.folder / f"logs-{len(self.runs)}", files)
        job = {
            "data": {"train": train, "order": "files", **data},
            "model": {"kind": "classifier", "features": self.features},
            "train": {"batch_size": 128},
            "accept": accept or {},
        }
        return check_day(job, self.runs[-1], parent, excluded)

    def next(self, files, **options):
        return self.check(files, self.runs[-1] if self.runs else None, **options)


def named(report):
    """Each finding as (kind, column, the first file's name without its suffix)."""
    return [(own.kind, own.column, own.file.rpartition("/")[2].partition(".")[0]) for own in report.findings]
