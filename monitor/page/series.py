"""One quantity over a whole run, in bounded memory, with the segments that rollbacks discarded."""

from itertools import pairwise

from evenkeel.monitor.journal.events import Record
from evenkeel.monitor.page.buckets import Bucket, downsample

MAX_KEPT = 600
MAX_DISCARDED = 300
_MAX_SEGMENTS = 40
# The newest windows are not pooled, because rollbacks cut there and users look there.
_RECENT = 128
_OLDER_CELLS = 400
_DISCARDED_CELLS = MAX_DISCARDED - 2 * _MAX_SEGMENTS


class Series(Record):
    """Old steps lose resolution, but no lowest or highest value is ever dropped."""

    kept: list[Bucket] = []
    discarded: list[list[Bucket]] = []

    def add(self, bucket: Bucket) -> None:
        if self.kept and self.kept[-1].first == self.kept[-1].last == bucket.first == bucket.last:
            # A resumed run may evaluate the step that it resumed from once more.
            self.kept.pop()
        self.roll_back_to(bucket.first - 1)
        self.kept.append(bucket)
        if len(self.kept) > MAX_KEPT:
            older = self.kept[:-_RECENT]
            self.kept[:-_RECENT] = downsample(older, _span(older) // _OLDER_CELLS + 1)

    def roll_back_to(self, step: int) -> None:
        segment: list[Bucket] = []
        while self.kept and self.kept[-1].last > step:
            segment.insert(0, self.kept.pop())
        if not segment:
            return
        if (cut := segment[0]).first <= step:
            self.kept.append(cut.slice_steps(cut.first, step))
            segment[0] = cut.slice_steps(step + 1, cut.last)
        self.discarded.append(segment)
        if len(self.discarded) > _MAX_SEGMENTS:
            self._merge_closest_segments()
        if sum(map(len, self.discarded)) > MAX_DISCARDED:
            steps = sum(map(_span, self.discarded)) // _DISCARDED_CELLS + 1
            self.discarded = [downsample(segment, steps) for segment in self.discarded]

    def _merge_closest_segments(self) -> None:
        self.discarded.sort(key=lambda segment: segment[0].first)
        gaps = [later[0].first - earlier[-1].last for earlier, later in pairwise(self.discarded)]
        at = gaps.index(min(gaps))
        joined = sorted(self.discarded[at] + self.discarded[at + 1], key=lambda bucket: bucket.first)
        self.discarded[at : at + 2] = [joined]


def _span(buckets: list[Bucket]) -> int:
    return buckets[-1].first - buckets[0].first + 1
