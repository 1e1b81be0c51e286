"""The Python API for a trained model. Every rank imports this module, so it imports the rest only on use."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa

    from evenkeel.jobs.inference.in_memory import LoadedRun


class Model:
    """A run's model at one checkpoint, as `load_model` returns it. Use it from one thread at a time."""

    def __init__(self, loaded: "LoadedRun") -> None:
        self._loaded = loaded

    @property
    def step(self) -> int:
        """The step of the checkpoint."""
        return self._loaded.run.choice.step

    def predict(self, table: Any) -> "pa.Table":
        """Return the columns of `evenkeel predict`, with a row for each row of `table`, in order.

        `table` is an Arrow table or whatever `pyarrow.table` accepts, such as a data frame or a dict of lists. A row
        that cannot be used has null results, and the reason in `problem`. Other bad input raises `InputError`.
        """
        return self._loaded.predict(table)

    def recommend(
        self,
        users: Any | Sequence[str | int],
        k: int = 10,
        *,
        exclude_seen: bool | None = None,
        items: Any | Sequence[str | int] | None = None,
    ) -> "pa.Table":
        """Return the columns of `evenkeel recommend`, with the top `k` items of each user.

        `users` and `items` are each a table or a list of ids. Without `items`, the run's catalogue is ranked, and its
        vectors are kept for the next call. `exclude_seen` follows the job's `model.exclude_seen` unless it is given.
        """
        return self._loaded.recommend(users, k, exclude_seen, items)


def load_model(
    run_dir: str | os.PathLike[str], *, best: bool = False, on_message: Callable[[str], None] | None = None
) -> Model:
    """Load the checkpoint that `evenkeel predict` would use, or with `best` the best model.

    `on_message` gets the notices and warnings that the commands print, which otherwise go to standard error. A
    folder that holds no usable model raises `evenkeel.monitor.InputError`.
    """
    from evenkeel.jobs.inference.in_memory import LoadedRun

    return Model(LoadedRun(run_dir, on_message or _print_message, best=best))


def _print_message(text: str) -> None:
    from evenkeel.monitor.common.formatting import printable

    print(printable(text), file=sys.stderr)
