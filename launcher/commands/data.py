"""`evenkeel init` and `evenkeel check`, which inspect the data before any run."""

import json
import os
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from evenkeel.launcher.commands import options
from evenkeel.monitor.common.errors import InputError, writing_to

CHECK_FORMAT = 1


def init(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A data file, a folder, a quoted glob or a URL.")
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="JOB.yaml", help="The job file to write.")
    ] = Path("job.yaml"),
    label: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The column to predict. The default is a guess from the data."),
    ] = None,
    label_by_file: Annotated[
        bool, typer.Option("--label-by-file", help="Each file holds one class, and is named after it.")
    ] = False,
    no_label: Annotated[
        bool,
        typer.Option(
            "--no-label", help="No column is a label: each row is a positive pair, such as a click."
        ),
    ] = False,
) -> None:
    """Draft a job file from your data.

    The draft has a model, its features and comments that explain each choice. Read it over before you train. An
    existing file is never overwritten.

    \b
    Examples:
      evenkeel init clicks.csv
      evenkeel init houses.csv --label price -o houses.yaml
    """
    from evenkeel.jobs.data.files import find_files
    from evenkeel.jobs.data.inspect.drafting.decisions import Request, draft_job
    from evenkeel.jobs.data.inspect.drafting.draft_yaml import describe_confidence, describe_draft, render_job
    from evenkeel.jobs.data.inspect.drafting.names import name_job
    from evenkeel.jobs.data.storage.locations import to_location
    from evenkeel.jobs.spec.data import Files
    from evenkeel.jobs.spec.paths import is_url
    from evenkeel.launcher.console.progress import Terminal

    if sum([label is not None, label_by_file, no_label]) > 1:
        raise InputError("Give only one of --label, --label-by-file and --no-label.")
    if output.exists():
        raise InputError(f"{output} exists. Remove it, or name another job file with -o.")
    location = str(to_location(file)) if is_url(file) else file or "."
    source = Files(files=[location])
    found = find_files(source)
    drafted = draft_job(found, source, Request(label, label_by_file, no_label))
    absolute = location if is_url(location) else os.path.normpath(source.files[0])
    name = name_job(absolute, is_folder=absolute.rpartition("/")[2] != found[0].name)
    paths = [str(own) for own in found] if label_by_file else [location]
    if not is_url(location) and not Path(location).is_absolute():
        paths = [_relative_to_job(path, output) for path in paths]
    with writing_to(output), output.open("x", encoding="utf-8") as job_file:
        job_file.write(render_job(drafted, name, paths))
    if drafted.table.is_whole and (problem := _find_problem(output)):
        drafted.doubts.append(problem)
        with writing_to(output):
            output.write_text(render_job(drafted, name, paths), encoding="utf-8")
    quoted = shlex.quote(str(output))
    lines = [f"Wrote {output}: {describe_draft(drafted)}", *describe_confidence(drafted)]
    Terminal().say(
        "\n".join([*lines, f"Read it over, then:\n  evenkeel check {quoted}\n  evenkeel run {quoted}"])
    )


def _relative_to_job(location: str, job_file: Path) -> str:
    # A job file's own folder may be a link, and `..` leaves the folder that it points to.
    path = os.path.relpath(location, job_file.parent.resolve())
    return f"./{path}" if path.startswith("~") else path


def _find_problem(job_file: Path) -> str | None:
    """Prepare a drafted job's data as a run would, and return what would stop that run."""
    from evenkeel.jobs.data.dataset import Dataset
    from evenkeel.jobs.data.findings.report import DataReport
    from evenkeel.jobs.job_file import load_job
    from evenkeel.launcher.runs.gates import reject_on_data

    try:
        job = load_job(job_file)
        rejection = reject_on_data(job.accept, DataReport(job, Dataset(job)).findings)
    except InputError as error:
        return f"A run would be refused: {' '.join(str(error).split())}"
    return f"A run would be rejected: {rejection.message}." if rejection else None


def check(
    job_file: options.JobFile,
    overrides: options.Overrides = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the findings and the profile as JSON.")
    ] = False,
) -> None:
    """Validate a job and its data without training.

    It prints what a run would train on, the memory that the embedding tables need, and the data findings. The
    exit status is 5 if a gate on the data would reject the run.

    \b
    Examples:
      evenkeel check job.yaml
      evenkeel check job.yaml --set ranks=8 --json
    """
    from evenkeel.jobs.data.findings.report import DataReport
    from evenkeel.jobs.data.inspect.overview import count_rows, describe_data
    from evenkeel.jobs.inference.gate_names import check_gate_names
    from evenkeel.jobs.job_file import load_job
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.console.status_text import format_data_findings
    from evenkeel.launcher.launch import plan_tables, prepare
    from evenkeel.launcher.runs.gates import reject_on_data
    from evenkeel.launcher.runs.plan import plan_run

    job, terminal = load_job(job_file, overrides or ()), Terminal(sys.stderr if as_json else None)
    plan = plan_run(job, None)
    data = prepare(job, (), terminal, plan)
    # A user's model may print.
    with redirect_stdout(sys.stderr):
        check_gate_names(plan.job, data)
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
        tables = plan_tables(job, data)
        shortage = tables.find_shortage()
        lines = [
            *plan.notices,
            *describe_data(job, data, report),
            f"memory: {tables.describe_memory()}",
            *(shortage or filter(None, [tables.describe_choice()])),
            *report.notices,
        ]
        lines += format_data_findings(report.event(str(plan.inherits_from)))
        if rejection:
            verdict = f"would be rejected: {rejection.message}."
        else:
            verdict = "needs hosts with more memory than this one." if shortage else "is ready to run."
        terminal.say("\n".join([*lines, f"{job_file} {verdict}"]))
    if rejection:
        raise typer.Exit(rejection.exit_status)
