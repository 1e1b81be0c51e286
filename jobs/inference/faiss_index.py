"""An approximate search in a Faiss index, which is tuned and measured against the exact search."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from evenkeel.jobs.data.cache.scratch import blocks
from evenkeel.jobs.inference.search import NO_ITEM, NONE_EXCLUDED, ExactSearch, Excluded, sort_best
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

AUTO = "auto"
TARGET_RECALL = 0.95
SAMPLED_USERS = 1000
_LEAST_ITEMS_FOR_LISTS = 20_000
_TRAINING_ITEMS, _TRAINING_ITEMS_A_LIST = 1 << 16, 64
_ITEMS_AT_ONCE, _FLOATS_AT_ONCE = 1 << 16, 1 << 22
# A user with more excluded items than this among the best is searched exactly.
_MAX_EXTRA_RESULTS = 256
_MAX_EF_SEARCH = 4096
_MAX_K_FACTOR = 64


def import_faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise InputError("--index needs the extra `faiss`: pip install '.[faiss]' in a clone.") from None
    return faiss


class FaissSearch:
    """An item's id in the index is its position. `factory` is `auto`, or a string for Faiss' `index_factory`."""

    def __init__(self, vectors: Array, factory: str, users: Array, k: int, width: int | None = None) -> None:
        """Build the index of vectors padded to `width`. Half of `users` tune it, and the rest measure recall@k."""
        self._faiss, self._vectors, self._exact = import_faiss(), vectors, ExactSearch(vectors)
        self._width, self.k = width or vectors.shape[1], min(k, len(vectors))
        self.factory = _choose_factory(len(vectors), self._width) if factory == AUTO else factory
        with self._explaining_errors():
            self._index = self._build()
            self.parameters = self._tune(users[::2])
        measured = users[1::2] if len(users) > 1 else users
        self.recall = self._measure(measured, self._exact.top_k(measured, self.k)[1])
        """The share of the exact top `k` that the index finds."""

    def describe(self) -> str:
        settings = "".join(f", {name} {value}" for name, value in self.parameters.items())
        text = f"The index ({self.factory}{settings}) finds {self.recall:.1%} of the exact top {self.k}."
        return text + (
            " For more, try one that compresses less." if self.recall < TARGET_RECALL - 0.05 else ""
        )

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            self._faiss.write_index(self._index, self._faiss.PyCallbackIOWriter(file.write))

    def top_k(self, users: Array, k: int, excluded: Excluded = NONE_EXCLUDED) -> tuple[Array, Array]:
        most_excluded = int(np.bincount(excluded.users, minlength=1).max())
        positions, scores = self._search(users, k + min(most_excluded, _MAX_EXTRA_RESULTS))
        pairs = np.arange(len(users))[:, None] * len(self._vectors) + positions
        is_excluded = np.isin(pairs, excluded.users * len(self._vectors) + excluded.items)
        positions[is_excluded], scores[is_excluded] = NO_ITEM, -np.inf
        positions, scores = (own[:, :k] for own in sort_best(positions, scores))
        if len(short := np.flatnonzero(positions[:, -1] == NO_ITEM)):
            positions[short], scores[short] = self._exact.top_k(users[short], k, excluded.of(short))
        return positions, scores

    def _search(self, users: Array, k: int) -> tuple[Array, Array]:
        """Return the index's results with their exact scores, since a quantiser's are rounded."""
        positions = self._index.search(pad_vectors(users, self._width), k)[1]
        scores = np.empty(positions.shape, np.float32)
        for span in blocks(len(users), max(1, _FLOATS_AT_ONCE // (k * users.shape[1]))):
            scores[span] = np.einsum("ukd,ud->uk", self._vectors[positions[span]], users[span])
        scores[positions == NO_ITEM] = -np.inf
        return positions, scores

    def _build(self) -> Any:
        index = self._faiss.index_factory(self._width, self.factory, self._faiss.METRIC_INNER_PRODUCT)
        if not index.is_trained:
            count = min(
                len(self._vectors), max(_TRAINING_ITEMS, _TRAINING_ITEMS_A_LIST * self._count_lists(index))
            )
            chosen = np.sort(np.random.default_rng(0).choice(len(self._vectors), count, replace=False))
            index.train(pad_vectors(self._vectors[chosen], self._width))
        for span in blocks(len(self._vectors), _ITEMS_AT_ONCE):
            index.add(pad_vectors(self._vectors[span], self._width))
        return index

    def _tune(self, users: Array) -> dict[str, int]:
        """Tune the re-ranking factor under an exhaustive search, and then `nprobe` or `efSearch`."""
        ranges = {}
        if isinstance(self._index, self._faiss.IndexRefine):
            ranges["k_factor_rf"] = 1, _MAX_K_FACTOR, (1 + TARGET_RECALL) / 2
        if lists := self._count_lists(self._index):
            ranges["nprobe"] = 1, lists, TARGET_RECALL
        elif "HNSW" in self.factory:
            ranges["efSearch"] = self.k, max(self.k, _MAX_EF_SEARCH), TARGET_RECALL
        for name, (_, most, _) in ranges.items():
            self._set(name, most)
        exact = self._exact.top_k(users, self.k)[1]
        return {name: self._raise_until(name, *own, users, exact) for name, own in ranges.items()}

    def _raise_until(
        self, name: str, value: int, most: int, target: float, users: Array, exact: Array
    ) -> int:
        """Set a parameter to the lowest value that reaches the target recall, or else nearly the best recall."""
        recalls: dict[int, float] = {}
        while most not in recalls and max(recalls.values(), default=0) < target:
            self._set(name, value)
            recalls[value], value = self._measure(users, exact), min(math.ceil(value * 1.5), most)
        best = max(recalls.values())
        value = min(
            own for own, recall in recalls.items() if recall >= (target if best >= target else best - 0.005)
        )
        self._set(name, value)
        return value

    def _set(self, name: str, value: int) -> None:
        self._faiss.ParameterSpace().set_index_parameter(self._index, name, value)

    def _measure(self, users: Array, exact_scores: Array) -> float:
        """Return the recall@k. An item that ties with the k-th exact result counts as found."""
        margins = 1e-5 * np.abs(exact_scores).max(axis=1, keepdims=True)
        return float(np.mean(self._search(users, self.k)[1] >= exact_scores[:, -1:] - margins))

    def _count_lists(self, index: Any) -> int:
        with suppress(RuntimeError):
            return int(self._faiss.extract_index_ivf(index).nlist)
        return 0

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = re.sub(r"^Error in .*? at \S+:\d+: ", "", str(error).strip(), flags=re.S)
            advice = "Pass `auto`, or a string for Faiss' index_factory."
            if (parts := re.search(r"\bPQ(\d+)", self.factory)) and self._width % int(parts[1]):
                fitting = self._width + -self._width % int(parts[1])
                advice = f"{parts[0]} needs a multiple of {parts[1]}, so pass --vector-width {fitting}."
            raise InputError(
                f"Faiss cannot build the index {self.factory} of {len(self._vectors):,} vectors that are "
                f"{self._width} wide: {reason}\n{advice}"
            ) from None


def pad_vectors(vectors: Array, width: int) -> Array:
    return np.pad(vectors.astype(np.float32, copy=False), [(0, 0), (0, width - vectors.shape[1])])


def check_width(asked: int | None, vectors: Array) -> int:
    """Return the width that `--vector-width` asks for, or else the vectors' own."""
    if asked is not None and asked < vectors.shape[1]:
        raise InputError(
            f"--vector-width is {asked}, and the model's vectors are {vectors.shape[1]} wide. It can only add zeros."
        )
    return asked or int(vectors.shape[1])


def _choose_factory(items: int, width: int) -> str:
    """Choose the index for `auto`. IVF beats the exact search's matrix products only with 4-bit PQ codes."""
    if items < _LEAST_ITEMS_FOR_LISTS:
        return "Flat"
    lists, parts = 2 ** round(math.log2(2 * math.sqrt(items))), width if width % 2 else width // 2
    return f"IVF{lists},PQ{parts}x4fs,RFlat"
