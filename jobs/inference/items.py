"""The items that a two-tower model can recommend, with their vectors."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.artifacts.inputs import Input
from evenkeel.jobs.data.artifacts.new_rows import NewRows
from evenkeel.jobs.data.cache.scratch import ArrayWriter
from evenkeel.jobs.data.cache.tables import source_column_names
from evenkeel.jobs.data.catalogue import Catalogue, read_ids
from evenkeel.jobs.data.preprocessing.row_checks import describe_row_errors
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.data.row_set import RowSet
from evenkeel.jobs.data.storage.locations import Location
from evenkeel.jobs.inference.reading import find_inputs, open_rows, read_header, read_options, rows_at_once
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.inference.training_log import TrainingLog
from evenkeel.jobs.inference.verbatim import read_names, read_verbatim
from evenkeel.jobs.metrics.retrieval import is_usable_vector
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError, writing_to
from evenkeel.monitor.common.formatting import counted


@dataclass(frozen=True)
class Items:
    ids: Array
    """As `read_ids` gives them."""
    names: pa.Array
    kept: dict[str, pa.Array]
    """The columns that `--keep` names."""
    vectors: Array
    """They are as large as an embedding table, so they lie in a mapped temporary file."""


def load_items(run: TrainedRun, log: TrainingLog, inputs: Sequence[Input], keep: Sequence[str] = ()) -> Items:
    """Return the catalogue of `inputs`, or else of the job's files, without items whose vector is not finite."""
    feature = run.towers["item"].key_features[0]
    with ExitStack() as stack:
        if not (inputs or log.sources):
            raise log.missing_error("The items come from it: restore it, or pass --items FILE.")
        row_sets = [_open_items(run, inputs, keep, stack)] if inputs else log.row_sets
        catalogue = Catalogue(run.layout, feature, row_sets)
        if not (parts := catalogue.parts):
            raise InputError(f"No usable row names an item by its {feature}.")
        kept = {name: _read_kept(run, catalogue, name) for name in keep}
        vectors, is_usable = _store_usable(
            block for rows, keys in parts for block in tower_vectors(run, "item", rows, keys, log)
        )
        names = pa.concat_arrays([read_names(run, rows, feature, keys) for rows, keys in parts])
    if not is_usable.any():
        raise InputError("The model gives NaN or infinity for every item.")
    if broken := int((~is_usable).sum()):
        run.notify(f"The model gives NaN or infinity for {counted(broken, 'item')}, which are left out.")
    kept = {name: cells.filter(is_usable) for name, cells in kept.items()}
    return Items(catalogue.ids[is_usable], names.filter(is_usable), kept, vectors)


def find_tower_inputs(
    run: TrainedRun, tower: str, path: Location | None, settings: Sequence[str]
) -> list[Input]:
    """Return the files of `--users` or `--items`. Plain text has one id a line."""
    column = run.features.columns[run.towers[tower].key_features[0]].name
    return find_inputs(run, path, read_options(run, settings, column)) if path else []


def open_tower_rows(
    run: TrainedRun, tower: str, inputs: Sequence[Input], keep: Sequence[str] = ()
) -> AbstractContextManager[NewRows]:
    """Open rows that may have only some of a tower's features, and keep the cells to show them by."""
    features, header = run.towers[tower].features, read_header(run, inputs[0])
    shown = [*source_column_names(run.features.columns[name] for name in features), *keep]
    keep = [name for name in dict.fromkeys(shown) if has_column(header, name)]
    return open_rows(run, inputs, features=features, keep=keep, allow_absent=True)


def tower_vectors(run: TrainedRun, name: str, rows: RowSet, keys: Array, log: TrainingLog) -> Iterator[Array]:
    """Yield a tower's vectors in blocks.

    Features without a column come from the log's last row of the same user or item, if any.
    """
    tower, absent, last_rows = run.towers[name], rows.absent if isinstance(rows, NewRows) else [], None
    if absent and not set(tower.key_features) & set(absent) and log.sources:
        last_rows = log.last_rows(tower, read_ids(rows, run.layout, tower.key_features, keys))
        run.notify(
            f"Not given, and taken from each {name}'s last row in the training log: {', '.join(absent)}."
        )
    elif absent:
        run.notify(f"Not given, and read as missing: {', '.join(absent)}.")
    size = rows_at_once(run)
    for start in range(0, len(keys), size):
        block = rows.read(keys[start : start + size])
        if last_rows is not None:
            log_keys = last_rows[start : start + size]
            logged = log.row_sets[0].read(log_keys[log_keys >= 0])
            for feature in absent:
                block.cells(run.layout, feature)[log_keys >= 0] = logged.cells(run.layout, feature)
        yield run.model.vectors(name, block)


def _store_usable(blocks: Iterable[Array]) -> tuple[Array, Array]:
    """Return the usable vectors, memory-mapped, and which of all vectors those are."""
    with writing_to(Path(gettempdir())):
        writer, is_usable = ArrayWriter(None, np.float32), []
        for block in blocks:
            is_usable.append(is_usable_vector(block))
            writer.append(block[is_usable[-1]])
        return writer.finish().reshape(-1, block.shape[1]), np.concatenate(is_usable)


def _open_items(run: TrainedRun, inputs: Sequence[Input], keep: Sequence[str], stack: ExitStack) -> RowSet:
    rows = stack.enter_context(open_tower_rows(run, "item", inputs, keep))
    if (feature := run.towers["item"].key_features[0]) in rows.absent:
        column = run.features.columns[feature].name
        raise InputError(f"{inputs[0].path} has no column {column}, which names the items.")
    if errors := list(rows.row_errors.values()):
        heading = f"{counted(len(errors), 'row')} of the items cannot be used:"
        run.notify("\n".join([heading, *describe_row_errors(errors[:5], len(errors))]))
    return rows


def _read_kept(run: TrainedRun, catalogue: Catalogue, name: str) -> pa.Array:
    found = [(read_verbatim(run, rows, name, keys), len(keys)) for rows, keys in catalogue.parts]
    if all(cells is None for cells, _ in found):
        raise InputError(f"--keep {name}: neither the items nor their side tables have such a column.")
    return pa.concat_arrays(
        [pa.nulls(size, pa.string()) if cells is None else cells for cells, size in found]
    )
