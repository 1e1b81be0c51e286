"""A real two-rank run in the background, for the benchmarks that kill parts of it."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
import yaml

from evenkeel.jobs.examples.clicks import ClickLog, write_csv
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import Event
from evenkeel.monitor.journal.reader import read_events

T = TypeVar("T")

_PATIENCE_SECONDS = 600


def write_job(folder: Path, steps: int) -> Path:
    """Saves are large and frequent, so that much of the time is spent in one."""
    write_csv(ClickLog(rows=100_000, users=20_000, items=5_000).columns(), folder / "clicks.csv")
    job = {
        "ranks": 2,
        "data": {"train": "clicks.csv", "label": "clicked", "cache": "cache"},
        "model": {"kind": "dssm", "user": {"user": "id"}, "item": {"item": "id", "price": "number"}},
        "train": {"max_steps": steps, "batch_size": 512, "optimizer": {"kind": "adagrad"}},
        "checkpoint": {"every_steps": 25, "probation_steps": 10},
        "recovery": {"max_restarts": 100},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


class KillableRun:
    def __init__(self, job: Path, path: Path, settings: Sequence[str] = ()) -> None:
        self._job, self.folder, self._settings = job, RunFolder(path), settings
        self.start()

    def start(self) -> None:
        command = [sys.executable, "-P", "-m", "evenkeel.launcher", "run", str(self._job)]
        command += [word for setting in self._settings for word in ("--set", setting)]
        with self.folder.path.with_suffix(".log").open("a") as log:
            self.launcher = subprocess.Popen(
                [*command, "--run-dir", str(self.folder.path)], stdout=log, stderr=subprocess.STDOUT
            )

    def processes(self) -> dict[str, list[psutil.Process]]:
        """Found by the run folder on their command line, so orphans are found too."""
        found: dict[str, list[psutil.Process]] = {"launcher": [], "mpirun": [], "rank": []}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                words = process.cmdline()
                if str(self.folder.path) in words:
                    role = "launcher" if "--run-dir" in words else "mpirun" if "-n" in words else "rank"
                    found[role].append(process)
        return found

    def events_since(self, moment: float, kind: str) -> list[Event]:
        return [e for e, _ in read_events(self.folder.events) if e.type == kind and e.time > moment]

    def wait_for(self, condition: Callable[[], T], pause: float = 0.1) -> T | None:
        """None if the launcher ends first."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.launcher.poll() is None:
            if result := condition():
                return result
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.folder.path} got nowhere in {_PATIENCE_SECONDS} s")
            time.sleep(pause)
        return None

    def __enter__(self) -> "KillableRun":
        return self

    def __exit__(self, *failure: object) -> None:
        self.launcher.kill()
        self.launcher.wait()
