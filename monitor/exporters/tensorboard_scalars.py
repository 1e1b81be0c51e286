"""Which TensorBoard scalars an event stands for."""

import math
from statistics import fmean

from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Event

# A chart for each of hundreds of ranks helps nobody.
_MOST_RANKS_SHOWN = 16


def scalars(event: Event) -> tuple[int, dict[str, float]] | None:
    """The step, and the finite values by tag."""
    found: dict[str, float | None]
    match event:
        case events.Steps():
            step, found = event.last, _of_window(event)
        case events.TrainingAuc():
            step, found = event.step, {"train/auc": event.auc}
        case events.Evaluated():
            sets = event.metrics
            step, found = (
                event.step,
                {f"{name}/{key}": sets[name][key] for name in sets for key in sets[name]},
            )
        case _:
            return None
    return step, {tag: value for tag, value in found.items() if value is not None and math.isfinite(value)}


def _of_window(window: events.Steps) -> dict[str, float | None]:
    def present(values: list[float | None]) -> list[float]:
        return [value for value in values if value is not None]

    losses, norms = present(window.loss_mean), present(window.gradient_norm_mean)
    found = {
        "train/loss": fmean(losses) if losses else None,
        "train/loss_max": max(present(window.loss_max), default=None),
        "train/gradient_norm": fmean(norms) if norms else None,
        "train/gradient_norm_max": max(present(window.gradient_norm_max), default=None),
        "train/learning_rate": window.learning_rate,
        "train/examples_per_second": window.examples / window.seconds if window.seconds else None,
    }
    if len(window.loss_mean) <= _MOST_RANKS_SHOWN:
        found |= {f"loss_by_rank/{rank}": loss for rank, loss in enumerate(window.loss_mean)}
    return found


def restored_step(event: Event) -> int | None:
    """The step from which training goes on, if the event voids everything after it."""
    match event:
        case events.Training():
            return event.step
        case events.Incident():
            return event.restored_step
    return None
