"""The items that a two-tower model can recommend, with their vectors."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import gettempdir

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.artifacts.inputs import Input
from evenkeel.jobs.data.cache.scratch import ArrayWriter, StringWriter
from evenkeel.jobs.data.preprocessing.row_checks import describe_row_errors
from evenkeel.jobs.data.retrieval.candidates import ranked_items
from evenkeel.jobs.data.retrieval.entities import Entities, find_last_rows
from evenkeel.jobs.data.retrieval.of_run import LogIsGone
from evenkeel.jobs.data.retrieval.seen import SeenItems
from evenkeel.jobs.data.row_ids import find_positions
from evenkeel.jobs.inference.reading import rows_at_once
from evenkeel.jobs.inference.towers import Towers
from evenkeel.jobs.metrics.retrieval import is_usable_vector
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError, writing_to
from evenkeel.monitor.common.formatting import counted, list_rows


@dataclass(frozen=True)
class Items:
    entities: Entities
    names: pa.LargeStringArray
    vectors: Array
    """The vectors are as large as an embedding table, so they and the names are in memory-mapped temporary files."""
    problems: list[str] = field(default_factory=list)
    """A message for each reason why some items cannot be recommended."""

    def __len__(self) -> int:
        return len(self.entities)

    def names_at(self, positions: pa.Array | Array) -> pa.Array:
        return self.names.take(positions).cast(pa.string())

    def find_seen(self, seen: SeenItems, users: Array) -> tuple[Array, Array]:
        """Return each pair of a user and a seen item as positions in `users` and in these items, by user."""
        owners, ids = seen.of(users)
        order, sorted_ids = self._sorted
        found = find_positions(sorted_ids, ids)
        return owners[found >= 0], order[found[found >= 0]]

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        order = np.argsort(self.entities.ids)
        return order, self.entities.ids[order]


def load_items(towers: Towers, inputs: Sequence[Input], stack: ExitStack, keep: Sequence[str] = ()) -> Items:
    """Return the items of `inputs`, which stay open until `stack` closes, or else the run's catalogue.

    Items whose row cannot be used, or whose vector is not finite, are dropped and described in `problems`.
    """
    run, problems = towers.run, list[str]()
    entities = _open_items(towers, inputs, keep, stack, problems) if inputs else _stored_items(towers)
    if not len(entities):
        raise InputError(f"No usable row names an item by its {towers.spec.item_key_feature}.")
    blocks = (
        (run.model.vectors("item", rows.read(keys)), rows.names(keys))
        for _, rows, keys in entities.blocks(rows_at_once(run))
    )
    vectors, names, is_usable, examples = _store_usable(blocks)
    if not is_usable.any():
        raise InputError("The model gives NaN or infinity for every item.")
    if broken := int((~is_usable).sum()):
        heading = f"The model gives NaN or infinity for {counted(broken, 'item')}:"
        problems.append("\n".join([heading, *list_rows(examples, broken)]))
    return Items(entities.select(is_usable), names, vectors, problems)


def _stored_items(towers: Towers) -> Entities:
    try:
        items = towers.stored_entities("item")
    except LogIsGone as error:
        raise InputError(f"{error} The items come from it: restore it, or pass --items FILE.") from None
    ranked = ranked_items(towers.spec, items)
    if new := len(items) - len(ranked):
        towers.run.notify(
            f"The ranking does not include {counted(new, 'item')} that only validation rows hold. To rank such items, "
            "pass --items FILE."
        )
    return ranked


def _open_items(
    towers: Towers, inputs: Sequence[Input], keep: Sequence[str], stack: ExitStack, problems: list[str]
) -> Entities:
    run, feature = towers.run, towers.spec.item_key_feature
    rows = stack.enter_context(towers.open_rows("item", inputs, keep))
    if feature in rows.absent:
        column = run.features.columns[feature].name
        raise InputError(f"{inputs[0].path} has no column {column}, which names the items.")
    if errors := list(rows.row_errors.values()):
        heading = f"{counted(len(errors), 'row')} of the items cannot be used:"
        problems.append("\n".join([heading, *describe_row_errors(errors[:5], len(errors))]))
    return Entities.of_rows(towers.complete("item", rows), find_last_rows(rows, run.layout, [feature]))


def _store_usable(blocks: Iterable[tuple[Array, pa.Array]]) -> tuple[Array, pa.Array, Array, list[str]]:
    """Return the usable vectors and their names (memory-mapped), the mask of usable items, and some unusable names."""
    with writing_to(Path(gettempdir())):
        vectors, names, masks, examples = ArrayWriter(None, np.float32), StringWriter(None), [], list[str]()
        for block, own_names in blocks:
            masks.append(is_usable := is_usable_vector(block))
            vectors.append(block[is_usable])
            names.append(own_names.filter(is_usable))
            examples += own_names.filter(~is_usable)[: 5 - len(examples)].to_pylist()
        return vectors.finish().reshape(-1, block.shape[1]), names.finish(), np.concatenate(masks), examples
