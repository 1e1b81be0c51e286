"""The state of a run, folded from its events. The summary, the progress display and /metrics all read it."""

from itertools import zip_longest
from typing import Any

from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import SCRIPT_ENGINE, Event
from evenkeel.monitor.journal.next_steps import NextStep, list_next_steps
from evenkeel.monitor.journal.run_facts import GUARD_PROGRESS, RunFacts
from evenkeel.monitor.journal.status import Status, find_status
from evenkeel.monitor.journal.stragglers import update_slow_ranks
from evenkeel.monitor.journal.summary import summarize_run

# The decay of the moving average of the step time.
_STEP_TIME_DECAY = 0.8
_MAX_EARLIER_EVALUATIONS, _EVALUATIONS_WITH_CURVES = 48, 3


def _without_curves(evaluation: events.Evaluated) -> events.Evaluated:
    return evaluation.model_copy(update={"curves": {}, "confusions": {}})


def _thin_evaluations(evaluations: list[events.Evaluated], good_step: int | None) -> list[events.Evaluated]:
    """Bound the list's size. The newest stay whole, and so does the one that a rollback to `good_step` leaves."""
    standing = max((at for at, one in enumerate(evaluations) if one.step <= (good_step or 0)), default=None)
    older = range(len(evaluations) - _EVALUATIONS_WITH_CURVES)
    dropped = range(1, len(evaluations) // 2, 2) if len(evaluations) > _MAX_EARLIER_EVALUATIONS else ()
    return [
        _without_curves(one) if at != standing and at in older and (one.curves or one.confusions) else one
        for at, one in enumerate(evaluations)
        if at == standing or at not in dropped
    ]


def _update_open_findings(
    before: events.DataChecked | None, check: events.DataChecked
) -> events.DataChecked | None:
    """Return the check's findings that are not waived. They keep the earlier time unless one of them is new."""
    findings = [finding for finding in check.findings if not finding.waived]
    if not findings:
        return None
    time = check.time
    if before and {one.identity for one in findings} <= {one.identity for one in before.findings}:
        time = before.time
    return events.DataChecked(time=time, findings=findings, reference=check.reference)


class RunState(RunFacts):
    """`apply` updates the facts with each event, in the order of the journal."""

    def apply(self, event: Event) -> None:
        self.goodput.record_time(event.time, is_launch=isinstance(event, events.Launched))
        self.last_event_at = event.time
        self._track_open_problems(event)
        self._track_phase(event)
        match event:
            case events.Launched():
                self.name, self.ranks, self.engine = event.name, event.ranks, event.engine
                self.state, self.ending, self.window = "running", None, None
                self.launched_at, self.slow_ranks, self.pending_gates = event.time, {}, event.gates
                self.launched_command = event.command_sha256
            case events.GuardEntered():
                self._enter_guard(event)
            case events.GuardFinished():
                self._finish_guard(event)
            case events.Training():
                self.last_step, self.hosts, self.ranks = event.last_step, event.hosts, len(event.hosts)
                self.learning_rate, self.slow_ranks = event.learning_rate, {}
                self.table_bytes = event.table_bytes
                self._roll_back_to(event.step)
            case events.Steps():
                self._advance(event)
            case events.TrainingAuc():
                self.training_auc = event.auc
                self.training_aucs.record(event.step, event.auc)
            case events.Evaluated():
                self._add_evaluation(event)
            case events.Checkpoint(status="saved"):
                self.last_save = event
            case events.Checkpoint(status="good"):
                self.last_good_step = event.step
            case events.Checkpoint(status="failed"):
                self.failed_saves += 1
            case events.Incident():
                self.incidents.append(event.model_copy(update={"guard": self.guard}))
                self.learning_rate = event.learning_rate or self.learning_rate
                if event.restored_step is not None:
                    # Ranks that died had not reported their last steps.
                    self.step = max(self.step, event.step - 1)
                    self._roll_back_to(event.restored_step)
            case events.Inherited():
                self.parent = event
            case events.ParentScored():
                self.parent_metrics = event.metrics
            case events.DataChecked():
                self.data_check = event.model_copy(update={"files": []})
                self.training_files = len(event.files) or None
            case events.Rewound():
                self.rewinds = [*self.rewinds, event]
                self._roll_back_to(event.step)
                if event.voids_scores:
                    self.earlier_evaluations = []
                    self.bests, self.evaluation, self.parent_metrics = [], None, None
            case events.Ended():
                self.state, self.ending = event.state, event
                if self.engine == SCRIPT_ENGINE and event.state == "finished" and event.weights_sha256:
                    self._finish_guard(event)
                self.step = self.step if event.step is None else event.step
                self.succeeded_at = event.time if event.state == "finished" else self.succeeded_at

    def _enter_guard(self, event: events.GuardEntered) -> None:
        entered = self.describe_guard(event.number).model_copy(update={"name": event.name})
        if event.number != self.guard:
            self.guards = self.guards | {self.guard: self.describe_guard(self.guard)}
            for name in GUARD_PROGRESS:
                setattr(self, name, getattr(entered, name))
            self.window, self.seconds_per_step, self.open_incidents = None, None, []
            self.goodput.keep_all_steps()
        self.guard, self.guards = event.number, self.guards | {event.number: entered}

    def _finish_guard(self, event: events.GuardFinished | events.Ended) -> None:
        self.step, self.open_incidents = self.step if event.step is None else event.step, []
        self._update_guard(is_finished=True, weights_sha256=event.weights_sha256)

    def _update_guard(self, **fields: Any) -> None:
        self.guards = self.guards | {self.guard: self.describe_guard(self.guard).model_copy(update=fields)}

    def _add_evaluation(self, event: events.Evaluated) -> None:
        if self.evaluation and self.evaluation.step < event.step:
            earlier = [*self.earlier_evaluations, self.evaluation]
            self.earlier_evaluations = _thin_evaluations(earlier, self.last_good_step)
        self.evaluation = self._merge_evaluation(event)
        if event.best:
            self.bests.append(_without_curves(event))

    def _merge_evaluation(self, event: events.Evaluated) -> events.Evaluated:
        """A script reports the metrics of one step in several calls: Keras' own, and each `guard.score`."""
        before = self.evaluation
        if self.engine != SCRIPT_ENGINE or before is None or before.step != event.step:
            return event
        names = before.metrics | event.metrics
        metrics = {name: before.metrics.get(name, {}) | event.metrics.get(name, {}) for name in names}
        return event.model_copy(update={"metrics": metrics, "curves": before.curves | event.curves})

    def _track_phase(self, event: Event) -> None:
        name: events.Phase
        match event:
            case events.PhaseChanged():
                self.phase = event
                return
            case events.Launched():
                name = "script" if event.engine == SCRIPT_ENGINE else "starting"
            case events.GuardEntered() | events.Training() if self.phase.name != "restarting":
                name = "starting"
            case events.GuardFinished():
                name = "script"
            case events.Incident(action="restart"):
                name = "restarting"
            case events.Steps():
                name = "training"
            case events.Evaluated() | events.Incident() if self.phase.name in ("evaluating", "diagnosing"):
                name = "training"
            case _:
                return
        if name != self.phase.name or isinstance(event, events.Launched):
            self.phase = events.PhaseChanged(name=name, since=event.time, time=event.time)

    def _track_open_problems(self, event: Event) -> None:
        match event:
            case events.Launched():
                self.gave_up, self.gave_up_before_launch = None, self.gave_up or self.gave_up_before_launch
            case events.Steps():
                self.open_incidents = [one for one in self.open_incidents if one.step >= event.last]
                self.gave_up_before_launch = None
            case events.Checkpoint(status="saved" | "failed"):
                self.save_failure = event if event.status == "failed" else None
            case events.Incident(action="stop"):
                self.gave_up = event
            case events.Incident():
                self.open_incidents.append(event)
            case events.DataChecked():
                self.open_findings = _update_open_findings(self.open_findings, event)
            case events.CarriedOver():
                self.open_findings, self.rejection = event.open_findings, event.rejection
            case events.Ended(state="finished" | "rejected"):
                self.open_incidents, self.gave_up_before_launch = [], None
                self.rejection = event if event.state == "rejected" else None
            case events.Ended(state="diverged" | "failed"):
                self.gave_up = self.gave_up or event

    def detached(self) -> "RunState":
        """Return a cheap copy that later events leave alone, for work outside the journal's lock."""
        growing = {name: list(getattr(self, name)) for name in ("incidents", "open_incidents", "bests")}
        return self.model_copy(update={**growing, "goodput": self.goodput.model_copy()})

    def _advance(self, window: events.Steps) -> None:
        self.window, self.step, self.trained_command = window, window.last, self.launched_command
        if self.guard in self.guards and self.guards[self.guard].is_finished:
            self._update_guard(is_finished=False, weights_sha256=None)
        self.learning_rate = window.learning_rate
        self.slow_ranks = update_slow_ranks(self.slow_ranks, window)
        self.update_ratios = window.update_ratios or self.update_ratios
        self.examples += window.examples
        self.exchanged_bytes = list(
            map(sum, zip_longest(self.exchanged_bytes, window.exchanged_bytes, fillvalue=0))
        )
        self.training_aucs.rows += window.examples
        self.training_seconds += window.seconds
        self.goodput.advance(window.last, window.seconds)
        step_seconds = window.seconds / (window.last - window.first + 1)
        if self.seconds_per_step and self.seconds_per_step > 10 * step_seconds:
            # The slow windows held a start-up or a recovery, and say nothing of the time left.
            self.seconds_per_step = None
        average = self.seconds_per_step or step_seconds
        self.seconds_per_step = _STEP_TIME_DECAY * average + (1 - _STEP_TIME_DECAY) * step_seconds

    def _roll_back_to(self, step: int) -> None:
        self.discarded_steps += max(self.step - step, 0)
        self.step, self.training_auc, self.update_ratios = step, None, {}
        self.goodput.roll_back_to(step)
        self.training_aucs.roll_back_to(step)
        self.bests = [best for best in self.bests if best.step <= step]
        if self.evaluation and self.evaluation.step > step:
            standing = [one for one in self.earlier_evaluations if one.step <= step]
            self.evaluation, self.earlier_evaluations = standing[-1] if standing else None, standing[:-1]
            # A later one that thinning has dropped may still be among the best.
            if self.bests and self.bests[-1].step > (self.evaluation.step if self.evaluation else -1):
                self.evaluation = self.bests[-1]
        if self.last_save and self.last_save.step > step:
            self.last_save = self.last_save.model_copy(update={"step": step})
        if self.last_good_step is not None:
            self.last_good_step = min(self.last_good_step, step)

    @property
    def status(self) -> Status:
        return find_status(self)

    @property
    def next_steps(self) -> list[NextStep]:
        return list_next_steps(self)

    def summary(self) -> dict[str, Any]:
        return summarize_run(self)
