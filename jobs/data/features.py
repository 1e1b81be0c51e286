"""Features as fitted to the training rows, and where each one lies in a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from evenkeel.jobs.spec.features import FeatureKind, Tokens
from evenkeel.jobs.spec.tasks import TaskLoss
from evenkeel.monitor.common.arrays import Array

PADDING_ROW, UNKNOWN_ROW, FIRST_ID_ROW = 0, 1, 2
_LEAST_MEAN = 1e-4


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
    serving_value: float | None = None
    """What the model gets outside training, if it has no column there: an embedding row, or a normalised number."""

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


@dataclass(frozen=True, kw_only=True)
class Task:
    """A task as fitted to the training rows."""

    name: str
    loss: TaskLoss
    weight: float = 1.0
    mean: float = 0.5
    """The mean label, from which the model starts."""
    deviation: float = 1.0
    """The standard deviation of a regression's labels. It is zero if they were all alike."""
    loss_unit: float | None = None
    """A regression's loss is divided by the square of this, if it is normalised."""
    delta: float | None = None
    """The error from which the Huber loss is linear."""

    @property
    def is_binary(self) -> bool:
        return self.loss == "logistic"

    @property
    def output_unit(self) -> float:
        """The usual size of the model's output, which is a logit, a prediction of the label, or the log of a mean."""
        return (self.deviation or 1.0) if self.loss in ("mse", "huber") else 1.0

    @property
    def output_offset(self) -> float:
        return self.mean if self.loss in ("mse", "huber") else 0.0

    @property
    def initial_bias(self) -> float:
        """The bias with which a head predicts the mean label, before `output_unit` and `output_offset` apply."""
        if self.is_binary:
            share = min(max(self.mean, _LEAST_MEAN), 1 - _LEAST_MEAN)
            return math.log(share / (1 - share))
        return math.log(max(self.mean, _LEAST_MEAN)) if self.loss == "poisson" else 0.0


class Layout:
    """Ids lie side by side in one matrix, numbers in another, and looked-up embeddings in a third.

    The weights of a list's ids follow those ids, as the bits of float32 numbers, so that whatever moves or compares
    a row's ids does the same to their weights. For the same reason, the labels of the tasks follow the numbers.
    """

    def __init__(self, features: Sequence[Feature], tasks: Sequence[Task] = ()) -> None:
        self.tasks = {task.name: task for task in tasks}
        self.features = {feature.name: feature for feature in features}
        self.columns: dict[str, slice] = {}
        """Where each feature's ids or numbers are."""
        self.spans: dict[str, slice] = {}
        """Where each feature's ids or numbers are, together with the weights of its ids."""
        widths = {True: 0, False: 0}
        for feature in features:
            start = widths[feature.has_ids]
            widths[feature.has_ids] += feature.width * (2 if feature.is_weighted else 1)
            self.spans[feature.name] = slice(start, widths[feature.has_ids])
            self.columns[feature.name] = slice(start, start + feature.width)
        self.id_width, self.number_width = widths[True], widths[False] + len(tasks)
        self.task_labels = slice(widths[False], self.number_width)
        """Where the tasks' labels are among the numbers. A row that a task does not learn from has NaN."""
        self.task_of_label = {f"(label of {name})": name for name in self.tasks}
        """The names by which `spans` has the tasks' labels, which no feature can have."""
        for start, name in enumerate(self.task_of_label, widths[False]):
            self.spans[name] = slice(start, start + 1)
        self.serving_values = {f.name: f.serving_value for f in features if f.serving_value is not None}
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
        """Return a view of one feature's columns, with the weights that its ids may have, or of a task's label."""
        has_ids = name in layout.features and layout.features[name].has_ids
        return (self.ids if has_ids else self.numbers)[:, layout.spans[name]]

    def as_served(self, layout: Layout) -> "Rows":
        """Return the rows with each feature that only training reads set to its serving value."""
        if not layout.serving_values:
            return self
        rows = replace(self, ids=self.ids.copy(), numbers=self.numbers.copy())
        for name, value in layout.serving_values.items():
            rows.cells(layout, name)[:] = value
        return rows
