"""Converts journal events to TensorBoard scalars."""

import math
from statistics import fmean

from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Event

# A chart for each of hundreds of ranks helps nobody.
_MAX_RANK_CHARTS = 16


def extract_scalars(event: Event) -> tuple[int, dict[str, float]] | None:
    """Return the event's step and its finite values by tag, or None if it has no scalars."""
    found: dict[str, float | None]
    match event:
        case events.Steps():
            step, found = event.last, _window_scalars(event)
        case events.TrainingAuc():
            step, found = event.step, {"train/auc": event.auc}
        case events.Evaluated():
            step, sets = event.step, event.metrics
            # An epoch's mean loss must not share a chart with the loss of each window of steps.
            prefix = "epoch_" if event.epoch else ""
            found = {f"{name}/{prefix}{key}": sets[name][key] for name in sets for key in sets[name]}
        case _:
            return None
    return step, {tag: value for tag, value in found.items() if value is not None and math.isfinite(value)}


def _window_scalars(window: events.Steps) -> dict[str, float | None]:
    def drop_missing(values: list[float | None]) -> list[float]:
        return [value for value in values if value is not None]

    losses, norms = drop_missing(window.loss_mean), drop_missing(window.gradient_norm_mean)
    found = {
        "train/loss": fmean(losses) if losses else None,
        "train/loss_max": max(drop_missing(window.loss_max), default=None),
        "train/gradient_norm": fmean(norms) if norms else None,
        "train/gradient_norm_max": max(drop_missing(window.gradient_norm_max), default=None),
        "train/learning_rate": window.learning_rate,
        "train/examples_per_second": window.examples / window.seconds if window.seconds else None,
    }
    if len(window.loss_mean) <= _MAX_RANK_CHARTS:
        found |= {f"loss_by_rank/{rank}": loss for rank, loss in enumerate(window.loss_mean)}
    found |= {f"loss_by_task/{task}": loss for task, loss in window.task_losses.items()}
    return found | {f"update_ratio/{layer}": ratio for layer, ratio in window.update_ratios.items()}
