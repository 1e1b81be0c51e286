"""What is known about a run, and what follows from it. `RunState` keeps these facts up to date."""

from typing import Literal

from pydantic import Field

from evenkeel.monitor.common.errors import Ending
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Record
from evenkeel.monitor.journal.goodput import Goodput
from evenkeel.monitor.journal.model_warnings import ModelWarning, find_warnings
from evenkeel.monitor.journal.stragglers import SlowRank
from evenkeel.monitor.journal.training_aucs import TrainingAucs


class GuardState(Record):
    """Where one guard of a script stands."""

    name: str = ""
    is_finished: bool = False
    weights_sha256: str | None = None
    step: int = 0
    last_step: int | None = None
    learning_rate: float | None = None
    evaluation: events.Evaluated | None = None
    earlier_evaluations: list[events.Evaluated] = []
    last_save: events.Checkpoint | None = None
    last_good_step: int | None = None


# `RunFacts` has these fields too. There they are those of the present guard.
GUARD_PROGRESS = (
    "step",
    "last_step",
    "learning_rate",
    "evaluation",
    "earlier_evaluations",
    "last_save",
    "last_good_step",
)


class RunFacts(Record):
    """The field names are the keys of the state in `snapshot.json`. No method changes a field."""

    name: str = ""
    # Whoever reads the journal sets this, since a run folder may be moved.
    folder: str = Field("RUN", exclude=True)
    state: Ending | Literal["running"] = "running"
    phase: events.PhaseChanged = Field(default_factory=lambda: events.PhaseChanged(name="starting", time=0))
    last_event_at: float | None = None
    ranks: int = 0
    engine: str = ""
    hosts: list[str] = []
    # The hashes of a script's command in this launch, and in the last one that trained.
    launched_command: str | None = None
    trained_command: str | None = None
    guard: int = 1
    # A script's guards by number. Read one through `describe_guard`, since the present one's entry is not kept up.
    guards: dict[int, GuardState] = {}
    step: int = 0
    last_step: int | None = None
    learning_rate: float | None = None
    examples: int = 0
    exchanged_bytes: list[int] = []
    table_bytes: list[int] = []
    training_seconds: float = 0.0
    seconds_per_step: float | None = None
    window: events.Steps | None = None
    slow_ranks: dict[int, SlowRank] = {}
    update_ratios: dict[str, float] = {}
    training_auc: float | None = None
    training_aucs: TrainingAucs = Field(default_factory=TrainingAucs)
    # The latest evaluation that no rollback has discarded, and those that take its place if one does.
    evaluation: events.Evaluated | None = None
    earlier_evaluations: list[events.Evaluated] = []
    # Each evaluation that was the best so far, so that a rollback can fall back on an earlier one.
    bests: list[events.Evaluated] = []
    last_save: events.Checkpoint | None = None
    last_good_step: int | None = None
    failed_saves: int = 0
    discarded_steps: int = 0
    incidents: list[events.Incident] = []
    ending: events.Ended | None = None
    pending_gates: list[events.PendingGate] = []
    parent: events.Inherited | None = None
    parent_metrics: dict[str, events.Scores] | None = None
    # Without its files, which can be megabytes and are for the page alone.
    data_check: events.DataChecked | None = None
    training_files: int | None = None
    rewinds: list[events.Rewound] = []
    goodput: Goodput = Field(default_factory=Goodput)
    launched_at: float | None = None
    succeeded_at: float | None = None
    # What is wrong now. An incident, also a notice, is open until a healthy step gets past it.
    open_incidents: list[events.Incident] = []
    save_failure: events.Checkpoint | None = None
    gave_up: events.Incident | events.Ended | None = None
    gave_up_before_launch: events.Incident | events.Ended | None = None
    rejection: events.Ended | None = None
    # The findings that are not waived, dated by the check that first had them all.
    open_findings: events.DataChecked | None = None

    def describe_guard(self, number: int) -> GuardState:
        stored = self.guards.get(number, GuardState())
        if number != self.guard:
            return stored
        return stored.model_copy(update={name: getattr(self, name) for name in GUARD_PROGRESS})

    def count(self, action: events.Action) -> int:
        return sum(incident.action == action for incident in self.incidents)

    def final_evaluation(self, ending: events.Ended | None = None) -> events.Evaluated | None:
        """Return the evaluation of the model that the run leaves: the last, or the best after early stopping.

        `ending` stands for the run's own, before that is published.
        """
        ending = ending or self.ending
        return self.bests[-1] if ending and ending.stopped_early and self.bests else self.evaluation

    def model_warnings(self, step: int | None = None) -> list[ModelWarning]:
        """Return the warnings about the model of a step, or else about the one that an ended run leaves."""
        if step is None:
            evaluation = self.final_evaluation() if self.ending else None
        elif self.evaluation and self.evaluation.step <= step:
            evaluation = self.evaluation
        else:
            evaluation = next((best for best in self.bests if best.step == step), None)
        return find_warnings(evaluation, self.bests[-1] if self.bests else None) if evaluation else []

    @property
    def standing_window(self) -> events.Steps | None:
        """The latest window of steps, unless a rollback has discarded it."""
        return self.window if self.window and self.window.last <= self.step else None

    def describe_costs(self) -> list[str]:
        """Return a phrase for each kind of work or rows that recovery has cost the run."""
        counts = (
            (self.discarded_steps, "step", "discarded"),
            (self.quarantined_rows, "row", "quarantined"),
            (self.skipped_rows, "row", "skipped"),
        )
        return [f"{counted(number, noun)} {how}" for number, noun, how in counts if number]

    @property
    def stragglers(self) -> list[SlowRank]:
        return [slow for slow in self.slow_ranks.values() if slow.is_straggler and self.state == "running"]

    @property
    def is_rejected_untrained(self) -> bool:
        return self.state == "rejected" and not self.step

    @property
    def data_findings(self) -> list[events.DataFinding]:
        """The findings of the latest check of the data, waived or not."""
        return self.data_check.findings if self.data_check else []

    @property
    def quarantined_rows(self) -> int:
        undone = sum(rewind.quarantined_rows for rewind in self.rewinds)
        return max(
            0, sum(incident.quarantined_rows - incident.released_rows for incident in self.incidents) - undone
        )

    @property
    def skipped_rows(self) -> int:
        undone = sum(rewind.skipped_rows for rewind in self.rewinds)
        return max(0, sum(incident.skipped_rows for incident in self.incidents) - undone)

    @property
    def examples_per_second(self) -> float | None:
        return self.examples / self.training_seconds if self.training_seconds else None

    @property
    def seconds_left(self) -> float | None:
        """The time to the last step at the present pace. There is none unless steps are finishing."""
        is_stepping = self.state == "running" and self.phase.name == "training"
        if self.last_step is None or self.seconds_per_step is None or not is_stepping:
            return None
        return max(0, self.last_step - self.step) * self.seconds_per_step
