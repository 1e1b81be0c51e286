"""Finds the two columns that a row pairs, a user and an item or two texts, and divides the others between them."""

from dataclasses import dataclass

import numpy as np

from evenkeel.jobs.data.inspect.drafting import names
from evenkeel.jobs.data.inspect.drafting.columns import Guess, guess_id
from evenkeel.jobs.data.inspect.drafting.evidence import label_aucs
from evenkeel.jobs.data.inspect.drafting.sample import ColumnSample, TableSample
from evenkeel.monitor.common.arrays import Array

_MANY_IDS = 50
_MIN_AGREEMENT = 0.9


@dataclass(frozen=True)
class Pair:
    user: str
    item: str
    is_named: bool
    """Whether the columns' names say what they are. Otherwise their values and positions do."""
    content: str | None = None
    """`text` or `numbers`, if both sides are of that kind and match by their content."""


def find_pair(
    table: TableSample, guesses: dict[str, Guess], label: ColumnSample | None, *, is_asked_for: bool
) -> Pair | None:
    """Return the pair, or None if the rows are a plain table. With `is_asked_for`, weaker evidence is enough."""
    used = [name for name, guess in guesses.items() if guess.options]
    ids, texts = ([name for name in used if guesses[name].kind == kind] for kind in ("id", "text"))
    users = [name for name in ids + texts if names.identifies(name, names.USERS)]
    items = [name for name in ids if names.identifies(name, names.ITEMS)]
    if users and (users[0] in ids or items):
        user = table.columns[users[0]]
        others = [name for name in ids if name not in users and len(table.columns[name].ids) >= _MANY_IDS]
        others = [name for name in others if not is_determined_by(table.columns[name], user)]
        if items := items or others:
            return Pair(users[0], items[0], is_named=True)
    if len(texts) > 1:
        query = next((name for name in users if name in texts), texts[0])
        # Of several other texts, an answer that is named so comes first.
        others = sorted(texts, key=lambda name: not names.mentions(name, names.ANSWERS))
        return Pair(query, next(name for name in others if name != query), query in users, "text")
    if len(used) > 1 and all(guesses[name].kind == "numbers" for name in used):
        return Pair(used[0], used[1], False, "numbers")
    return _find_leading_ids(table, guesses, used, label, is_asked_for)


def _find_leading_ids(
    table: TableSample,
    guesses: dict[str, Guess],
    used: list[str],
    label: ColumnSample | None,
    is_asked_for: bool,
) -> Pair | None:
    """Recognise a narrow log such as `user::film::rating::time` by its values alone, and mark its ids in `guesses`."""
    leading = [table.columns[name] for name in used[:2]]
    if len(leading) < 2 or any(guesses[own.name].kind != "id" and not own.is_whole for own in leading):
        return None
    if not is_asked_for:
        numbers = [own for own in leading if guesses[own.name].kind == "number"]
        if len(used) > (3 if numbers else 4) or any(len(own.ids) < _MANY_IDS for own in leading):
            return None
        others = [label] if label else [table.columns[name] for name in used[2:] or used]
        if any(_is_measurement(own, other) for own in numbers for other in others if other is not own):
            return None
    guesses |= {own.name: guess_id(own) for own in leading}
    user, item = used[1::-1] if names.identifies(used[0], names.ITEMS) else used[:2]
    return Pair(user, item, is_named=False)


def _is_measurement(column: ColumnSample, other: ColumnSample) -> bool:
    """Return whether the column's size says more about the other column than its exact value does. An id's does not."""
    values = other.codes if other.numbers is None else np.nan_to_num(other.numbers)
    middle = np.median(values)
    halves = (values > middle if (values > middle).any() else values >= middle).astype(int)
    if halves.all():
        return False
    as_number, as_id = (label_aucs(column, Guess({"kind": kind}, ""), halves)[0] for kind in ("number", "id"))
    return bool(as_number > max(as_id - 0.01, 0.55 + 1 / np.sqrt(np.bincount(halves).min())))


def is_determined_by(column: ColumnSample, key: ColumnSample) -> bool:
    """Return whether rows with the same key nearly always agree in the column, far more than any two rows do."""
    # Neighbours agree in any column that the table is sorted or partitioned by, so each key's rows are shuffled.
    order = np.lexsort((np.random.default_rng(0).random(len(key.codes)), key.codes))
    is_same_key = np.diff(key.codes[order]) == 0
    if not is_same_key.any():
        return False
    codes = column.codes if column.ids else _number_cells(column)
    differing = np.mean(np.diff(codes[order])[is_same_key] != 0)
    by_chance = 1 - np.sum((np.bincount(codes) / len(codes)) ** 2)
    return bool(differing <= (1 - _MIN_AGREEMENT) * by_chance)


def _number_cells(column: ColumnSample) -> Array:
    return np.asarray(
        np.unique([hash(str(cell)) for cell in column.cells.to_pylist()], return_inverse=True)[1]
    )


def divide_columns(
    table: TableSample, pair: Pair, used: list[str], *, ranks_items: bool
) -> tuple[list[str], list[str]]:
    """Return the columns of the user tower and of the item tower."""
    user, item = [pair.user], [pair.item]
    for name in used:
        if name in (pair.user, pair.item):
            continue
        column = table.columns[name]
        if names.mentions(name, names.USERS | names.USER_TRAITS):
            user.append(name)
        elif names.mentions(name, names.ITEMS) or is_determined_by(column, table.columns[pair.item]):
            item.append(name)
        elif ranks_items or is_determined_by(column, table.columns[pair.user]):
            # A row's context, such as its device, would split each item into many candidates.
            user.append(name)
        else:
            item.append(name)
    return user, item
