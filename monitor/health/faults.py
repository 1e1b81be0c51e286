"""A fault is the symptom of a step, such as a NaN. Diagnosis finds its cause later."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from evenkeel.monitor.health.step_stats import Health
from evenkeel.monitor.journal.events import Tensor

Kind = Literal["nonfinite", "out_of_range", "broken_weights", "spike", "trend", "mismatch"]


@dataclass(frozen=True, kw_only=True)
class Fault:
    kind: Kind
    """A `spike` belongs to one step, and a `trend` built up over many. A spot check finds a `mismatch`."""
    tensor: Tensor
    what: str
    """A clause that follows the rank's name, or stands alone when no rank is to blame."""
    ranks: tuple[int, ...] = ()
    detector: str | None = None
    task: str | None = None
    """The one task that shows the fault, if the model has tasks."""
    lasted_steps: int = 0
    """How many steps before this one the trouble may have begun."""
    excess: float = 1.0
    """How many times a spike is over its threshold."""
    evidence: tuple[str, ...] = ()
    """What was already tried where the fault was found."""
    may_be_rounding: bool = False
    """Whether the ranks' weights differ for no known reason, and perhaps only in their last bits."""

    @property
    def is_fatal(self) -> bool:
        """Whether training cannot go on as it is. Any other fault has only finite numbers."""
        return self.kind in ("nonfinite", "out_of_range", "broken_weights")

    @property
    def is_nonfinite(self) -> bool:
        return self.detector is None and self.kind in ("nonfinite", "broken_weights")


def numerical_fault(healths: list[Health]) -> Fault | None:
    """Return the first NaN, infinity or invalid probability in the step, in the order of computation."""
    for kind, tensor, what, is_faulty in _CHECKS:
        if ranks := tuple(rank for rank, health in enumerate(healths) if is_faulty(health)):
            by_task = [healths[rank].tasks for rank in ranks]
            tasks = [name for name in by_task[0] if any(is_faulty(own[name]) for own in by_task)]
            task = tasks[0] if len(tasks) == 1 else None
            return Fault(kind=kind, tensor=tensor, what=what + _of_tasks(tasks), ranks=ranks, task=task)
    return None


def _of_tasks(tasks: list[str]) -> str:
    return f" of the task{'s' if len(tasks) > 1 else ''} {', '.join(tasks)}" if tasks else ""


def drift_fault(healths: list[Health]) -> Fault | None:
    """Return the fault if a rank's weights changed between two updates, or differ from the others'."""
    if ranks := tuple(rank for rank, health in enumerate(healths) if health.weights_altered):
        what = "holds weights that changed between two updates"
        return Fault(kind="broken_weights", tensor="weights", what=what, ranks=ranks, detector="drift")
    return ranks_disagree([health.weights_digest for health in healths])


def ranks_disagree(digests: Sequence[Hashable]) -> Fault | None:
    """Return the fault if the ranks' digests differ. It names the ranks outside the majority, if there is one."""
    if len(set(digests)) == 1:
        return None
    common, votes = Counter(digests).most_common(1)[0]
    ranks = tuple(rank for rank, digest in enumerate(digests) if digest != common)
    what = "holds weights that differ from the other ranks'"
    if 2 * votes <= len(digests):
        what, ranks = "ranks hold different weights", ()
    return Fault(
        kind="broken_weights",
        tensor="weights",
        what=what,
        ranks=ranks,
        detector="drift",
        may_be_rounding=True,
    )


_CHECKS: list[tuple[Kind, Tensor, str, Callable[[Health], object]]] = [
    ("broken_weights", "weights", "holds weights that are not finite", lambda h: h.nonfinite_weights),
    (
        "nonfinite",
        "predictions",
        "produced NaN or infinity in predictions",
        lambda h: h.nonfinite_predictions,
    ),
    (
        "out_of_range",
        "predictions",
        "produced probabilities outside 0 to 1",
        lambda h: h.predictions_out_of_range,
    ),
    ("nonfinite", "loss", "produced NaN or infinity in the loss", lambda h: not math.isfinite(h.loss)),
    (
        "nonfinite",
        "gradients",
        "produced NaN or infinity in gradients",
        lambda h: not math.isfinite(h.gradient_norm),
    ),
    ("nonfinite", "weights", "produced NaN or infinity in moving statistics", lambda h: h.nonfinite_state),
]
