"""The detectors of trouble that is still finite, run together."""

from dataclasses import asdict, replace
from typing import Any, ClassVar, Protocol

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


class Detectors:
    def __init__(self, settings: DetectorSettings) -> None:
        self._modes: dict[str, str] = settings.model_dump()
        self.restore({})

    def inspect(self, stats: StepStats) -> list[Fault]:
        if not stats.weight:
            return []
        found = ((name, detector.inspect(stats)) for name, detector in self._active.items())
        return [replace(fault, detector=name) for name, fault in found if fault]

    def inspect_final(self, stats: StepStats) -> Fault | None:
        collapse = self._active.get("collapse")
        fault = collapse.inspect_final(stats) if isinstance(collapse, Collapse) and stats.weight else None
        return fault and replace(fault, detector="collapse")

    def learn(self, stats: StepStats) -> None:
        if stats.weight:
            for detector in self._active.values():
                detector.learn(stats)

    def accept(self, fault: Fault, stats: StepStats, *, is_new_level: bool = False) -> None:
        """Accept a fault, and any other spike of the same step, which the same experiments have explained."""
        for name, detector in self._active.items():
            other = detector.inspect(stats) if fault.kind == "spike" else None
            if (
                name == fault.detector
                or (is_new_level and name == "high_loss")
                or (other and other.kind == "spike")
            ):
                detector.accept(stats)

    def mode(self, fault: Fault) -> str:
        return self._modes[fault.detector] if fault.detector else "recover"

    def thresholds(self) -> dict[str, float]:
        found = {name: detector.threshold() for name, detector in self._active.items()}
        return {name: value for name, value in found.items() if value is not None}

    def saved(self) -> dict[str, Any]:
        return {name: asdict(detector) for name, detector in self._active.items()}

    def restore(self, saved: dict[str, Any]) -> None:
        """Restore each detector. One that an earlier release saved with other fields starts afresh."""
        self._active: dict[str, Detector] = {}
        for name, kind in DETECTORS.items():
            own = saved.get(name, {})
            if self._modes[name] != "off":
                self._active[name] = kind(**own) if own.keys() <= kind.__dataclass_fields__.keys() else kind()
