"""What a hanging receiver and a scrape every 100 ms cost real training, and how soon an alert arrives."""

import json
import shutil
import statistics
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path

from evenkeel.jobs.examples.clicks import ClickLog, write_csv
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.reader import read_events

_SCRIPTS = Path(sysconfig.get_path("scripts"))
_MPIRUN = [_SCRIPTS / "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
STARTS = {"launcher": [_SCRIPTS / "evenkeel", "run"], "mpirun": [*_MPIRUN, _SCRIPTS / "evenkeel", "rank"]}

_SCRAPE_SECONDS = 0.1
_FAULT_STEP, _WARM_UP_STEPS = 100, 200


@dataclass
class _Burden:
    """What was really inflicted on a run."""

    alert_delays: list[float] = field(default_factory=list)
    scrapes: int = 0
    is_over: threading.Event = field(default_factory=threading.Event)


def measure(path: Path, start: str, steps: int, pairs: int) -> None:
    write_csv(ClickLog().columns(), path / "clicks.csv")
    (path / "job.yaml").write_bytes((files("evenkeel.jobs.examples") / "clicks.yaml").read_bytes())
    ratios, delays, scrapes = [], [], 0
    for pair in range(pairs):
        burden = _Burden()
        # The order alternates, so that a machine that slows down over time favours neither.
        order = [None, burden] if pair % 2 else [burden, None]
        rates = {one is burden: _train(path, start, steps, one) for one in order}
        if not (burden.alert_delays and burden.scrapes):
            sys.exit("The run sent no alert or was never scraped, so nothing was measured.")
        ratios.append(rates[True] / rates[False])
        delays.append(burden.alert_delays[0])
        scrapes += burden.scrapes
    print(f"Two ranks under the {start}, {steps:,} steps, {pairs} pairs of runs, {scrapes:,} scrapes")
    print(
        f"  throughput, burdened over plain: median {statistics.median(ratios):.3f}, "
        f"from {min(ratios):.3f} to {max(ratios):.3f}"
    )
    print(f"  from the start of recovery to the alert's arrival: at most {max(delays):.3f} s")


def _train(path: Path, start: str, steps: int, burden: _Burden | None) -> float:
    """Examples a second after the warm-up. Both kinds of run have the fault."""
    folder = RunFolder(path / "run")
    shutil.rmtree(folder.path, ignore_errors=True)
    settings = [
        f"data.cache={path / 'cache'}",
        f"train={{max_steps: {steps}, batch_size: 2048}}",
        "checkpoint={}",
        "recovery={}",
        "metrics.last_scrape_seconds=0",
    ]
    with _inflicted(burden, folder) if burden else nullcontext() as receiver:
        settings += [f"alerts={{webhook: '{receiver}', flush_seconds: 0}}"] if receiver else []
        command = [*STARTS[start], path / "job.yaml", "--run-dir", folder.path]
        command += [f"--inject=nan-gradient@{_FAULT_STEP}", *(f"--set={setting}" for setting in settings)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    windows = [event for event, _ in read_events(folder.events) if isinstance(event, events.Steps)]
    warm = [window for window in windows if window.first > _WARM_UP_STEPS]
    # By the journal's clock, so that time between windows counts too.
    return sum(window.examples for window in warm[1:]) / (warm[-1].time - warm[0].time)


@contextmanager
def _inflicted(burden: _Burden, folder: RunFolder) -> Iterator[str]:
    """Scrapes the run, and yields the URL of a receiver that never answers."""

    class Hang(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            incident = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            burden.alert_delays.append(time.time() - incident["time"] + incident["seconds"])
            burden.is_over.wait()

    scraper = threading.Thread(target=_scrape, args=(burden, folder))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hang) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        scraper.start()
        try:
            yield f"http://127.0.0.1:{receiver.server_port}"
        finally:
            burden.is_over.set()
            scraper.join()
            receiver.shutdown()


def _scrape(burden: _Burden, folder: RunFolder) -> None:
    address = None
    while not burden.is_over.wait(_SCRAPE_SECONDS - time.monotonic() % _SCRAPE_SECONDS):
        # The endpoint is not there at first, nor at the very end.
        with suppress(OSError):
            address = address or json.loads(folder.targets.read_text())[0]["targets"][0]
            connection = HTTPConnection(address, timeout=10)
            connection.request("GET", "/metrics")
            connection.getresponse().read()
            burden.scrapes += 1
