"""Evaluates a source's `where` on partitions and on rows."""

import operator
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data import parsing
from evenkeel.jobs.data.arrow import compose_accents, to_mask
from evenkeel.jobs.data.dates import DateFormat, classify_order, parse_times
from evenkeel.jobs.data.parsing import NumberFormat
from evenkeel.jobs.data.readers.chunk import normalize_name
from evenkeel.jobs.spec.where import Comparison, Condition, Value, comparisons, simplify
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
_FIRST_ROUNDED_INTEGER = 2**53
_PLAIN_NUMBERS, _PLAIN_DATES = NumberFormat("."), DateFormat(None, None)


class Outcome(NamedTuple):
    passes: Array
    is_bad: Array
    """The cells that cannot be compared with the constant, such as a word with a number. They do not pass."""


def narrow(
    condition: Condition | None, column: str, values: Sequence[str | None], place: object
) -> list[Condition | bool]:
    """For each value of a partition column, return what is left of the condition. False rules the partition out."""
    if condition is None:
        return [True] * len(values)
    own = [each for each in comparisons(condition) if normalize_name(each.column) == normalize_name(column)]
    if not own:
        return [condition] * len(values)
    cells, results = pa.array(values, pa.string()), []
    for comparison in own:
        passes, is_bad = compare(comparison, cells, _PLAIN_NUMBERS, place, is_partition=True)
        if is_bad.any():
            raise InputError(
                f"{place} has the partition {column}={values[int(is_bad.argmax())]}, "
                f"which `where` cannot compare with {describe_constant(comparison)}. "
                "If it is a date, the source's `date_format` can say how it is written."
            )
        results.append(passes.tolist())
    outcomes = list(zip(*results, strict=True))
    left = {outcome: simplify(condition, dict(zip(own, outcome, strict=True))) for outcome in set(outcomes)}
    return [left[outcome] for outcome in outcomes]


def combine(condition: Condition, passes: Mapping[Comparison, Array]) -> Array:
    """Return which rows pass the condition, given which pass each of its comparisons."""
    if isinstance(condition, Comparison):
        return passes[condition]
    join = np.all if condition.operator == "and" else np.any
    return np.asarray(join([combine(term, passes) for term in condition.terms], axis=0))


def compare(
    comparison: Comparison,
    cells: pa.Array,
    notation: NumberFormat,
    place: object,
    *,
    is_partition: bool = False,
) -> Outcome:
    """Compare single values, in which missing ones are null. The constant decides how text is read.

    Raise `InputError`, which names `place`, if the comparison depends on an order of day and month that is not known.
    """
    is_present, is_bad = to_mask(cells.is_valid()), np.zeros(len(cells), bool)
    column = _Column(comparison, cells, notation, place, is_partition)
    if comparison.operator == "is null":
        return Outcome(is_present == comparison.is_negated, is_bad)
    if comparison.operator == "like":
        holds = to_mask(pc.match_like(column.text(), str(comparison.values[0])))
    elif comparison.operator == "in":
        holds, is_bad = _is_among(column, comparison.values)
    else:
        holds, is_bad = _is_ordered(column, comparison.operator, comparison.values[0])
    is_bad = is_bad & is_present
    return Outcome((holds != comparison.is_negated) & is_present & ~is_bad, is_bad)


def describe_constant(comparison: Comparison) -> str:
    value = comparison.values[0]
    return f"{value!r:.60}" if isinstance(value, str) else str(value)


@dataclass(frozen=True)
class _Column:
    """The cells that a comparison is applied to, which can be read as text, as numbers or as times."""

    comparison: Comparison
    cells: pa.Array
    notation: NumberFormat
    place: object
    is_partition: bool

    @property
    def has_numbers(self) -> bool:
        return bool(parsing.is_numeric(self.cells.type) or pa.types.is_decimal(self.cells.type))

    @property
    def has_times(self) -> bool:
        return bool(pa.types.is_temporal(self.cells.type))

    def text(self) -> pa.Array:
        return compose_accents(self.cells.cast(pa.string()))

    def place_among(self, values: list[Decimal]) -> Array:
        """Return each cell's position among sorted constants, or NaN if it is no number.

        It is 2n + 1 for a cell that equals the constant at index n, and 2n for one that lies just below it.
        """
        numbers = parsing.parse_numbers(self.cells, self.notation, (), is_label=False).values
        constants = np.array([float(value) for value in values])
        if pa.types.is_float32(self.cells.type):
            constants = constants.astype(np.float32).astype(np.float64)
        below, up_to = np.searchsorted(constants, numbers), np.searchsorted(constants, numbers, "right")
        positions = np.where(np.isnan(numbers), np.nan, 2 * below + (up_to > below))
        # A float would take two long ids for one.
        rounded = np.flatnonzero((up_to > below) & (np.abs(numbers) >= _FIRST_ROUNDED_INTEGER))
        if len(rounded) and not pa.types.is_floating(self.cells.type):
            for row, text in zip(
                rounded, self.cells.take(rounded).cast(pa.string()).to_pylist(), strict=True
            ):
                with suppress(InvalidOperation):
                    positions[row] = bisect_left(values, Decimal(text)) + bisect_right(values, Decimal(text))
        return positions

    def seconds(self) -> Array:
        """Return the dates as seconds, and NaN for other cells. 20260301 could be a day or a count of seconds."""
        pattern = self.comparison.date_format
        if not pattern:
            return _parse_dates(self.cells, self.notation, DateFormat(None, self._is_month_first()))
        seconds = _parse_dates(self.cells, self.notation, DateFormat(pattern, None))
        if self.is_partition:
            # The pattern may be meant for a column in the files.
            return np.where(np.isnan(seconds), _parse_dates(self.cells, self.notation, _PLAIN_DATES), seconds)
        return seconds

    def _is_month_first(self) -> bool:
        found = {order: mask for order, mask in classify_order(self.cells).items() if mask.any()}
        if found and ("day" in found) == ("month" in found):
            example = self.cells[int(np.any(list(found.values()), axis=0).argmax())]
            raise InputError(
                f"{self.place}: `where` cannot tell whether the day or the month comes first in "
                f"{self.comparison.column}, as in {example.as_py()!r:.60}. Set the source's `date_format`, such as "
                "'%d/%m/%Y'."
            )
        return "month" in found


def _is_among(column: _Column, values: Sequence[Value]) -> Outcome:
    """Text in quotes matches the same text. It matches a number only where a column has numbers, as in Spark."""
    holds, is_bad = np.zeros((2, len(column.cells)), bool)
    texts = [value for value in values if isinstance(value, str)]
    numbers = [value for value in values if isinstance(value, Decimal)]
    if texts:
        holds |= to_mask(pc.is_in(column.text(), compose_accents(pa.array(texts))))
    if column.is_partition or column.has_numbers:
        numbers += [Decimal(text) for text in texts if _NUMBER.fullmatch(text)]
    if numbers:
        positions = column.place_among(sorted(set(numbers)))
        holds |= positions % 2 == 1
        is_bad |= np.isnan(positions) & (not texts)
    if texts and len(moments := (moments := _seconds(texts))[~np.isnan(moments)]):
        seconds = column.seconds()
        holds |= np.isin(seconds, moments)
        # A word is not that date, but a cell with digits may be the date in a form that is not understood.
        is_bad |= np.isnan(seconds) & ~holds & to_mask(pc.match_substring_regex(column.text(), "[0-9]"))
    elif texts and not numbers and column.has_times:
        is_bad |= ~holds
    return Outcome(holds, is_bad)


def _is_ordered(column: _Column, ordering: str, value: Value) -> Outcome:
    test = _ORDERINGS[ordering]
    if isinstance(value, Decimal) or _NUMBER.fullmatch(value):
        positions = column.place_among([Decimal(value)])
        return Outcome(test(positions, 1), np.isnan(positions))
    if not np.isnan(moment := _seconds([value])[0]):
        seconds = column.seconds()
        return Outcome(test(seconds, moment), np.isnan(seconds))
    if classify_order(pa.array([value])):
        raise InputError(f"`where` would compare {value!r:.60} as text. Write the date as in '2024-03-13'.")
    holds = test(column.text().fill_null("").to_numpy(zero_copy_only=False), value)
    return Outcome(holds, np.full(len(holds), column.has_numbers or column.has_times))


def _parse_dates(cells: pa.Array, notation: NumberFormat, dates: DateFormat) -> Array:
    seconds = parse_times(cells, notation, dates).values
    if pa.types.is_temporal(cells.type) or dates.pattern:
        return seconds
    return np.where(
        np.isnan(parsing.parse_numbers(cells, notation, (), is_label=False).values), seconds, np.nan
    )


def _seconds(texts: list[str]) -> Array:
    return _parse_dates(pa.array(texts), _PLAIN_NUMBERS, _PLAIN_DATES)
