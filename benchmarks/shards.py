"""Preparing a day of hourly files: one at a time, several at a time, and after the window moves on by an hour.

python -m benchmarks.shards [ROWS_AN_HOUR]
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import yaml

from evenkeel.jobs.data.cache import parallel
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.examples.clicks import ClickLog, write_csv
from evenkeel.jobs.job_file import load_job

_HOURS, _ROUNDS = 24, 3
_MODEL = {"kind": "dssm", "user": {"user": "id", "history": "ids"}, "item": {"item": "id", "price": "number"}}


def _seconds(folder: Path, first_hour: int, cache: str, cores: int) -> float:
    files = [f"{hour:02d}.csv" for hour in range(first_hour, first_hour + _HOURS)]
    job = {"data": {"train": {"files": files}, "label": "clicked", "cache": cache}, "model": _MODEL}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    with patch.object(parallel, "usable_cores", lambda: cores):
        started = time.perf_counter()
        Dataset(load_job(folder / "job.yaml"))
        return time.perf_counter() - started


def main() -> None:
    rows, cores = int(sys.argv[1]) if sys.argv[1:] else 200_000, parallel.usable_cores()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for hour in range(_HOURS + 1):
            write_csv(ClickLog(rows=rows, seed=hour).columns(), folder / f"{hour:02d}.csv")
        ways = {
            "one file at a time": (0, "serial", 1),
            f"in parallel, on {cores} cores": (0, "parallel", cores),
            "moved on by an hour": (1, "parallel", cores),
        }
        rounds = [
            [_seconds(folder, first, f"{cache}-{n}", usable) for first, cache, usable in ways.values()]
            for n in range(_ROUNDS)
        ]
    times = [median(own) for own in zip(*rounds, strict=True)]
    print(f"{_HOURS} files of {rows:,} rows, median of {_ROUNDS}")
    for way, seconds in zip(ways, times, strict=True):
        print(f"{way:28} {seconds:6.2f} s  {times[0] / seconds:5.2f} times as fast")


if __name__ == "__main__":
    main()
