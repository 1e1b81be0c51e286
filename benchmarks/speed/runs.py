"""Starting the programs, and reading what they achieve."""

import http.client
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.speed.workload import home
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.job_file import load_job
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import Checkpoint, Event, Steps
from evenkeel.monitor.journal.reader import read_events

T = TypeVar("T")

ROOT = Path(__file__).parents[2]
# A rival holds so many of Evenkeel's first batches, and then begins again.
RIVAL_BATCHES = 500
_SCRIPTS = Path(sysconfig.get_path("scripts"))
_MPIRUN_NAMES = "mpirun", "prte"
_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 900
# Its servers listen on every address, so it runs in a network of its own that has only loopback.
_OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class Failed(Exception):
    """A measurement could not be made."""


@contextmanager
def scratch() -> Iterator[Path]:
    """On the cache's disk, since the temporary folder may be memory."""
    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="run-", dir=home(), ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def mpirun(ranks: int, module: str, *arguments: object) -> list[str]:
    """With the flags that Evenkeel gives its own ranks."""
    program = shutil.which("mpirun", path=_SCRIPTS) or "mpirun"
    flags = "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"
    transport = "--mca", "pml", "ob1", "--mca", "btl", "self,sm"
    return [program, *flags, *transport, "-n", str(ranks), sys.executable, "-m", module, *map(str, arguments)]


def rival_command(name: str, ranks: int, job: Path, output: Path, *options: object) -> list[str]:
    command = mpirun(ranks, "benchmarks.speed.rival_rank", job, output, name, *options)
    return [*_OWN_NETWORK, *command] if name == "mirrored" else command


def rival(name: str, ranks: int, job: Path, folder: Path, settings: Sequence[str]) -> "Run":
    (folder / "run").mkdir()
    sets = [f"--set={setting}" for setting in settings]
    return Run(rival_command(name, ranks, job, RunFolder(folder / "run").events, *sets), folder / "run")


class Run:
    """A program that writes a journal, followed from outside. Its metrics are scraped once a second."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self.folder = RunFolder(folder)
        self._output = folder.with_suffix(".log")
        self._events: list[Event] = []
        self._offset = self.folder.events.stat().st_size if self.folder.events.exists() else 0
        self._scraped_at = 0.0
        self.started_at = time.time()
        with self._output.open("w") as output:
            self._process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *error: object) -> None:
        """Ends it at once: a last save would only take time."""
        family = self._family()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                if not member.name().startswith(_MPIRUN_NAMES):
                    member.kill()
        # mpirun is left to clear its shared memory away.
        self.signal(signal.SIGCONT, family)
        self.signal(signal.SIGKILL, psutil.wait_procs(family, timeout=3)[1])
        self._process.wait()

    def events(self, kind: type[T]) -> list[T]:
        return [event for event in self._events if isinstance(event, kind)]

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            has_ended = self._process.poll() is not None
            for event, self._offset in read_events(self.folder.events, self._offset):  # noqa: B020
                self._events.append(event)
            if condition():
                return
            if has_ended or time.monotonic() > deadline:
                raise Failed(f"the run ended or stalled too early:\n{self._output.read_text()[-3000:]}")
            self._scrape()
            time.sleep(_POLL_SECONDS)

    def steady(self, seconds: float) -> list[Steps]:
        """Waits for that much training after checkpoint 0 is on disk, whose writing is part of starting."""

        def windows() -> list[Steps]:
            saves = [event.time for event in self.events(Checkpoint) if event.status == "saved"]
            return [w for w in self.events(Steps) if saves and w.first > 10 and opened_at(w) > saves[0]]

        self.wait_for(lambda: sum(window.seconds for window in windows()) >= seconds)
        return windows()

    def take_turn(self, seconds: float) -> list[Steps]:
        """Thaw the run until it has trained for so long, freeze it again, and return those whole windows."""
        self.signal(signal.SIGCONT)
        thawed_at = time.time()

        def windows() -> list[Steps]:
            return [window for window in self.events(Steps) if opened_at(window) > thawed_at]

        self.wait_for(lambda: sum(window.seconds for window in windows()) >= seconds)
        self.signal(signal.SIGSTOP)
        return windows()

    def cpu_seconds(self) -> tuple[float, float]:
        """The CPU time so far of Evenkeel's ranks, and that of its other processes: the launcher and mpirun."""
        totals = [0.0, 0.0]
        for member in self._family():
            is_rank = "evenkeel.jobs.rank" in member.cmdline() and not member.name().startswith(_MPIRUN_NAMES)
            totals[not is_rank] += sum(member.cpu_times()[:2])
        return totals[0], totals[1]

    def state_bytes(self) -> int:
        """Of weights and slots."""
        checkpoint = min((self.folder.path / "checkpoints").glob("step-*"))
        return sum(file.stat().st_size for file in checkpoint.iterdir())

    def peak_bytes(self) -> tuple[int, int]:
        """The largest rank's peak resident memory, and the part of it that is mapped from the data cache."""

        def peak(member: psutil.Process) -> int:
            return int(Path(f"/proc/{member.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

        rank = max(
            (member for member in self._family() if "evenkeel.jobs.rank" in member.cmdline()), key=peak
        )
        return peak(rank), sum(part.rss for part in rank.memory_maps() if part.path.startswith(str(home())))

    def signal(self, number: int, family: list[psutil.Process] | None = None) -> None:
        for member in self._family() if family is None else family:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            if self._process.poll() is None:
                head = psutil.Process(self._process.pid)
                return [head, *head.children(recursive=True)]
        return []

    def _scrape(self) -> None:
        targets = self.folder.path / "targets.json"
        if time.monotonic() - self._scraped_at > 1 and targets.exists():
            self._scraped_at = time.monotonic()
            with suppress(OSError, ValueError, LookupError, http.client.HTTPException):
                endpoint = http.client.HTTPConnection(
                    json.loads(targets.read_text())[0]["targets"][0], timeout=2
                )
                endpoint.request("GET", "/metrics")
                endpoint.getresponse().read()
                endpoint.close()


def evenkeel(job: Path, folder: Path, settings: Sequence[str], *flags: str) -> Run:
    sets = [f"--set={setting}" for setting in (*settings, "metrics.last_scrape_seconds=0")]
    command = [
        os.fspath(_SCRIPTS / "evenkeel"),
        "run",
        str(job),
        "--run-dir",
        str(folder / "run"),
        *sets,
        *flags,
    ]
    return Run(command, folder / "run")


def prepare(job: Path) -> None:
    """Fills the data cache, so that a timed start does not."""
    Dataset(load_job(job, []))


def opened_at(window: Steps) -> float:
    return window.time - window.seconds


def rate_of(windows: Sequence[Steps]) -> float:
    return sum(window.examples for window in windows) / sum(window.seconds for window in windows)


def step_seconds(windows: Sequence[Steps]) -> float:
    return sum(window.seconds for window in windows) / sum(steps_in(window) for window in windows)


def steps_in(window: Steps) -> int:
    return window.last - window.first + 1


def loss_of(window: Steps) -> float:
    return statistics.fmean(loss for loss in window.loss_mean if loss is not None)
