"""`evenkeel rank`: with no launcher, rank 0 holds the run folder, the journal and the endpoint."""

import os
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from evenkeel.launcher.commands import options
from evenkeel.monitor.common.errors import EXIT_BAD_INPUT, EXIT_STATUS, InputError

# If rank 0 has the same error, its exit ends the others before they repeat it.
_WAIT_FOR_RANK_ZERO_SECONDS = 3.0


def rank(
    job_file: options.JobFile,
    run_dir: options.RunDir = None,
    overrides: options.Overrides = None,
    engine: options.Engine = None,
    inject: options.Injections = None,
    from_step: options.FromStep = None,
    exclude: options.Exclude = None,
) -> None:
    """Run one rank of a job under your own mpirun or srun.

    No launcher supervises the ranks, so nothing restarts them after a crash or a hang. Rank 0 writes the run
    folder.

    \b
    Examples:
      mpirun -n 4 evenkeel rank job.yaml --run-dir runs/clicks
    """
    from evenkeel.jobs.debug.injections import Injection
    from evenkeel.jobs.job_file import load_job
    from evenkeel.jobs.rank import Rank, leave
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.launch import prepare
    from evenkeel.launcher.runs.open import JobRunOpener, choose_run_folder
    from evenkeel.launcher.runs.plan import RewindOptions, plan_run
    from evenkeel.launcher.supervision.postmortem import ending_for_crash
    from evenkeel.monitor.common.stop_requests import watch_stop_file
    from evenkeel.monitor.distributed.communicator import from_rank_zero
    from evenkeel.monitor.journal.crashes import report_crash
    from evenkeel.monitor.journal.heartbeats import Position, launched_rank
    from evenkeel.monitor.journal.writer import Journal
    from evenkeel.monitor.open_run import read_exit_status

    terminal, errors = (Terminal(os.fdopen(os.dup(stream), "w", errors="replace")) for stream in (1, 2))
    number = launched_rank()
    journal: Journal | None = None
    with ExitStack() as stack:
        try:
            injections = [Injection.parse(text) for text in inject or ()]
            job = load_job(job_file, options.with_flags(overrides, engine=engine))
            process = Rank()
            process.join(job.engine)
            number, job = process.engine.rank, job.model_copy(update={"ranks": process.engine.world_size})
            folder = choose_run_folder(job, run_dir)

            def open_run() -> list[list[str]] | None:
                """Return the order of the features, which a warm start may change, if there is work to do."""
                nonlocal journal
                plan = plan_run(job, folder, RewindOptions(from_step, exclude or ()))
                data = prepare(job, injections, terminal, plan)
                journal = stack.enter_context(JobRunOpener(job, data, folder, terminal, plan).open())
                if journal:
                    own, comm = process.status, process.engine
                    journal.own_position = lambda: Position(own.step, own.phase, comm.calls)
                watch_stop_file(folder, process.request_stop)
                return plan.job.feature_order if journal else None

            if (order := from_rank_zero(process.engine, open_run)) is not None:
                job = job.with_feature_order(order)
                _redirect_output(folder.rank_log(number))
                process.train(job, folder, journal.publish if journal else lambda event: None, injections)
            status = from_rank_zero(process.engine, lambda: read_exit_status(folder, journal))
            # The outcome is on disk and on the screen before any rank exits, which may kill the rest.
            stack.close()
            process.engine.close()
        except BaseException as error:
            report = report_crash(number, error)
            status = EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_STATUS["failed"]
            if journal:
                journal.publish(report)
                journal.publish(ending_for_crash(report, journal.folder))
            if number != 0:
                time.sleep(_WAIT_FOR_RANK_ZERO_SECONDS)
            if report.is_input_error or not journal:
                prefix = "Error:" if report.is_input_error else f"rank {number} failed:"
                errors.say(f"{prefix} {report.message}")
    leave(status)


def _redirect_output(log: Path) -> None:
    """Send standard output and error to the rank's log. A rank that cannot see the run folder keeps them."""
    sys.stdout.flush()
    with suppress(OSError), log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
