"""Preparing TFRecord files, beside one pass of a tuned `tf.data` parse of them.

python -m benchmarks.tfrecord [--rows 2000000] [--files 8] [--history 20] [--repeats 3] [--compression GZIP]

Preparing includes checksums, vocabularies, statistics, profiles and writing the cache. `tf.data` only parses, and
the fastest of several pipelines counts. Each measurement has its own process, and follows a pass over a small file,
so that imports and compiling count for neither.
"""

import argparse
import multiprocessing
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

_USERS, _ITEMS, _CATEGORIES, _NUMBERS = 1_000_000, 200_000, 100, 8
_SMALL_ROWS = 1000
# The batch size, and whether the files are read side by side, each with its own batches.
_PIPELINES = [(1024, False), (8192, False), (1024, True), (8192, True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--files", type=int, default=8)
    parser.add_argument("--history", type=int, default=0, help="add a list of up to twice this many items")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compression", choices=["GZIP", "ZLIB"], default="")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        small, large = Path(directory) / "small", Path(directory) / "large"
        _in_new_process(_write_jobs, small, large, options)
        programs: dict[str, Callable[[Path], int]] = {"Evenkeel prepares": _prepare}
        for batch, by_file in _PIPELINES:
            name = f"tf.data parses, in batches of {batch}{', file by file' if by_file else ''}"
            programs[name] = partial(_parse, options, batch, by_file)
        rounds = [
            [_in_new_process(_measure, program, small, large, options.rows) for program in programs.values()]
            for _ in range(options.repeats)
        ]
        size = sum(path.stat().st_size for path in large.glob("*.tfrecord"))
    print(
        f"{options.rows:,} rows, {size / 1e6:,.0f} MB in {options.files} files; medians of {options.repeats}"
    )
    medians = np.median(rounds, axis=0)
    for name, (seconds, cpu_seconds) in zip(programs, medians, strict=True):
        print(f"{name}: {seconds:.2f} s, with {cpu_seconds:.2f} s of CPU time")
    rival = 1 + int(medians[1:, 0].argmin())
    ratios = [own[rival][0] / own[0][0] for own in rounds]
    print(
        f"preparing is {statistics.median(ratios):.2f} times as fast as the fastest parse "
        f"({min(ratios):.2f} to {max(ratios):.2f}; goal: at least 1), "
        f"and {medians[1:, 1].min() / medians[0, 1]:.2f} times by CPU time"
    )


def _write_jobs(small: Path, large: Path, options: argparse.Namespace) -> None:
    _write_job(small, _SMALL_ROWS, options)
    _write_job(large, options.rows, options)


def _write_job(folder: Path, rows: int, options: argparse.Namespace) -> None:
    """A generated log: uniform users, Zipf items, their category as bytes, eight numbers and a label."""
    import tensorflow as tf

    folder.mkdir()
    random = np.random.default_rng(0)
    for shard, own in enumerate(np.array_split(np.arange(rows), options.files)):
        items = random.zipf(1.2, (len(own), 1 + 2 * options.history)) % _ITEMS
        users, labels = random.integers(_USERS, size=len(own)), random.random(len(own)) < 0.2
        numbers = random.normal(size=(len(own), _NUMBERS))
        lengths = random.integers(2 * options.history + 1, size=len(own))
        with tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord"), options.compression) as writer:
            for row in range(len(own)):
                example = tf.train.Example()
                features = example.features.feature
                for name, value in (("user", users[row]), ("item", items[row, 0]), ("label", labels[row])):
                    features[name].int64_list.value.append(int(value))
                features["category"].bytes_list.value.append(b"c%d" % (items[row, 0] % _CATEGORIES))
                for n, number in enumerate(numbers[row].tolist()):
                    features[f"x{n}"].float_list.value.append(number)
                if options.history:
                    features["history"].int64_list.value.extend(items[row, 1 : 1 + lengths[row]].tolist())
                writer.write(example.SerializeToString())
    history = {"history": {"kind": "ids", "table": "item"}} if options.history else {}
    user, item = {"user": "id", "x*": "number", **history}, {"item": "id", "category": "id"}
    job = {
        "data": {"train": "*.tfrecord", "validation": 0.01, "cache": "cache"},
        "model": {"kind": "dssm", "user": user, "item": item},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))


def _prepare(folder: Path) -> int:
    from evenkeel.jobs.data.dataset import Dataset
    from evenkeel.jobs.job_file import load_job

    return Dataset(load_job(folder / "job.yaml")).train.size


def _parse(options: argparse.Namespace, batch: int, by_file: bool, folder: Path) -> int:
    import tensorflow as tf

    spec = {name: tf.io.FixedLenFeature([], tf.int64) for name in ("user", "item", "label")}
    spec |= {f"x{n}": tf.io.FixedLenFeature([], tf.float32) for n in range(_NUMBERS)}
    spec["category"] = tf.io.FixedLenFeature([], tf.string)
    if options.history:
        spec["history"] = tf.io.RaggedFeature(tf.int64)
    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}

    def read(paths: Any) -> Any:
        return tf.data.TFRecordDataset(paths, options.compression, buffer_size=1 << 23)

    def parse(records: Any) -> Any:
        return records.batch(batch).map(lambda serialized: tf.io.parse_example(serialized, spec), **parallel)

    paths = sorted(map(str, folder.glob("*.tfrecord")))
    if by_file:
        batches = tf.data.Dataset.from_tensor_slices(paths).interleave(
            lambda path: parse(read(path)), **parallel
        )
    else:
        batches = parse(read(paths))
    # `reduce` consumes the batches inside TensorFlow, with no Python for each.
    return int(batches.prefetch(tf.data.AUTOTUNE).reduce(0, lambda rows, own: rows + tf.size(own["label"])))


def _measure(program: Callable[[Path], int], small: Path, large: Path, rows: int) -> tuple[float, float]:
    """Return the seconds and the CPU seconds that the program takes on the large folder."""
    for folder in (small, large):
        shutil.rmtree(folder / "cache", ignore_errors=True)
    program(small)
    start, cpu_start = time.perf_counter(), time.process_time()
    found = program(large)
    seconds = time.perf_counter() - start, time.process_time() - cpu_start
    if found != rows:
        raise RuntimeError(f"{found:,} rows were read, and not {rows:,}.")
    return seconds


def _in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


if __name__ == "__main__":
    main()
