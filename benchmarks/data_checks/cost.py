"""What profiling adds to preparing files, and what the checks then cost.

python -m benchmarks.data_checks.cost [--repeats 5]
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from unittest.mock import patch

import pyarrow.csv
import pyarrow.parquet
import yaml

from benchmarks.data import write_job
from benchmarks.data_checks.site import Site, job_of_day, write_day
from evenkeel.jobs.data.cache import ingest
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.findings.report import DataReport
from evenkeel.jobs.data.profiles.profile import Profile
from evenkeel.jobs.job_file import load_job

_LARGE_FILE_ROWS = 2_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    inputs: dict[str, Callable[[Path], Path]] = {
        "a CSV file of 2 million rows": lambda folder: write_job(folder, _LARGE_FILE_ROWS, 0),
        "the same as Parquet": _large_parquet_file,
        "24 Parquet files of 50,000 rows": lambda folder: _day(folder, 50_000),
        "24 Parquet files of 2,000 rows": lambda folder: _day(folder, 2000),
    }
    print(f"{'Medians of ' + str(repeats):34}preparing   profiling adds   in CPU time   the checks take")
    for name, write in inputs.items():
        with tempfile.TemporaryDirectory() as folder:
            job = write(Path(folder) / "job")
            rounds = [(*_prepare(job, profiles=False), *_prepare(job, profiles=True)) for _ in range(repeats)]
            bare, bare_cpu, _, whole, whole_cpu, checks = map(median, zip(*rounds, strict=True))
        print(
            f"{name:34}{bare:7.2f} s{whole / bare - 1:17.0%}{whole_cpu / bare_cpu - 1:14.0%}{checks:16.2f} s"
        )


def _prepare(job_file: Path, *, profiles: bool) -> tuple[float, float, float]:
    """Return the seconds and the CPU seconds to prepare the job's data with an empty cache, and those of the checks."""
    shutil.rmtree(job_file.with_name("cache"), ignore_errors=True)
    job = load_job(job_file)
    with nullcontext() if profiles else patch.object(ingest, "profile_part", lambda *_: Profile()):
        started, cpu = time.perf_counter(), time.process_time()
        data = Dataset(job)
        prepared, cpu = time.perf_counter(), time.process_time() - cpu
    if profiles:
        DataReport(job, data)
    return prepared - started, cpu, time.perf_counter() - prepared


def _large_parquet_file(folder: Path) -> Path:
    job = write_job(folder, _LARGE_FILE_ROWS, 0)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(folder / "log.csv"), folder / "log.parquet")
    job.write_text(job.read_text().replace("log.csv", "log.parquet"))
    return job


def _day(folder: Path, rows_per_hour: int) -> Path:
    logs = write_day(Site(0, rows_per_hour).day(0), folder / "logs")
    (folder / "job.yaml").write_text(yaml.safe_dump(job_of_day(logs, folder / "cache")))
    return folder / "job.yaml"


if __name__ == "__main__":
    main()
