"""How a run can end, and the exit status of each ending."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

Ending = Literal["finished", "diverged", "failed", "rejected", "stopped"]

EXIT_STATUS: dict[Ending, int] = {"finished": 0, "diverged": 3, "failed": 4, "rejected": 5, "stopped": 75}
EXIT_BAD_INPUT = 2


class InputError(Exception):
    """The job file, the data or the command line is wrong. The message is for the user."""


class RunEnded(Exception):
    """Training cannot or should not go on. Raised on every rank in the same step."""

    def __init__(self, state: Ending, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.state = state
        self.step = step
        """The last step that stands, if the run is stopped."""
        self.exit_status = EXIT_STATUS[state]


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into an `InputError` that names the path."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from None
