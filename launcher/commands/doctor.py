"""`evenkeel doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from evenkeel.launcher.commands import options
from evenkeel.monitor.common.errors import EXIT_STATUS


def doctor(
    job_file: Annotated[
        Path | None, typer.Argument(metavar="[JOB.yaml]", help="Test this job's hosts and data.")
    ] = None,
    ranks: options.Ranks = None,
    hosts: options.Hosts = None,
    hostfile: options.Hostfile = None,
    run_dir: options.RunDir = None,
    overrides: options.Overrides = None,
) -> None:
    """Test the installation and the hosts.

    Each check that fails says how to fix the problem, and the exit status is then 4. With a job file, the
    checks use that job's hosts and data.

    \b
    Examples:
      evenkeel doctor
      evenkeel doctor job.yaml -H node1:4,node2:4
    """
    from evenkeel.jobs.job_file import load_job
    from evenkeel.jobs.spec.loading import load_overrides
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.doctor import DoctorSpec, run_checks
    from evenkeel.launcher.runs.open import choose_run_folder
    from evenkeel.monitor.common.formatting import counted

    overrides = options.with_hosts(overrides or [], hosts, hostfile)
    job = load_job(job_file, overrides) if job_file else None
    spec = job.cluster if job else load_overrides(DoctorSpec, overrides).cluster
    if job and "ranks" in job.model_fields_set:
        ranks = ranks or job.ranks
    if not spec.hosts and not spec.hostfile and not job:
        # One rank would not show whether mpirun and mpi4py match.
        ranks = ranks or 2
    terminal, failures = Terminal(), 0
    folder = choose_run_folder(job, run_dir).path if job else run_dir or Path("runs")
    for finding in run_checks(spec, ranks, job, folder):
        lines = f"{finding.subject}: {finding.text}\n{finding.fix or ''}".strip().replace("\n", "\n      ")
        terminal.say(f"FAIL  {lines}" if finding.fix else f"ok    {lines}", "red" if finding.fix else "")
        failures += bool(finding.fix)
    terminal.say(f"{counted(failures, 'check')} failed." if failures else "All checks passed.", "bold")
    raise typer.Exit(EXIT_STATUS["failed"] if failures else 0)
