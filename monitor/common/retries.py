"""Repeats a file operation that fails with a transient error, as on a network file system.

`Path.exists` and `Path.glob` take such a failure for a missing file in some versions of Python. So whatever decides
about a run's files uses `exists` and `list_names` instead.
"""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import tenacity

from evenkeel.monitor.common.errors import InputError, StorageError, may_pass
from evenkeel.monitor.common.formatting import printable

T = TypeVar("T")

RETRY_VARIABLE = "EVENKEEL_STORAGE_RETRY_SECONDS"
MISSING = (FileNotFoundError, NotADirectoryError)
_DEFAULT_SECONDS, _BRIEF_SECONDS, _MIN_ATTEMPTS = 60.0, 1.0, 2


# A `ContextVar` would be unsafe, because a lease's finalizer calls `brief_retries`. Python 3.11 may run a finalizer
# while any library is setting a `ContextVar`, and can crash if the finalizer sets one too (CPython's gh-148891).
class _ThreadState(threading.local):
    is_brief = False


_this_thread = _ThreadState()


def retry_seconds(default: float) -> float:
    text = os.environ.get(RETRY_VARIABLE) or str(default)
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
        raise InputError(f"{RETRY_VARIABLE} is {text!r}, which is not a number of seconds.")
    return float(text)


@contextmanager
def brief_retries() -> Iterator[None]:
    """Give up after a second in this block. It is for work that the run can go on without."""
    was_brief, _this_thread.is_brief = _this_thread.is_brief, True
    try:
        yield
    finally:
        _this_thread.is_brief = was_brief


def repeat(path: Path, work: Callable[[], T]) -> T:
    """Return the result of `work`, which must be safe to repeat, or raise its last `OSError`."""
    try:
        return work()
    except OSError as error:
        if not may_pass(error):
            raise
    seconds = _seconds()

    def warn(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome and not _this_thread.is_brief:
            message = printable(f"{path}: {_describe(state.outcome.exception())}")
            logging.getLogger("evenkeel").warning("%s. Trying again for %g s.", message, seconds)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=tenacity.wait_exponential(multiplier=min(0.05, seconds / 20), max=seconds / 10),
        stop=lambda state: (
            state.attempt_number >= _MIN_ATTEMPTS and (state.seconds_since_start or 0) >= seconds
        ),
        before_sleep=warn,
        reraise=True,
    )(work)


def with_retries(path: Path, work: Callable[[], T], action: str = "read") -> T:
    """Do as `repeat` does, but turn a failure into a message. `action` completes the words `PATH cannot be`.

    A missing file raises one of `MISSING`. A transient failure raises `StorageError`, and any other `InputError`.
    """
    try:
        return repeat(path, work)
    except (*MISSING, StorageError):
        raise
    except OSError as error:
        problem = f"{path} cannot be {action}: {_describe(error)}"
        if not may_pass(error):
            raise InputError(f"{problem}.") from None
        raise StorageError(f"{problem}, for {_seconds():g} s ({RETRY_VARIABLE})") from None


def read_bytes(path: Path) -> bytes:
    return with_retries(path, path.read_bytes)


def exists(path: Path) -> bool:
    try:
        with_retries(path, path.stat)
    except MISSING:
        return False
    return True


def list_names(folder: Path) -> list[str]:
    """Return the sorted names in a folder, or none if there is no such folder."""
    try:
        return sorted(with_retries(folder, lambda: os.listdir(folder)))  # noqa: PTH208
    except MISSING:
        return []


def _seconds() -> float:
    seconds = retry_seconds(_DEFAULT_SECONDS)
    return min(seconds, _BRIEF_SECONDS) if _this_thread.is_brief else seconds


def _describe(error: BaseException | None) -> str:
    return getattr(error, "strerror", None) or str(error)
