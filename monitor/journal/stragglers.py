"""The rule for a straggler: a rank that is alive but keeps the others waiting.

`RunState` applies it to each window of steps. The notice, the metric and its alert all read the result.
"""

from statistics import median

from evenkeel.monitor.journal.events import Notice, Record, Steps

_MIN_SLOWDOWN = 2.0
# One long pause does not make a straggler, and neither does a lag that costs next to nothing.
_MIN_WINDOWS, _MIN_LOST_SECONDS = 3, 2.0


class SlowRank(Record):
    """Totals over the consecutive windows in which a rank was slow. Busy time is data and compute time."""

    rank: int
    windows: int = 0
    steps: int = 0
    data_seconds: float = 0.0
    busy_seconds: float = 0.0
    others_seconds: float = 0.0

    @property
    def is_straggler(self) -> bool:
        return self.windows >= _MIN_WINDOWS and self.busy_seconds - self.others_seconds >= _MIN_LOST_SECONDS

    @property
    def slowdown(self) -> float:
        return self.busy_seconds / self.others_seconds

    def to_notice(self, step: int, hosts: list[str]) -> Notice:
        host = f" ({hosts[self.rank]})" if self.rank < len(hosts) else ""
        own, others = (1000 * seconds / self.steps for seconds in (self.busy_seconds, self.others_seconds))
        advice = (
            "It waits for its rows: look at the disk under that host's data cache."
            if self.data_seconds > self.busy_seconds / 2
            else "It computes slowly: look for other work on that host, or a throttled processor."
        )
        message = (
            f"step {step}: rank {self.rank}{host} is a straggler. "
            f"It takes {own:,.0f} ms a step and the others {others:,.0f} ms. {advice}"
        )
        return Notice(message=message, detector="straggler", step=step, rank=self.rank)


def update_slow_ranks(slow_ranks: dict[int, SlowRank], window: Steps) -> dict[int, SlowRank]:
    """Return the ranks that were busy for over twice the median of the others in this window, with totals."""
    busy = [
        data + compute for data, compute in zip(window.data_seconds, window.compute_seconds, strict=False)
    ]
    # For any rank above the median, leaving out the slowest rank gives the same median as leaving out itself.
    others = median(sorted(busy)[:-1] or [0.0])
    # A rank without rows is quick for another reason.
    if others <= 0 or None in window.loss_mean:
        return {}
    updated = {}
    for rank, seconds in enumerate(busy):
        if seconds > _MIN_SLOWDOWN * others:
            before = slow_ranks.get(rank) or SlowRank(rank=rank)
            updated[rank] = SlowRank(
                rank=rank,
                windows=before.windows + 1,
                steps=before.steps + window.last - window.first + 1,
                data_seconds=before.data_seconds + window.data_seconds[rank],
                busy_seconds=before.busy_seconds + seconds,
                others_seconds=before.others_seconds + others,
            )
    return updated
