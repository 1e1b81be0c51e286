"""What a sample shows: how well one column predicts the label, and what a simple baseline reaches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.features import signed_log
from evenkeel.jobs.data.inspect.drafting.columns import Guess
from evenkeel.jobs.data.inspect.drafting.sample import ColumnSample
from evenkeel.jobs.data.order import hash_integers
from evenkeel.jobs.data.profiles.label_auc import LabelSample
from evenkeel.monitor.common.arrays import Array

TOP_K = 10

_HELD_OUT = 0.25
_MAX_PRODUCTS, _STEPS = 1 << 20, 50
_RANKED_PAIRS, _MAX_TOKENS = 1000, 8192
_STANDARD_ERRORS, _RANGES = 3, 8
_TRIED_ITEMS, _BY_CHANCE = 128, 1e-9


@dataclass(frozen=True)
class Baseline:
    """A simple model's result on sampled rows that it was not fitted to."""

    name: str
    metric: str
    value: float
    chance: float
    """The metric of a model that has learned nothing."""
    spread: float
    """The standard error of `chance` on one row. On n rows it is this over the root of n."""
    rows: int

    def above_chance(self, rows: float) -> float:
        """Return the value that chance hardly ever reaches on so many rows."""
        return float(self.chance + _STANDARD_ERRORS * self.spread / np.sqrt(max(rows, 1)))

    @property
    def has_learned(self) -> bool:
        return self.value > self.above_chance(self.rows)


@dataclass(frozen=True)
class _Sparse:
    """The entries of a matrix with one row for each sampled row."""

    rows: Array
    columns: Array
    values: Array

    @property
    def width(self) -> int:
        return int(self.columns.max(initial=0)) + 1


def label_aucs(column: ColumnSample, guess: Guess, classes: Array, most: int = 5) -> list[float]:
    """Return how well the column alone tells each of the commonest classes from the others. -1 is no class."""
    aucs = []
    for sample, is_own in _label_samples(classes, most):
        if guess.kind == "number" and column.numbers is not None:
            # Bins blur a threshold, which the plain order of the numbers shows.
            ordered = _ordered_auc(column.numbers[sample.rows], is_own)
            aucs.append(max(sample.auc_of_numbers(column.numbers), ordered))
        elif guess.kind in ("ids", "numbers"):
            best_item = _best_item_auc(_encode(column, guess), len(classes), sample.rows, is_own)
            aucs.append(max(sample.auc_of_codes(column.codes), best_item))
        else:
            aucs.append(sample.auc_of_codes(column.codes))
    return aucs


def _best_item_auc(cells: _Sparse, size: int, rows: Array, is_positive: Array) -> float:
    """Return the highest AUC of one position in a vector, or of one of the commonest ids in a list."""
    positions = np.full(size, -1)
    positions[rows] = np.arange(len(rows))
    is_sampled = positions[cells.rows] >= 0
    at, items, values = positions[cells.rows[is_sampled]], cells.columns[is_sampled], cells.values[is_sampled]
    commonest = np.argsort(-np.bincount(items), kind="stable")[:_TRIED_ITEMS]
    by_item = (np.bincount(at[items == own], values[items == own], len(rows)) for own in commonest)
    return max((_ordered_auc(own, is_positive) for own in by_item), default=0.5)


def implies_positive(column: ColumnSample, classes: Array) -> bool:
    """Return whether a number or a flag is set in positive rows alone, and in too many of them for chance."""
    values = column.read_numbers("label") if column.is_yes_or_no else column.numbers
    if values is None or classes.max() != 1:
        return False
    found = classes[(values > 0) & (classes >= 0)]
    return bool(found.all() and np.mean(classes[classes >= 0]) ** len(found) < _BY_CHANCE)


def gain_as_ids(column: ColumnSample, classes: Array) -> float:
    """Return how much higher the AUC of a column's exact numbers is than that of their order or of a few ranges."""
    assert column.numbers is not None
    sample, is_own = next(_label_samples(classes, 1))
    ranks = np.unique(column.numbers, return_inverse=True)[1]
    ranges = np.where(np.isnan(column.numbers), _RANGES, ranks * _RANGES // (ranks.max() + 1))
    by_size = max(sample.auc_of_codes(ranges), _ordered_auc(column.numbers[sample.rows], is_own))
    return sample.auc_of_codes(column.codes) - by_size


def _label_samples(classes: Array, most: int) -> Iterator[tuple[LabelSample, Array]]:
    """Yield, for each of the commonest classes, a balanced sample and which of its rows are of that class."""
    counts, hashes = np.bincount(classes[classes >= 0]), hash_integers(np.arange(len(classes)), 0)
    for own in np.argsort(-counts)[: 1 if len(counts) == 2 else most]:
        sample = LabelSample(classes == own, (classes >= 0) & (classes != own), hashes)
        yield sample, classes[sample.rows] == own


def _ordered_auc(numbers: Array, is_positive: Array) -> float:
    return 0.5 + abs(_auc(np.nan_to_num(numbers), is_positive) - 0.5)


def logistic_regression(
    features: list[tuple[ColumnSample, Guess]], classes: Array, groups: Array
) -> Baseline:
    """Fit a linear model to the one-hot ids and the standardised numbers. The rows of a group stay on one side."""
    count, parts = int(classes.max()) + 1, [_encode(*feature) for feature in features]
    share = _MAX_PRODUCTS / (sum(len(part.rows) for part in parts) * (count - 1) + 1)
    is_used = (classes >= 0) & (
        np.random.default_rng(0).random(len(classes)) < max(share, 500 / len(classes))
    )
    is_held = _hold_out(groups)
    starts = np.cumsum([0, *(part.width for part in parts)])
    rows = np.concatenate([part.rows for part in parts])
    columns = np.concatenate([part.columns + start for part, start in zip(parts, starts, strict=False)])
    values = np.concatenate([part.values for part in parts])

    def select(mask: Array) -> _Sparse:
        kept = mask[rows]
        return _Sparse((np.cumsum(mask) - 1)[rows[kept]], columns[kept], values[kept])

    train, test = is_used & ~is_held, is_used & is_held
    inputs, held, truth = select(train), select(test), classes[test]
    targets = [1] if count == 2 else range(count)
    logits = [
        _fit_and_predict(inputs, classes[train] == own, held, len(truth), starts[-1]) for own in targets
    ]
    if count == 2:
        return _auc_baseline("logistic regression", logits[0], truth)
    accuracy = float(np.sum(np.argmax(logits, axis=0) == truth)) / max(len(truth), 1)
    majority = float(np.bincount(classes[classes >= 0]).max() / np.sum(classes >= 0))
    return _share_baseline("logistic regression", "accuracy", accuracy, majority, len(truth))


def popularity(items: ColumnSample) -> Baseline:
    """Recommend the same most frequent items to everyone."""
    codes = items.codes[items.codes > 0]
    is_held, top_k = _hold_out(np.arange(len(codes))), choose_top_k(len(items.ids))
    top = np.argsort(-np.bincount(codes[~is_held]), kind="stable")[:top_k]
    recall = float(np.isin(codes[is_held], top).sum() / max(is_held.sum(), 1))
    return _share_baseline("popularity", f"recall_at_{top_k}", recall, top_k / len(items.ids), is_held.sum())


def overlap_ranking(query: ColumnSample, item: ColumnSample, kind: str) -> Baseline:
    """Rank the items of some rows for each of their queries, by the cosine of their tokens or vectors."""
    distinct = np.unique(item.codes, return_index=True)[1] if item.ids else np.arange(len(item.cells))
    rows = np.random.default_rng(0).permutation(distinct)[:_RANKED_PAIRS]
    queries, items = _unit_vectors(query, item, kind, rows)
    cosines, top_k = queries @ items.T, choose_top_k(len(distinct))
    ranks = (cosines >= np.diag(cosines)[:, None]).sum(axis=1)
    # A rank among these rows is scaled up to one among all of the sample's items.
    recall = float(np.mean((ranks - 0.5) * len(distinct) / len(rows) <= top_k))
    name = "token overlap" if kind == "text" else "the cosine of the vectors"
    return _share_baseline(name, f"recall_at_{top_k}", recall, top_k / len(distinct), len(rows))


def overlap_auc(query: ColumnSample, item: ColumnSample, classes: Array) -> Baseline:
    """Predict a pair's label by the cosine of its two texts."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(classes >= 0))[: 2 * _RANKED_PAIRS]
    queries, items = _unit_vectors(query, item, "text", rows)
    return _auc_baseline("token overlap", np.einsum("ij,ij->i", queries, items), classes[rows])


def choose_top_k(items: int) -> int:
    return TOP_K if items >= 5 * TOP_K else 1


def _hold_out(groups: Array) -> Array:
    return np.asarray(np.random.default_rng(1).random(groups.max(initial=0) + 1)[groups] < _HELD_OUT)


def _share_baseline(name: str, metric: str, value: float, chance: float, rows: int) -> Baseline:
    return Baseline(name, metric, value, chance, float(np.sqrt(chance * (1 - chance))), int(rows))


def _auc_baseline(name: str, scores: Array, classes: Array) -> Baseline:
    rate = (np.sum(classes == 1) + 0.5) / (len(classes) + 1)
    spread = float(1 / np.sqrt(12 * rate * (1 - rate)))
    return Baseline(name, "auc", _auc(scores, classes == 1), 0.5, spread, len(classes))


def _auc(scores: Array, is_positive: Array) -> float:
    negatives, positives = np.sort(scores[~is_positive]), scores[is_positive]
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.sum() / (2 * pairs)) if (pairs := len(negatives) * len(positives)) else 0.5


def _encode(column: ColumnSample, guess: Guess) -> _Sparse:
    size, kind = len(column.cells), guess.kind
    if kind == "id":
        return _Sparse(np.arange(size), column.codes, np.ones(size))
    if kind == "number":
        missing = (str(guess.options["missing"]),) if "missing" in guess.options else ()
        numbers = np.asarray(
            column.read_numbers("number", missing=missing) if missing else column.numbers, float
        )
        if "normalize" in guess.options:
            numbers = signed_log(numbers)
        return _standardize(np.arange(size), np.zeros(size, int), numbers)
    options = {"tokens": "words", "lowercase": True} if kind == "text" else {}
    lists = column.read_as(kind, separator=guess.options.get("separator", ""), **options)
    assert lists is not None
    offsets = lists.offsets.to_numpy()
    lengths, items = np.diff(offsets), lists.flatten()
    rows = np.repeat(np.arange(size), lengths)
    if kind == "numbers":
        return _standardize(rows, np.arange(len(rows)) - offsets[rows], items.to_numpy().astype(float))
    weights = 1 / np.sqrt(lengths[rows])
    if pa.types.is_map(column.cells.type):
        weights = column.weights / (np.abs(column.weights).mean() or 1)
    return _Sparse(rows, pc.dictionary_encode(items).indices.fill_null(0).to_numpy(), weights)


def _standardize(rows: Array, columns: Array, values: Array) -> _Sparse:
    rows, columns, values = (array[~np.isnan(values)] for array in (rows, columns, values))
    counts = np.maximum(np.bincount(columns), 1)
    values = values - (np.bincount(columns, values) / counts)[columns]
    deviations = np.sqrt(np.bincount(columns, values**2) / counts)
    return _Sparse(rows, columns, values / np.where(deviations > 0, deviations, 1)[columns])


def _fit_and_predict(train: _Sparse, labels: Array, test: _Sparse, test_rows: int, width: int) -> Array:
    """Minimise the log loss under a unit L2 penalty, by Adam on all rows at once. Return the test rows' logits."""
    weights, mean, square = np.zeros((3, width + 1))
    weights[-1] = np.log((labels.sum() + 0.5) / ((~labels).sum() + 0.5))

    def predict(inputs: _Sparse, rows: int) -> Array:
        return np.asarray(
            np.bincount(inputs.rows, weights[inputs.columns] * inputs.values, rows) + weights[-1]
        )

    for step in range(1, _STEPS + 1):
        errors = 0.5 + 0.5 * np.tanh(predict(train, len(labels)) / 2) - labels
        gradient = np.bincount(train.columns, errors[train.rows] * train.values, width + 1) + weights
        gradient[-1] = errors.sum()
        mean, square = 0.8 * mean + 0.2 * gradient, 0.95 * square + 0.05 * gradient**2
        direction = mean / (1 - 0.8**step) / (np.sqrt(square / (1 - 0.95**step)) + 1e-8)
        weights -= 0.3 * (1 - step / (_STEPS + 1)) * direction
    return predict(test, test_rows)


def _unit_vectors(query: ColumnSample, item: ColumnSample, kind: str, rows: Array) -> list[Array]:
    """Return both columns' cells in these rows as vectors of length one. Tokens are weighted by their IDF."""
    sides = [own.take(rows) for own in (query, item)]
    if kind == "text":
        matrices = np.zeros((2, len(rows), _MAX_TOKENS), np.float32)
        positions: dict[str, int] = {}
        for matrix, side in zip(matrices, sides, strict=True):
            texts = side.read_as("text", tokens="words", lowercase=True)
            for row, tokens in enumerate(texts.to_pylist() if texts else ()):
                matrix[
                    row, [positions.setdefault(token, len(positions) % _MAX_TOKENS) for token in tokens]
                ] = 1
        matrices *= np.log(2 * len(rows) / (1 + matrices.sum(axis=(0, 1))))
    else:
        parts = [_encode(side, Guess({"kind": "numbers"}, "")) for side in sides]
        matrices = np.zeros((2, len(rows), max(part.width for part in parts)), np.float32)
        for matrix, part in zip(matrices, parts, strict=True):
            matrix[part.rows, part.columns] = part.values
    return [matrix / (np.linalg.norm(matrix, axis=1, keepdims=True) + 1e-12) for matrix in matrices]
