"""How a run can end, and the exit status of each ending."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

Ending = Literal["finished", "diverged", "failed", "rejected", "stopped"]

EXIT_STATUS: dict[Ending, int] = {"finished": 0, "diverged": 3, "failed": 4, "rejected": 5, "stopped": 75}
EXIT_BAD_INPUT = 2

# The transient errors of a disk, of a file server or the network to it, and of a host that is short of
# descriptors or memory. Lustre gives ESHUTDOWN to a client that it has evicted.
_TRANSIENT_ERRORS = {
    getattr(errno, name)
    for name in [
        "EIO",
        "ESTALE",
        "EREMOTEIO",
        "ETIMEDOUT",
        "EAGAIN",
        "EINTR",
        "EBUSY",
        "ESHUTDOWN",
        "ENOTCONN",
        "ECONNRESET",
        "ECONNABORTED",
        "ECONNREFUSED",
        "EHOSTDOWN",
        "EHOSTUNREACH",
        "ENETDOWN",
        "ENETUNREACH",
        "ENETRESET",
        "ENOLINK",
        "ECOMM",
        "EPROTO",
        "ENXIO",
        "ENODEV",
        "ENOLCK",
        "ENOMEM",
        "ENOBUFS",
        "EMFILE",
        "ENFILE",
    ]
}


class InputError(Exception):
    """The job file, the data, the command line or a call of the API is wrong. The message says what to change."""


class RunEnded(Exception):
    """Training cannot or should not go on. Every rank raises it in the same step."""

    def __init__(self, state: Ending, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.state = state
        """How the run ended: `diverged`, `failed`, `rejected` or `stopped`."""
        self.step = step
        """The last step that the checkpoints hold if the run was stopped. Otherwise it may be `None`."""
        self.exit_status = EXIT_STATUS[state]
        """The exit status of that state: 3, 4, 5 or 75."""


class StorageError(OSError):
    """A file system has a transient failure, which does not mean that the files or the input are wrong."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.strerror = problem

    def __str__(self) -> str:
        return (
            f"{self.strerror}. That is a fault of the storage, and no sign of damage. "
            "Run the same command again once the storage works."
        )


def may_pass(error: BaseException) -> bool:
    """Return whether this is a transient error of the storage, which is worth a retry."""
    return isinstance(error, OSError) and error.errno in _TRANSIENT_ERRORS


def as_storage_error(error: BaseException, place: Path | None = None) -> StorageError | None:
    """Return the fault of the storage that an exception stands for, if it does. `place` is what was being used."""
    # Without the name of a file, the error may be that of a socket or a terminal.
    if isinstance(error, OSError) and may_pass(error) and (name := error.filename or place):
        return StorageError(f"{name} cannot be used: {os.strerror(error.errno or 0)}")
    return error if isinstance(error, StorageError) else None


@contextmanager
def writing_to(path: Path | str) -> Iterator[None]:
    """Turn an `OSError` in the block into an `InputError` or a `StorageError` that names the path."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        problem = f"{path} cannot be written: {error.strerror or error}"
        raise StorageError(problem) if may_pass(error) else InputError(f"{problem}.") from None
