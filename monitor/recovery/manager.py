"""Handles a fault: diagnoses it, asks the policy, carries out the recovery action and reports the incident."""

import logging
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.errors import RunEnded
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.distributed.communicator import Communicator, from_rank_zero
from evenkeel.monitor.health.checker import HealthChecker
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.journal.events import Incident, Notice, Publish, Row
from evenkeel.monitor.journal.reader import read_snapshot
from evenkeel.monitor.recovery import messages, policy
from evenkeel.monitor.recovery.data_findings import cite_findings
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.experiments import diagnose
from evenkeel.monitor.recovery.incident_store import (
    MAX_WEIGHT_BYTES,
    RECOVERY_STATE_KEY,
    IncidentRecord,
    report_incident,
)
from evenkeel.monitor.recovery.investigation import Investigation
from evenkeel.monitor.recovery.protocols import ReplayableStep, TrainState, TrialSteps
from evenkeel.monitor.recovery.spot_checks import Mismatch, SpotChecker
from evenkeel.monitor.recovery.state import LeftOutRows, RecoveryState
from evenkeel.monitor.recovery.trials import Trials
from evenkeel.monitor.recovery.weight_loader import WeightLoader

_log = logging.getLogger("evenkeel")

_ROWS_IN_AN_EVENT = 1000
_RECENT_STEPS, _STEPS_BETWEEN_OLDER = 8, 12
_MAX_ALARMS_IN_A_ROW = 200
# Data that is sorted by user or by a feature can shift every few steps.
_MAX_NOTICES_OF_A_KIND = 3


class RecoveryManager:
    """Every rank holds the same state and takes the same decisions. Constructing it is collective."""

    def __init__(
        self,
        folder: RunFolder,
        settings: RecoverySettings,
        *,
        train_state: TrainState,
        trials: TrialSteps | None,
        size: policy.RunSize,
        checker: HealthChecker,
        spot_checker: SpotChecker,
        weights: WeightLoader,
        roll_back: Callable[[int], int],
        comm: Communicator,
        publish: Publish,
    ) -> None:
        self._folder, self._settings, self._size = folder, settings, size
        self._train_state, self._trials, self._weights = train_state, trials, weights
        self._checker, self._spot_checker = checker, spot_checker
        self._roll_back, self._comm, self._publish = roll_back, comm, publish
        self.recent: deque[ReplayableStep] = deque(maxlen=_RECENT_STEPS)
        """The latest steps that were applied."""
        self._older: deque[ReplayableStep] = deque(maxlen=_RECENT_STEPS)
        self._alarms_in_a_row = 0
        self._proven_faults: dict[tuple[str | None, str | None], int] = {}
        self.hosts = comm.all_gather_object(socket.gethostname())
        self._set_state(from_rank_zero(comm, lambda: RecoveryState.load(folder.recovery_state)))

    def quarantined(self, step: int) -> Array:
        """Return the keys of the rows that are quarantined or excluded at this step, sorted."""
        return self._left_out.at(step)

    def learning_rate(self, step: int) -> float:
        return self._train_state.learning_rate(step) * self.state.rate_factor(step)

    def note_applied(self, step: int, replayable: ReplayableStep) -> None:
        """Keep a step that trained well, as a reference for a loop that cannot read its rows again."""
        self._alarms_in_a_row = 0
        self.recent.append(replayable)
        if step % _STEPS_BETWEEN_OLDER == 0 and not self._trials:
            self._older.append(replayable)

    def note_progress(self, step: int) -> None:
        if self.state.note_progress(step, self._settings.refill_steps):
            self._save_state()

    def recover(
        self,
        step: int,
        updates: int,
        fault: Fault,
        replayable: ReplayableStep | None,
        mismatch: Mismatch | None,
    ) -> None:
        """Return once training can go on, or raise `RunEnded`. No save may be pending. Collective."""
        started_at, self._alarms_in_a_row = time.monotonic(), self._alarms_in_a_row + 1
        if self._alarms_in_a_row > _MAX_ALARMS_IN_A_ROW:
            raise RunEnded(
                "diverged",
                f"recovery gave up at step {step}: {_MAX_ALARMS_IN_A_ROW} recoveries applied no step",
            )
        case = Investigation(
            step=step,
            updates=updates,
            fault=fault,
            recent=list(self.recent),
            older=list(self._older),
            good_steps=self._weights.good_steps(),
            train_state=self._train_state,
            weights=self._weights,
            trials=Trials(self._trials, self._train_state, self.state) if self._trials else None,
            checker=self._checker,
            state=self.state,
            settings=self._settings,
            size=self._size,
            comm=self._comm,
            proven_faults=self._proven_faults,
        )
        with self._weights.experiments():
            diagnosis = diagnose(case, replayable, self._spot_checker, mismatch)
        if diagnosis.cause is None:
            self._dismiss(diagnosis)
            return
        decision = policy.decide(diagnosis, self.state, self._settings, self._size)
        # These are gathered before a rollback replaces the weights.
        tensors = self._replay_tensors(
            replayable if decision.action != "notice" else None, diagnosis.rank or 0
        )
        context = {
            RECOVERY_STATE_KEY: self.state.model_dump(mode="json"),
            "detectors": self._checker.detectors.saved(),
        }
        history = list(self._checker.history)
        restored = None if decision.restore_up_to is None else self._roll_back(decision.restore_up_to)

        before = self.state
        self._set_state(policy.record(before, diagnosis, decision, restored))
        if restored is not None:
            self.recent.clear()
            self._older.clear()
            if not self._trials:
                # A script brings other batches to these steps when it reaches them again.
                self.state.skipped = [steps for steps in self.state.skipped if steps.last <= restored]
        if decision.cause == "transient" and diagnosis.rank is not None:
            host = self.hosts[diagnosis.rank]
            self.state.transients_by_host[host] = self.state.transients_by_host.get(host, 0) + 1
        if decision.action == "notice":
            self._checker.accept(diagnosis.fault, is_new_level=decision.cause == "shift")
            shift, place = diagnosis.shift, str(diagnosis.bad_range.keys if diagnosis.bad_range else step)
            kind, place = (shift.column, f"{shift.file} {shift.line}") if shift else ("", place)
            if decision.withdraws_from is None and not self._record_notice(
                f"{decision.cause} {kind}: ", place
            ):
                return
        incident = self._incident(fault, self._with_findings(diagnosis), decision, restored, before)
        incident.seconds = round(time.monotonic() - started_at, 4)
        self._report(IncidentRecord(incident, context, tensors, history, self._checker.tasks))
        if decision.action == "stop":
            raise RunEnded(
                "diverged",
                f"recovery gave up on the fault at step {step} (cause: {decision.cause}): {decision.reason}",
            )
        if decision.action == "restart":
            raise RunEnded(
                "stopped", f"stopped at step {step}, cause hardware; the same command resumes", restored
            )

    def report_left_out(self, rows_of: str, keys: list[int], incident: Incident) -> None:
        self.state.reported[rows_of] = sorted({*self.state.reported.get(rows_of, ()), *keys})
        # Weights that overflow do so for other rows at each evaluation.
        if incident.action != "notice" or self._record_notice(f"{rows_of}: ", str(incident.step)):
            self._report(IncidentRecord(incident))

    def _with_findings(self, diagnosis: Diagnosis) -> Diagnosis:
        """Add to the evidence the findings about the data that can explain the fault.

        Only rank 0 does so, since it reports the incident, and other ranks may not see the run folder.
        """
        if self._comm.rank or not self._trials:
            return diagnosis
        try:
            findings = read_snapshot(self._folder).state.data_findings
        except OSError as error:
            _log.warning("Could not read %s: %s", self._folder.events, error.strerror)
            return diagnosis
        if not findings:
            return diagnosis
        cited = cite_findings(findings, diagnosis, self._trials.files_of(max(1, diagnosis.step)))
        return replace(diagnosis, evidence=(*diagnosis.evidence, *cited))

    def _dismiss(self, diagnosis: Diagnosis) -> None:
        """Let a step through in which the experiments found nothing wrong."""
        fault = diagnosis.fault
        self._checker.accept(fault)
        text = f"step {diagnosis.step}: {fault.what}, but no fault was found. {' '.join(diagnosis.evidence)}"
        if self._comm.rank == 0:
            _log.info("%s", text)
            if fault.kind == "mismatch" or fault.detector == "collapse":
                self._publish(Notice(message=text, detector=fault.detector))

    def _record_notice(self, kind: str, place: str) -> bool:
        """Record a notice, and return whether its place is new and its kind has not had too many."""
        earlier = [own for own in self.state.noticed if own.startswith(kind)]
        if kind + place in earlier or len(earlier) >= _MAX_NOTICES_OF_A_KIND:
            return False
        self.state.noticed.append(kind + place)
        return True

    def _report(self, record: IncidentRecord) -> None:
        self._save_state()
        if self._comm.rank == 0:
            report_incident(self._folder, self._publish, record)

    def _save_state(self) -> None:
        """Write `recovery.json` on rank 0. A full disk must not stop a recovery."""
        try:
            if self._comm.rank == 0:
                self._folder.exit_if_replaced()
                self.state.save(self._folder.recovery_state)
        except OSError as error:
            _log.warning("Could not write %s: %s", self._folder.recovery_state, error.strerror)

    def _set_state(self, state: RecoveryState) -> None:
        self.state, self._left_out = state, LeftOutRows(state)

    def _replay_tensors(self, replayable: ReplayableStep | None, rank: int) -> dict[str, Arrays]:
        mine = replayable.replay_tensors() if replayable is not None and self._comm.rank == rank else {}
        if sum(array.nbytes for array in mine.get("weights", {}).values()) > MAX_WEIGHT_BYTES // 4:
            del mine["weights"]
        return self._comm.all_gather_object(mine)[rank]

    def _incident(
        self,
        symptom: Fault,
        diagnosis: Diagnosis,
        decision: policy.Decision,
        restored: int | None,
        before: RecoveryState,
    ) -> Incident:
        host, after = None if diagnosis.rank is None else self.hosts[diagnosis.rank], self.state
        outcome = messages.Outcome(
            restored_step=restored,
            learning_rate=self.learning_rate(diagnosis.step),
            hosts=self.hosts,
            transients_on_host=after.transients_by_host.get(host or "", 0),
            released_rows=len(before.quarantined.keys() - after.quarantined.keys()),
        )
        first = diagnosis.shift or (diagnosis.bad_range and diagnosis.bad_range.first_bad_row)
        places = [*([first] if first else []), *diagnosis.bad_rows[:_ROWS_IN_AN_EVENT]]
        skipped = (
            self._train_state.rows_in(range(diagnosis.step, diagnosis.step + 1)) if decision.skips_step else 0
        )
        return Incident(
            step=diagnosis.step,
            rank=diagnosis.rank,
            host=host,
            tensor=diagnosis.fault.tensor,
            task=diagnosis.task,
            cause=decision.cause,
            action=decision.action,
            restored_step=restored,
            rows=[Row(file=row.file, line=row.line, column=row.column) for row in places],
            evidence=list(diagnosis.evidence),
            detector=diagnosis.fault.detector,
            nonfinite_ranks=list(symptom.ranks) if symptom.is_nonfinite else [],
            quarantined_rows=len(after.quarantined.keys() - before.quarantined.keys()),
            released_rows=outcome.released_rows,
            skipped_rows=skipped + sum(len(own.keys) for own in after.excluded[len(before.excluded) :]),
            learning_rate=self.learning_rate(diagnosis.step if restored is None else restored + 1),
            message=messages.describe_incident(diagnosis, decision, outcome),
        )
