"""Everything that can happen in a run. One event is one line of `events.jsonl`."""

import math
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from evenkeel.monitor.common.errors import EXIT_BAD_INPUT, Ending
from evenkeel.monitor.common.formatting import counted

JOURNAL_FORMAT = 2
SCRIPT_ENGINE = "script"
STOPPED_EARLY = "the validation metric stopped improving"

Cause = Literal[
    "transient", "data", "corruption", "divergence", "model", "crash", "hang", "hardware", "shift"
]
Action = Literal["retry", "quarantine", "rollback", "restart", "stop", "notice"]
Tensor = Literal["predictions", "loss", "gradients", "weights"]
FindingKind = Literal[
    "missing",
    "constant",
    "scale",
    "distribution",
    "unknown_ids",
    "outlier",
    "duplicates",
    "leak",
    "label_rate",
    "row_count",
    "sorted",
]
Phase = Literal[
    "starting",
    "restarting",
    "training",
    "evaluating",
    "saving",
    "compiling",
    "diagnosing",
    "script",
    "stalled",
    "silent",
]
Scores = dict[str, float | None]


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _Event(Record):
    time: float = Field(default_factory=time.time)


class PendingGate(Record):
    """A gate of the job's `accept` section, before the run has ended."""

    name: str
    limit: float


class Launched(_Event):
    """A writer took the run folder: the first launch, or a resume."""

    type: Literal["launched"] = "launched"
    format: int = JOURNAL_FORMAT
    name: str
    ranks: int
    engine: str
    command_sha256: str | None = None
    """The hash of a script's command line. The line itself is not stored, since it may hold a secret."""
    gates: list[PendingGate] = []


class GuardEntered(_Event):
    """A script entered a guard. The steps, checkpoints and metrics that follow are this guard's."""

    type: Literal["guard_entered"] = "guard_entered"
    number: int
    name: str = ""


class GuardFinished(_Event):
    """A guard's block has ended well, and the script goes on. Without a launcher, `Ended` says so."""

    type: Literal["guard_finished"] = "guard_finished"
    step: int | None
    weights_sha256: str | None


class Training(_Event):
    """The ranks are up, and go on from `step` updates."""

    type: Literal["training"] = "training"
    step: int
    last_step: int | None
    hosts: list[str]
    learning_rate: float | None = None
    table_bytes: list[int] = []
    """For each rank, the size of its rows of the embedding tables, with their optimizer slots."""


class ModelBuilt(_Event):
    """What runs a job file's model: the NumPy pass, or TensorFlow with or without XLA. The message says why."""

    type: Literal["model_built"] = "model_built"
    path: Literal["numpy", "xla", "graph"]
    message: str


class Steps(_Event):
    """A short window of healthy steps. Each list has one entry a rank; null if it had no rows."""

    type: Literal["steps"] = "steps"
    first: int
    last: int
    seconds: float
    examples: int
    learning_rate: float | None
    loss_min: list[float | None]
    loss_mean: list[float | None]
    loss_max: list[float | None]
    gradient_norm_mean: list[float | None]
    gradient_norm_max: list[float | None]
    data_seconds: list[float]
    compute_seconds: list[float]
    wait_seconds: list[float]
    memory_bytes: list[int]
    exchanged_bytes: list[int] = []
    """What each rank has sent plus what it has received since the last window."""
    thresholds: dict[str, float]
    update_ratios: dict[str, float] = {}
    """The update ratio of each layer and table, if it was measured in one of these steps."""
    task_losses: dict[str, float] = {}
    """The mean loss of each task that had rows, over all ranks, before the task's weight."""


class TrainingAuc(_Event):
    """The AUC of the training rows of the latest steps, over all ranks."""

    type: Literal["training_auc"] = "training_auc"
    step: int
    auc: float | None


class Curve(Record):
    """Points of an ROC curve, and the weight of rows in each cell at a probability of one half."""

    false_positive_rate: list[float]
    true_positive_rate: list[float]
    true_positives: float
    false_positives: float
    true_negatives: float
    false_negatives: float
    mean_prediction: list[float] = []
    """The calibration curve, with `label_rate`: a point for each tenth of the rows, by rising prediction."""
    label_rate: list[float] = []


class Confusion(Record):
    classes: list[str]
    weights: list[list[float]]
    """The weight of the rows, by label and then by predicted class."""


class Evaluated(_Event):
    type: Literal["evaluated"] = "evaluated"
    step: int
    metrics: dict[str, Scores]
    curves: dict[str, Curve] = {}
    confusions: dict[str, Confusion] = {}
    best: bool = False
    chosen_by: str = ""
    """The metric that picks the best model."""
    epoch: int | None = None
    """The epoch, from 1, if these are the metrics that Keras logged for it."""

    @classmethod
    def from_keras_logs(cls, step: int, epoch: int, logs: Mapping[str, Any]) -> "Evaluated":
        """Take the arguments of `on_epoch_end`. Values that are not single numbers are ignored."""
        sets: dict[str, Scores] = {"validation": {}, "train": {}}
        for key in sorted(logs, key=lambda key: key not in ("loss", "val_loss")):
            value, name = logs[key], str(key)
            is_number = hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1
            if is_number and name not in ("learning_rate", "lr"):
                number = float(value[(0,) * len(value.shape)] if getattr(value, "shape", ()) else value)
                scores = sets["validation" if name.startswith("val_") else "train"]
                scores[name.removeprefix("val_")] = number if math.isfinite(number) else None
        return cls(step=step, epoch=epoch + 1, metrics={name: own for name, own in sets.items() if own})


class Checkpoint(_Event):
    """`saved`: intact on disk. `good`: past probation. `failed`: not written. `damaged`: unreadable."""

    type: Literal["checkpoint"] = "checkpoint"
    step: int
    status: Literal["saved", "good", "failed", "damaged"]
    seconds: float = 0.0
    pause_seconds: float = 0.0
    message: str = ""


class Row(Record):
    file: str
    line: int
    column: str | None = None


class Incident(_Event):
    """A fault and what was done about it. The counts of rows are what this incident adds."""

    type: Literal["incident"] = "incident"
    number: int = 0
    guard: int = 1
    """Which guard of a script met it. The run's state fills this in."""
    step: int
    rank: int | None = None
    host: str | None = None
    tensor: Tensor | None = None
    task: str | None = None
    cause: Cause
    action: Action
    restored_step: int | None = None
    rows: list[Row] = []
    evidence: list[str] = []
    """One sentence for each experiment, with its numbers. The message holds them too."""
    seconds: float = 0.0
    detector: str | None = None
    nonfinite_ranks: list[int] = []
    quarantined_rows: int = 0
    released_rows: int = 0
    skipped_rows: int = 0
    learning_rate: float | None = None
    message: str


class Notice(_Event):
    """Something the user should know that needs no action, such as a warn-only detector firing."""

    type: Literal["notice"] = "notice"
    message: str
    detector: str | None = None
    step: int | None = None
    rank: int | None = None


class Heartbeat(_Event):
    """A rank is alive. Listeners get these; the journal does not keep them."""

    type: Literal["heartbeat"] = "heartbeat"
    rank: int
    step: int
    phase: str
    collectives: int
    host: str = ""
    pid: int = 0
    memory_bytes: int = 0
    oom_kills: int | None = None
    """How many processes the host's kernel has killed for want of memory."""
    stack: str = ""
    """Where the main thread is. Sent now and then while it makes no progress."""


class PhaseChanged(_Event):
    """What the ranks do while no step finishes. The writer repeats it, so that a silent journal means a fault.

    The phase `script` is a script's work outside its guards. Only a reader finds the phase `silent`.
    """

    type: Literal["phase"] = "phase"
    name: Phase
    since: float | None = None
    ranks: list[int] = []
    """In a stall, the ranks that the others wait for."""
    restart_seconds: float | None = None
    """How long the launcher lets this stall last. It is null without a launcher."""


class Crashed(_Event):
    """A rank raised an exception. `message` is its traceback, or the complaint about the user's input."""

    type: Literal["crashed"] = "crashed"
    rank: int
    message: str
    summary: str = ""
    """The exception's type and the first line of its text."""
    is_input_error: bool = False
    is_storage_error: bool = False
    """A file system has failed for as long as it was tried, so a restart would not help."""
    is_out_of_memory: bool = False
    is_lost_peer: bool = False
    """A collective failed, as it does on the survivors when another rank dies."""


class Inherited(_Event):
    """The run starts from a checkpoint of another. `checkpoint` says which, in words."""

    type: Literal["inherited"] = "inherited"
    run: str
    step: int
    checkpoint: str


class ParentScored(_Event):
    """The metrics of the parent's checkpoint on this run's validation rows."""

    type: Literal["parent_scored"] = "parent_scored"
    metrics: dict[str, Scores]


class DataFinding(Record):
    """Something wrong with a job's data that raises no NaN.

    `file` is the first file concerned, named as an incident names a row's file. `files` lists all that are
    concerned, and is empty if every file is. A waived finding is shown, but rejects nothing and raises no alert.
    """

    kind: FindingKind
    column: str | None = None
    file: str | None = None
    message: str
    waived: bool = False
    files: list[str] = []

    @property
    def identity(self) -> tuple[str, str | None, str | None]:
        """What makes two findings the same one, even if their numbers differ."""
        return self.kind, self.column, self.file

    def describe(self) -> str:
        return f"{self.kind}{' (waived)' if self.waived else ''}: {self.message}"

    def summary(self) -> dict[str, str | None]:
        """Return the finding as `summary.json` lists it."""
        return self.model_dump(include={"kind", "column", "file", "message"})


class FeatureStats(Record):
    """A feature over all training files. Drift is a distance between distributions, from 0 to 1."""

    missing_ratio: float | None = None
    unknown_ratio: float | None = None
    drift: float | None = None
    columns: list[str] = []
    """The columns that it reads, by which findings name it."""


class FileStats(Record):
    file: str
    rows: int
    label_rate: float | None = None
    drift: dict[str, float] = {}
    """The drift of each feature in this file."""


class DataChecked(_Event):
    """The launcher has checked the data, before the first step of a launch. The latest replaces earlier ones."""

    type: Literal["data_checked"] = "data_checked"
    findings: list[DataFinding] = []
    reference: str | None = None
    """The run folder that the data was compared with, if any."""
    features: dict[str, FeatureStats] = {}
    files: list[FileStats] = []
    """At most 500 of the training files, in training order."""


class Rewound(_Event):
    """The run's owner took it back to a step, or excluded files. The counts of rows are what that undoes."""

    type: Literal["rewound"] = "rewound"
    step: int
    excluded: list[str]
    voids_scores: bool = False
    """Whether the validation rows have changed, or the catalogue that they are ranked in."""
    quarantined_rows: int = 0
    skipped_rows: int = 0
    message: str

    def describe(self) -> str:
        without = f", without {counted(len(self.excluded), 'file')} (--exclude)" if self.excluded else ""
        # A run that excludes files from its first launch on has this event too.
        where = "started from step 0" if self.excluded and not self.step else f"rewound to step {self.step}"
        return f"{where}{without or ' (--from-step)'}"


class Gate(Record):
    """One acceptance gate of the job's `accept` section. `value` is null if it is undefined."""

    name: str
    passed: bool
    value: float | None
    limit: float
    message: str


class Ended(_Event):
    type: Literal["ended"] = "ended"
    state: Ending
    exit_status: int
    message: str = ""
    step: int | None = None
    weights_sha256: str | None = None
    stopped_early: bool = False
    is_script_status: bool = False
    """The exit status is that of a script with no guard, and has none of Evenkeel's meanings."""
    gates: list[Gate] = []

    @property
    def is_input_error(self) -> bool:
        return self.exit_status == EXIT_BAD_INPUT and not self.is_script_status


class CarriedOver(_Event):
    """The run starts afresh with a new journal. These were open in the old one, and their alerts still fire."""

    type: Literal["carried_over"] = "carried_over"
    open_findings: DataChecked | None = None
    rejection: Ended | None = None


Event = Annotated[
    Launched
    | GuardEntered
    | GuardFinished
    | Training
    | ModelBuilt
    | Steps
    | TrainingAuc
    | Evaluated
    | Checkpoint
    | Incident
    | Notice
    | Heartbeat
    | PhaseChanged
    | Crashed
    | Inherited
    | ParentScored
    | DataChecked
    | CarriedOver
    | Rewound
    | Ended,
    Field(discriminator="type"),
]
Publish = Callable[[Event], None]


@cache
def _adapter() -> TypeAdapter[Event]:
    return TypeAdapter(Event)


def parse_event(line: bytes) -> Event:
    """Raises `ValueError` for a line that is not an event."""
    return _adapter().validate_json(line)
