"""One quantity over a whole run, in bounded memory, with the stretches that the run went back on."""

from itertools import pairwise

from evenkeel.monitor.journal.events import Record
from evenkeel.monitor.page.buckets import Bucket, coarsened

MOST_KEPT = 600
MOST_DISCARDED = 300
_MOST_STRETCHES = 40
# The newest windows stay as they came: a rollback cuts there, and a live reader looks there.
_RECENT = 128
_OLDER_CELLS = 400
_DISCARDED_CELLS = MOST_DISCARDED - 2 * _MOST_STRETCHES


class Series(Record):
    """Old steps lose resolution, but no lowest or highest value is ever dropped."""

    kept: list[Bucket] = []
    discarded: list[list[Bucket]] = []

    def add(self, bucket: Bucket) -> None:
        if self.kept and self.kept[-1].first == self.kept[-1].last == bucket.first == bucket.last:
            # A resumed run may evaluate the step that it resumed from once more.
            self.kept.pop()
        self.go_back_to(bucket.first - 1)
        self.kept.append(bucket)
        if len(self.kept) > MOST_KEPT:
            older = self.kept[:-_RECENT]
            self.kept[:-_RECENT] = coarsened(older, _span(older) // _OLDER_CELLS + 1)

    def go_back_to(self, step: int) -> None:
        stretch: list[Bucket] = []
        while self.kept and self.kept[-1].last > step:
            stretch.insert(0, self.kept.pop())
        if not stretch:
            return
        if (cut := stretch[0]).first <= step:
            self.kept.append(cut.part(cut.first, step))
            stretch[0] = cut.part(step + 1, cut.last)
        self.discarded.append(stretch)
        if len(self.discarded) > _MOST_STRETCHES:
            self._join_closest_stretches()
        if sum(map(len, self.discarded)) > MOST_DISCARDED:
            steps = sum(map(_span, self.discarded)) // _DISCARDED_CELLS + 1
            self.discarded = [coarsened(stretch, steps) for stretch in self.discarded]

    def _join_closest_stretches(self) -> None:
        self.discarded.sort(key=lambda stretch: stretch[0].first)
        gaps = [later[0].first - earlier[-1].last for earlier, later in pairwise(self.discarded)]
        at = gaps.index(min(gaps))
        joined = sorted(self.discarded[at] + self.discarded[at + 1], key=lambda bucket: bucket.first)
        self.discarded[at : at + 2] = [joined]


def _span(buckets: list[Bucket]) -> int:
    return buckets[-1].first - buckets[0].first + 1
