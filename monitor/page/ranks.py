"""The rows of the page's table of ranks, from the latest window of steps."""

from dataclasses import dataclass
from itertools import zip_longest

from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.page.charts import MAX_RANK_CURVES

_SLOWEST = 8


@dataclass(frozen=True)
class RankRow:
    rank: int
    host: str
    loss: float | None
    gradient_norm: float | None
    memory_bytes: int | None
    # Data, compute and waiting, in seconds a step.
    split: tuple[float, float, float]


def build_rank_rows(state: RunState) -> list[RankRow]:
    """Return a row for every rank, or for the slowest ones if there are many."""
    window = state.window
    if window is None:
        return []
    steps = max(window.last - window.first + 1, 1)
    columns = zip_longest(
        state.hosts[: len(window.loss_mean)],
        window.loss_mean,
        window.gradient_norm_mean,
        window.memory_bytes,
        zip(window.data_seconds, window.compute_seconds, window.wait_seconds, strict=False),
    )
    rows = []
    for rank, (host, loss, norm, memory, seconds) in enumerate(columns):
        data, compute, wait = (part / steps for part in seconds or (0, 0, 0))
        rows.append(RankRow(rank, host or "", loss, norm, memory, (data, compute, wait)))
    if len(rows) <= MAX_RANK_CURVES:
        return rows
    return sorted(rows, key=lambda row: -sum(row.split[:2]))[:_SLOWEST]
