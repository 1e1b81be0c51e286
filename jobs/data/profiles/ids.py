"""The distribution of a column of ids."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.profiles.hash_sample import HashSample
from evenkeel.jobs.data.profiles.record import Record
from evenkeel.monitor.common.arrays import Array

FREQUENT_IDS = 128
_MAX_ID_LENGTH = 100


class Ids(Record):
    """The ids that are present."""

    count: int
    frequent: dict[str, int]
    """The most frequent ids, in falling order. A count leaves out the parts in which its id was not among those."""
    sample: HashSample
    returning: float = 0.0
    """Of the distinct ids in the last quarter of a part's rows, the share that its first half has too."""

    @classmethod
    def of(
        cls, codes: Array, names: pa.Array, hashes: Array, most_frequent: int = FREQUENT_IDS
    ) -> "Ids | None":
        """Profile ids that are given as positions in `names`, or return None if there are none.

        No code may point to a null, and `names` must be in the order of first appearance.
        """
        count = len(codes)
        if not count:
            return None
        counts = np.bincount(codes, minlength=len(names))
        used = np.flatnonzero(counts)
        # An id that is less frequent than this cannot be among the most frequent.
        least = np.sort(counts[:: max(1, len(counts) // (16 * most_frequent))])[-most_frequent:][0]
        top = np.concatenate([np.flatnonzero(counts > least), used[counts[used] == least][:most_frequent]])
        top = top[np.argsort(-counts[top], kind="stable")[:most_frequent]]
        frequent: Counter[str] = Counter()
        for name, own in zip(names.take(top).to_pylist(), counts[top].tolist(), strict=True):
            frequent[name[:_MAX_ID_LENGTH]] += own
        is_late = np.zeros(len(names), bool)
        is_late[codes[3 * count // 4 :]] = True
        early = codes[: count // 2].max(initial=-1) + 1
        return cls(
            count=count,
            frequent=dict(frequent.most_common()),
            sample=HashSample.of(hashes[used], counts[used]),
            returning=np.count_nonzero(is_late[:early]) / np.count_nonzero(is_late),
        )

    @classmethod
    def merged(cls, parts: Sequence["Ids"]) -> "Ids":
        count = sum(part.count for part in parts)
        frequent: Counter[str] = Counter()
        for part in parts:
            frequent.update(part.frequent)
        return cls(
            count=count,
            frequent=dict(frequent.most_common(max(FREQUENT_IDS, *(len(part.frequent) for part in parts)))),
            sample=HashSample.merged([part.sample for part in parts]),
            returning=sum(part.returning * part.count for part in parts) / count,
        )

    @property
    def mode(self) -> str:
        return next(iter(self.frequent))

    @property
    def mode_count(self) -> int:
        return self.frequent[self.mode]

    def share(self, name: str) -> float:
        return self.frequent.get(name, 0) / self.count

    def distance(self, other: "Ids") -> float:
        """Return the total variation distance, with all ids that make up less than 1% of both taken as one."""
        names = {
            name for ids in (self, other) for name, own in ids.frequent.items() if 100 * own >= ids.count
        }
        differences = [self.share(name) - other.share(name) for name in sorted(names)]
        return (sum(map(abs, differences)) + abs(sum(differences))) / 2
