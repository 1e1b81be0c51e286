"""Features as fitted to the training rows, and where each one lies in a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from evenkeel.jobs.spec.features import FeatureKind, Tokens
from evenkeel.monitor.common.arrays import Array

PADDING_ROW, UNKNOWN_ROW, FIRST_ID_ROW = 0, 1, 2


@dataclass(frozen=True, kw_only=True)
class Feature:
    name: str
    kind: FeatureKind
    """The kind as the model sees it: a text is `ids`, and a number with buckets is an `id`."""
    tokens: Tokens | None = None
    """The unit of tokenization, if this is a text."""
    width: int = 1
    table: str | None = None
    vocabulary_size: int | None = None
    """The number of rows in the embedding table: padding, the unknown id, then the ids of the vocabulary."""
    is_hashed: bool = False
    """If true, an id's row is `FIRST_ID_ROW` plus its hash modulo the number of buckets."""
    boundaries: Sequence[float] | None = None
    """The bucket boundaries. A number's row is `FIRST_ID_ROW` plus how many of these are not above it."""
    dim: int | None = None
    pooling: str = "mean"
    is_weighted: bool = False
    """Whether each id of the list comes with a weight, by which it is pooled."""
    signed_log: bool = False
    mean: Sequence[float] = ()
    """The value imputed for a missing number. Like `center` and `scale`, it applies after the signed log."""
    center: Sequence[float] = ()
    scale: Sequence[float] = ()
    constants: Sequence[float | None] = field(default_factory=list)
    """For each number that had just one value in training, that value, after the signed log.

    The model has not learned what another would mean, so it gets this one whatever the input holds.
    """

    @property
    def has_ids(self) -> bool:
        return self.table is not None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's value, as the model gets it."""
        list_shape = (self.width,) if self.kind in ("ids", "numbers") else ()
        if self.dim is None:
            return list_shape
        return (*list_shape, self.dim) if self.pooling == "none" else (self.dim,)

    def bucketize(self, raw: Array) -> Array:
        buckets = np.searchsorted(np.asarray(self.boundaries, np.float32), raw, side="right")
        return np.where(np.isnan(raw), UNKNOWN_ROW, FIRST_ID_ROW + buckets)

    def normalize(self, raw: Array) -> Array:
        values = signed_log(raw) if self.signed_log else raw.astype(np.float64)
        is_missing = np.isnan(values)
        if self.constants:
            constants = np.array(self.constants, float)
            values = np.where(np.isnan(constants), values, constants)
        values = np.where(is_missing, self.mean, values)
        normalized: Array = (values - self.center) / self.scale
        return normalized


def signed_log(values: Array) -> Array:
    logs: Array = np.sign(values) * np.log1p(np.abs(values, dtype=np.float64))
    return logs


class Layout:
    """Ids lie side by side in one matrix, numbers in another, and looked-up embeddings in a third.

    The weights of a list's ids follow those ids, as the bits of float32 numbers, so that whatever moves or compares
    a row's ids does the same to their weights.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = {feature.name: feature for feature in features}
        self.columns: dict[str, slice] = {}
        """Where each feature's ids or numbers are."""
        self.spans: dict[str, slice] = {}
        """The same, with the weights of the ids."""
        widths = {True: 0, False: 0}
        for feature in features:
            start = widths[feature.has_ids]
            widths[feature.has_ids] += feature.width * (2 if feature.is_weighted else 1)
            self.spans[feature.name] = slice(start, widths[feature.has_ids])
            self.columns[feature.name] = slice(start, start + feature.width)
        self.id_width, self.number_width = widths[True], widths[False]
        self.embedded: dict[str, slice] = {}
        self.embedded_width = 0
        for feature in (feature for feature in features if feature.dim):
            start, self.embedded_width = self.embedded_width, self.embedded_width + math.prod(feature.shape)
            self.embedded[feature.name] = slice(start, self.embedded_width)


@dataclass(frozen=True, slots=True)
class Rows:
    """Rows ready for a model. A key is the row's ordinal in its set."""

    keys: Array
    ids: Array
    numbers: Array
    labels: Array
    """The number of each row's class, or -1 for a row without a label."""
    weights: Array

    @classmethod
    def blank(cls, layout: Layout, size: int) -> "Rows":
        return cls(
            keys=np.zeros(size, np.int64),
            ids=np.zeros((size, layout.id_width), np.int32),
            numbers=np.zeros((size, layout.number_width), np.float32),
            labels=np.zeros(size, np.float32),
            weights=np.zeros(size, np.float32),
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, which: Array | slice) -> "Rows":
        return Rows(
            self.keys[which], self.ids[which], self.numbers[which], self.labels[which], self.weights[which]
        )

    def without(self, keys: Array) -> "Rows":
        """Return the rows whose keys are not in `keys`, which must be sorted."""
        if not len(keys):
            return self
        is_dropped = keys[np.minimum(np.searchsorted(keys, self.keys), len(keys) - 1)] == self.keys
        return self[~is_dropped] if is_dropped.any() else self

    def cells(self, layout: Layout, name: str) -> Array:
        """Return a view of one feature's columns, with the weights that its ids may have."""
        return (self.ids if layout.features[name].has_ids else self.numbers)[:, layout.spans[name]]
