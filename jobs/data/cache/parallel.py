"""Prepares several files at a time. Threads will do, since Arrow and NumPy work without the interpreter's lock."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Each file that is being read holds a few chunks in memory.
_MOST_AT_ONCE = 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_parallel(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Results come in the order of the tasks, and so does the first error, after which no task is begun."""
    threads = min(len(tasks), usable_cores(), _MOST_AT_ONCE)
    if threads < 2:
        return [task() for task in tasks]
    with ThreadPoolExecutor(threads, "evenkeel-files") as pool:
        return list(pool.map(lambda task: task(), tasks))
