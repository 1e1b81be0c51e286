"""`evenkeel init` and `evenkeel check`, which inspect the data before any run."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from evenkeel.launcher.commands import options
from evenkeel.monitor.common.errors import InputError, writing_to

CHECK_FORMAT = 1


def init(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A data file, a folder or a quoted glob.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="JOB.yaml", help="The job file to write.")
    ] = Path("job.yaml"),
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column to predict. Else guessed.")
    ] = None,
) -> None:
    """Draft a commented job file from data."""
    from evenkeel.jobs.data.files import find_files
    from evenkeel.jobs.data.inspect.draft import draft
    from evenkeel.jobs.data.inspect.draft_yaml import describe_draft, render_job
    from evenkeel.jobs.spec.data import Files
    from evenkeel.launcher.console.progress import Terminal

    found = find_files(Files(files=[str(file)]))
    drafted = draft(found, label)
    # A job file's own folder may be a link, and `..` leaves the folder that it points to.
    files = str(file) if file.is_absolute() else os.path.relpath(file, output.parent.resolve())
    name = (found[0].name.lstrip(".").split(".")[0] or "job")[:200]
    if output.exists():
        raise InputError(f"{output} exists. Remove it, or name another job file with -o.")
    with writing_to(output), output.open("x", encoding="utf-8") as job_file:
        job_file.write(render_job(drafted, name, f"./{files}" if files.startswith("~") else files))
    quoted = shlex.quote(str(output))
    Terminal().say(
        f"Wrote {output}: {describe_draft(drafted)}\n"
        f"Read it over, then:\n  evenkeel check {quoted}\n  evenkeel run {quoted}"
    )


def check(
    job_file: options.JobFile,
    overrides: options.Overrides = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the findings and the profile as JSON.")
    ] = False,
) -> None:
    """Validate a job and its data, and print what a run would train on and what is wrong with it."""
    from evenkeel.jobs.data.findings.report import DataReport
    from evenkeel.jobs.data.inspect.overview import count_rows, describe_data
    from evenkeel.jobs.job_file import load_job
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.console.status_text import format_data_findings
    from evenkeel.launcher.launch import describe_tables, prepare
    from evenkeel.launcher.runs.gates import reject_on_data
    from evenkeel.launcher.runs.plan import plan_run

    job, terminal = load_job(job_file, overrides or ()), Terminal(sys.stderr if as_json else None)
    plan = plan_run(job, None)
    data = prepare(job, (), terminal, plan)
    report = DataReport(job, data, plan.inherits_from)
    rejection = reject_on_data(job.accept, report.findings)
    if as_json:
        result = {
            "format": CHECK_FORMAT,
            "data_findings": [finding.summary() for finding in report.findings],
            "waived_data_findings": [finding.summary() for finding in report.findings if finding.waived],
            "rows": count_rows(data),
            "profile": report.profile(),
        }
        print(json.dumps(result, indent=1))
    else:
        lines = [
            *plan.notices,
            *describe_data(job, data, report),
            *describe_tables(job, data),
            *report.notices,
        ]
        lines += format_data_findings(report.event(str(plan.inherits_from)))
        verdict = f"would be rejected: {rejection.message}." if rejection else "is ready to run."
        terminal.say("\n".join([*lines, f"{job_file} {verdict}"]))
    if rejection:
        raise typer.Exit(rejection.exit_status)
