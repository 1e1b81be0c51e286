"""Chooses a lower learning rate from trials, each of which is evaluated on rows that it has not trained on.

A lower learning rate must win by learning. One at which the model stays as it was cannot be chosen over one at
which it learns, however calm its loss.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.health.statistics import is_worse, mean_loss

_RATIO = 3.0
# A lower learning rate nearly always wins a short trial by a little, and may still lose the whole run.
MARGIN = 0.03
_CLOSE = 0.01


@dataclass(frozen=True)
class SearchResult:
    cut: float | None
    """None if no trial was any good."""
    losses: dict[float, Array]
    """The losses of the evaluated steps, for each cut that was tried."""


def search_cut(
    losses_with: Callable[[float], Array], start: Array, *, gentlest: float, floor: float, is_fresh: bool
) -> SearchResult:
    """Try cuts from the gentlest down to the floor. `start` holds the losses on the weights that the trials start from.

    A run that has trained well takes the gentlest cut at which it is no worse than it was. A fresh one has shown
    nothing yet, so it takes the best.
    """
    tried: dict[float, Array] = {}
    cut = gentlest
    while cut >= floor and not (is_fresh and _is_past_the_best(tried, start)):
        tried[cut] = losses_with(cut)
        if not is_fresh and _is_no_worse(tried[cut], start):
            return SearchResult(cut, tried)
        cut /= _RATIO
    learned = {cut: losses for cut, losses in tried.items() if is_worse(start, losses, _CLOSE)}
    if not learned:
        return SearchResult(next((cut for cut in tried if _is_no_worse(tried[cut], start)), None), tried)
    best = min(learned, key=lambda cut: mean_loss(learned[cut]))
    if gentlest in learned and not is_worse(learned[gentlest], learned[best], MARGIN):
        return SearchResult(gentlest, tried)
    # Short trials from fresh weights flatter high learning rates, so the next lower one is taken if it is close.
    lower = best / _RATIO
    is_close = lower in learned and mean_loss(learned[lower] - learned[best]) <= _CLOSE * abs(
        mean_loss(learned[best])
    )
    return SearchResult(lower if is_close else best, tried)


def _is_no_worse(losses: Array, start: Array) -> bool:
    return math.isfinite(mean_loss(losses)) and not is_worse(losses, start, MARGIN)


def _is_past_the_best(tried: dict[float, Array], start: Array) -> bool:
    """Return whether the last two trials were both worse than an earlier one that learned."""
    *earlier, before_last, last = [start, start, *tried.values()]
    best = min(earlier, key=mean_loss, default=start)
    return is_worse(start, best, _CLOSE) and all(is_worse(late, best, _CLOSE) for late in (before_last, last))
