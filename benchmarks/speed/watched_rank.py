"""One rank of a real run, under mpirun, that times all that the guard adds to a step.

python -m benchmarks.speed.watched_rank JOB RUN [SETTING...], where rank 0 prints those times as shares of the rest.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.process import claim_cores, end_with_parent
from evenkeel.monitor import Guard
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.engines import start_engine
from evenkeel.monitor.journal.events import Event, Incident

_GUARD = "quarantined", "skips", "slot", "clears", "applied", "end_step"
_CHECKS = "note_training_rows", "measure_health", "_digest"
_WATCHES = "_spot_check", "watch_update"

seconds: Counter[str] = Counter()


def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments, **options)
        seconds[name] += time.perf_counter() - started
        # `watch_update` returns the second half of its work.
        return timed(name, result) if callable(result) else result

    return call


def publish(event: Event) -> None:
    assert not isinstance(event, Incident), "the run was not healthy"
    event.model_dump_json()


def main() -> None:
    end_with_parent()
    comm = start_engine("mpi")
    claim_cores(comm)
    from evenkeel.jobs.embeddings.tables import Embeddings
    from evenkeel.jobs.training.loop import Loop
    from evenkeel.jobs.training.main import train
    from evenkeel.jobs.training.trainer import Trainer
    from evenkeel.jobs.training.validation import Validator

    for owner, names in (
        (Guard, (*_GUARD, "_spot_check")),
        (Trainer, ("measure_health", "_digest", "watch_update")),
        (Validator, ("note_training_rows",)),
        (Embeddings, ("gradients",)),
        (Loop, ("_step",)),
    ):
        for name in names:
            setattr(owner, name, timed(name, getattr(owner, name)))
    job = load_job(Path(sys.argv[1]), [*sys.argv[3:], "checkpoint.every_seconds=1e6"])
    ending = train(job, Dataset(job), RunFolder(Path(sys.argv[2])), comm=comm, publish=publish)
    assert ending.state == "finished"
    # `measure_health` also merges the table gradients, which a step needs anyway.
    guard = sum(seconds[name] for name in (*_GUARD, *_CHECKS)) - seconds["gradients"]
    parts = {"guard": guard, "watches": sum(seconds[name] for name in _WATCHES), **seconds}
    if comm.rank == 0:
        print(json.dumps({name: own / (seconds["_step"] - guard) for name, own in parts.items()}), flush=True)
    comm.close()


if __name__ == "__main__":
    main()
