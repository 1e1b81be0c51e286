"""Time to a set AUC on real data."""

import json
import os
import subprocess
import time
from collections import defaultdict

from benchmarks.speed import runs
from benchmarks.speed.results import Figure, Options, Table
from benchmarks.speed.throughput import PROGRAMS
from evenkeel.monitor.journal.events import Evaluated, Steps

_AUC = 0.78
_JOB = runs.ROOT / "jobs" / "examples" / "movielens.yaml"


def time_to_auc(options: Options) -> Table:
    table = Table(f"Time to a validation AUC of {_AUC} on MovieLens")
    if "MOVIELENS" not in os.environ:
        table.notes.append("Left out: set MOVIELENS to a download of ml-latest-small.")
        return table
    runs.prepare(_JOB)
    found = defaultdict(list)
    for _ in range(options.repeats):
        found["evenkeel"].append(_evenkeel())
        if "tuned" in options.programs:
            found["tuned"].append(_tuned())
    for column, (what, style) in enumerate(
        [("from the command, s", "{:.1f}"), ("from the first step, s", "{:.2f}"), ("steps", "{:.0f}")]
    ):
        for name, rounds in found.items():
            table.figures.append(
                Figure(f"{PROGRAMS.get(name, 'Evenkeel')}: {what}", [one[column] for one in rounds], style)
            )
    return table


def _evenkeel() -> tuple[float, float, int]:
    with runs.scratch() as folder, runs.evenkeel(_JOB, folder, []) as run:

        def good_enough() -> list[Evaluated]:
            return [
                event for event in run.events(Evaluated) if (event.metrics["validation"]["auc"] or 0) >= _AUC
            ]

        run.wait_for(good_enough)
        reached = good_enough()[0]
        return reached.time - run.started_at, reached.time - run.events(Steps)[0].time, reached.step


def _tuned() -> tuple[float, float, int]:
    started_at = time.time()
    with runs.scratch() as folder:
        result = folder / "result.json"
        command = runs.rival_command("tuned", 2, _JOB, result, "--until-auc", _AUC)
        done = subprocess.run(command, cwd=runs.ROOT, capture_output=True, text=True)
        if not result.exists():
            raise runs.Failed(f"tuned Horovod did not run:\n{done.stderr[-3000:]}")
        found = json.loads(result.read_text())
    if not found:
        raise runs.Failed(f"tuned Horovod never reached an AUC of {_AUC}")
    return found["reached_at"] - started_at, found["reached_at"] - found["first_step_at"], found["step"]
