"""One result of `evenkeel doctor`, and its way from a rank through mpirun's output."""

import json
from contextlib import suppress
from typing import NamedTuple

LIBRARY_FIX = "Point MPI4PY_LIBMPI at the library of this mpirun, or leave cluster.mpirun out."
_MARK = "@finding "


class Finding(NamedTuple):
    subject: str
    text: str
    fix: str | None = None
    """What the user should do. It is set exactly if the check failed."""
    is_blocking: bool = True
    """Whether a failure would only repeat itself in later checks."""

    def send(self) -> None:
        # It is one write, so that the lines of several ranks do not mix.
        print(f"{_MARK}{json.dumps(self)}\n", end="", flush=True)


def parse_findings(output: str) -> list[Finding]:
    """Return each finding in mpirun's output once, however many ranks sent it."""
    found = []
    for line in output.splitlines():
        with suppress(ValueError, TypeError):
            found.append(Finding(*json.loads(line.partition(_MARK)[2])))
    return list(dict.fromkeys(found))
