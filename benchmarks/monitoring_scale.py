"""Scrapes and memory of a launcher that follows a very large run. The events are simulated."""

import statistics
import time
from pathlib import Path
from urllib.request import urlopen

import psutil

from benchmarks.simulated_journal import SimulatedRun
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import MetricsSettings, MonitorSettings
from evenkeel.monitor.exporters.observers import observed
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.writer import Journal

_READINGS = 10
_SCRAPES_IN_A_READING = 5


def measure(path: Path, ranks: int, steps: int) -> None:
    run = SimulatedRun(
        ranks=ranks,
        steps=steps,
        window_steps=100,
        checkpoint_steps=6000,
        evaluation_steps=steps // 50,
        divergences=tuple(steps * tenth // 10 + 50 for tenth in range(1, 10)),
    )
    folder, happenings = RunFolder(path), run.events()
    scrape_seconds: list[float] = []
    resident_bytes: list[int] = []
    with folder.held():
        journal = Journal(folder)
        journal.publish(next(happenings))
        with observed(journal, MonitorSettings(metrics=MetricsSettings(last_scrape_seconds=0))) as url:
            for event in happenings:
                journal.publish(event)
                if isinstance(event, events.Steps) and event.last * _READINGS >= steps * (
                    len(resident_bytes) + 1
                ):
                    for rank in range(ranks):
                        journal.publish(
                            events.Heartbeat(rank=rank, step=event.last, phase="train", collectives=0)
                        )
                    for _ in range(_SCRAPES_IN_A_READING):
                        # Any event makes the exporter work everything out afresh.
                        journal.publish(events.TrainingAuc(step=event.last, auc=0.5))
                        started_at = time.perf_counter()
                        with urlopen(f"{url}/metrics") as response:
                            text = response.read()
                        scrape_seconds.append(time.perf_counter() - started_at)
                    resident_bytes.append(psutil.Process().memory_info().rss)
        journal.close()

    series = sum(not line.startswith(b"#") for line in text.splitlines())
    megabytes = folder.events.stat().st_size / 1e6
    print(f"Simulated journal of {ranks} ranks and {steps:,} steps ({megabytes:.0f} MB)")
    print(
        f"  scrape of {series:,} series: median {statistics.median(scrape_seconds):.3f} s, "
        f"slowest {max(scrape_seconds):.3f} s of {len(scrape_seconds)}"
    )
    print("  launcher's memory at each tenth, MB:", *(round(size / 1e6) for size in resident_bytes))
    print(f"  at the end over half way: {resident_bytes[-1] / resident_bytes[_READINGS // 2 - 1]:.2f}")
