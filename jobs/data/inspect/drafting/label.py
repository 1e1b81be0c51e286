"""Chooses the label's column, or asks for it, and decides how its values become classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evenkeel.jobs.data.inspect.drafting import names
from evenkeel.jobs.data.inspect.drafting.columns import Guess
from evenkeel.jobs.data.inspect.drafting.pairs import Pair, is_determined_by
from evenkeel.jobs.data.inspect.drafting.sample import MAX_CLASSES, ColumnSample, TableSample
from evenkeel.jobs.data.preprocessing import labels
from evenkeel.jobs.data.readers.chunk import column_hint, normalize_name
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

_LISTED_CANDIDATES = 8
# The first column is taken for the label of a table of measurements only if there are so many of them.
_MANY_MEASUREMENTS = 8


class LabelNeeded(Exception):
    """The data does not settle the label. The message says why, and lists the candidates."""

    def __init__(self, reason: str, candidates: list[ColumnSample]) -> None:
        listed = [f"{own.name} ({len(own.ids):,} values)" for own in candidates[:_LISTED_CANDIDATES]]
        more = ", ..." if len(candidates) > _LISTED_CANDIDATES else ""
        super().__init__(f"{reason}. It could be {', '.join(listed)}{more}" if listed else reason)


@dataclass(frozen=True)
class Label:
    options: dict[str, Any]
    """The value of `data.label`. It is empty if the files are the classes."""
    classes: Array
    """Each sampled row's class, or -1 if it has none."""
    is_rating: bool = False

    @property
    def class_sizes(self) -> Array:
        sizes = np.bincount(self.classes[self.classes >= 0])
        return np.asarray(sizes[sizes > 0])


def find_given_label(table: TableSample, given: str) -> ColumnSample:
    for name, column in table.columns.items():
        if normalize_name(name) == normalize_name(given):
            return column
    if given in table.unusable:
        raise InputError(f"The column {given} cannot be the label: {table.unusable[given]}.")
    raise InputError(f"There is no column {given}. {column_hint(given, list(table.columns), header=False)}")


def find_named_label(table: TableSample, guesses: dict[str, Guess]) -> ColumnSample | None:
    """Return the one column whose name says that it is the label. Raise `LabelNeeded` if several do."""
    possible = [own for own in table.columns.values() if _may_be_label(own, guesses[own.name])]
    possible = [
        own for own in possible if len(own.ids) <= MAX_CLASSES or _may_name_an_amount(own.name, table)
    ]
    for words in (names.LABELS, names.OUTCOMES):
        found = [own for own in possible if names.is_called(own.name, words)]
        if len(found) > 1:
            raise LabelNeeded("several columns are named like a label", found)
        if found:
            return found[0]
    return None


def _may_name_an_amount(name: str, table: TableSample) -> bool:
    """With many values, `left` is a position, `y` beside `x` a coordinate, and `target` beside `source` a node."""
    others = {
        word for other in table.columns for word in names.split_words(other)[-1:] if not other[-1].isdecimal()
    }
    if names.mentions(name, frozenset({"y"})):
        return "x" not in others or len(table.columns) == 2
    return names.is_called(name, names.LABELS | {"class", "outcome"}) and "source" not in others


def _may_be_label(column: ColumnSample, guess: Guess) -> bool:
    is_few = 0 < len(column.ids) <= min(labels.MAX_CLASSES, max(column.ids.total() / 2, 2))
    return is_few or (column.numbers is not None and not guess.is_time)


def guess_label_of_pairs(table: TableSample, guesses: dict[str, Guess], pair: Pair) -> ColumnSample | None:
    """Return the outcome of a row that pairs two things, or None if every row is a good pair."""
    stored = _stored_columns(table, guesses)
    sides = [table.columns[pair.user], table.columns[pair.item]]
    reason = f"the rows pair {pair.user} with {pair.item}, and may have an outcome"
    own = [column for column in stored if column not in sides]
    if pair.content is None:
        own = [column for column in own if not any(is_determined_by(column, side) for side in sides)]
    numbers = [column for column in own if guesses[column.name].kind == "number"]
    ratings = [column for column in numbers if names.mentions(column.name, names.RATINGS)]
    flags = [column for column in own if column.is_yes_or_no]
    if by_file := _outcomes_by_file(table, guesses):
        raise LabelNeeded(reason, list(dict.fromkeys(by_file + ratings + flags)))
    if len(ratings) == 1 and not flags:
        return ratings[0]
    others = [column for column in own if column.holds_classes] if pair.content else []
    # An unknown name may be a rating in another language, or a count of plays.
    others += [own for own in numbers if not pair.is_named or len(stored) == 3 or 2 < len(own.ids) <= 10]
    candidates = list(dict.fromkeys(ratings + flags + others))
    if not candidates:
        return None
    only, has_layout = candidates[0], len(stored) == 3 and not (pair.is_named and pair.content is None)
    if len(candidates) == 1 and has_layout and len(only.ids) <= MAX_CLASSES:
        return only
    raise LabelNeeded(reason, candidates)


def guess_label_of_table(table: TableSample, guesses: dict[str, Guess], *, has_header: bool) -> ColumnSample:
    """Return the label by its position and values. Raise `LabelNeeded` unless one column stands out."""
    stored = _stored_columns(table, guesses)
    traits = names.KEYS | names.USER_TRAITS | names.TIMES
    classes = [own for own in stored if own.holds_classes and not names.mentions(own.name, traits)]
    numbers = [own for own in stored if guesses[own.name].kind == "number"]
    named = [own for own in stored if names.is_called(own.name, names.RATINGS | names.LIKELY_OUTCOMES)]
    named = [own for own in named if own in classes or names.is_called(own.name, names.RATINGS)]
    flags = [own for own in classes if len(own.ids) == 2]
    amounts = [own for own in numbers if names.mentions(own.name, names.AMOUNTS)]
    by_file = _outcomes_by_file(table, guesses)
    if len(stored) > 1 and not by_file:
        first, last = stored[0], stored[-1]
        if last in named and first not in named:
            return last
        if len(named) == 1 and not set(classes) - set(named) and not amounts:
            return named[0]
        if last in classes and first not in classes and not named:
            rivals = set(flags + amounts if has_header else [] if last in flags else flags) - {last}
            if not rivals:
                return last
        if first in classes and last not in classes and not set(named) - {first}:
            is_alone = classes == [first]
            if last not in numbers and (is_alone or (first.is_yes_or_no and not has_header)):
                return first
            if is_alone and not has_header and len(numbers) >= _MANY_MEASUREMENTS:
                return first
    ends = [own for own in stored[-1:] + stored[:1] if own in classes + numbers]
    candidates = list(dict.fromkeys(by_file + named + ends + flags + amounts + classes))
    raise LabelNeeded("no column stands out as the label", candidates)


def _stored_columns(table: TableSample, guesses: dict[str, Guess]) -> list[ColumnSample]:
    """Return the usable columns but for partition columns, which have one value in each file."""
    columns = [table.columns[name] for name, guess in guesses.items() if guess.options]
    is_same_file = np.diff(table.files) == 0
    if is_same_file.all():
        return columns
    return [own for own in columns if not own.ids or np.diff(own.codes)[is_same_file].any()]


def _outcomes_by_file(table: TableSample, guesses: dict[str, Guess]) -> list[ColumnSample]:
    """Return the columns with one value in each file that may be the label: a table can be partitioned by it."""
    stored = _stored_columns(table, guesses)
    return [
        own
        for own in (table.columns[name] for name, guess in guesses.items() if guess.options)
        if own not in stored
        and not names.mentions(own.name, names.TIMES)
        and (own.is_yes_or_no or names.is_called(own.name, names.RATINGS | names.LIKELY_OUTCOMES))
    ]


def read_label(column: ColumnSample, *, is_of_pairs: bool) -> Label:
    """Decide how the column's values become classes. A rating or an amount is cut at its median."""
    options: dict[str, Any] = {"column": column.name}
    values = column.read_numbers("label")
    if values is not None and column.is_yes_or_no and (column.reads_as_ids or len(column.ids) < 2):
        return Label(options, np.where(np.isnan(values), -1, values == 1))
    is_rating = is_of_pairs or names.mentions(column.name, names.RATINGS)
    is_named_class = column.is_whole and names.is_called(
        column.name, frozenset({"label", "class", "category"})
    )
    is_few = 2 < len(column.ids) <= min(labels.MAX_CLASSES, column.ids.total() / 2)
    if values is not None and (is_rating or not (is_few and (column.holds_classes or is_named_class))):
        distinct = np.unique(values[~np.isnan(values)])
        above = distinct[1:] if len(distinct) > 1 else distinct
        threshold = above[np.abs(above - np.nanmedian(values)).argmin()]
        classes = np.where(np.isnan(values), -1, values >= threshold)
        return Label(options | {"at_least": float(str(threshold))}, classes, is_rating and len(distinct) > 2)
    if is_few:
        return Label(options, column.codes - 1)
    if not 0 < len(column.ids) <= 2:
        raise InputError(
            f"The column {column.name} holds neither numbers nor up to {labels.MAX_CLASSES:,} classes that recur. "
            "Name another with --label COLUMN."
        )
    positive = column.ids.most_common()[-1][0]
    is_positive = column.codes == list(column.ids).index(positive) + 1
    return Label(options | {"positive": positive}, np.where(column.codes == 0, -1, is_positive))
