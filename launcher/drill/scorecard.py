"""How a run did on a case of the drill, against the run without a fault."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from evenkeel.launcher.drill.cases import Case
from evenkeel.monitor.journal.events import Event, Incident, Notice, Training
from evenkeel.monitor.journal.run_state import RunState

COLUMNS = (
    "fault            ",
    "step",
    "rank",
    "detected after",
    "cause     ",
    "verdict",
    "action    ",
    "steps lost",
    "seconds lost",
    "AUC against clean",
)


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    kind: str
    step: int
    rank: int | None
    steps_to_detect: int | None
    cause: str | None
    right: bool
    """Whether the cause, the rank, the row and the run's ending were all as expected."""
    action: str | None
    steps_lost: int
    seconds_lost: float
    auc_difference: float | None
    same_weights: bool

    def cells(self) -> list[str]:
        difference = "-" if self.auc_difference is None else f"{self.auc_difference:+.4f}"
        return [
            self.kind,
            str(self.step),
            "all" if self.rank is None else str(self.rank),
            "never" if self.steps_to_detect is None else f"{self.steps_to_detect} steps",
            self.cause or "-",
            "right" if self.right else "WRONG",
            self.action or "-",
            str(self.steps_lost),
            f"{self.seconds_lost:.2f}",
            "same weights" if self.same_weights else difference,
        ]


def score_case(
    case: Case, bad_line: int | None, run: RunState, clean: RunState, journal: Sequence[Event] = ()
) -> CaseResult:
    first = run.incidents[0] if run.incidents else None
    named = [row.line for incident in run.incidents for row in incident.rows]
    redone = sum(
        max(0, max(i.step, case.step) - 1 - i.restored_step)
        for i in run.incidents
        if i.restored_step is not None
    )
    delay = first.step - case.step if first else None
    if delay and case.cause == "crash":
        # A rank that is killed is placed by its last heartbeat, which may be some steps old.
        delay = max(0, delay)
    auc, clean_auc = final_auc(run), final_auc(clean)
    result = CaseResult(
        kind=case.kind,
        step=case.step,
        rank=case.rank,
        steps_to_detect=delay,
        cause=first.cause if first else None,
        right=first is not None
        and {incident.cause for incident in run.incidents} == {case.cause}
        and case.rank in (None, first.rank)
        and named == ([] if bad_line is None else [bad_line])
        and run.state == ("diverged" if case.cause == "model" else "finished"),
        action=first.action if first else None,
        steps_lost=redone,
        seconds_lost=sum(incident.seconds for incident in run.incidents)
        + _restart_seconds(journal)
        + redone * (clean.seconds_per_step or 0),
        auc_difference=None if auc is None or clean_auc is None else auc - clean_auc,
        same_weights=run.state == "finished"
        and run.summary()["weights_sha256"] == clean.summary()["weights_sha256"],
    )
    notices = [event for event in journal if isinstance(event, Notice) and event.detector == "straggler"]
    if case.cause != "straggler" or not notices:
        return result
    is_right = notices[0].rank == case.rank and not run.incidents and run.state == "finished"
    delay = (notices[0].step or 0) - case.step
    return replace(result, steps_to_detect=delay, cause="straggler", action="notice", right=is_right)


def _restart_seconds(journal: Sequence[Event]) -> float:
    """Sum the time from each decision to restart until the new ranks train."""
    total, since = 0.0, None
    for event in journal:
        if isinstance(event, Incident) and event.action == "restart" and since is None:
            since = event.time
        elif isinstance(event, Training) and since is not None:
            total, since = total + event.time - since, None
    return total


def final_auc(run: RunState) -> float | None:
    return run.evaluation.metrics["validation"]["auc"] if run.state == "finished" and run.evaluation else None


def format_row(cells: list[str] | tuple[str, ...]) -> str:
    return "  ".join(cell.ljust(len(column)) for cell, column in zip(cells, COLUMNS, strict=True)).rstrip()
