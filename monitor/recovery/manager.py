"""Handles a fault: diagnoses it, asks the policy, carries out the recovery action and reports the incident."""

import logging
import socket
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.errors import RunEnded
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.distributed.communicator import Communicator, from_rank_zero
from evenkeel.monitor.health.checker import HealthChecker
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.journal.events import Incident, Publish, Row
from evenkeel.monitor.recovery import learning_rate_search, messages, policy
from evenkeel.monitor.recovery.diagnosis import Diagnosis, diagnose
from evenkeel.monitor.recovery.incident_store import MAX_WEIGHT_BYTES, IncidentRecord, report_incident
from evenkeel.monitor.recovery.protocols import ReplayableStep, TrainState, TrialSteps
from evenkeel.monitor.recovery.state import RecoveryState

_log = logging.getLogger("evenkeel")

_ROWS_IN_AN_EVENT = 1000
# A trial outlasts the step that failed, so a later fault makes trials too slow.
_MIN_TRIAL_STEPS, _MAX_TRIAL_STEPS = 50, 250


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
        comm: Communicator,
        publish: Publish,
    ) -> None:
        self._settings = settings
        self._train_state = train_state
        self._trials = trials
        self._size = size
        self._checker = checker
        self._comm = comm
        self._folder, self._publish = folder, publish
        self.hosts = comm.all_gather_object(socket.gethostname())
        self._set_state(from_rank_zero(comm, lambda: RecoveryState.load(folder.recovery_state)))

    def quarantined(self, step: int) -> Array:
        """Return the keys of the rows that stay out of this step, sorted."""
        return self._keys if step >= self._newest_quarantine else self._keys[self._from_steps <= step]

    def learning_rate(self, step: int) -> float:
        return self._train_state.learning_rate(step) * self.state.rate_factor(step)

    def note_progress(self, step: int) -> None:
        if self.state.note_progress(step, self._settings.refill_steps):
            self._save_state()

    def recover(
        self, step: int, fault: Fault, attempt: ReplayableStep | None, roll_back: Callable[[int], int]
    ) -> None:
        """Return once training can go on, or raise `RunEnded`. Collective."""
        started_at = time.monotonic()
        arrays = self._train_state.arrays()
        diagnosis = diagnose(step, fault, attempt, comm=self._comm, checker=self._checker, arrays=arrays)
        decision = policy.decide(diagnosis, self.state, self._settings, self._size)
        # Gathered before a rollback replaces the weights.
        tensors = self._replay_tensors(attempt, diagnosis.rank or 0)
        context = {
            "ledger": self.state.model_dump(mode="json"),
            "detectors": self._checker.detectors.saved(),
        }
        history = list(self._checker.history)
        restored = None if decision.restore_up_to is None else roll_back(decision.restore_up_to)
        if restored == 0 and decision.cut != 1:
            decision = self._with_searched_cut(decision, step)

        state = policy.record(self.state, diagnosis, decision, restored)
        if decision.cause == "transient" and diagnosis.rank is not None:
            host = self.hosts[diagnosis.rank]
            state.transients_by_host[host] = state.transients_by_host.get(host, 0) + 1
        self._set_state(state)
        incident = self._incident(fault, diagnosis, decision, restored)
        incident.seconds = round(time.monotonic() - started_at, 4)
        self._report(IncidentRecord(incident, context, tensors, history))
        if decision.action == "stop":
            raise RunEnded("diverged", f"stopped at step {step}, cause {decision.cause}: {decision.why_stop}")

    def report_left_out(self, rows_of: str, keys: list[int], incident: Incident) -> None:
        self.state.reported.setdefault(rows_of, []).extend(keys)
        self._report(IncidentRecord(incident))

    def _report(self, record: IncidentRecord) -> None:
        self._save_state()
        if self._comm.rank == 0:
            report_incident(self._folder, self._publish, record)

    def _save_state(self) -> None:
        """Write `recovery.json` on rank 0. A full disk must not stop a recovery."""
        try:
            if self._comm.rank == 0:
                self.state.save(self._folder.recovery_state)
        except OSError as error:
            _log.warning("Could not write %s: %s", self._folder.recovery_state, error.strerror)

    def _with_searched_cut(self, decision: policy.Decision, failed_step: int) -> policy.Decision:
        """Find the cut by trials from fresh weights, and leave the weights fresh."""
        trials, length = self._trials, max(_MIN_TRIAL_STEPS, failed_step + 1)
        if trials is None or length > _MAX_TRIAL_STEPS:
            return decision
        factor = self.state.rate_factor(failed_step)
        rates = [
            factor * self._train_state.learning_rate(step + 1)
            for step in range(min(length, self._size.steps or length))
        ]

        def loss_with(cut: float) -> float:
            return learning_rate_search.trial_loss(
                trials, [cut * rate for rate in rates], self._keys, self._settings.detectors
            )

        found = learning_rate_search.best_cut(loss_with)
        trials.reset()
        return replace(decision, cut=found[0], rates_tried=found[1]) if found else decision

    def _set_state(self, state: RecoveryState) -> None:
        self.state = state
        self._keys = np.array(sorted(state.quarantined), np.int64)
        self._from_steps = np.array([state.quarantined[key] for key in self._keys.tolist()], np.int64)
        self._newest_quarantine = max(state.quarantined.values(), default=0)

    def _replay_tensors(self, attempt: ReplayableStep | None, rank: int) -> dict[str, Arrays]:
        mine = attempt.replay_tensors() if attempt is not None and self._comm.rank == rank else {}
        if sum(array.nbytes for array in mine.get("weights", {}).values()) > MAX_WEIGHT_BYTES // 4:
            del mine["weights"]
        return self._comm.all_gather_object(mine)[rank]

    def _incident(
        self, symptom: Fault, diagnosis: Diagnosis, decision: policy.Decision, restored: int | None
    ) -> Incident:
        host = None if diagnosis.rank is None else self.hosts[diagnosis.rank]
        outcome = messages.Outcome(
            restored_step=restored,
            learning_rate=self.learning_rate(diagnosis.step if restored is None else restored + 1),
            hosts=self.hosts,
            transients_on_host=self.state.transients_by_host.get(host or "", 0),
        )
        bad_rows = diagnosis.bad_rows
        return Incident(
            step=diagnosis.step,
            rank=diagnosis.rank,
            host=host,
            tensor=diagnosis.fault.tensor,
            cause=decision.cause,
            action=decision.action,
            restored_step=restored,
            rows=[
                Row(file=row.file, line=row.line, column=row.column) for row in bad_rows[:_ROWS_IN_AN_EVENT]
            ],
            detector=diagnosis.fault.detector,
            nonfinite_ranks=list(symptom.ranks) if symptom.is_nonfinite else [],
            quarantined_rows=0 if decision.action == "stop" else len(bad_rows),
            skipped_rows=self._train_state.rows_in(decision.skip.steps) if decision.skip else 0,
            learning_rate=outcome.learning_rate,
            message=messages.describe_incident(diagnosis, decision, outcome),
        )
