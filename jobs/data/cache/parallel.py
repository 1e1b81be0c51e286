"""Prepares several files at a time, in threads, since Arrow and NumPy release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Each file that is being read holds a few chunks in memory.
_MAX_THREADS = 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_parallel(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Return the results in the order of the tasks. The first error in that order is raised, and cancels the rest."""
    threads = min(len(tasks), usable_cores(), _MAX_THREADS)
    if threads < 2:
        return [task() for task in tasks]
    with ThreadPoolExecutor(threads, "evenkeel-files") as pool:
        return list(pool.map(lambda task: task(), tasks))
