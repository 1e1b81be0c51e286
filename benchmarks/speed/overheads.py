"""What the guard, the checkpoints and the launcher cost."""

import os
import signal
import statistics
import subprocess
import sys
import time

import numpy as np

from benchmarks.speed import runs
from benchmarks.speed.results import Figure, Options, Table, ratios
from benchmarks.speed.workload import Workload
from evenkeel.monitor.common.settings import CheckpointSettings
from evenkeel.monitor.journal.events import Checkpoint, Steps

TURNS_A_REPEAT = 20
_SMALL_JOB = Workload(users=2000, items=500, rows=20_000)


def guard(options: Options) -> Table:
    """2% is less than two starts of one program differ by. So both stay up, and one is frozen while the other runs."""
    job, turn = options.workload.job(), options.seconds / 4
    with runs.scratch() as folder, runs.evenkeel(job, folder, ["checkpoint.every_seconds=1e6"]) as guarded:
        guarded.steady(0.1)
        guarded.signal(signal.SIGSTOP)
        with runs.Run(
            runs.mpirun(2, "benchmarks.speed.bare_rank", job, folder / "bare"), folder / "bare"
        ) as bare:
            bare.wait_for(lambda: len(bare.events(Steps)) > 2)
            bare.signal(signal.SIGSTOP)
            turns = [
                (take_turn(guarded, turn), take_turn(bare, turn))
                for _ in range(TURNS_A_REPEAT * options.repeats)
            ]
    with_guard, without = ([1000 * seconds for seconds in side] for side in zip(*turns, strict=True))
    cost = [ratio - 1 for ratio in ratios(with_guard, without)]
    return Table(
        "Guard and exporter",
        [
            Figure("A step under `evenkeel run`, ms", with_guard),
            Figure("A step in a bare loop, ms", without),
            Figure("Cost of guard and exporter", cost, "{:.1%}", at_most=0.02),
        ],
    )


def watches(options: Options) -> Table:
    """1% is far below the noise between two runs, so the time inside the watches is measured within one run."""
    figures, job = [], options.workload.job()
    runs.prepare(job)
    for rows_a_rank, steps in ((1024, 1500), (128, 6000)):
        settings, shares = [f"train.batch_size={2 * rows_a_rank}", f"train.max_steps={steps}"], []
        for _ in range(options.repeats):
            with runs.scratch() as folder:
                command = runs.mpirun(2, "benchmarks.speed.watched_rank", job, folder, *settings)
                environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
                done = subprocess.run(command, cwd=runs.ROOT, env=environment, capture_output=True, text=True)
            if done.returncode:
                raise runs.Failed(done.stderr[-3000:])
            shares.append(float(done.stdout.split()[-1]))
        figures.append(
            Figure(f"{steps:,} steps of {rows_a_rank:,} rows a rank", shares, "{:.1%}", at_most=0.02)
        )
    return Table("Spot checks, update ratios and moving variances", figures)


def take_turn(run: runs.Run, seconds: float) -> float:
    """The time of a step while the run is thawed."""
    run.signal(signal.SIGCONT)
    thawed_at = time.time()

    def windows() -> list[Steps]:
        return [window for window in run.events(Steps) if runs.opened_at(window) > thawed_at]

    run.wait_for(lambda: sum(window.seconds for window in windows()) >= seconds)
    run.signal(signal.SIGSTOP)
    return runs.step_seconds(windows())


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
