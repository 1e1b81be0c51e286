"""What a part of the benchmark finds, and how it is written down."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.speed.workload import Workload

Middle = Callable[[list[float]], float]


@dataclass(frozen=True)
class Options:
    workload: Workload
    repeats: int
    seconds: float
    """Of steady training in each measurement."""
    programs: list[str]
    """The rivals to run."""


@dataclass
class Figure:
    name: str
    samples: list[float]
    style: str = "{:.2f}"
    at_least: float | None = None
    at_most: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def cells(self, middle: Middle) -> list[str]:
        show, target, value = self.style.format, "", middle(self.samples)
        if self.at_least is not None:
            target = f"at least {show(self.at_least)}: {'met' if value >= self.at_least else 'missed'}"
        if self.at_most is not None:
            target = f"at most {show(self.at_most)}: {'met' if value <= self.at_most else 'missed'}"
        spread = f"{show(min(self.samples))} to {show(max(self.samples))}" if len(self.samples) > 1 else ""
        return [self.name, show(value), spread, target]


@dataclass
class Table:
    title: str
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failed: bool = False

    def markdown(self, middle: Middle = statistics.median, heading: str = "Median") -> str:
        rows = [["", heading, "Range", "Target"], ["---", "---:", "---:", "---"]] if self.figures else []
        rows += [figure.cells(middle) for figure in self.figures]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join(filter(None, [f"### {self.title}", table, *self.notes])) + "\n"


def ratios(above: list[float], below: list[float]) -> list[float]:
    """Round by round, so that a slow minute weighs on both sides."""
    return [a / b for a, b in zip(above, below, strict=True)]
