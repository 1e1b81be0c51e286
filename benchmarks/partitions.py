"""Choosing one day of 10,000 partitions with `where`, beside a table that holds that day alone.

python -m benchmarks.partitions [--rows ROWS] [--store s3://BUCKET/FOLDER]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import yaml
from deltalake import write_deltalake

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.storage.remote import RemotePath
from evenkeel.jobs.job_file import load_job
from evenkeel.launcher.runs.plan import plan_run

_PARTITIONS, _ROUNDS = 10_000, 5
_DAYS = np.datetime_as_string(np.datetime64("2000-01-01") + np.arange(_PARTITIONS))
_CHOSEN = str(_DAYS[_PARTITIONS // 2])
_MODEL = {"kind": "dssm", "user": {"user": "id", "dt": "id"}, "item": {"item": "id", "price": "number"}}


def _log(days: np.ndarray) -> pa.Table:
    random, rows = np.random.default_rng(0), len(days)
    columns = {"user": random.integers(100_000, size=rows), "item": random.integers(20_000, size=rows)}
    return pa.table(
        columns | {"price": random.random(rows), "label": random.integers(2, size=rows), "dt": days}
    )


def _write_tables(folder: Path, rows: int) -> None:
    """The other days have one row each, since they are not to be read."""
    day, others = _log(np.full(rows, _CHOSEN)), _log(_DAYS[_DAYS != _CHOSEN])
    for name, table in (("day", day), ("all", pa.concat_tables([day, others]))):
        options = {"partitioning": ["dt"], "partitioning_flavor": "hive", "max_partitions": _PARTITIONS}
        pyarrow.dataset.write_dataset(table, folder / f"parquet-{name}", format="parquet", **options)
        write_deltalake(folder / f"delta-{name}", table, partition_by=["dt"])


def _upload(folder: Path, store: str) -> None:
    target = RemotePath.parse(store)
    filesystem = pyarrow.fs.S3FileSystem(endpoint_override=target.endpoint)
    for name in ("parquet-day", "parquet-all"):
        destination = str(target / name).removeprefix("s3://")
        pyarrow.fs.copy_files(str(folder / name), destination, destination_filesystem=filesystem)


def _prepare(job: Path) -> None:
    Dataset(plan_run(load_job(job), None).job)


def _check(job: Path) -> None:
    command = [sys.executable, "-m", "evenkeel.launcher", "check", str(job)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _seconds(action: Callable[[Path], None], source: dict[str, str]) -> float:
    with tempfile.TemporaryDirectory() as name:
        job = Path(name) / "job.yaml"
        job.write_text(yaml.safe_dump({"data": {"train": source, "cache": "cache"}, "model": _MODEL}))
        started = time.perf_counter()
        action(job)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="The rows of the chosen day.")
    parser.add_argument("--store", help="An empty folder on S3, to measure there too.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        _write_tables(Path(name), options.rows)
        tables = {"Parquet": f"{name}/parquet", "Delta": f"{name}/delta"}
        if options.store:
            _upload(Path(name), options.store)
            tables["Parquet on S3"] = f"{options.store}/parquet"
        print(f"A day of {options.rows:,} rows, an empty cache, median of {_ROUNDS}")
        for table, stem in tables.items():
            sources = {"files": f"{stem}-day"}, {"files": f"{stem}-all", "where": f"dt = '{_CHOSEN}'"}
            for what, action in (("preparing", _prepare), ("evenkeel check", _check)):
                rounds = [[_seconds(action, source) for source in sources] for _ in range(_ROUNDS)]
                alone, chosen = (median(own) for own in zip(*rounds, strict=True))
                print(
                    f"{table:14} {what:15} alone {alone:5.2f} s, chosen {chosen:5.2f} s: {chosen / alone:4.2f} times"
                )


if __name__ == "__main__":
    main()
