"""The distribution of a column of ids."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.profiles.hash_sample import HashSample
from evenkeel.jobs.data.profiles.record import Record
from evenkeel.monitor.common.arrays import Array

# A profile names the ids that make up this share, and at least a few.
_FREQUENT_SHARE, _MIN_NAMED_IDS, _MAX_NAMED_IDS = 0.005, 10, 1024
_MAX_ID_LENGTH = 100
MAX_CATEGORIES = 100


class Ids(Record):
    """The ids that are present."""

    count: int
    frequent: dict[str, int]
    """The most frequent ids, in falling order. A count omits the parts in which its id was not frequent."""
    sample: HashSample
    returning: float = 0.0
    """Of the distinct ids in the last quarter of a part's rows, the share that its first half has too."""
    returning_rows: float = 0.0
    """The share of that quarter's rows whose id the first half has too."""

    @classmethod
    def of(cls, codes: Array, names: pa.Array, hashes: Array, *, names_all: bool = False) -> "Ids | None":
        """Profile ids that are given as positions in `names`, or return None if there are none.

        No code may point to a null, and `names` must be in the order of first appearance. With `names_all`, as for
        labels, rare ids are named too.
        """
        count = len(codes)
        if not count:
            return None
        counts = np.bincount(codes, minlength=len(names))
        used = (counts > 0).nonzero()[0]
        counts = counts[used]
        named = (
            _MAX_NAMED_IDS
            if names_all
            else max(int((counts >= _FREQUENT_SHARE * count).sum()), _MIN_NAMED_IDS)
        )
        top = _largest(counts, named)
        frequent: dict[str, int] = {}
        for name, own in zip(names.take(used[top]).to_pylist(), counts[top].tolist(), strict=True):
            frequent[name[:_MAX_ID_LENGTH]] = frequent.get(name[:_MAX_ID_LENGTH], 0) + own
        is_late = np.zeros(len(names), bool)
        is_late[late := codes[3 * count // 4 :]] = True
        early = codes[: count // 2].max(initial=-1) + 1
        return cls(
            count=count,
            frequent=frequent,
            sample=HashSample.of(hashes[used], counts),
            returning=np.count_nonzero(is_late[:early]) / np.count_nonzero(is_late),
            returning_rows=np.count_nonzero(late < early) / len(late),
        )

    @classmethod
    def merged(cls, parts: Sequence["Ids"]) -> "Ids":
        count = sum(part.count for part in parts)
        frequent: Counter[str] = Counter()
        for part in parts:
            frequent.update(part.frequent)
        return cls(
            count=count,
            frequent=dict(frequent.most_common(_MAX_NAMED_IDS)),
            sample=HashSample.merged([part.sample for part in parts]),
            returning=sum(part.returning * part.count for part in parts) / count,
            returning_rows=sum(part.returning_rows * part.count for part in parts) / count,
        )

    @property
    def mode(self) -> str:
        return max(self.frequent, key=self.frequent.__getitem__)

    @property
    def mode_count(self) -> int:
        return self.frequent[self.mode]

    @property
    def are_categories(self) -> bool:
        """Whether these are a few ids that stay, as countries are, and not ones that come and go, as users do."""
        return self.sample.distinct <= MAX_CATEGORIES and self.returning_rows >= 0.9

    def share(self, name: str) -> float:
        return self.frequent.get(name, 0) / self.count

    def distance(self, other: "Ids") -> float:
        """Return the total variation distance, with all ids that make up less than 1% of both taken as one."""
        names = {
            name for ids in (self, other) for name, own in ids.frequent.items() if 100 * own >= ids.count
        }
        differences = [self.share(name) - other.share(name) for name in sorted(names)]
        return (sum(map(abs, differences)) + abs(sum(differences))) / 2


def _largest(counts: Array, most: int) -> Array:
    """Return the positions of the largest counts, in falling order of count, without sorting them all."""
    # The largest of some of the counts set a floor. `argpartition` is slow where most counts are equal.
    floor = np.sort(counts[:: max(1, len(counts) // (64 * most))])[-most:][0]
    candidates = np.concatenate([(counts > floor).nonzero()[0], (counts == floor).nonzero()[0][:most]])
    return np.asarray(candidates[(-counts[candidates]).argsort(kind="stable")[:most]])
