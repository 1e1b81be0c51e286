"""Sharded tables against replicated ones: the speed of a step, and the bytes that it exchanges."""

import json
import signal
import statistics
import subprocess

from benchmarks.speed import runs
from benchmarks.speed.results import Figure, Options, Table, ratios
from evenkeel.monitor.journal.events import Incident, Steps

_PLACEMENTS = ("replicated", "sharded")
_TURNS_A_REPEAT = 10
_RANKS = (2, 4, 8, 16)


def speed(options: Options) -> Table:
    """Both runs stay up, and one is frozen while the other runs, so that a slow minute weighs on both."""
    job, turn = options.workload.job(), options.seconds / 4

    def settings(tables: str) -> list[str]:
        return [f"train.tables={tables}", "checkpoint.every_seconds=1e6"]

    with runs.scratch() as one, runs.evenkeel(job, one, settings("replicated")) as replicated:
        replicated.steady(0.1)
        replicated.signal(signal.SIGSTOP)
        with runs.scratch() as other, runs.evenkeel(job, other, settings("sharded")) as sharded:
            sharded.steady(0.1)
            sharded.signal(signal.SIGSTOP)
            both = replicated, sharded
            turns = [
                [runs.step_seconds(run.take_turn(turn)) for run in both]
                for _ in range(_TURNS_A_REPEAT * options.repeats)
            ]
    if incidents := replicated.events(Incident) + sharded.events(Incident):
        raise runs.Failed(f"the guard stepped in:\n{incidents[0].message}")
    steps = [[1000 * seconds for seconds in side] for side in zip(*turns, strict=True)]
    table = Table("Sharded tables against replicated ones, on two ranks")
    table.figures = [Figure(f"A step, {name}, ms", own) for name, own in zip(_PLACEMENTS, steps, strict=True)]
    table.figures.append(Figure("Sharded speed against replicated", ratios(*steps), at_least=0.9))
    for name, run in zip(_PLACEMENTS, both, strict=True):
        windows = run.events(Steps)[1:]
        each = sum(statistics.fmean(own.exchanged_bytes) for own in windows) / sum(
            map(runs.steps_in, windows)
        )
        table.figures.append(Figure(f"A rank's traffic in a step, {name}, MB", [each / 1e6]))
    return table


def traffic(options: Options) -> Table:
    """These are counts, so one round is enough and the machine need not be quiet."""
    job = options.workload.job()
    runs.prepare(job)
    found = {}
    for ranks in _RANKS:
        with runs.scratch() as folder:
            command = runs.mpirun(ranks, "benchmarks.speed.traffic_rank", job, folder / "result.json")
            done = subprocess.run(command, cwd=runs.ROOT, capture_output=True, text=True)
            if done.returncode:
                raise runs.Failed(done.stderr[-3000:])
            found[ranks] = json.loads((folder / "result.json").read_text())

    def mean(ranks: int, placement: str, what: str = "bytes") -> float:
        return statistics.fmean(own[what] for own in found[ranks][placement])

    table = Table("What the mean rank sends and receives in a step, with 1,024 rows a rank")
    for ranks in _RANKS:
        for name in _PLACEMENTS:
            table.figures.append(Figure(f"{ranks} ranks, {name}, MB", [mean(ranks, name) / 1e6]))
        busiest = max(own["bytes"] for own in found[ranks]["sharded"])
        table.figures.append(Figure(f"{ranks} ranks, sharded, the busiest rank, MB", [busiest / 1e6]))
        table.notes.append(
            f"On {ranks} ranks, a rank uses {mean(ranks, 'sharded', 'used_rows'):,.0f} rows. It updates "
            + " and ".join(f"{mean(ranks, name, 'updated_rows'):,.0f} {name}" for name in _PLACEMENTS)
            + "."
        )
    table.figures += [
        Figure("Sharded on 16 ranks against 4", [mean(16, "sharded") / mean(4, "sharded")], at_most=1.3),
        Figure(
            "Sharded against replicated on 8 ranks",
            [mean(8, "sharded") / mean(8, "replicated")],
            at_most=0.45,
        ),
    ]
    return table
