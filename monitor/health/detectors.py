"""The detectors of trouble that is still finite, run together."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar, NamedTuple, Protocol

from evenkeel.monitor.common.settings import DetectorSettings
from evenkeel.monitor.health.collapse import Collapse
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.health.high_loss import HighLoss
from evenkeel.monitor.health.overconfidence import Overconfidence
from evenkeel.monitor.health.spikes import GradientSpike, LossSpike, StatisticsSpike
from evenkeel.monitor.health.step_stats import StepStats


class Detector(Protocol):
    """A dataclass whose fields are its saved state."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def inspect(self, stats: StepStats) -> Fault | None:
        """Changes nothing: diagnosis calls it on parts of a step."""

    def learn(self, stats: StepStats) -> None:
        """Called once for each step that was applied."""

    def accept(self, stats: StepStats) -> None:
        """Take the level of an alarm as normal, once diagnosis has found it harmless."""

    def threshold(self) -> float | None: ...


DETECTORS: dict[str, type[Detector]] = {
    "loss_spike": LossSpike,
    "gradient_spike": GradientSpike,
    "statistics_spike": StatisticsSpike,
    "high_loss": HighLoss,
    "overconfidence": Overconfidence,
    "collapse": Collapse,
}
# With tasks, these watch each task, since one with a small weight can fail without moving the sum.
_FOR_EACH_TASK = ("loss_spike", "high_loss", "overconfidence", "collapse")


class _Watch(NamedTuple):
    """Names a detector, and the task that it watches, if any."""

    name: str
    task: str | None

    @property
    def key(self) -> str:
        return f"{self.name}/{self.task}" if self.task else self.name

    def label(self, fault: Fault) -> Fault:
        what = f"in the task {self.task}, {fault.what}" if self.task else fault.what
        return replace(fault, detector=self.name, task=self.task, what=what)


class Detectors:
    def __init__(self, settings: DetectorSettings, tasks: Sequence[str] = ()) -> None:
        self._modes: dict[str, str] = settings.model_dump()
        self._watches = [
            _Watch(name, task)
            for name in DETECTORS
            for task in (tasks if tasks and name in _FOR_EACH_TASK else [None])
            if self._modes[name] != "off"
        ]
        self.restore({})

    def inspect(self, stats: StepStats) -> list[Fault]:
        found = ((watch, detector.inspect(own)) for watch, detector, own in self._with_stats(stats))
        return [watch.label(fault) for watch, fault in found if fault]

    def inspect_final(self, stats: StepStats) -> Fault | None:
        for watch, detector, own in self._with_stats(stats):
            if isinstance(detector, Collapse) and (fault := detector.inspect_final(own)):
                return watch.label(fault)
        return None

    def learn(self, stats: StepStats) -> None:
        for _, detector, own in self._with_stats(stats):
            detector.learn(own)

    def accept(self, fault: Fault, stats: StepStats, *, is_new_level: bool = False) -> None:
        """Accept a fault, and any other spike of the same step, which the same experiments have explained."""
        for watch, detector in self._active.items():
            own = stats.tasks.get(watch.task, StepStats.of([])) if watch.task else stats
            other = detector.inspect(own) if fault.kind == "spike" and own.weight else None
            if (
                watch == (fault.detector, fault.task)
                or (is_new_level and watch.name == "high_loss")
                or (other and other.kind == "spike")
            ):
                detector.accept(own)

    def mode(self, fault: Fault) -> str:
        return self._modes[fault.detector] if fault.detector else "recover"

    def thresholds(self) -> dict[str, float]:
        found = {watch.key: detector.threshold() for watch, detector in self._active.items()}
        return {name: value for name, value in found.items() if value is not None}

    def saved(self) -> dict[str, Any]:
        return {watch.key: asdict(detector) for watch, detector in self._active.items()}

    def restore(self, saved: dict[str, Any]) -> None:
        """Restore each detector. One that an earlier release saved with other fields starts afresh."""
        self._active: dict[_Watch, Detector] = {}
        for watch in self._watches:
            kind, own = DETECTORS[watch.name], saved.get(watch.key, {})
            self._active[watch] = kind(**own) if own.keys() <= kind.__dataclass_fields__.keys() else kind()

    def _with_stats(self, stats: StepStats) -> Iterator[tuple[_Watch, Detector, StepStats]]:
        """Yield each detector that has rows to watch in this step, with their statistics."""
        for watch, detector in self._active.items():
            own = stats.tasks.get(watch.task) if watch.task else stats
            if own and own.weight:
                yield watch, detector, own
