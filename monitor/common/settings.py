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
    """Save a checkpoint after every so many steps."""
    every_seconds: float | None = Field(None, gt=0)
    """Save a checkpoint after every so many seconds. If neither interval is set, it is 60 seconds."""
    probation_steps: int = Field(100, ge=0)
    """The number of healthy steps that must follow a checkpoint before a rollback may go back to it."""
    keep: int = Field(3, ge=1)
    """How many of the newest checkpoints are kept. The newest one that has passed its probation is kept too."""
    incremental: bool = False
    """Incremental checkpoints: of embedding tables, save only the rows updated since the last checkpoint."""

    @property
    def seconds(self) -> float | None:
        return self.every_seconds or (None if self.every_steps else 60.0)


DetectorMode = Literal["recover", "warn", "off"]


class DetectorSettings(Section):
    loss_spike: DetectorMode = "recover"
    """Fires when one step's loss is far above that of recent steps."""
    gradient_spike: DetectorMode = "recover"
    """Fires when one step's gradient norm is far above that of recent steps (exploding gradients)."""
    statistics_spike: DetectorMode = "recover"
    """Fires when one step would more than double a moving variance, as an outlier before batch norm does."""
    high_loss: DetectorMode = "recover"
    """Fires when the mean loss of 75 steps is above the run's lowest such mean, by more than its noise."""
    overconfidence: DetectorMode = "recover"
    """Fires early in a run if the log loss stays above what the predictions imply, a sign of a high learning rate."""
    collapse: DetectorMode = "recover"
    """Fires when the model gives every row the same prediction for 50 steps."""
    drift: DetectorMode = "recover"
    """Fires when the ranks hold different weights, or when weights change between two updates."""


class PhaseSeconds(Section):
    connecting: float = Field(120, gt=0)
    """The time limit from the start of `mpirun` until the ranks have exchanged their first message."""
    preparing: float = Field(14400, gt=0)
    """The time limit for filling a host's data cache."""
    starting: float = Field(1800, gt=0)
    """The time limit for importing TensorFlow, and for building and compiling the model."""
    evaluating: float = Field(3600, gt=0)
    """The time limit for evaluating one validation set."""
    saving: float = Field(3600, gt=0)
    """The time limit for writing or reading a checkpoint."""
    recovering: float = Field(3600, gt=0)
    """The time limit for one stage of a fault's diagnosis."""


class RecoverySettings(Section):
    mode: Literal["auto", "rollback", "stop"] = "auto"
    """After a diagnosis, `auto` takes the cheapest recovery action, `rollback` always rolls back, `stop` ends."""
    max_rollbacks: int = Field(8, ge=0)
    """The budget of rollbacks. Progress refills it, as `refill_steps` says."""
    max_retries: int = Field(10, ge=0)
    """The budget of retries after transient faults. Progress refills it, as `refill_steps` says."""
    refill_steps: int = Field(100, ge=1)
    """The budgets of rollbacks and retries each regain one when the run gets this many steps further than ever."""
    max_quarantined_share: float = Field(0.01, ge=0, le=1)
    """The largest share of the rows that recovery may quarantine. Any share above 0 allows at least ten rows."""
    max_skipped_share: float = Field(0.05, ge=0, le=1)
    """The largest share of the run's steps that recovery may skip. With 0, it excludes no file or range either."""
    max_excluded_share: float = Field(0.2, ge=0, le=1)
    """The largest share of the rows that recovery may exclude as bad files or ranges of lines."""
    spot_check_steps: int = Field(256, ge=0)
    """The steps between two checks that all ranks compute the same numbers. 0, a script's default, turns them off."""
    hang_seconds: float = Field(300, gt=0)
    """A rank that makes no progress in training for this many seconds counts as hung."""
    phase_seconds: PhaseSeconds = Field(default_factory=PhaseSeconds)
    """The time limits, in seconds, that replace `hang_seconds` outside the training steps."""
    max_restarts: int = Field(5, ge=0)
    """How many times in a row the ranks may be restarted without reaching a newer checkpoint."""
    detectors: DetectorSettings = Field(default_factory=DetectorSettings)
    """What each detector does when it fires: `recover` starts a diagnosis, `warn` gives a notice, `off` nothing."""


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
    """The address on which `/metrics` and the live page are served. They have no authentication."""
    port: int = Field(0, ge=0, le=65535)
    """The port of `/metrics` and the live page. If it is 0 or already in use, a free port is taken."""
    labels: Annotated[dict[str, str], AfterValidator(_label_names)] = {}
    """Constant labels that are added to every Prometheus metric and direct alert, such as `team: ads`."""
    last_scrape_seconds: float = Field(20, ge=0)
    """The longest time that a run waits at its end for Prometheus to scrape the final values."""
    targets_directory: Directory | None = None
    """A folder for Prometheus' file-based discovery. The default is `.targets` beside the run folder, if it exists."""
    textfile_directory: Directory | None = None
    """The folder that node_exporter's textfile collector reads. The run also writes its metrics there."""
    pushgateway: HttpUrl | None = Field(None, exclude=True, repr=False)
    """The base URL of a Prometheus Pushgateway, for hosts that cannot be scraped."""
    push_seconds: float = Field(15, gt=0)
    """The seconds between two writes of the metrics' text files, and between two pushes to the Pushgateway."""
    tensorboard: bool = True
    """Write TensorBoard scalars to `tensorboard/` in the run folder."""


class ReceiverUrls(Section):
    """One field for each kind of receiver, named as its module in `monitor/alerts/`."""

    webhook: HttpUrl | None = Field(None, repr=False)
    """A URL to which each incident is posted as JSON."""
    alertmanager: HttpUrl | None = Field(None, repr=False)
    """The base URL of a Prometheus Alertmanager."""
    slack: HttpUrl | None = Field(None, repr=False)
    """The URL of a Slack incoming webhook, or of another chat service that accepts Slack's format."""


class AlertSettings(ReceiverUrls):
    storm_seconds: float = Field(30, gt=0)
    """A rate limit: after a burst of alerts, a receiver gets one grouped delivery in this many seconds."""
    resend_seconds: float = Field(60, gt=0)
    """The seconds after which a firing alert is sent to Alertmanager again. Keep it below `resolve_timeout` there."""
    hold_seconds: float = Field(60, ge=0)
    """The shortest time that an alert stays firing in Alertmanager. Keep it above `group_wait` there."""
    flush_seconds: float = Field(5, ge=0)
    """The longest time that a run waits at its end for its last alerts to be delivered."""


class MonitorSettings(Section):
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    """When checkpoints are saved, and how many are kept."""
    recovery: RecoverySettings = Field(default_factory=RecoverySettings)
    """How faults are detected, and what recovery may do about them."""
    metrics: MetricsSettings = Field(default_factory=MetricsSettings)
    """Where the run's metrics go: Prometheus, the live page and TensorBoard."""
    alerts: AlertSettings = Field(default_factory=AlertSettings)
    """Where alerts about incidents are sent: a webhook, Alertmanager or Slack."""
