"""`evenkeel doctor`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evenkeel.launcher.commands import options
from evenkeel.monitor.common.errors import EXIT_STATUS, InputError

if TYPE_CHECKING:
    from evenkeel.jobs.spec.cluster import ClusterSpec


def doctor(
    job_file: Annotated[
        Path | None,
        typer.Argument(metavar="[JOB.yaml]", help="Test this job's hosts and data.", show_default=False),
    ] = None,
    ranks: options.Ranks = None,
    hosts: options.Hosts = None,
    hostfile: options.Hostfile = None,
    run_dir: options.RunDir = None,
    overrides: options.Overrides = None,
) -> None:
    """Test the installation and the hosts, and say how to mend what fails."""
    from evenkeel.jobs.job_file import load_job
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.doctor import examine
    from evenkeel.launcher.runs.open import choose_run_folder
    from evenkeel.monitor.common.formatting import counted

    overrides = options.with_hosts(overrides or [], hosts, hostfile)
    job = load_job(job_file, overrides) if job_file else None
    spec = job.cluster if job else _cluster_from(overrides)
    if job and "ranks" in job.model_fields_set:
        ranks = ranks or job.ranks
    if not spec.hosts and not spec.hostfile and not job:
        # One rank would not show whether mpirun and mpi4py match.
        ranks = ranks or 2
    terminal, failures = Terminal(), 0
    for finding in examine(
        spec, ranks, job, choose_run_folder(job, run_dir).path if job else run_dir or Path("runs")
    ):
        lines = f"{finding.subject}: {finding.text}\n{finding.cure or ''}".strip().replace("\n", "\n      ")
        terminal.say(f"FAIL  {lines}" if finding.cure else f"ok    {lines}", "red" if finding.cure else "")
        failures += bool(finding.cure)
    terminal.say(f"{counted(failures, 'check')} failed." if failures else "All is well.", "bold")
    raise typer.Exit(EXIT_STATUS["failed"] if failures else 0)


def _cluster_from(overrides: list[str]) -> "ClusterSpec":
    from pydantic import ValidationError

    from evenkeel.jobs.spec import yaml_parser
    from evenkeel.jobs.spec.cluster import ClusterSpec

    values = {}
    for override in overrides:
        name, _, text = override.partition("=")
        section, _, key = name.partition(".")
        if section != "cluster" or key not in ClusterSpec.model_fields:
            keys = ", ".join(ClusterSpec.model_fields)
            raise InputError(f"--set {name}: without a job file, the keys are those under cluster: {keys}.")
        values[key] = yaml_parser.parse(text, f"--set {name}").value
    try:
        return ClusterSpec.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(["cluster", *map(str, first["loc"][:1])])
        raise InputError(f"--set {key}: {first['msg'].removeprefix('Value error, ')}.") from None
