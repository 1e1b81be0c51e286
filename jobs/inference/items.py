"""The items that a two-tower model can recommend, with their vectors."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.preprocessing.row_checks import describe_row_errors
from evenkeel.jobs.inference.reading import header_of, rows_at_once
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.inference.training_log import Named, TrainingLog
from evenkeel.jobs.spec.data import Source
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted


@dataclass(frozen=True)
class Items:
    names: pa.Array
    """As `Named.names` spells them."""
    shown: pa.Array
    carried: dict[str, pa.Array]
    vectors: Array


def items_of(
    run: TrainedRun, spec: DssmSpec, log: TrainingLog, source: Source | None, keep: Sequence[str] = ()
) -> Items:
    """From `source`, or else from the log. An item has the features of its last row."""
    with ExitStack() as stack:
        named = _item_rows(run, spec, log, stack, source, keep)
        latest = named.latest([spec.item_key_feature])
        names, keys = latest["name"].combine_chunks(), latest["key"].to_numpy()
        if not len(keys):
            raise InputError(f"No usable row names an item by its {spec.item_key_feature}.")
        carried = {name: named.cells(name, keys) for name in keep}
        for name, cells in carried.items():
            if cells is None:
                raise InputError(
                    f"--keep {name}: neither the items nor their side tables have such a column."
                )
        vectors = tower_vectors(run, "item", named, keys, log, [spec.item_key_feature])
        if not (is_sound := np.isfinite(vectors).all(axis=1)).any():
            raise InputError("The model gives NaN or infinity for every item.")
        if broken := int((~is_sound).sum()):
            run.say(f"The model gives NaN or infinity for {counted(broken, 'item')}, which are left out.")
        return Items(
            names.filter(is_sound),
            named.shown(spec.item_key_feature, keys[is_sound]),
            {name: cells.filter(is_sound) for name, cells in carried.items() if cells is not None},
            vectors[is_sound] if broken else vectors,
        )


def tower_vectors(
    run: TrainedRun, tower: str, named: Named, keys: Array, log: TrainingLog, naming: Sequence[str]
) -> Array:
    """Features without a column come from the log's last row of the same user or item, if there is one."""
    absent, last_rows = named.rows.absent, None
    if absent and not set(naming) & set(absent) and log.sources:
        last_rows = log.last_rows(naming, named.names(naming, keys))
        run.say(
            f"Not given, and taken from each {tower}'s last row in the training log: {', '.join(absent)}."
        )
    elif absent:
        run.say(f"Not given, and read as missing: {', '.join(absent)}.")
    vectors, size = [], rows_at_once(run)
    for start in range(0, len(keys), size):
        rows = named.rows.read(keys[start : start + size])
        if last_rows is not None:
            log.fill_in(rows, absent, last_rows[start : start + size])
        vectors.append(run.model.vectors(tower, rows))
    return np.concatenate(vectors)


def _item_rows(
    run: TrainedRun,
    spec: DssmSpec,
    log: TrainingLog,
    stack: ExitStack,
    source: Source | None,
    keep: Sequence[str],
) -> Named:
    if source is None and log.sources:
        return log.named
    if source is None:
        raise log.gone("The items come from it: restore it, or pass --items FILE.")
    column = run.features.columns[spec.item_key_feature].name
    header = header_of(run, source)
    named = Named.read(run, stack, source, header, list(spec.item), [column, *keep], allow_absent=True)
    if spec.item_key_feature in named.rows.absent:
        raise InputError(f"{source.files[0]} has no column {column}, which names the items.")
    if flaws := list(named.rows.row_errors.values()):
        heading = f"{counted(len(flaws), 'row')} of the items cannot be used:"
        run.say("\n".join([heading, *describe_row_errors(flaws[:5], len(flaws))]))
    return named
