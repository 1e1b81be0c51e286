"""`evenkeel recommend`: each user's top items. Memory does not grow with the number of users."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.artifacts.inputs import Input, memory_input
from evenkeel.jobs.data.retrieval.of_run import LogIsGone
from evenkeel.jobs.data.retrieval.seen import SeenItems
from evenkeel.jobs.data.storage.locations import Location
from evenkeel.jobs.inference.faiss_index import FaissSearch, check_width, import_faiss
from evenkeel.jobs.inference.item_columns import read_item_column
from evenkeel.jobs.inference.items import Items, load_items
from evenkeel.jobs.inference.output import TableWriter, join_kept_columns, parse_keep
from evenkeel.jobs.inference.reading import read_header, rows_at_once
from evenkeel.jobs.inference.search import NO_ITEM, NONE_EXCLUDED, ExactSearch, Excluded, Search
from evenkeel.jobs.inference.towers import Towers
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.inference.users import (
    UNKNOWN_USER,
    AllUsers,
    GivenUsers,
    UserBlock,
    command_line_columns,
    sample_queries,
)
from evenkeel.jobs.metrics.retrieval import is_usable_vector
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted, list_rows

_USERS_AT_ONCE, _RESULTS_AT_ONCE = 1 << 11, 1 << 18
_EXAMPLES = 5
COLUMNS = pa.schema(
    {"user": pa.string(), "rank": pa.int64(), "item": pa.string(), "score": pa.float32(), "note": pa.string()}
)


@dataclass(frozen=True, kw_only=True)
class Request:
    ids: Sequence[str] = ()
    queries: Sequence[str] = ()
    features: Sequence[str] = ()
    """Each is NAME=VALUE."""
    users: Location | None = None
    all_users: bool = False
    items: Location | None = None
    k: int = 10
    exclude_seen: bool | None = None
    """None follows `model.exclude_seen`."""
    index: str | None = None
    vector_width: int | None = None
    keep: Sequence[str] = ()
    settings: Sequence[str] = ()


def recommend(run: TrainedRun, request: Request, to: Location | None, *, verbatim: bool = False) -> None:
    towers = Towers(run)
    if request.index:
        import_faiss()
    user_files = towers.find_inputs("user", request.users, request.settings)
    item_files = towers.find_inputs("item", request.items, request.settings)
    writer = TableWriter(to, run, [file.path for file in (*user_files, *item_files)], verbatim=verbatim)
    keep = parse_keep(request.keep, read_header(run, item_files[0]) if item_files else [])
    with ExitStack() as stack:
        users = _open_users(towers, request, user_files, stack)
        seen = find_seen(towers, users, request.exclude_seen)
        items = load_items(towers, item_files, stack, keep)
        kept = {name: read_item_column(towers, items.entities, name) for name in keep}
        search: Search = ExactSearch(items.vectors)
        if request.index:
            width = check_width(request.vector_width, items.vectors)
            search = FaissSearch(
                items.vectors, request.index, sample_queries(towers, items.vectors), request.k, width
            )
            run.notify(search.describe())
        writer.write(Recommender(run, items, search, kept).rank(users, request.k, seen))
    if writer.path:
        run.notify(f"Wrote {counted(writer.rows, 'row')} to {writer.path}.")


def find_seen(towers: Towers, users: AllUsers | GivenUsers, exclude_seen: bool | None) -> SeenItems | None:
    """Return the seen items to filter out, if any. If users have no id, only an explicit request is an error."""
    if not (exclude_seen or (exclude_seen is None and towers.spec.exclude_seen and users.have_ids)):
        return None
    if not users.have_ids:
        key = towers.spec.user_key_features
        names = towers.id_column("user").name if len(key) == 1 else ", ".join(key)
        raise InputError(f"--exclude-seen must know each user's {names}.")
    try:
        return towers.catalogue.stored.seen
    except LogIsGone as error:
        raise InputError(
            f"{error} The seen items come from it: restore it, or pass --include-seen."
        ) from None


class Recommender:
    def __init__(self, run: TrainedRun, items: Items, search: Search, kept: Mapping[str, pa.Array]) -> None:
        """`kept` has further columns to show, with a cell for each item."""
        self._run, self._items, self._search, self._kept = run, items, search, kept
        for message in items.problems:
            run.notify(f"{message}\nThese items are not recommended.")

    def rank(self, users: AllUsers | GivenUsers, k: int, seen: SeenItems | None) -> Iterator[pa.Table]:
        """Yield at least one table of results, and then tell the user what the column `note` holds."""
        k = min(k, len(self._items))
        size = max(1, min(_USERS_AT_ONCE, _RESULTS_AT_ONCE // k, rows_at_once(self._run)))
        is_empty, unknown, noted, first_unknown, first_notes = True, 0, 0, list[str](), list[str]()
        for block in users.blocks(size):
            is_empty = False
            yield self._rank_block(block, k, seen)
            is_unknown = block.notes == UNKNOWN_USER
            notes = block.notes[block.notes.astype(bool) & ~is_unknown]
            unknown, noted = unknown + int(is_unknown.sum()), noted + len(notes)
            first_unknown += block.names.filter(is_unknown)[: _EXAMPLES - len(first_unknown)].to_pylist()
            first_notes = list(dict.fromkeys([*first_notes, *notes]))[:_EXAMPLES]
        if is_empty:
            yield COLUMNS.empty_table()
        if unknown:
            heading = (
                f"The model does not know {counted(unknown, 'user')}, and ranks for them as for a new user:"
            )
            self._run.notify("\n".join([heading, *list_rows(first_unknown, unknown)]))
        if noted:
            heading = f"The column `note` has a remark on {counted(noted, 'user')}:"
            self._run.notify("\n".join([heading, *list_rows(first_notes)]))

    def _rank_block(self, users: UserBlock, k: int, seen: SeenItems | None) -> pa.Table:
        """Return a row for each result. A user without results gets one empty row, and the reason in `users.notes`."""
        vectors = self._run.model.vectors("user", users.rows)
        is_finite = is_usable_vector(vectors)
        usable = np.flatnonzero(is_finite & ~users.has_error)
        excluded = Excluded(*self._items.find_seen(seen, users.ids[usable])) if seen else NONE_EXCLUDED
        positions, scores = np.full((len(vectors), k), NO_ITEM), np.zeros((len(vectors), k), np.float32)
        if len(usable):
            positions[usable], scores[usable] = self._search.top_k(vectors[usable], k, excluded)
        users.notes[usable[positions[usable, 0] == NO_ITEM]] = "the user has seen every item"
        users.notes[~is_finite & ~users.has_error] = "the model gives NaN or infinity"
        user, place = np.nonzero((positions != NO_ITEM) | (np.arange(k) == 0))
        is_empty = positions[user, place] == NO_ITEM
        items = pa.array(positions[user, place], mask=is_empty)
        results = {
            "user": users.names.take(user),
            "rank": pa.array(1 + place, mask=is_empty),
            "item": self._items.names_at(items),
            "score": pa.array(scores[user, place], mask=is_empty),
            "note": pa.array(users.notes, pa.string()).take(user),
        }
        kept = {name: cells.take(items) for name, cells in self._kept.items()}
        table = join_kept_columns(kept, results)
        return table.select(["user", "rank", "item", *table.column_names[: len(kept)], "score", "note"])


def _open_users(
    towers: Towers, request: Request, files: list[Input], stack: ExitStack
) -> AllUsers | GivenUsers:
    cells = command_line_columns(towers, request.ids, request.queries, request.features)
    if bool(cells) + bool(files) + request.all_users != 1:
        raise InputError(
            "Say for whom: either with --user, --query and --feature, or with --users FILE, or with --all-users."
        )
    if request.all_users:
        return AllUsers(towers)
    users = GivenUsers(towers, files or [memory_input(cells)], stack)
    if cells and (error := next(iter(users.rows.row_errors.values()), None)):
        raise InputError(f"{error.column}: {error.problem}.")
    return users
