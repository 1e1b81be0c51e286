"""The events of a made-up run of any size, for whatever reads a journal. No training happens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Event
from evenkeel.monitor.journal.writer import Journal

_RANKS_PER_HOST = 8
_ROWS_PER_RANK = 1024
_VALIDATION_ROWS = 100_000


@dataclass(frozen=True, kw_only=True)
class Spike:
    """One rank's loss and gradient norm leap for one step, and no detector minds."""

    step: int
    rank: int
    loss: float


@dataclass(frozen=True, kw_only=True)
class SimulatedRun:
    name: str = "simulated"
    ranks: int = 2
    steps: int = 1000
    window_steps: int = 10
    """Steps in each `Steps` event. The intervals below are rounded up to whole windows."""
    checkpoint_steps: int = 100
    evaluation_steps: int = 200
    step_seconds: float = 0.01
    spikes: tuple[Spike, ...] = ()
    divergences: tuple[int, ...] = ()
    """Steps at which the loss has run away, each answered once with a rollback and a rate cut."""
    seed: int = 0

    def events(self) -> Iterator[Event]:
        """From `Launched` to `Ended`, made one at a time."""
        return _Simulation(self, np.random.default_rng(self.seed), sorted(self.divergences)).unfold()

    def write(self, path: Path) -> RunFolder:
        """Leave an ended run's folder at `path`, written by the real journal."""
        folder = RunFolder(path)
        with folder.held():
            journal = Journal(folder)
            for event in self.events():
                journal.publish(event)
            journal.close()
        return folder


@dataclass
class _Simulation:
    run: SimulatedRun
    random: np.random.Generator
    divergences: list[int]
    step: int = 0
    saved_step: int = 0
    good_step: int = 0
    learning_rate: float = 2e-3
    incidents: int = 0
    hosts: list[str] = field(default_factory=list)

    def unfold(self) -> Iterator[Event]:
        run = self.run
        self.hosts = [f"node{rank // _RANKS_PER_HOST:02d}" for rank in range(run.ranks)]
        yield events.Launched(name=run.name, ranks=run.ranks, engine="mpi")
        yield events.Training(step=0, last_step=run.steps, hosts=self.hosts, learning_rate=self.learning_rate)
        yield events.Checkpoint(step=0, status="saved", seconds=0.4, pause_seconds=0.02)
        yield events.Checkpoint(step=0, status="good")
        while self.step < run.steps:
            first, self.step = self.step + 1, min(self.step + run.window_steps, run.steps)
            is_diverging = bool(self.divergences) and self.divergences[0] <= self.step
            if is_diverging:
                self.step = self.divergences[0] - 1
            if self.step >= first:
                yield self._window(first)
            yield from [self._rollback()] if is_diverging else self._routine(first)
        yield events.Checkpoint(step=self.saved_step, status="good")
        yield events.Ended(state="finished", exit_status=0, step=self.step)

    def _routine(self, first: int) -> Iterator[Event]:
        def is_due(interval: int) -> bool:
            return self.step // interval > (first - 1) // interval or self.step == self.run.steps

        if is_due(5 * self.run.window_steps):
            yield events.TrainingAuc(step=self.step, auc=self._auc() + 0.01 + self.random.normal(0, 0.003))
        if is_due(self.run.evaluation_steps):
            yield self._evaluation()
        if is_due(self.run.checkpoint_steps):
            self.good_step, self.saved_step = self.saved_step, self.step
            yield events.Checkpoint(step=self.step, status="saved", seconds=0.4, pause_seconds=0.02)
            yield events.Checkpoint(step=self.good_step, status="good")

    def _still_to_learn(self) -> float:
        return math.exp(-5 * self.step / self.run.steps)

    def _auc(self) -> float:
        return 0.81 - 0.3 * self._still_to_learn()

    def _window(self, first: int) -> events.Steps:
        run, steps = self.run, self.step - first + 1
        ahead = self.divergences[0] - self.step if self.divergences else math.inf
        surge = 1 + 1.5 * math.exp(-ahead / (0.25 * run.checkpoint_steps))

        def around(middle: float, spread: float) -> np.ndarray:
            return middle * self.random.lognormal(0, spread, run.ranks)

        loss = around(surge * (0.45 + 0.24 * self._still_to_learn()), 0.012)
        norm = around(surge**2 * (0.3 + 0.5 * self._still_to_learn()), 0.05)
        spread = around(0.04 if steps > 1 else 0, 0.2)
        loss_max, norm_max = loss * (1 + spread), norm * (1 + 4 * spread)
        loss_min = loss * (1 - spread)
        for spike in run.spikes:
            if first <= spike.step <= self.step:
                loss_max[spike.rank], norm_max[spike.rank] = spike.loss, 3 * spike.loss
                loss[spike.rank] += (spike.loss - loss[spike.rank]) / steps
        seconds = steps * run.step_seconds * self.random.lognormal(0, 0.03)
        data, compute = around(0.1 * seconds, 0.05), around(0.7 * seconds, 0.03)
        return events.Steps(
            first=first,
            last=self.step,
            seconds=seconds,
            examples=steps * run.ranks * _ROWS_PER_RANK,
            learning_rate=self.learning_rate,
            loss_min=loss_min.round(5).tolist(),
            loss_mean=loss.round(5).tolist(),
            loss_max=loss_max.round(5).tolist(),
            gradient_norm_mean=norm.round(5).tolist(),
            gradient_norm_max=norm_max.round(5).tolist(),
            data_seconds=data.round(5).tolist(),
            compute_seconds=compute.round(5).tolist(),
            wait_seconds=np.maximum(seconds - data - compute, 0).round(5).tolist(),
            memory_bytes=around(1.5e9, 0.01).astype(np.int64).tolist(),
            thresholds={"loss_spike": 20.0, "gradient_spike": 100.0},
        )

    def _evaluation(self) -> events.Evaluated:
        auc, half = self._auc(), _VALIDATION_ROWS / 2
        # The area under x ** power is 1 / (1 + power).
        false_rate, power = np.linspace(0, 1, 101) ** 2, 1 / auc - 1
        false_positives, true_positives = round(half * 0.25), round(half * 0.25**power)
        scores = {"auc": auc, "logloss": 0.47 + 0.22 * self._still_to_learn(), "rows": _VALIDATION_ROWS}
        curve = events.Curve(
            false_positive_rate=false_rate.round(4).tolist(),
            true_positive_rate=(false_rate**power).round(4).tolist(),
            true_positives=true_positives,
            false_positives=false_positives,
            true_negatives=half - false_positives,
            false_negatives=half - true_positives,
        )
        return events.Evaluated(
            step=self.step,
            metrics={"validation": {**scores, "positives": half, "negatives": half, "left_out_rows": 0}},
            curves={"validation": curve},
            best=True,
        )

    def _rollback(self) -> events.Incident:
        step = self.divergences.pop(0)
        self.step = self.saved_step = self.good_step
        self.learning_rate /= 2
        self.incidents += 1
        return events.Incident(
            number=self.incidents,
            step=step,
            tensor="loss",
            cause="divergence",
            action="rollback",
            restored_step=self.step,
            seconds=0.4,
            detector="high_loss",
            learning_rate=self.learning_rate,
            message=f"step {step}: the loss has run away on every rank.\n"
            f"Back to checkpoint {self.step}, with a learning rate of {self.learning_rate:g}.",
        )
