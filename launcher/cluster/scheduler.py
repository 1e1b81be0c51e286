"""What submitting to any scheduler needs."""

import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder

_ANSWER_SECONDS = 120
_LONGEST_PAUSE_SECONDS = 30.0


@dataclass(frozen=True)
class Submission:
    job: Job
    job_file: Path
    folder: RunFolder
    ranks: int | None
    """If the user has said how many."""
    flags: list[str]
    """For `evenkeel run`, as the user gave them."""


def ask(command: list[str], text: str | None = None) -> subprocess.CompletedProcess[str]:
    """A client that does not answer counts as one that failed."""
    if shutil.which(command[0]) is None:
        raise InputError(
            f"There is no {command[0]} on this host. With --dry-run, what it would get is printed."
        )
    try:
        return subprocess.run(
            command, input=text or "", capture_output=True, text=True, timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"no answer in {_ANSWER_SECONDS} s")


def hand_in(command: list[str], text: str) -> str:
    done = ask(command, text)
    if done.returncode:
        raise InputError(f"{command[0]} refused the job: {done.stderr.strip()}")
    return done.stdout.strip()


def ever_more_rarely() -> Iterator[None]:
    """Paces questions to a scheduler, which a whole site shares."""
    pause = 1.0
    while True:
        yield
        time.sleep(pause)
        pause = min(1.1 * pause, _LONGEST_PAUSE_SECONDS)
