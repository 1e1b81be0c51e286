"""The experiments that vary the rows of a failing step."""

from dataclasses import dataclass

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.statistics import range_excess
from evenkeel.monitor.health.step_stats import Health
from evenkeel.monitor.recovery.bisection import bisect_rows
from evenkeel.monitor.recovery.protocols import BadRow, IsFaulty, ReplayableStep

NO_ROWS = np.empty(0, np.int64)
# So few rows say nothing about "most": the last batch of an epoch may be one bad row.
_TINY_BATCH_ROWS = 4


@dataclass(frozen=True)
class RowSearch:
    """The result of bisecting a step on all ranks. Its methods are collective."""

    step: ReplayableStep
    comm: Communicator
    is_faulty: IsFaulty
    bad: Array
    """The positions of this rank's rows that fail alone. If the search gave up, these are only some of them."""
    healthy: Array
    rows_in_step: int
    bad_by_rank: list[int]
    is_few: bool
    """Whether some rows fail alone, they are the minority, and the step is healthy without them."""
    most_fail: bool

    @property
    def count(self) -> int:
        return sum(self.bad_by_rank)

    def measure(self, *, is_script: bool) -> list[Health]:
        """Run the bad rows, or the whole step if they are not few, on the loaded weights."""
        # A ranking loss is zero without other rows as negatives. A script's loss is a mean, which they would dilute.
        filler = NO_ROWS if is_script else self.healthy
        return self.comm.all_gather_object(
            self.step.measure(self.bad, filler) if self.is_few else self.step.rerun()
        )

    def still_failing(self) -> tuple[Array, int]:
        """Return this rank's bad rows that also fail on the loaded weights, and how many all ranks have."""
        fails = [self.is_faulty(self.step.measure(row, self.healthy)) for row in self.bad[:, None]]
        return self.bad[np.array(fails, bool)], sum(self.comm.all_gather_object(sum(fails)))

    def outliers(self, sample: Array, least_excess: float) -> tuple[Array, float]:
        """Return this rank's bad rows with an input that far out of range, and the largest excess on any rank."""
        excess = range_excess(self.step.numbers()[self.bad], sample) if len(self.bad) else np.zeros(0)
        return self.bad[excess >= least_excess], max(
            self.comm.all_gather_object(float(excess.max(initial=0)))
        )

    def describe(self, rows: Array) -> tuple[BadRow, ...]:
        found = self.comm.all_gather_object(self.step.describe_rows(rows, self.healthy, self.is_faulty))
        # Several ranks may have read the same row as a negative.
        return tuple({(row.key, row.file, row.line): row for own in found for row in own}.values())

    def find_origin(self) -> str | None:
        """Return the first op that is not finite, on the first rank that has one."""
        suspects = self.bad[:1] if len(self.bad) else np.arange(0 if self.count else self.step.size)
        mine = self.step.find_nonfinite_op(suspects, self.healthy) if len(suspects) else None
        return next(filter(None, self.comm.all_gather_object(mine)), None)


def search_rows(
    step: ReplayableStep,
    is_faulty: IsFaulty,
    comm: Communicator,
    max_share: float,
    *,
    is_first_step: bool = False,
) -> RowSearch:
    """Bisect each rank's rows. A rank gives up when over `max_share` of its rows fail, and over eight. Collective."""
    bad, healthy, is_complete, most_fail = NO_ROWS, np.arange(step.size), True, False
    if is_faulty(step.rerun()):
        found = bisect_rows(
            step.size,
            lambda rows, filler: is_faulty(step.measure(rows, filler)),
            max(8, int(max_share * step.size)),
        )
        bad, healthy, most_fail = found.bad, found.healthy, found.most_fail
        is_complete = found.is_complete and not is_faulty(step.measure(healthy, NO_ROWS))
    sizes, counts, completes, mosts = zip(
        *comm.all_gather_object((step.size, len(bad), is_complete, most_fail)), strict=True
    )
    most_fail = any(mosts) or (2 * sum(counts) > sum(sizes) > (0 if is_first_step else _TINY_BATCH_ROWS))
    is_few = all(completes) and any(counts) and not most_fail
    return RowSearch(step, comm, is_faulty, bad, healthy, sum(sizes), list(counts), is_few, most_fail)
