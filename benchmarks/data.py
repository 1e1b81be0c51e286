"""Preparing a CSV file: against PyArrow's bare read, at ten times the rows, again from the cache, and while training.

python -m benchmarks.data [--rows 2000000] [--factor 10] [--repeats 3] [--steps 1000]
"""

import argparse
import io
import multiprocessing
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import yaml

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.feed import Feed
from evenkeel.jobs.job_file import load_job

_USERS, _ITEMS, _CATEGORIES, _NUMBERS = 1_000_000, 200_000, 100, 8
_ROWS_A_WRITE = 250_000
_WARM_UP_STEPS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--factor", type=int, default=10, help="how many times the rows the large file has")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1000, help="of training; 0 leaves that out")
    parser.add_argument("--history", type=int, default=0, help="add a column with lists of this many items")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        small, large = (
            write_job(Path(directory) / name, rows, options.history)
            for name, rows in (("small", options.rows), ("large", options.rows * options.factor))
        )
        rounds = []
        for _ in range(options.repeats):
            for job in (small, large):
                shutil.rmtree(job.with_name("cache"), ignore_errors=True)
            tasks = [
                (_read, small),
                (_read_serially, small),
                (_prepare, small),
                (_prepare, large),
                (_prepare, large),
            ]
            rounds.append([_alone(work, job) for work, job in tasks])
        read, serial, first, grown, again = (
            [statistics.median(values) for values in zip(*own, strict=True)]
            for own in zip(*rounds, strict=True)
        )
        size = small.with_name("log.csv").stat().st_size
        print(
            f"{options.rows:,} rows, {size / 1e6:,.0f} MB; {pa.cpu_count()} cores; medians of {options.repeats}"
        )
        print(f"PyArrow reads it in {read[0]:.2f} s, or {serial[0]:.2f} s on one thread")
        print(f"preparing it takes {first[0]:.2f} s: {first[0] / read[0]:.2f} times that (goal: at most 3)")
        print(
            f"{options.factor} times the rows: {grown[0] / first[0]:.1f} times the time (goal for 10: at most 12)"
        )
        print(
            f"  and {grown[1] / first[1]:.2f} times the private memory, {first[1] / 1e6:,.0f} MB "
            f"to {grown[1] / 1e6:,.0f} MB (goal: at most 1.3)"
        )
        print(f"the large file again, from the cache: {again[0]:.3f} s (goal: at most 1)")
        if options.steps:
            print(
                f"training waits for data {_waiting_share(large, options.steps):.2%} of the time (goal: under 3%)"
            )


def write_job(folder: Path, rows: int, history: int) -> Path:
    """A generated log: uniform users, Zipf items with their category, eight numbers and a label."""
    folder.mkdir()
    random = np.random.default_rng(0)
    with (folder / "log.csv").open("wb") as file:
        for start in range(0, rows, _ROWS_A_WRITE):
            size = min(_ROWS_A_WRITE, rows - start)
            items = random.zipf(1.2, size * (history + 1)) % _ITEMS
            columns = {"user": random.integers(_USERS, size=size), "item": items[:size]}
            columns["category"] = items[:size] % _CATEGORIES
            columns |= {f"x{n}": random.normal(size=size).round(4) for n in range(_NUMBERS)}
            if history:
                lists = pa.ListArray.from_arrays(
                    np.arange(size + 1) * history, pa.array(items[size:]).cast("string")
                )
                columns["history"] = pa.compute.binary_join(lists, " ")
            columns["label"] = (random.random(size) < 0.2).astype(np.int8)
            style = pyarrow.csv.WriteOptions(include_header=not start, quoting_style="none")
            pyarrow.csv.write_csv(pa.table(columns), file, style)
    user = {"user": "id", "x*": "number"} | ({"history": {"kind": "ids", "table": "item"}} if history else {})
    job = {
        "data": {"train": "log.csv", "validation": 0.01, "cache": "cache"},
        "model": {
            "kind": "dssm",
            "user": user,
            "item": {"item": "id", "category": "id"},
            "layers": [256, 128, 64],
        },
        "train": {"batch_size": 1024, "optimizer": "adagrad"},
        "metrics": {"tensorboard": False},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


def _read(job: Path) -> None:
    pyarrow.csv.read_csv(job.with_name("log.csv"))


def _read_serially(job: Path) -> None:
    pyarrow.csv.read_csv(job.with_name("log.csv"), pyarrow.csv.ReadOptions(use_threads=False))


def _prepare(job: Path) -> None:
    Dataset(load_job(job))


def _alone(work: Callable[[Path], None], job: Path) -> tuple[float, int]:
    """Seconds and peak private bytes, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, work, job).result()


def _measured(work: Callable[[Path], None], job: Path) -> tuple[float, int]:
    done, peak, process = threading.Event(), [0], psutil.Process()

    def watch() -> None:
        while not done.wait(0.01):
            memory = process.memory_info()
            peak[0] = max(peak[0], memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    work(job)
    done.set()
    return time.perf_counter() - start, peak[0]


def _waiting_share(job_file: Path, steps: int) -> float:
    """The time that one rank's loop spends in asking for rows."""
    from evenkeel.jobs.training.main import train
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.runs.open import JobRunOpener
    from evenkeel.monitor.common.run_folder import RunFolder
    from evenkeel.monitor.distributed.communicator import SingleProcess

    spans, untimed = [], Feed.rows

    def timed(feed: Feed, step: int) -> Rows:
        start = time.perf_counter()
        rows = untimed(feed, step)
        spans.append((start, time.perf_counter()))
        return rows

    Feed.rows = timed
    job = load_job(job_file, [f"train.max_steps={steps + _WARM_UP_STEPS}"])
    data, folder = Dataset(job), RunFolder(job_file.with_name("run"))
    with JobRunOpener(job, data, folder, Terminal(io.StringIO())).open() as journal:
        train(job, data, folder, comm=SingleProcess(), publish=journal.publish)
    spans = spans[_WARM_UP_STEPS:]
    return sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0])


if __name__ == "__main__":
    main()
