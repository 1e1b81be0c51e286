"""The sections of the job file that belong to the monitor."""

import os
import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


class Section(BaseModel):
    """A typed part of the job file. Unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )


class CheckpointSettings(Section):
    every_steps: int | None = Field(None, ge=1)
    """Save every so many steps."""
    every_seconds: float | None = Field(None, gt=0)
    """Save every so many seconds. With neither interval set, every 60."""
    probation_steps: int = Field(100, ge=0)
    """Healthy steps that must follow a checkpoint before a rollback may go to it."""
    keep: int = Field(3, ge=1)
    """How many of the newest checkpoints stay. The last good one stays as well."""
    incremental: bool = False
    """Save only the rows of the embedding tables that were updated since the last checkpoint."""

    @property
    def seconds(self) -> float | None:
        return self.every_seconds or (None if self.every_steps else 60.0)


DetectorMode = Literal["recover", "warn", "off"]


class DetectorSettings(Section):
    loss_spike: DetectorMode = "recover"
    """One step's loss is far above every recent step's."""
    gradient_spike: DetectorMode = "recover"
    """One step's gradient norm is far above every recent step's."""
    statistics_spike: DetectorMode = "recover"
    """One step would multiply a moving variance, as an outlier before batch norm does."""
    high_loss: DetectorMode = "recover"
    """The loss stays above what the run has achieved, by more than its noise."""
    overconfidence: DetectorMode = "recover"
    """Early in the run, the loss stays above what the predictions promise: the learning rate is too high."""
    collapse: DetectorMode = "recover"
    """The model gives every row the same prediction."""
    drift: DetectorMode = "recover"
    """Ranks hold different weights."""


class PhaseSeconds(Section):
    connecting: float = Field(120, gt=0)
    """From the start of `mpirun` until the ranks have exchanged a first message."""
    preparing: float = Field(14400, gt=0)
    """Filling a host's data cache."""
    starting: float = Field(1800, gt=0)
    """Importing TensorFlow, and building and compiling the model."""
    evaluating: float = Field(3600, gt=0)
    """Scoring one validation set."""
    saving: float = Field(3600, gt=0)
    """Waiting for a checkpoint to be written or read."""
    recovering: float = Field(3600, gt=0)
    """One stage of a fault's diagnosis."""


class RecoverySettings(Section):
    mode: Literal["auto", "rollback", "stop"] = "auto"
    """`auto` takes the cheapest recovery action, `rollback` always restores, `stop` diagnoses and ends."""
    max_rollbacks: int = Field(8, ge=0)
    """Rollbacks allowed without progress."""
    max_retries: int = Field(10, ge=0)
    """Retries of transient faults allowed without progress."""
    refill_steps: int = Field(100, ge=1)
    """Each time the run gets this much further than ever before, both budgets regain one."""
    max_quarantined_share: float = Field(0.01, ge=0, le=1)
    """The share of all rows that diagnosis may quarantine. Above 0, at least ten rows."""
    max_skipped_share: float = Field(0.05, ge=0, le=1)
    """The share of the run's steps that may be skipped."""
    max_excluded_share: float = Field(0.2, ge=0, le=1)
    """The share of all rows that diagnosis may leave out as bad files or ranges. None if no step may be skipped."""
    spot_check_steps: int = Field(256, ge=0)
    """Steps between two checks that all ranks compute the same numbers. 0 turns them off, as in scripts by default."""
    hang_seconds: float = Field(300, gt=0)
    """A rank that makes no progress for this long hangs."""
    phase_seconds: PhaseSeconds = Field(default_factory=PhaseSeconds)
    """What takes the place of `hang_seconds` outside the training steps."""
    max_restarts: int = Field(5, ge=0)
    """Restarts of the ranks allowed in a row without a newer checkpoint."""
    detectors: DetectorSettings = Field(default_factory=DetectorSettings)
    """What each detector does when it fires: `recover`, `warn` or `off`."""


def _http_url(url: str) -> str:
    # The message never quotes the URL, which may hold a token.
    message = "must be an http:// or https:// URL with a host, in ASCII and without spaces"
    url = url.strip()
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        raise ValueError(message) from None
    if not is_whole or not re.fullmatch(r"[!-~]+", url):
        raise ValueError(message)
    return url


# Labels that Evenkeel's metrics and alerts, or Prometheus itself, already give a meaning.
_OWN_LABELS = {"run", "rank", "host", "set", "metric", "part", "cause", "action", "detector", "state"}
_OWN_LABELS |= {"engine", "kept", "alertname", "severity", "source", "job", "instance", "le", "quantile"}


def _label_names(labels: dict[str, str]) -> dict[str, str]:
    for name in labels:
        if not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]*", name):
            raise ValueError(f"{name!r} is no label name: use a letter, then letters, digits and underscores")
        if name in _OWN_LABELS:
            raise ValueError(f"the label {name!r} is set by Evenkeel or Prometheus: choose another name")
    return labels


HttpUrl = Annotated[str, AfterValidator(_http_url)]
Directory = Annotated[str, AfterValidator(os.path.expanduser)]


class MetricsSettings(Section):
    host: str = Field("127.0.0.1", min_length=1)
    """The address that serves /metrics and the live page. They have no password."""
    port: int = Field(0, ge=0, le=65535)
    """Its port. 0 takes a free one, and so does a port that is taken."""
    labels: Annotated[dict[str, str], AfterValidator(_label_names)] = {}
    """Constant labels for every metric and direct alert, such as `team: ads`."""
    last_scrape_seconds: float = Field(20, ge=0)
    """The longest that an ended run waits for one more scrape. It waits only if it is being scraped."""
    targets_directory: Directory | None = None
    """A folder of Prometheus' file discovery. By default `.targets` beside the run folder, if it exists."""
    textfile_directory: Directory | None = None
    """The folder that node_exporter's textfile collector reads."""
    pushgateway: HttpUrl | None = Field(None, exclude=True, repr=False)
    """The base URL of a Pushgateway, for nodes that cannot be scraped."""
    push_seconds: float = Field(15, gt=0)
    """How often the text files are written and the Pushgateway is pushed to."""
    tensorboard: bool = True
    """Write scalars to the run folder's `tensorboard/`."""


class ReceiverUrls(Section):
    """One field for each kind of receiver, named as its module in `monitor/alerts/`."""

    webhook: HttpUrl | None = Field(None, repr=False)
    """A URL that gets each incident as JSON."""
    alertmanager: HttpUrl | None = Field(None, repr=False)
    """The base URL of an Alertmanager."""
    slack: HttpUrl | None = Field(None, repr=False)
    """An incoming webhook of Slack, or of a chat service that reads its format."""


class AlertSettings(ReceiverUrls):
    storm_seconds: float = Field(30, gt=0)
    """After a burst of messages, a receiver gets one in this time, which groups what came meanwhile."""
    resend_seconds: float = Field(60, gt=0)
    """How often Alertmanager is told again of a firing alert. Keep it under its `resolve_timeout`."""
    hold_seconds: float = Field(60, ge=0)
    """The least time that an alert stays firing in Alertmanager. Keep it over its `group_wait`."""
    flush_seconds: float = Field(5, ge=0)
    """The longest that an ended run waits for its last alerts to be delivered."""


class MonitorSettings(Section):
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    """When state is saved, and how much of it stays."""
    recovery: RecoverySettings = Field(default_factory=RecoverySettings)
    """What happens after a fault."""
    metrics: MetricsSettings = Field(default_factory=MetricsSettings)
    """The Prometheus endpoint."""
    alerts: AlertSettings = Field(default_factory=AlertSettings)
    """Who is told of incidents."""
