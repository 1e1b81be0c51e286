"""One rank of a real run, under mpirun, that times the guard's watches for silent faults.

python -m benchmarks.speed.watched_rank JOB RUN [SETTING...], where rank 0 prints their share of the training time.
"""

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
from evenkeel.monitor.journal.run_state import RunState

seconds: Counter[str] = Counter()


def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments)
        seconds[name] += time.perf_counter() - started
        # `watch_update` returns the second half of its work.
        return timed(name, result) if callable(result) else result

    return call


def main() -> None:
    end_with_parent()
    comm = start_engine("mpi")
    claim_cores(comm)
    from evenkeel.jobs.execution.network import Network
    from evenkeel.jobs.training.main import train
    from evenkeel.jobs.training.trainer import Trainer

    for owner, name in ((Guard, "_spot_check"), (Trainer, "watch_update"), (Network, "variance_growth")):
        setattr(owner, name, timed(name, getattr(owner, name)))
    job, state = load_job(Path(sys.argv[1]), sys.argv[3:]), RunState()
    ending = train(job, Dataset(job), RunFolder(Path(sys.argv[2])), comm=comm, publish=state.apply)
    assert ending.state == "finished" and not state.incidents, "the run was not healthy"
    if comm.rank == 0:
        print(seconds.total() / (state.training_seconds - seconds.total()), flush=True)
    comm.close()


if __name__ == "__main__":
    main()
