"""Rolls the health numbers of consecutive healthy steps into one `Steps` event."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.health.step_stats import Slot, task_slots
from evenkeel.monitor.journal.events import Publish, Steps

_WINDOW_SECONDS = 1.0


class StepWindows:
    def __init__(
        self, publish: Publish, thresholds: Callable[[], dict[str, float]], tasks: Sequence[str] = ()
    ) -> None:
        self._publish, self._tasks = publish, tasks
        self._thresholds = thresholds
        self._slots: list[Array] = []
        self._last = 0
        self._update_ratios: dict[str, float] = {}
        self._learning_rate: float | None = None
        self._opened_at = time.monotonic()
        self._closed_at = self._opened_at
        # Windows start at one step and double, so a short run still gets a curve.
        self._most_steps = 1

    def note_update_ratios(self, ratios: dict[str, float]) -> None:
        self._update_ratios = {
            layer: _short(ratio) for layer, ratio in ratios.items() if math.isfinite(ratio)
        }

    def start_clock(self) -> None:
        self._opened_at = time.monotonic()

    def add(self, step: int, slots: Array, learning_rate: float | None) -> None:
        self._slots.append(slots)
        self._last, self._learning_rate, self._closed_at = step, learning_rate, time.monotonic()
        if len(self._slots) >= self._most_steps or self._closed_at - self._opened_at > _WINDOW_SECONDS:
            self._most_steps = max(min(2 * self._most_steps, 10), step // 50)
            self.flush()

    def flush(self) -> None:
        if not self._slots:
            return
        slots = np.stack(self._slots).astype(np.float64)
        had_rows = slots[..., Slot.WEIGHT] > 0
        weight = np.where(had_rows, slots[..., Slot.WEIGHT], np.nan)
        loss, norm = slots[..., Slot.LOSS] / weight, slots[..., Slot.GRADIENT_NORM] / weight
        steps_with_rows = np.maximum(had_rows.sum(axis=0), 1)

        def by_rank(values: Array) -> list[float | None]:
            present = np.asarray(had_rows.any(axis=0)).tolist()
            return [
                _short(value) if has else None for value, has in zip(values.tolist(), present, strict=True)
            ]

        def seconds(field: Slot) -> list[float]:
            return [_short(value) for value in slots[..., field].sum(axis=0).tolist()]

        totals = {name: own.sum(axis=(0, 1)) for name, own in task_slots(slots, self._tasks).items()}
        self._publish(
            Steps(
                first=self._last - len(slots) + 1,
                last=self._last,
                seconds=self._closed_at - self._opened_at,
                examples=int(slots[..., Slot.ROWS].sum()),
                learning_rate=self._learning_rate,
                loss_min=by_rank(np.fmin.reduce(loss)),
                loss_mean=by_rank(np.nansum(loss, axis=0) / steps_with_rows),
                loss_max=by_rank(np.fmax.reduce(loss)),
                gradient_norm_mean=by_rank(np.nansum(norm, axis=0) / steps_with_rows),
                gradient_norm_max=by_rank(np.fmax.reduce(norm)),
                data_seconds=seconds(Slot.DATA_SECONDS),
                compute_seconds=seconds(Slot.COMPUTE_SECONDS),
                wait_seconds=seconds(Slot.WAIT_SECONDS),
                memory_bytes=slots[-1, :, Slot.MEMORY_BYTES].astype(np.int64).tolist(),
                exchanged_bytes=slots[..., Slot.EXCHANGED_BYTES].sum(axis=0).astype(np.int64).tolist(),
                thresholds=self._thresholds(),
                update_ratios=self._update_ratios,
                task_losses={
                    name: _short(own[Slot.LOSS] / own[Slot.WEIGHT])
                    for name, own in totals.items()
                    if own[Slot.WEIGHT]
                },
            )
        )
        self._slots, self._opened_at, self._update_ratios = [], self._closed_at, {}


def _short(value: float) -> float:
    return float(f"{value:.5g}")
