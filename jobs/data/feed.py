"""Prefetches one rank's rows for each step, in blocks, while the steps run."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import Rows

# Large enough to spread NumPy's overhead, small enough to stay in the processor's cache.
_BLOCK_CELLS = 1 << 19
_MAX_BLOCK_STEPS = 256


class Feed:
    """Serves steps in any order, and prefetches the block after the one that was last asked for."""

    def __init__(self, data: Dataset, rank: int, ranks: int) -> None:
        self._data = data
        self._rank, self._ranks = rank, ranks
        self.capacity = -(-data.order.rows_in(1) // ranks)
        """The most rows that a rank has in a step."""
        cells = self.capacity * (data.layout.id_width + data.layout.number_width)
        self._block_steps = min(max(1, _BLOCK_CELLS // cells), _MAX_BLOCK_STEPS)
        self._reader = ThreadPoolExecutor(1, "evenkeel-feed")
        self._current: dict[int, Rows] = {}
        self._prefetched: tuple[range, Future[dict[int, Rows]]] | None = None

    def rows(self, step: int) -> Rows:
        if step not in self._current:
            block = self._block_of(step)
            if self._prefetched and self._prefetched[0] == block:
                self._current = self._prefetched[1].result()
            else:
                self._current = self._read_block(block)
            following = self._block_of(block.stop)
            self._prefetched = following, self._reader.submit(self._read_block, following)
        return self._current[step]

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _block_of(self, step: int) -> range:
        per_epoch = self._data.order.steps_per_epoch
        within = (step - 1) % per_epoch
        first = step - within % self._block_steps
        return range(first, min(first + self._block_steps, step - within + per_epoch))

    def _read_block(self, steps: range) -> dict[int, Rows]:
        keys, sizes = self._data.order.shares(steps, self._rank, self._ranks)
        rows, masked_keys = self._data.train.read(keys), self._data.train.masked_keys
        spans = zip(steps, sizes, accumulate(sizes), strict=True)
        return {step: rows[end - size : end].without(masked_keys) for step, size, end in spans}
