"""Takes a run folder for a job, new or resumed, and starts its journal."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.preprocessing.row_checks import describe_row_errors
from evenkeel.jobs.data.sources.changes import IDENTITY_FORMAT
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.loading import job_as_stored
from evenkeel.launcher.console.progress import Terminal, shown
from evenkeel.launcher.runs.fingerprint import (
    differences,
    identity_of,
    read_identity,
    refuse_changes,
)
from evenkeel.launcher.runs.gates import judged
from evenkeel.launcher.runs.plan import Plan, has_trained, plan_run
from evenkeel.launcher.runs.rewind import rewind_of
from evenkeel.monitor.checkpoints.parent import Inheritance
from evenkeel.monitor.common.errors import EXIT_BAD_INPUT, EXIT_STATUS, InputError
from evenkeel.monitor.common.formatting import counted, list_rows
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import write_record, write_text_atomically
from evenkeel.monitor.exporters.observers import observed
from evenkeel.monitor.journal.events import Ended, Incident, Inherited, Launched, Notice, Rewound, Row
from evenkeel.monitor.journal.reader import read_snapshot
from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.journal.writer import Journal
from evenkeel.monitor.open_run import how_it_ended, is_complete, nothing_to_do, refuse_foreign_folder
from evenkeel.monitor.recovery.incident_store import IncidentRecord, report_incident
from evenkeel.monitor.recovery.state import RecoveryState


def folder_for(job: Job, run_dir: Path | None) -> RunFolder:
    """A name stays one folder under `runs`, whatever it holds."""
    name = job.name.replace("/", "_").replace("\0", "_")
    return RunFolder(run_dir or Path("runs") / (name if name.strip(".") else f"_{name}"))


@contextmanager
def opened_run(
    job: Job, data: Dataset, folder: RunFolder, terminal: Terminal, plan: Plan | None = None
) -> Iterator[Journal | None]:
    """Yields None if there is nothing left to train, which it says. The journal then has the exit status."""
    plan = plan or plan_run(job, folder)
    identity = identity_of(plan.job, data)
    refuse_foreign_folder(folder, for_script=False)
    with folder.held(), ExitStack() as stack:
        with _writing_to(folder):
            stored = _stored_identity(folder, identity, plan)
        before = read_snapshot(folder).state
        rewind = rewind_of(plan, data, folder, before)
        ending = before.ending if is_complete(before, data.last_step) and not rewind else None
        if ending:
            _refuse_to_pass_for_new(folder, before, plan)
        if ending and _judged(ending, before, job, data, Exclusions.load(folder)) == ending:
            terminal.say(nothing_to_do(folder, before))
            yield None
            return
        with _writing_to(folder):
            write_record(folder.identity, IDENTITY_FORMAT, identity)
            write_text_atomically(folder.job, job_as_stored(job), durable=True)
            if stored is None or not before.examples:
                data.store_features(folder.features)
            remarks = data.remarks if stored is None else _amend_ledger(folder, before, stored, identity)
            journal = stack.enter_context(closing(Journal(folder)))
        stack.enter_context(shown(journal, terminal))
        journal.publish(Launched(name=job.name, ranks=job.ranks, engine=job.engine))
        if url := stack.enter_context(observed(journal, job)):
            terminal.say(f"Live page: {url.rstrip('/')}/   Metrics: {url.rstrip('/')}/metrics")
        with _writing_to(folder):
            if stored is None:
                _begin(plan, journal)
            elif rewind:
                rewind.carry_out(journal.publish)
            elif plan.from_step is not None:
                remarks = [*remarks, f"The run has gone back to step {plan.from_step} before, so it resumes."]
        for remark in (*remarks, *_appeared(plan)):
            journal.publish(Notice(message=remark))
        if data.set_aside and not any(incident.step == 0 and incident.rows for incident in before.incidents):
            report_incident(folder, journal.publish, IncidentRecord(_set_aside_incident(data)))
        exclusions = Exclusions.load(folder)
        journal.judge = lambda ending: _judged(ending, journal.state, job, data, exclusions)
        if ending:
            journal.publish(Notice(message="Training is over. The result is judged again, by the new gates."))
            journal.publish(ending.model_copy(update={"time": time.time()}))
        yield None if ending else journal


def exit_status_of(folder: RunFolder, journal: Journal | None) -> int:
    """Of a run that has ended. Only its journal knows the verdict of the gates."""
    ending = (journal.state if journal else read_snapshot(folder).state).ending
    return ending.exit_status if ending else EXIT_STATUS["failed"]


@contextmanager
def _writing_to(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The run folder {folder.path} cannot be written: {error.strerror or error}."
        ) from None


def _judged(ending: Ended, state: RunState, job: Job, data: Dataset, exclusions: Exclusions) -> Ended:
    rows = data.train.size - len(exclusions.rows_of(data.tables.train))
    return judged(ending, state, job.accept, max(1, rows))


def _begin(plan: Plan, journal: Journal) -> None:
    if plan.parent:
        parent, checkpoint = plan.parent
        Inheritance(journal.folder).take(parent, checkpoint)
        journal.publish(Inherited(run=parent.run, step=parent.step, checkpoint=parent.taken))
    if plan.unread:
        Exclusions(unread=plan.unread).save(journal.folder)
        lines = [f"Starting without {counted(len(plan.unread), 'file')}:", *list_rows(plan.unread)]
        journal.publish(Rewound(step=0, excluded=plan.unread, message="\n".join(lines)))


def _appeared(plan: Plan) -> list[str]:
    heading = f"The run goes without {counted(len(plan.appeared), 'file')} that it did not begin with:"
    return ["\n".join([heading, *list_rows(list(map(str, plan.appeared)))])] * bool(plan.appeared)


def _refuse_to_pass_for_new(folder: RunFolder, state: RunState, plan: Plan) -> None:
    """Status 0 would tell a scheduler that the model has learned from today's files."""
    if plan.appeared and state.state == "finished":
        lines = [
            f"{how_it_ended(folder, state)} Since then:",
            *list_rows([f"{p} is new" for p in plan.appeared]),
        ]
        advice = f"To learn from new files, pass another --run-dir and --set train.init_from={folder.path}"
        raise InputError("\n".join([*lines, advice]))


def _stored_identity(folder: RunFolder, identity: dict[str, Any], plan: Plan) -> dict[str, Any] | None:
    """None for a new run. One that never took a step starts afresh, so a job can be mended and run again."""
    if not folder.identity.exists():
        return None
    stored = read_identity(folder)
    changes, state = differences(stored, identity), read_snapshot(folder).state
    was_unfit = state.ending is not None and (
        state.state == "diverged" or state.ending.exit_status == EXIT_BAD_INPUT
    )
    begins_anew = changes or was_unfit or plan.parent or plan.unread or folder.inherited.exists()
    if begins_anew and not has_trained(folder):
        for path in folder.own_files:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        return None
    refuse_changes(folder, changes)
    return stored


def _amend_ledger(
    folder: RunFolder, before: RunState, stored: dict[str, Any], identity: dict[str, Any]
) -> list[str]:
    """What the user changes by hand outranks what recovery has learned."""
    ledger, remarks = RecoveryState.load(folder.ledger), []
    if ledger.cuts and stored["learning_rate"] != identity["learning_rate"]:
        ledger.cuts, ledger.trouble = [], None
        remarks.append("The job sets a new learning rate, so recovery's cuts of the old one no longer apply.")
    if before.state == "diverged":
        ledger.rollbacks_spent = ledger.retries_spent = 0
        remarks.append("The run had stopped on a fault. Its budgets of rollbacks and retries are full again.")
    if remarks:
        ledger.save(folder.ledger)
    return remarks


def _set_aside_incident(data: Dataset) -> Incident:
    lines = [
        f"{counted(data.set_aside, 'row')} cannot be used:",
        *describe_row_errors(data.row_errors, data.set_aside),
    ]
    return Incident(
        step=0,
        cause="data",
        action="quarantine",
        rows=[Row(file=flaw.file, line=flaw.line, column=flaw.column) for flaw in data.row_errors],
        quarantined_rows=data.set_aside,
        message="\n".join([*lines, "Such rows are set aside, and count as quarantined."]),
    )
