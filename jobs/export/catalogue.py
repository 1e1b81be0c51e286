"""What a two-tower model's server needs beside the SavedModel: items, users and an index."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.arrow import to_lists
from evenkeel.jobs.data.retrieval.of_run import LogIsGone
from evenkeel.jobs.data.storage.locations import Location
from evenkeel.jobs.export.destination import INDEX, ITEMS, USERS
from evenkeel.jobs.export.signature_inputs import SignatureInputs
from evenkeel.jobs.inference.faiss_index import FaissSearch, check_width, import_faiss, pad_vectors
from evenkeel.jobs.inference.items import Items, load_items
from evenkeel.jobs.inference.output import write_parquet
from evenkeel.jobs.inference.reading import rows_at_once
from evenkeel.jobs.inference.towers import Towers
from evenkeel.jobs.inference.users import sample_queries
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted

if TYPE_CHECKING:
    from evenkeel.jobs.export.raw_features import RawFeatures

_INDEX_TOP_K = 100
_USERS_AT_ONCE = 1 << 12


@dataclass(frozen=True, kw_only=True)
class CatalogueOptions:
    items: Location | None = None
    settings: Sequence[str] = ()
    """The arguments of `--read`, for `items`."""
    with_users: bool = True
    index: str | None = None
    vector_width: int | None = None
    allow_partial: bool = False


class ExportedCatalogue:
    """The constructor computes the item vectors, and raises `InputError` unless the catalogue is whole."""

    def __init__(self, towers: Towers, options: CatalogueOptions, stack: ExitStack) -> None:
        if options.index:
            import_faiss()
        self._towers, self._options, self._problems = towers, options, list[str]()
        self.contents: list[str] = []
        """What `write` has written, in words."""
        inputs = towers.find_inputs("item", options.items, options.settings)
        self._has_users = bool(options.with_users and towers.spec.user_id_feature)
        has_items = True
        try:
            self._problems += towers.catalogue.differences if self._has_users or not inputs else ()
        except LogIsGone as error:
            lost = (
                "The users come from it."
                if inputs
                else "The items come from it: restore it, or pass --items FILE."
            )
            self._problems.append(f"{error} {lost}")
            self._has_users, has_items = False, bool(inputs)
        # With --items, a run of an earlier release has never needed its training files.
        self._refuse_partial(() if inputs else self._problems)
        self._items = load_items(towers, inputs, stack) if has_items else None
        if self._items:
            self._refuse_partial(self._items.problems)
            self._problems += self._items.problems
            self._width = check_width(options.vector_width, self._items.vectors)
        if self._problems:
            towers.run.notify("\n".join(["The export is partial:", *self._problems]))

    def write(self, folder: Path, raw: "RawFeatures") -> dict[str, Any]:
        """Write the files, and return their keys of the export's description."""
        described: dict[str, Any] = {"left_out": self._problems}
        if not (items := self._items):
            return described
        inputs = SignatureInputs(self._towers.run.features, raw.names, raw.weight_names, items.entities)
        with (folder / ITEMS).open("wb") as file:
            write_parquet(self._item_tables(items, inputs), file)
        described |= {"items": ITEMS, "vector_width": self._width}
        self.contents.append(f"the vectors of {counted(len(items), 'item')}")
        if self._has_users and (users := self._towers.stored("user")):
            with (folder / USERS).open("wb") as file:
                write_parquet(self._user_tables(items, inputs), file)
            described["users"] = USERS
            self.contents.append(f"the features and seen items of {counted(len(users), 'user')}")
        if factory := self._options.index:
            queries = sample_queries(self._towers, items.vectors)
            index = FaissSearch(items.vectors, factory, queries, _INDEX_TOP_K, self._width)
            index.save(folder / INDEX)
            self._towers.run.notify(index.describe())
            described["index"] = {"file": INDEX} | {
                name: getattr(index, name) for name in ("factory", "parameters", "k", "recall")
            }
            self.contents.append("a Faiss index")
        return described

    def _refuse_partial(self, problems: Sequence[str]) -> None:
        if problems and not self._options.allow_partial:
            ending = "Nothing was written. To export what there is, pass --allow-partial."
            raise InputError("\n".join(["The export would not be whole:", *problems, ending]))

    def _item_tables(self, items: Items, inputs: SignatureInputs) -> Iterator[pa.Table]:
        for span, rows, keys in items.entities.blocks(rows_at_once(self._towers.run)):
            vectors = pad_vectors(items.vectors[span], self._width).reshape(-1)
            yield pa.table(
                {
                    "id": items.names_at(np.arange(span.start, span.stop)),
                    "vector": pa.FixedSizeListArray.from_arrays(vectors, self._width),
                    "features": inputs.convert(list(self._towers.spec.item), rows.raw(keys), len(keys)),
                }
            )

    def _user_tables(self, items: Items, inputs: SignatureInputs) -> Iterator[pa.Table]:
        users, seen = self._towers.stored_entities("user"), self._towers.catalogue.stored.seen
        for span, rows, keys in users.blocks(min(_USERS_AT_ONCE, rows_at_once(self._towers.run))):
            owners, positions = items.find_seen(seen, users.ids[span])
            names = items.names_at(positions[np.lexsort((positions, owners))])
            yield pa.table(
                {
                    "id": rows.names(keys),
                    "features": inputs.convert(list(self._towers.spec.user), rows.raw(keys), len(keys)),
                    "seen": to_lists(names, np.bincount(owners, minlength=len(keys))),
                }
            )
