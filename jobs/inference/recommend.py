"""`evenkeel recommend`: each user's top items, by an exact search of them all."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.artifacts.inputs import Input, memory_input
from evenkeel.jobs.data.artifacts.new_rows import NewRows
from evenkeel.jobs.data.cache.tables import source_column_names
from evenkeel.jobs.data.catalogue import read_ids
from evenkeel.jobs.data.features import UNKNOWN_ROW
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.inference.items import Items, find_tower_inputs, load_items, open_tower_rows, tower_vectors
from evenkeel.jobs.inference.output import TableWriter, join_kept_columns, parse_keep
from evenkeel.jobs.inference.reading import read_header, rows_at_once
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.inference.training_log import TrainingLog
from evenkeel.jobs.inference.verbatim import read_names
from evenkeel.jobs.models.batches import NO_KEYS
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted, list_rows

_PAIRS_AT_ONCE = 1 << 23
_UNKNOWN_USER = "the user is unknown to the model"


@dataclass(frozen=True, kw_only=True)
class Request:
    ids: Sequence[str] = ()
    queries: Sequence[str] = ()
    features: Sequence[str] = ()
    """Each is NAME=VALUE."""
    users: Path | None = None
    items: Path | None = None
    k: int = 10
    exclude_seen: bool = False
    keep: Sequence[str] = ()
    settings: Sequence[str] = ()


def recommend(run: TrainedRun, request: Request, to: Path | None) -> None:
    user_files = find_tower_inputs(run, "user", request.users, request.settings)
    item_files = find_tower_inputs(run, "item", request.items, request.settings)
    writer = TableWriter(to, run, [file.path for file in (*user_files, *item_files)])
    keep = parse_keep(request.keep, read_header(run, item_files[0]) if item_files else [])
    user_key = run.towers["user"].key_features
    with ExitStack() as stack:
        users, log = _open_users(run, request, user_files, stack), TrainingLog(run, stack)
        if request.exclude_seen and set(user_key) <= set(users.absent):
            raise InputError(f"--exclude-seen must know each user's {', '.join(user_key)}.")
        if request.exclude_seen and not log.sources:
            raise log.missing_error("--exclude-seen reads it: restore it, or leave that out.")
        writer.write(_rank_items(run, request, users, load_items(run, log, item_files, keep), log))
    if writer.path:
        run.notify(f"Wrote {counted(writer.rows, 'row')} to {writer.path}.")


def top_k(scores: Array, k: int) -> Array:
    """Return the positions of the k highest scores above minus infinity, highest first. In a tie the earlier wins."""
    threshold = np.partition(scores, -k)[-k] if k < len(scores) else -np.inf
    candidates = np.flatnonzero((scores >= threshold) & (scores > -np.inf))
    return np.asarray(candidates[np.argsort(-scores[candidates], kind="stable")[:k]])


def _rank_items(
    run: TrainedRun, request: Request, users: NewRows, items: Items, log: TrainingLog
) -> Iterator[pa.Table]:
    keys, count = np.arange(users.size), len(items.ids)
    vectors = np.concatenate(list(tower_vectors(run, "user", users, keys, log)))
    ids = read_ids(users, run.layout, run.towers["user"].key_features, keys)
    names, notes = _user_names(run, users), _user_notes(run, users, ids, log)
    distinct_ids, user_numbers = np.unique(ids, return_inverse=True)
    seen = log.seen_pairs(run.towers, distinct_ids, items.ids) if request.exclude_seen else NO_KEYS
    size = max(1, min(_PAIRS_AT_ONCE // count, rows_at_once(run)))
    for start in range(0, len(keys), size):
        with np.errstate(all="ignore"):
            scores = vectors[start : start + size] @ items.vectors.T
        chosen = []
        for key, user_scores in enumerate(scores, start):
            offset = user_numbers[key] * count
            is_usable = key not in users.row_errors and np.isfinite(user_scores).all()
            user_scores[seen[slice(*np.searchsorted(seen, [offset, offset + count]))] - offset] = -np.inf
            best = top_k(user_scores, request.k) if is_usable else ()
            if not len(best) and key not in users.row_errors:
                notes[key] = (
                    "the user has seen every item" if is_usable else "the model gives NaN or infinity"
                )
            chosen.append(best if len(best) else [-1])
        user, item = np.repeat(np.arange(len(chosen)), list(map(len, chosen))), np.concatenate(chosen)
        is_empty = item < 0
        positions = pa.array(item, mask=is_empty)
        results = {
            "user": names.take(start + user),
            "rank": pa.array(1 + np.arange(len(user)) - np.searchsorted(user, user), mask=is_empty),
            "item": items.names.take(positions),
            "score": pa.array(scores[user, item], mask=is_empty),
            "note": pa.array(notes[start + user], pa.string()),
        }
        kept = {name: cells.take(positions) for name, cells in items.kept.items()}
        table = join_kept_columns(kept, results)
        yield table.select(["user", "rank", "item", *table.column_names[: len(kept)], "score", "note"])
    _summarize_notes(run, names, notes)


def _summarize_notes(run: TrainedRun, names: pa.Array, notes: Array) -> None:
    is_unknown = notes == _UNKNOWN_USER
    if len(unknown := np.flatnonzero(is_unknown)):
        heading = (
            f"The model does not know {counted(len(unknown), 'user')}, and ranks for them as for a new user:"
        )
        examples = names.take(unknown[:5]).fill_null("").to_pylist()
        run.notify("\n".join([heading, *list_rows(examples, len(unknown))]))
    if len(others := notes[notes.astype(bool) & ~is_unknown]):
        heading = f"The column `note` has a remark on {counted(len(others), 'user')}:"
        run.notify("\n".join([heading, *list_rows(list(dict.fromkeys(others)))]))


def _user_notes(run: TrainedRun, users: NewRows, ids: Array, log: TrainingLog) -> Array:
    tower, notes = run.towers["user"], np.full(users.size, None)
    if len(tower.key_features) == 1 and (name := tower.key_features[0]) not in users.absent:
        feature = run.layout.features[name]
        note = "the model knows no part of this query" if feature.tokens else _UNKNOWN_USER
        for rows in users.batches(rows_at_once(run)) if feature.has_ids else ():
            notes[rows.keys[(rows.ids[:, run.layout.columns[name]] <= UNKNOWN_ROW).all(axis=1)]] = note
        # Any id has a row in a hashed table, so only the log can tell.
        if feature.is_hashed and feature.kind == "id" and log.sources:
            notes[log.last_rows(tower, ids) < 0] = _UNKNOWN_USER
    for key, error in users.row_errors.items():
        notes[key] = error.describe(with_file=False)
    return notes


def _user_names(run: TrainedRun, users: NewRows) -> pa.Array:
    """Name users by their key features, or else by all features that are given."""
    given = [name for name in run.towers["user"].features if name not in users.absent]
    shown = [name for name in given if name in run.towers["user"].key_features] or given
    cells = [read_names(run, users, name, np.arange(users.size)).fill_null("") for name in shown]
    return pc.binary_join_element_wise(*cells, ", ")


def _open_users(run: TrainedRun, request: Request, files: list[Input], stack: ExitStack) -> NewRows:
    features, cells = run.towers["user"].features, _command_line_columns(run, request)
    if bool(cells) == bool(files):
        raise InputError("Say for whom: either with --user, --query and --feature, or with --users FILE.")
    users = stack.enter_context(open_tower_rows(run, "user", files or [memory_input(cells)]))
    if set(users.absent) == set(features):
        columns = ", ".join(source_column_names(run.features.columns[name] for name in features))
        raise InputError(f"{request.users or 'The input'} has none of the user's columns: {columns}.")
    if cells and (error := next(iter(users.row_errors.values()), None)):
        raise InputError(f"{error.column}: {error.problem}.")
    return users


def _command_line_columns(run: TrainedRun, request: Request) -> dict[str, list[str]]:
    """Turn `--user`, `--query` and `--feature` into columns. A single value holds for all users."""
    tower, cells = run.towers["user"], {}
    columns = {name: run.features.columns[name] for name in tower.features}
    choices = f"The user's features are: {', '.join(columns)}."
    if request.ids:
        if not tower.has_id:
            raise InputError(f"This model's users have no id, so pass --query or --feature. {choices}")
        cells[columns[tower.key_features[0]].name] = list(request.ids)
    if request.queries:
        if not (text := next((column for column in columns.values() if column.tokens), None)):
            raise InputError(f"This model's users have no text, so pass --user or --feature. {choices}")
        cells[text.name] = list(request.queries)
    allowed = [*source_column_names(columns.values()), *(join.key for join in run.job.data.join)]
    allowed += [
        column.name for history in run.features.histories.values() for column in (history.by, history.time)
    ]
    for setting in request.features:
        name, equals, value = setting.partition("=")
        column = columns[name].name if name in columns else name
        if not equals or not has_column(allowed, column):
            raise InputError(f"--feature {setting}: write it as NAME=VALUE. {choices}")
        cells.setdefault(column, []).append(value)
    size = max(map(len, cells.values()), default=0)
    for name, values in cells.items():
        if len(values) not in (1, size):
            raise InputError(
                f"There are {size} users, and {len(values)} values of {name}. Give one, or {size}."
            )
    return {name: values * (size // len(values)) for name, values in cells.items()}
