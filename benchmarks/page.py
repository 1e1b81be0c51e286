"""The page of a huge run: the writer's memory, how soon the page opens, and whether spikes still show.

python -m benchmarks.page [--ranks 512] [--steps 1000000] [--window-steps 100]
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from benchmarks.simulated_journal import SimulatedRun, Spike
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.page.live import LivePage
from tests.support.page import Browser, has_chromium, journal_at, served, view_from

_WATCH = "import typer; from evenkeel.launcher.commands.page import watch; typer.run(watch)"
_REPORT = "import typer; from evenkeel.launcher.commands.page import report; typer.run(report)"
_REDRAWS = 10
_REDRAW = "shown.charts.step += 1; showView(shown); setTimeout(() => requestAnimationFrame(arguments[0]), 60)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--window-steps", type=int, default=100, help="steps in each journaled window")
    options = parser.parse_args()
    if not has_chromium():
        sys.exit("This benchmark needs chromium and chromedriver.")
    run = _run_with_spikes(options.ranks, options.steps, options.window_steps)
    print(f"{run.ranks:,} ranks, {run.steps:,} steps in windows of {run.window_steps}")
    with tempfile.TemporaryDirectory() as directory:
        folder = _measure_the_writer(run, Path(directory) / "run")
        with _watched(folder) as url:
            _measure_opening("watch", url, run)
        _measure_the_report(folder, Path(directory) / "report.html", run)
        folder.history.unlink()
        with _watched(folder) as url:
            _measure_opening("watch, history.json deleted", url, run)


def _run_with_spikes(ranks: int, steps: int, window_steps: int) -> SimulatedRun:
    places = ((0.01, 2.0), (0.27, 3.0), (0.62, 2.5), (0.93, 1.8))
    return SimulatedRun(
        ranks=ranks,
        steps=steps,
        window_steps=window_steps,
        checkpoint_steps=max(steps // 200, 1),
        evaluation_steps=max(steps // 50, 1),
        spikes=tuple(Spike(step=int(at * steps) + 1, rank=int(at * ranks), loss=loss) for at, loss in places),
        divergences=(int(0.414 * steps) + 1,),
    )


def _measure_the_writer(run: SimulatedRun, path: Path) -> RunFolder:
    """This process stands in for the launcher, with a user who asks for a view after each 1% of the run."""
    megabytes, views, run_events = [], 0, run.events()
    with journal_at(path) as journal:
        journal.publish(next(run_events))
        with closing(LivePage(journal)) as page, journal.subscribe(page.listen):
            for event in run_events:
                journal.publish(event)
                if 100 * journal.state.step // run.steps > views:
                    views += 1
                    view_from(page.app)
                    megabytes.append(psutil.Process().memory_info().rss / 1e6)
            fifth = -(-len(megabytes) // 5)
            peaks = (max(megabytes[at : at + fifth]) for at in range(0, len(megabytes), fifth))
            print(
                "writer's memory in each fifth of the run:", ", ".join(f"{peak:.0f}" for peak in peaks), "MB"
            )
            with served(journal.folder, page.app) as url:
                _measure_opening("live page", url, run)
    for file in (journal.folder.events, journal.folder.history):
        print(f"{file.name}: {file.stat().st_size / 1e6:.1f} MB")
    return journal.folder


def _measure_the_report(folder: RunFolder, output: Path, run: SimulatedRun) -> None:
    started_at = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", _REPORT, folder.path, "-o", output], check=True, capture_output=True
    )
    print(
        f"report: written in {time.perf_counter() - started_at:.2f} s, {output.stat().st_size / 1e6:.2f} MB"
    )
    _measure_opening("report", output.as_uri(), run)


def _measure_opening(label: str, url: str, run: SimulatedRun) -> None:
    """Time the page from the first request to drawn charts, in a browser that has cached nothing."""
    with closing(Browser()) as browser:
        browser.leave()
        browser.driver.execute_cdp_cmd("Performance.enable", {})
        started_at = time.perf_counter()
        browser.open(url)
        seconds = time.perf_counter() - started_at
        opening_cpu = _read_cpu_seconds(browser)
        for _ in range(_REDRAWS):
            browser.driver.execute_async_script(_REDRAW)
        redraw_cpu = (_read_cpu_seconds(browser) - opening_cpu) / _REDRAWS
        seen = sum(
            browser.color_at("loss", spike.step, 0.97 * spike.loss) is not None for spike in run.spikes
        )
        print(
            f"{label}: opens in {seconds:.2f} s ({opening_cpu:.2f} s of CPU); "
            f"a redraw takes {redraw_cpu:.3f} s of CPU; "
            f"{seen} of {len(run.spikes)} one-step spikes on the canvas; "
            f"{len(browser.console_messages())} console errors"
        )


def _read_cpu_seconds(browser: Browser) -> float:
    """Return the CPU time of the page's main thread, which a busy machine distorts less than wall time."""
    metrics = browser.driver.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
    return next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")


@contextmanager
def _watched(folder: RunFolder) -> Iterator[str]:
    with subprocess.Popen(
        [sys.executable, "-c", _WATCH, folder.path], stdout=subprocess.PIPE, text=True
    ) as watch:
        try:
            assert watch.stdout
            yield re.findall(r"http://\S+", watch.stdout.readline())[0]
        finally:
            watch.terminate()


if __name__ == "__main__":
    main()
