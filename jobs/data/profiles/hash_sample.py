"""A bottom-k sketch: the distinct values with the smallest hashes, and how often each occurs.

Every sample picks the same values, so samples merge exactly, and show which of one set's values another set has.
"""

from collections.abc import Sequence

import numpy as np

from evenkeel.jobs.data.profiles.record import Counts, Hashes, Record
from evenkeel.monitor.common.arrays import Array

SAMPLE_SIZE = 4096
_LARGEST_HASH = 2**64 - 1


class HashSample(Record):
    hashes: Hashes
    """In rising order."""
    counts: Counts
    limit: int = _LARGEST_HASH
    """The sample has every value whose hash is not above this."""

    @classmethod
    def of(cls, hashes: Array, counts: Array | None = None, limit: int = _LARGEST_HASH) -> "HashSample":
        """Sample values by their hashes, which may repeat. Each counts once, unless `counts` is given."""
        # Sorting only the lowest hashes is enough, unless they repeat so often that they fill no sample.
        cut = min(limit, _LARGEST_HASH * 5 * SAMPLE_SIZE // max(4 * len(hashes), 1))
        while True:
            low = slice(None) if cut == _LARGEST_HASH else (hashes <= np.uint64(cut)).nonzero()[0]
            distinct, totals = _sum_by_hash(hashes[low], None if counts is None else counts[low])
            if len(distinct) > SAMPLE_SIZE:
                kept = slice(SAMPLE_SIZE)
                return cls(hashes=distinct[kept], counts=totals[kept], limit=int(distinct[SAMPLE_SIZE - 1]))
            if cut == limit:
                return cls(hashes=distinct, counts=totals, limit=limit)
            cut = min(limit, 4 * cut)

    @classmethod
    def merged(cls, samples: Sequence["HashSample"]) -> "HashSample":
        hashes = np.concatenate([sample.hashes for sample in samples])
        counts = np.concatenate([sample.counts for sample in samples])
        return cls.of(hashes, counts, min(sample.limit for sample in samples))

    @property
    def distinct(self) -> int:
        """The number of distinct values. It is exact up to the sample's size, and beyond it within about 2%."""
        return round(len(self.hashes) * _LARGEST_HASH / self.limit)

    def overlap(self, other: "HashSample") -> tuple[int, int]:
        """Return how many of these values the other set has too, and for how many of them its sample can tell."""
        own = self.hashes[: np.searchsorted(self.hashes, np.uint64(other.limit), "right")]
        if not len(other.hashes):
            return 0, len(own)
        nearest = other.hashes.take(np.searchsorted(other.hashes, own), mode="clip")
        return int(np.count_nonzero(nearest == own)), len(own)


def _sum_by_hash(hashes: Array, counts: Array | None) -> tuple[Array, Array]:
    if counts is None:
        hashes, counts = np.sort(hashes), np.ones(len(hashes), np.int64)
    else:
        order = hashes.argsort()
        hashes, counts = hashes[order], counts[order]
    differs = hashes[1:] != hashes[:-1]
    if differs.all():
        return hashes, counts
    firsts = np.concatenate([[0], differs.nonzero()[0] + 1])
    return hashes[firsts], np.add.reduceat(counts, firsts)
