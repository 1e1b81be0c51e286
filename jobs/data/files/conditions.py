"""Evaluates a source's `where` on partitions and on rows."""

import operator
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data import parsing
from evenkeel.jobs.data.arrow import compose_accents, to_mask
from evenkeel.jobs.data.dates import DateFormat, parse_times
from evenkeel.jobs.data.parsing import NumberFormat
from evenkeel.jobs.data.readers.chunk import normalize_name
from evenkeel.jobs.spec.where import Comparison, Condition, Value, comparisons, simplify
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


class Notation(NamedTuple):
    """How cells write numbers and dates. Without a pattern, 01/02/2024 is no date, since it names two days."""

    numbers: NumberFormat = NumberFormat(".")
    date_pattern: str | None = None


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
        passes, is_bad = compare(comparison, cells, Notation(), is_partition=True)
        if is_bad.any():
            raise InputError(
                f"{place} has the partition {column}={values[int(is_bad.argmax())]}, "
                f"which `where` cannot compare with {describe_constant(comparison)}."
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
    comparison: Comparison, cells: pa.Array, notation: Notation, *, is_partition: bool = False
) -> Outcome:
    """Compare single values, in which missing ones are null. The constant decides how text is read."""
    is_present, is_bad = to_mask(cells.is_valid()), np.zeros(len(cells), bool)
    if comparison.operator == "is null":
        return Outcome(is_present == comparison.is_negated, is_bad)
    if comparison.operator == "like":
        holds = to_mask(pc.match_like(_as_text(cells), str(comparison.values[0])))
    elif comparison.operator == "in":
        holds, is_bad = _is_among(cells, comparison.values, notation, is_partition)
    else:
        holds, is_bad = _is_ordered(cells, comparison.operator, comparison.values[0], notation)
    is_bad = is_bad & is_present
    return Outcome((holds != comparison.is_negated) & is_present & ~is_bad, is_bad)


def describe_constant(comparison: Comparison) -> str:
    value = comparison.values[0]
    return f"{value!r:.60}" if isinstance(value, str) else str(value)


def _is_among(cells: pa.Array, values: Sequence[Value], notation: Notation, is_partition: bool) -> Outcome:
    """Text in quotes matches the same text. It matches a number only where a column has numbers, as in Spark."""
    holds, is_bad = np.zeros(len(cells), bool), np.zeros(len(cells), bool)
    texts = [value for value in values if isinstance(value, str)]
    numbers = [value for value in values if isinstance(value, Decimal)]
    if texts:
        holds |= to_mask(pc.is_in(_as_text(cells), compose_accents(pa.array(texts))))
    if is_partition or _has_numbers(cells):
        numbers += [Decimal(text) for text in texts if _NUMBER.fullmatch(text)]
    if numbers:
        found, constants, is_no_number = _as_numbers(cells, numbers, notation)
        holds |= np.isin(found, constants)
        is_bad |= is_no_number & (not texts)
    if texts and len(moments := (moments := _seconds(texts))[~np.isnan(moments)]):
        seconds, is_number = _as_times(cells, notation)
        holds |= np.isin(seconds, moments)
        is_bad |= is_number & ~holds
    elif texts and not numbers and pa.types.is_temporal(cells.type):
        is_bad |= ~holds
    return Outcome(holds, is_bad)


def _is_ordered(cells: pa.Array, ordering: str, value: Value, notation: Notation) -> Outcome:
    test = _ORDERINGS[ordering]
    if isinstance(value, Decimal) or _NUMBER.fullmatch(value):
        found, (constant,), is_bad = _as_numbers(cells, [Decimal(value)], notation)
        return Outcome(test(found, constant), is_bad)
    if not np.isnan(moment := _seconds([value])[0]):
        seconds, _ = _as_times(cells, notation)
        return Outcome(test(seconds, moment), np.isnan(seconds))
    holds = test(_as_text(cells).fill_null("").to_numpy(zero_copy_only=False), value)
    return Outcome(holds, np.full(len(cells), _has_numbers(cells) or pa.types.is_temporal(cells.type)))


def _has_numbers(cells: pa.Array) -> bool:
    return bool(parsing.is_numeric(cells.type) or pa.types.is_decimal(cells.type))


def _as_text(cells: pa.Array) -> pa.Array:
    return compose_accents(cells.cast(pa.string()))


def _as_numbers(cells: pa.Array, values: list[Decimal], notation: Notation) -> tuple[Array, Array, Array]:
    """Return the cells and the constants as numbers of one type, and which cells are no numbers."""
    are_whole = all(abs(value) < 1 << 63 and value == int(value) for value in values)
    if are_whole and not pa.types.is_floating(cells.type) and not pa.types.is_temporal(cells.type):
        # A float would take two long ids for one.
        with suppress(pa.ArrowException):
            whole = cells.cast(pa.int64()).fill_null(0).to_numpy()
            return whole, np.array([int(value) for value in values]), np.zeros(len(cells), bool)
    parsed = parsing.parse_numbers(cells, notation.numbers, (), is_label=False)
    constants = np.array([float(value) for value in values])
    if pa.types.is_float32(cells.type):
        constants = constants.astype(np.float32).astype(np.float64)
    return parsed.values, constants, np.isnan(parsed.values)


def _as_times(cells: pa.Array, notation: Notation) -> tuple[Array, Array]:
    """Return the dates as seconds, and which cells are numbers. 20260301 could be a day or a count of seconds."""
    is_number = np.zeros(len(cells), bool)
    if not (pa.types.is_temporal(cells.type) or notation.date_pattern):
        is_number = ~np.isnan(parsing.parse_numbers(cells, notation.numbers, (), is_label=False).values)
    seconds = parse_times(cells, notation.numbers, DateFormat(notation.date_pattern, None)).values
    return np.where(is_number, np.nan, seconds), is_number


def _seconds(texts: list[str]) -> Array:
    return _as_times(pa.array(texts), Notation())[0]
