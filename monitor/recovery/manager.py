"""Carries a fault from diagnosis through the policy to the cure and its report."""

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
from evenkeel.monitor.recovery.clerk import Clerk
from evenkeel.monitor.recovery.diagnosis import Diagnosis, diagnose
from evenkeel.monitor.recovery.incident_store import WEIGHTS_ALLOWANCE_BYTES, Dossier
from evenkeel.monitor.recovery.protocols import ReplayableStep, TrainState, TrialSteps
from evenkeel.monitor.recovery.state import RecoveryState

_ROWS_IN_AN_EVENT = 1000
# A trial outlasts the step that failed, so a later fault makes rehearsals too dear.
_LEAST_TRIAL_STEPS, _MOST_TRIAL_STEPS = 50, 250


class RecoveryManager:
    """Every rank holds the same ledger and takes the same decisions. Making one is collective."""

    def __init__(
        self,
        folder: RunFolder,
        settings: RecoverySettings,
        *,
        trainee: TrainState,
        rehearsal: TrialSteps | None,
        size: policy.RunSize,
        inspector: HealthChecker,
        comm: Communicator,
        publish: Publish,
    ) -> None:
        self._settings = settings
        self._trainee = trainee
        self._rehearsal = rehearsal
        self._size = size
        self._inspector = inspector
        self._comm = comm
        self._clerk = Clerk(folder, publish) if comm.rank == 0 else None
        self.hosts = comm.all_gather_object(socket.gethostname())
        self._adopt(from_rank_zero(comm, lambda: RecoveryState.load(folder.ledger)))

    def quarantined(self, step: int) -> Array:
        """The keys of the rows that stay out of this step, sorted."""
        return self._keys if step >= self._newest_quarantine else self._keys[self._from_steps <= step]

    def learning_rate(self, step: int) -> float:
        return self._trainee.learning_rate(step) * self.ledger.rate_factor(step)

    def note_progress(self, step: int) -> None:
        if self.ledger.note_progress(step, self._settings.refill_steps) and self._clerk:
            self._clerk.keep(self.ledger)

    def respond(
        self, step: int, fault: Fault, attempt: ReplayableStep | None, roll_back: Callable[[int], int]
    ) -> None:
        """Collective. Returns once training can go on, or raises `RunEnded`."""
        started_at = time.monotonic()
        state = self._trainee.arrays()
        diagnosis = diagnose(step, fault, attempt, comm=self._comm, inspector=self._inspector, state=state)
        decision = policy.decide(diagnosis, self.ledger, self._settings, self._size)
        # Gathered before a rollback replaces the weights.
        exhibits = self._exhibits(attempt, diagnosis.rank or 0)
        context = {
            "ledger": self.ledger.model_dump(mode="json"),
            "detectors": self._inspector.detectors.saved(),
        }
        history = list(self._inspector.history)
        restored = None if decision.restore_up_to is None else roll_back(decision.restore_up_to)
        if restored == 0 and decision.cut != 1:
            decision = self._with_rehearsed_cut(decision, step)

        ledger = policy.record(self.ledger, diagnosis, decision, restored)
        if decision.cause == "transient" and diagnosis.rank is not None:
            host = self.hosts[diagnosis.rank]
            ledger.transients_by_host[host] = ledger.transients_by_host.get(host, 0) + 1
        self._adopt(ledger)
        incident = self._incident(fault, diagnosis, decision, restored)
        incident.seconds = round(time.monotonic() - started_at, 4)
        if self._clerk:
            self._clerk.keep(ledger)
            self._clerk.file(Dossier(incident, context, exhibits, history))
        if decision.action == "stop":
            raise RunEnded("diverged", f"stopped at step {step}, cause {decision.cause}: {decision.why_stop}")

    def report_left_out(self, rows_of: str, keys: list[int], incident: Incident) -> None:
        self.ledger.reported.setdefault(rows_of, []).extend(keys)
        if self._clerk:
            self._clerk.keep(self.ledger)
            self._clerk.file(Dossier(incident))

    def _with_rehearsed_cut(self, decision: policy.Decision, failed_step: int) -> policy.Decision:
        """Starts from fresh weights, and leaves them so."""
        rehearsal, length = self._rehearsal, max(_LEAST_TRIAL_STEPS, failed_step + 1)
        if rehearsal is None or length > _MOST_TRIAL_STEPS:
            return decision
        factor = self.ledger.rate_factor(failed_step)
        rates = [
            factor * self._trainee.learning_rate(step + 1)
            for step in range(min(length, self._size.steps or length))
        ]

        def loss_with(cut: float) -> float:
            return learning_rate_search.trial_loss(
                rehearsal, [cut * rate for rate in rates], self._keys, self._settings.detectors
            )

        found = learning_rate_search.best_cut(loss_with)
        rehearsal.reset()
        return replace(decision, cut=found[0], rates_tried=found[1]) if found else decision

    def _adopt(self, ledger: RecoveryState) -> None:
        self.ledger = ledger
        self._keys = np.array(sorted(ledger.quarantined), np.int64)
        self._from_steps = np.array([ledger.quarantined[key] for key in self._keys.tolist()], np.int64)
        self._newest_quarantine = max(ledger.quarantined.values(), default=0)

    def _exhibits(self, attempt: ReplayableStep | None, rank: int) -> dict[str, Arrays]:
        mine = attempt.exhibits() if attempt is not None and self._comm.rank == rank else {}
        if sum(array.nbytes for array in mine.get("weights", {}).values()) > WEIGHTS_ALLOWANCE_BYTES // 4:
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
            transients_on_host=self.ledger.transients_by_host.get(host or "", 0),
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
            skipped_rows=self._trainee.rows_in(decision.skip.steps) if decision.skip else 0,
            learning_rate=outcome.learning_rate,
            message=messages.tell(diagnosis, decision, outcome),
        )
