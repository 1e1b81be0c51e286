"""`evenkeel recommend`: each user's best items, by an exact search of them all."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.cache.tables import source_column_names
from evenkeel.jobs.data.features import UNKNOWN_ROW
from evenkeel.jobs.inference.items import Items, items_of, tower_vectors
from evenkeel.jobs.inference.output import Output, kept_columns, with_carried
from evenkeel.jobs.inference.reading import (
    existing_files,
    has_column,
    header_of,
    reason,
    rows_at_once,
    source_of,
)
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.inference.training_log import Named, TrainingLog
from evenkeel.jobs.spec.data import Source
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted, list_rows

_PAIRS_AT_ONCE = 1 << 23
_UNKNOWN = "the user is unknown to the model"


@dataclass(frozen=True, kw_only=True)
class Request:
    ids: Sequence[str] = ()
    queries: Sequence[str] = ()
    features: Sequence[str] = ()
    """NAME=VALUE, for all users."""
    users: Path | None = None
    items: Path | None = None
    k: int = 10
    exclude_seen: bool = False
    keep: Sequence[str] = ()
    settings: Sequence[str] = ()


def recommend(run: TrainedRun, request: Request, to: Path | None) -> None:
    spec = run.job.model
    if not isinstance(spec, DssmSpec):
        raise InputError(
            f"Only a dssm model has items to recommend, and this is a {spec.kind} model. Use `evenkeel predict`."
        )
    users, items = (
        source_of(run, path, request.settings, run.features.columns[name].name) if path else None
        for path, name in ((request.users, spec.user_key_features[0]), (request.items, spec.item_key_feature))
    )
    output = Output(to, run, existing_files(filter(None, (users, items))))
    keep = kept_columns(request.keep, header_of(run, items) if items else [])
    with ExitStack() as stack:
        named, log = _users(run, spec, request, users, stack), TrainingLog(run, spec, stack, keep)
        if request.exclude_seen and set(spec.user_key_features) <= set(named.rows.absent):
            raise InputError(f"--exclude-seen must know each user's {', '.join(spec.user_key_features)}.")
        if request.exclude_seen and not log.sources:
            raise log.gone("--exclude-seen reads it: restore it, or leave that out.")
        catalogue = items_of(run, spec, log, items, keep)
        output.write(_recommendations(run, spec, request, named, catalogue, log))
    if output.path:
        run.say(f"Wrote {counted(output.rows, 'row')} to {output.path}.")


def best_of(scores: Array, k: int) -> Array:
    """The positions of the k highest, highest first. Of equal ones the earlier wins, and minus infinity never."""
    least = np.partition(scores, -k)[-k] if k < len(scores) else -np.inf
    candidates = np.flatnonzero((scores >= least) & (scores > -np.inf))
    return np.asarray(candidates[np.argsort(-scores[candidates], kind="stable")[:k]])


def _recommendations(
    run: TrainedRun, spec: DssmSpec, request: Request, users: Named, items: Items, log: TrainingLog
) -> Iterator[pa.Table]:
    keys, count = np.arange(users.rows.size), len(items.names)
    vectors = tower_vectors(run, "user", users, keys, log, spec.user_key_features)
    shown, notes = _shown(spec, users, keys), _notes(run, spec, users, log)
    seen, firsts = np.empty(0, np.int64), keys
    if request.exclude_seen:
        names = users.names(spec.user_key_features, keys)
        seen, firsts = log.pairs(names, items.names), pc.index_in(names, names).to_numpy().astype(np.int64)
    size = max(1, min(_PAIRS_AT_ONCE // count, rows_at_once(run)))
    for start in range(0, len(keys), size):
        with np.errstate(all="ignore"):
            scores = vectors[start : start + size] @ items.vectors.T
        chosen = []
        for key, own in enumerate(scores, start):
            first = firsts[key] * count
            is_usable = key not in users.rows.row_errors and np.isfinite(own).all()
            own[seen[slice(*np.searchsorted(seen, [first, first + count]))] - first] = -np.inf
            best = best_of(own, request.k) if is_usable else ()
            if not len(best) and key not in users.rows.row_errors:
                notes[key] = (
                    "the user has seen every item" if is_usable else "the model gives NaN or infinity"
                )
            chosen.append(best if len(best) else [-1])
        whose, which = np.repeat(np.arange(len(chosen)), list(map(len, chosen))), np.concatenate(chosen)
        is_empty = which < 0
        places = pa.array(which, mask=is_empty)
        results = {
            "user": shown.take(start + whose),
            "rank": pa.array(1 + np.arange(len(whose)) - np.searchsorted(whose, whose), mask=is_empty),
            "item": items.shown.take(places),
            "score": pa.array(scores[whose, which], mask=is_empty),
            "note": pa.array(notes[start + whose], pa.string()),
        }
        table = with_carried({name: cells.take(places) for name, cells in items.carried.items()}, results)
        *carried, user, rank, item, score, note = table.column_names
        yield table.select([user, rank, item, *carried, score, note])
    _tell(run, shown, notes)


def _tell(run: TrainedRun, shown: pa.Array, notes: Array) -> None:
    is_unknown = notes == _UNKNOWN
    if len(unknown := np.flatnonzero(is_unknown)):
        heading = (
            f"The model does not know {counted(len(unknown), 'user')}, for whom it ranks as for any newcomer:"
        )
        run.say(
            "\n".join([heading, *list_rows(shown.take(unknown[:5]).fill_null("").to_pylist(), len(unknown))])
        )
    if len(others := notes[notes.astype(bool) & ~is_unknown]):
        heading = f"The column `note` has a remark on {counted(len(others), 'user')}:"
        run.say("\n".join([heading, *list_rows(list(dict.fromkeys(others)))]))


def _notes(run: TrainedRun, spec: DssmSpec, users: Named, log: TrainingLog) -> Array:
    notes, name = np.full(users.rows.size, None), spec.user_key_features[0]
    if len(spec.user_key_features) == 1 and name not in users.rows.absent:
        feature = run.layout.features[name]
        for rows in users.rows.batches(rows_at_once(run)) if feature.has_ids else ():
            is_unknown = (rows.cells(run.layout, name) <= UNKNOWN_ROW).all(axis=1)
            notes[rows.keys[is_unknown]] = (
                "the model knows no part of this query" if feature.tokens else _UNKNOWN
            )
        # Any id has a row in a hashed table, so only the log can tell.
        if feature.is_hashed and feature.kind == "id" and log.sources:
            notes[log.last_rows([name], users.names([name], np.arange(len(notes)))) < 0] = _UNKNOWN
    for key, flaw in users.rows.row_errors.items():
        notes[key] = reason(flaw)
    return notes


def _shown(spec: DssmSpec, users: Named, keys: Array) -> pa.Array:
    """By what names them, or else by all that is given of them."""
    given = [name for name in spec.user if name not in users.rows.absent]
    cells = [
        users.shown(name, keys).fill_null("")
        for name in [n for n in given if n in spec.user_key_features] or given
    ]
    return pc.binary_join_element_wise(*cells, ", ")


def _users(
    run: TrainedRun, spec: DssmSpec, request: Request, source: Source | None, stack: ExitStack
) -> Named:
    columns = source_column_names(run.features.columns[name] for name in spec.user)
    cells = _given_cells(run, spec, request)
    if bool(cells) == bool(source):
        raise InputError("Say for whom: either with --user, --query and --feature, or with --users FILE.")
    header = header_of(run, source) if source else list(cells)
    named = Named.read(run, stack, source or cells, header, list(spec.user), columns, allow_absent=True)
    if set(named.rows.absent) == set(spec.user):
        raise InputError(
            f"{request.users or 'The input'} has none of the user's columns: {', '.join(columns)}."
        )
    if not source and (flaw := next(iter(named.rows.row_errors.values()), None)):
        raise InputError(f"{flaw.column}: {flaw.problem}.")
    return named


def _given_cells(run: TrainedRun, spec: DssmSpec, request: Request) -> dict[str, list[str]]:
    """The command line as columns. A single value holds for all users."""
    columns, cells = {name: run.features.columns[name] for name in spec.user}, {}
    choice = f"The user's features are: {', '.join(columns)}."
    if request.ids:
        if len(spec.user_key_features) > 1 or (
            columns[spec.user_key_features[0]].kind != "id" and not spec.user_id
        ):
            raise InputError(f"This model's users have no id, so pass --query or --feature. {choice}")
        cells[columns[spec.user_key_features[0]].name] = list(request.ids)
    if request.queries:
        if not (text := next((column for column in columns.values() if column.tokens), None)):
            raise InputError(f"This model's users have no text, so pass --user or --feature. {choice}")
        cells[text.name] = list(request.queries)
    others = [join.key for join in run.job.data.join]
    others += [column.name for own in run.features.histories.values() for column in (own.by, own.time)]
    for setting in request.features:
        name, equals, value = setting.partition("=")
        column = columns[name].name if name in columns else name
        if not equals or not has_column([*source_column_names(columns.values()), *others], column):
            raise InputError(f"--feature {setting}: write it as NAME=VALUE. {choice}")
        cells.setdefault(column, []).append(value)
    size = max(map(len, cells.values()), default=0)
    for name, values in cells.items():
        if len(values) not in (1, size):
            raise InputError(
                f"There are {size} users, and {len(values)} values of {name}. Give one, or {size}."
            )
    return {name: values * (size // len(values)) for name, values in cells.items()}
