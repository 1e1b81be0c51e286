"""What opening a run adds for a job file: its fingerprint, warm start, rewind, data checks and gates."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from evenkeel.jobs.data.artifacts.features import changed_vocabularies
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.findings.report import DataReport
from evenkeel.jobs.data.preprocessing.row_checks import describe_row_errors
from evenkeel.jobs.data.retrieval.of_run import discard_catalogue
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.loading import IDENTITY_FORMAT, job_as_stored
from evenkeel.launcher.runs.catalogue import inherit_catalogue, store_final_catalogue
from evenkeel.launcher.runs.final_model import check_final_model, require_best_model
from evenkeel.launcher.runs.fingerprint import (
    compute_fingerprint,
    diff_fingerprints,
    read_fingerprint,
    refuse_changes,
)
from evenkeel.launcher.runs.gates import check_gates, list_gates, reject_on_data
from evenkeel.launcher.runs.plan import Plan, plan_run
from evenkeel.launcher.runs.rewind import Rewind, plan_rewind
from evenkeel.launcher.runs.settings import as_trained, describe_ignored_settings
from evenkeel.monitor.checkpoints.parent import ParentFiles
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted, list_evidence, list_rows
from evenkeel.monitor.common.retries import exists
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import write_record, write_with_copy
from evenkeel.monitor.journal.events import Ended, Incident, Inherited, Notice, PendingGate, Rewound, Row
from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.journal.writer import Journal
from evenkeel.monitor.open_run import Console, RunOpener, describe_ending, is_complete
from evenkeel.monitor.recovery.incident_store import IncidentRecord, report_incident
from evenkeel.monitor.recovery.state import RecoveryState


def choose_run_folder(job: Job, run_dir: Path | None) -> RunFolder:
    """Return `run_dir`, or else `runs/NAME`. Whatever the name holds, it stays one folder under `runs`."""
    name = job.name.replace("/", "_").replace("\0", "_")
    return RunFolder(run_dir or Path("runs") / (name if name.strip(".") else f"_{name}"))


class JobRunOpener(RunOpener):
    def __init__(
        self, job: Job, data: Dataset, folder: RunFolder, console: Console, plan: Plan | None = None
    ) -> None:
        super().__init__(folder, job, console, job.ranks, job.name, job.engine)
        self._data, self._plan = data, plan or plan_run(job, folder)
        self._job = job.with_feature_order(self._plan.job.feature_order)
        self._fingerprint = compute_fingerprint(self._plan.job, data, self._plan.delta_versions)
        self._is_new = True
        self._rewind: Rewind | None = None
        self._ending_to_recheck: Ended | None = None

    @contextmanager
    def open(self) -> Iterator[Journal | None]:
        with super().open() as journal:
            yield journal
            if journal and journal.state.state in ("finished", "rejected"):
                store_final_catalogue(self._job, self._data, self.folder, self.console.say)

    def _must_start_afresh(self) -> bool:
        plan = self._plan
        return bool(self._find_changes() or plan.parent or plan.unread or exists(self.folder.inherited))

    def _has_work_left(self, previous: RunState) -> bool:
        folder, plan = self.folder, self._plan
        refuse_changes(folder, self._find_changes())
        self._rewind = plan_rewind(plan, self._data, folder, previous)
        if self._rewind or not is_complete(previous, self._data.last_step):
            return True
        assert previous.ending
        # Data findings reject a run before it has trained, and a waiver lets it go on.
        if (
            previous.state == "rejected"
            and not previous.ending.stopped_early
            and previous.step < self._data.last_step
        ):
            return True
        # Exit status 0 would tell a scheduler that the model has learned from the new files.
        if plan.new_files and previous.state == "finished":
            files = list_rows([f"{path} is new" for path in plan.new_files])
            advice = f"To learn from them, pass another --run-dir and --set train.init_from={folder.path}"
            raise InputError("\n".join([f"{describe_ending(folder, previous)} Since then:", *files, advice]))
        if ignored := describe_ignored_settings(self._job, folder):
            self.console.say("\n".join(ignored))
            self._job = as_trained(self._job, folder)
        if previous.state == "finished" and (notice := check_final_model(folder, previous)):
            self.console.say(notice)
            return True
        self._ending_to_recheck = previous.ending
        # Waivers decide what the next run takes for usual, also where no gate depends on them.
        if self._job.accept.waive and self._data_report.findings != previous.data_findings:
            return True
        rechecked = self._finalize_ending(previous.ending, previous)
        return (rechecked.state, rechecked.gates) != (previous.ending.state, previous.ending.gates)

    def _before_launch(self, previous: RunState) -> list[str]:
        folder, plan = self.folder, self._plan
        self._is_new = not exists(folder.identity)
        notices = (
            [*plan.notices, *self._data.remarks] if self._is_new else self._drop_outdated_learning_rate_cuts()
        )
        write_record(folder.identity, IDENTITY_FORMAT, self._fingerprint, keeps_copy=True)
        write_with_copy(folder.job, job_as_stored(self._job))
        if not self._ending_to_recheck:
            discard_catalogue(folder)
        if self._is_new or not previous.examples:
            self._data.store_features(folder.features)
        if plan.from_step is not None and not self._rewind:
            notices.append(f"The run has gone back to step {plan.from_step} before, so it resumes.")
        if plan.new_files:
            heading = (
                f"The run goes without {counted(len(plan.new_files), 'file')} that appeared since it began:"
            )
            notices.append("\n".join([heading, *list_rows(list(map(str, plan.new_files)))]))
        return notices

    def _after_launch(self, journal: Journal) -> None:
        if self._is_new:
            _record_parent_and_exclusions(self._plan, journal)
        elif self._rewind:
            self._rewind.apply(journal.publish)
        is_reported = any(own.step == 0 and own.action == "quarantine" for own in journal.state.incidents)
        if self._data.invalid_rows and not is_reported:
            report_incident(self.folder, journal.publish, IncidentRecord(_invalid_rows_incident(self._data)))
        report = self._data_report
        report.store(self.folder)
        for message in report.notices if self._is_new else ():
            journal.publish(Notice(message=message))
        parent = ParentFiles(self.folder).parent()
        journal.publish(report.event(parent.run if parent else None))
        if self._ending_to_recheck:
            journal.publish(Notice(message="Training is over. The result is checked against the new gates."))
            journal.publish(self._ending_to_recheck.model_copy(update={"time": time.time()}))
        elif ending := reject_on_data(self._job.accept, report.findings):
            journal.publish(ending)

    @cached_property
    def _data_report(self) -> DataReport:
        """The data checks, without the files that are excluded. A rewind must have been applied before."""
        plan, masked = self._plan, Exclusions.load(self.folder).masked
        return DataReport(self._job, self._data, plan.inherits_from, masked, plan.unread_by_table)

    def _list_gates(self) -> list[PendingGate]:
        return list_gates(self._job.accept)

    def _finalize_ending(self, ending: Ended, state: RunState) -> Ended:
        if not self._ending_to_recheck:
            ending = require_best_model(self.folder, state, ending)
        excluded = Exclusions.load(self.folder).rows_of(self._data.tables.train)
        accept, rows = self._job.accept, max(1, self._data.train.size - len(excluded))
        return check_gates(ending, state, accept, rows, self._data_report.findings if accept.data else ())

    def _find_changes(self) -> list[str]:
        if not exists(self.folder.identity):
            return []
        changes = diff_fingerprints(read_fingerprint(self.folder), self._fingerprint)
        return changes or changed_vocabularies(self.folder.features, self._data.features)

    def _drop_outdated_learning_rate_cuts(self) -> list[str]:
        """A learning rate that the user has changed takes precedence over recovery's cuts of the old one."""
        recovery, stored = RecoveryState.load(self.folder.recovery_state), read_fingerprint(self.folder)
        rates = "learning_rate", "embedding_learning_rate"
        if not recovery.cuts or all(stored[rate] == self._fingerprint[rate] for rate in rates):
            return []
        recovery.cuts, recovery.cuts_failed, recovery.trouble = [], False, None
        recovery.save(self.folder.recovery_state)
        return ["The job sets a new learning rate, so recovery's cuts of the old one no longer apply."]


def _record_parent_and_exclusions(plan: Plan, journal: Journal) -> None:
    if plan.parent:
        parent, checkpoint = plan.parent
        ParentFiles(journal.folder).take(parent, checkpoint)
        journal.publish(Inherited(run=parent.run, step=parent.step, checkpoint=parent.taken))
        for message in inherit_catalogue(plan.job, journal.folder, Path(parent.run)):
            journal.publish(Notice(message=message))
    if plan.unread:
        Exclusions(unread=plan.unread).save(journal.folder)
        lines = [f"Starting without {counted(len(plan.unread), 'file')}:", *list_rows(plan.unread)]
        journal.publish(Rewound(step=0, excluded=plan.unread, message="\n".join(lines)))


def _invalid_rows_incident(data: Dataset) -> Incident:
    heading = f"{counted(data.invalid_rows, 'row')} cannot be used:"
    evidence = [
        f"Reading the files found {counted(data.invalid_rows, 'row')} with a cell that its column cannot hold."
    ]
    lines = [*describe_row_errors(data.row_errors, data.invalid_rows), *list_evidence(evidence)]
    return Incident(
        step=0,
        cause="data",
        action="quarantine",
        rows=[Row(file=error.file, line=error.line, column=error.column) for error in data.row_errors],
        evidence=evidence,
        quarantined_rows=data.invalid_rows,
        message="\n".join(
            [
                heading,
                *lines,
                "Such rows are quarantined: they are used neither for training nor for validation.",
            ]
        ),
    )
