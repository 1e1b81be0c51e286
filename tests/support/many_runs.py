"""Many runs in one start of real ranks, which saves importing TensorFlow for each. There is no supervisor."""

import io
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path


def train_on_ranks(ranks, runs, engine="mpi"):
    """Each run is (job file, run folder, overrides, injections). Returns their summaries."""
    from support.common import MPIRUN, summary_of

    program = [sys.executable, __file__, engine, json.dumps(runs, default=str)]
    command = [*MPIRUN, "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1", "-n", str(ranks), *program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-5000:]
    return [summary_of(run[1]) for run in runs]


def main():
    from evenkeel.jobs.debug.injections import Injection
    from evenkeel.jobs.job_file import load_job
    from evenkeel.jobs.rank import Rank
    from evenkeel.jobs.spec.loading import load_stored_job
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.launch import prepare
    from evenkeel.launcher.runs.open import JobRunOpener
    from evenkeel.launcher.runs.plan import plan_run
    from evenkeel.monitor.common.run_folder import RunFolder

    rank = Rank()
    rank.join(sys.argv[1])
    comm = rank.engine
    for job_file, run_dir, overrides, inject in json.loads(sys.argv[2]):
        folder, injections = RunFolder(Path(run_dir)), list(map(Injection.parse, inject))
        with ExitStack() as stack:
            publish = print
            if comm.rank == 0:
                settings = ["metrics.tensorboard=false", *overrides, f"ranks={comm.world_size}"]
                job, terminal = load_job(Path(job_file), settings), Terminal(io.StringIO())
                plan = plan_run(job, folder)
                opener = JobRunOpener(job, prepare(job, injections, terminal, plan), folder, terminal, plan)
                publish = stack.enter_context(opener.open()).publish
            comm.all_gather_object(None)
            rank.train(load_stored_job(folder.job), folder, publish, injections)
    comm.close()


if __name__ == "__main__":
    import traceback

    from evenkeel.jobs.rank import leave

    try:
        main()
    except BaseException:
        traceback.print_exc()
        leave(1)
    leave(0)
