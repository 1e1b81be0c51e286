"""What the guard, the checkpoints and the launcher cost."""

import json
import statistics
import subprocess
import sys
import time

import numpy as np

from benchmarks.speed import runs
from benchmarks.speed.results import Figure, Options, Table
from benchmarks.speed.workload import Workload
from evenkeel.monitor.common.settings import CheckpointSettings
from evenkeel.monitor.journal.events import Checkpoint, Steps

_GUARD_STEPS = 2500
_SMALL_JOB = Workload(users=2000, items=500, rows=20_000)


def guard(options: Options) -> Table:
    """Two runs of one program differ by more than this cost, so each share is measured within a single run."""
    job, inside, watches, outside = options.workload.job(), [], [], []
    runs.prepare(job)
    for _ in range(options.repeats):
        with runs.scratch() as folder:
            command = runs.mpirun(
                2, "benchmarks.speed.watched_rank", job, folder, f"train.max_steps={_GUARD_STEPS}"
            )
            done = subprocess.run(command, cwd=runs.ROOT, capture_output=True, text=True)
        if done.returncode:
            raise runs.Failed(done.stderr[-3000:])
        shares = json.loads(done.stdout.splitlines()[-1])
        inside.append(shares["guard"])
        watches.append(shares["watches"])
    with runs.scratch() as folder, runs.evenkeel(job, folder, ["checkpoint.every_seconds=1e6"]) as run:
        run.steady(options.seconds)
        for _ in range(options.repeats):
            before, until = run.cpu_seconds(), time.monotonic() + 4 * options.seconds
            run.wait_for(lambda: time.monotonic() > until)  # noqa: B023
            ranks, others = np.subtract(run.cpu_seconds(), before)
            outside.append(others / ranks)
    return Table(
        "Guard and exporter",
        [
            Figure("The guard's time on a rank, against the rest of its steps", inside, "{:.1%}"),
            Figure("  of that, spot checks and update ratios", watches, "{:.1%}"),
            Figure("The launcher's CPU time with its exporter, against the ranks'", outside, "{:.1%}"),
            Figure("Together", list(np.add(inside, outside)), "{:.1%}", at_most=0.03),
        ],
    )


def checkpoints(options: Options) -> Table:
    """Saves come far more often than by default here. What one costs is then spread over the default interval."""
    interval, default = 2 * options.seconds, CheckpointSettings().seconds
    assert default
    settings = [f"checkpoint.every_seconds={interval}"]
    with runs.scratch() as folder, runs.evenkeel(options.workload.job(), folder, settings) as run:

        def saves() -> list[Checkpoint]:
            return [event for event in run.events(Checkpoint) if event.status == "saved"]

        run.wait_for(lambda: len(saves()) > options.repeats and run.events(Steps)[-1].time > saves()[-1].time)
        windows, size = [window for window in run.events(Steps) if window.first > 10], run.state_bytes()

    def during(save: Checkpoint) -> list[Steps]:
        return [w for w in windows if w.time > save.time - save.seconds and runs.opened_at(w) < save.time]

    quiet = [window for window in windows if not any(window in during(save) for save in saves())]
    if not quiet:
        raise runs.Failed("one save followed another with no pause between them; raise --seconds")
    usual, later = runs.step_seconds(quiet), saves()[1:]
    lost = [sum(window.seconds - usual * runs.steps_in(window) for window in during(save)) for save in later]
    copy = _copy_seconds(size)
    return Table(
        f"Checkpoints of {size / 1e6:,.0f} MB",
        [
            Figure("Training time lost to a save, s", lost, "{:.3f}"),
            Figure(
                f"Cost at one save in {default:.0f} s", [s / default for s in lost], "{:.1%}", at_most=0.02
            ),
            Figure("A save's pause, ms", [1000 * save.pause_seconds for save in later], "{:.1f}"),
            Figure("One memory copy of the state, ms", [1000 * copy], "{:.1f}"),
            Figure("The pause in memory copies", [save.pause_seconds / copy for save in later], at_most=2),
        ],
    )


def _copy_seconds(size: int) -> float:
    source, target, times = np.ones(size, np.uint8), np.ones(size, np.uint8), []
    for _ in range(5):
        started = time.perf_counter()
        np.copyto(target, source)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def start_up(options: Options) -> Table:
    job, imports, first_steps = _SMALL_JOB.job(), [], []
    runs.prepare(job)
    for _ in range(options.repeats):
        started_at = time.time()
        bare = [sys.executable, "-c", "import os, tensorflow; os._exit(0)"]
        subprocess.run(bare, check=True, capture_output=True)
        imports.append(time.time() - started_at)
        with runs.scratch() as folder, runs.evenkeel(job, folder, []) as run:
            run.wait_for(lambda: run.events(Steps))
            first_steps.append(run.events(Steps)[0].time - run.started_at)
    later = [step - bare for step, bare in zip(first_steps, imports, strict=True)]
    return Table(
        "Start-up of a small job on two ranks",
        [
            Figure("A bare `import tensorflow`, s", imports),
            Figure("From `evenkeel run` to the end of its first step, s", first_steps),
            Figure("The difference, s", later, at_most=4),
        ],
    )
