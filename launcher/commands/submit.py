"""`evenkeel submit`."""

import sys
from enum import StrEnum
from importlib import import_module
from typing import Annotated

import typer

from evenkeel.launcher.commands import options


class Scheduler(StrEnum):
    """Each is a module of `launcher/cluster/` with `render` and `submit`."""

    slurm = "slurm"
    kubernetes = "kubernetes"


def submit(
    job_file: options.JobFile,
    to: Annotated[
        Scheduler, typer.Option("--to", metavar="SCHEDULER", help="The scheduler: slurm or kubernetes.")
    ],
    ranks: options.Ranks = None,
    run_dir: options.RunDir = None,
    overrides: options.Overrides = None,
    engine: options.Engine = None,
    inject: options.Injections = None,
    from_step: options.FromStep = None,
    exclude: options.Exclude = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait until the run ends, and exit with its status.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the script or the manifest, and submit nothing.")
    ] = False,
) -> None:
    """Submit a job to Slurm or Kubernetes.

    The id of the submitted job goes to standard output. The job file's sections cluster.slurm and
    cluster.kubernetes hold the scheduler's settings.

    \b
    Examples:
      evenkeel submit job.yaml --to slurm -n 8 --wait
      evenkeel submit job.yaml --to kubernetes --dry-run
    """
    from evenkeel.jobs.debug.injections import Injection
    from evenkeel.jobs.job_file import load_job
    from evenkeel.launcher.cluster.scheduler import Submission
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.runs.open import choose_run_folder

    overrides = options.with_flags(overrides, engine=engine)
    job = load_job(job_file, options.with_flags(overrides, ranks=ranks))
    flags = [word for override in overrides for word in ("--set", override)]
    flags += [word for text in inject or () for word in ("--inject", str(Injection.parse(text)))]
    flags += [f"--exclude={pattern}" for pattern in exclude or ()]
    if from_step is not None:
        flags.append(f"--from-step={from_step}")
    ranks = job.ranks if "ranks" in job.model_fields_set else None
    submission = Submission(job, job_file, choose_run_folder(job, run_dir), ranks, flags)
    scheduler = import_module(f"evenkeel.launcher.cluster.{to}")
    if dry_run:
        print(scheduler.render(submission), end="")
        return
    # Standard output holds the id alone, for scripts.
    raise typer.Exit(scheduler.submit(submission, Terminal(sys.stderr), wait=wait))
