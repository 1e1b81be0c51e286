"""Guesses what kind of feature each column is, or why it is none."""

import re
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.arrow import is_list
from evenkeel.jobs.data.inspect.drafting import names
from evenkeel.jobs.data.inspect.drafting.sample import MAX_CLASSES, ColumnSample, TableSample
from evenkeel.jobs.data.parsing import NumberFormat
from evenkeel.jobs.data.text.tokenizer import Tokenizer
from evenkeel.jobs.spec.features import MAX_LIST_WIDTH, FeatureSpec
from evenkeel.monitor.common.arrays import Array

_INSPECTED_VALUES, _PROSE_CHARACTERS = 1000, 100_000
_USUAL_LENGTH = FeatureSpec(kind="ids").max_length
# With fewer rows, a column may differ in each of them by chance.
_MIN_ROWS_FOR_ROW_IDS = 50
# 1989 to 2039, in seconds since 1970.
_EPOCH_RANGE = (6e8, 2.2e9)
_MONTH_AND_DAY = r"(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_COMPACT_DATE = re.compile(rf"(19|20)\d\d{_MONTH_AND_DAY}(\d\d){{0,3}}|\d\d{_MONTH_AND_DAY}([01]\d|2[0-3])")
_WRITTEN_TIME = re.compile(r"\d\d?[/-]\d\d?[/-]\d\d(\d\d)?( .*)?|(.* )?\d\d?:\d\d(:\d\d\b.*| ?[AP]M)?")
_DIGITS_AND_MARKS = re.compile(r"[-+]?[\d.,]+")
_NUMERIC_PLACEHOLDERS = (-9999, -999, -99, -9, -1, 999, 9999, 99999)


@dataclass(frozen=True)
class Guess:
    """The guessed feature options of a column. Without options the column is not used, and the note says why."""

    options: dict[str, Any]
    note: str
    is_time: bool = False
    """Whether a run can read the column as a time."""

    @property
    def kind(self) -> str | None:
        return self.options.get("kind")


def guess_id(column: ColumnSample) -> Guess:
    return Guess({"kind": "id"}, f"{len(column.ids):,} ids")


def guess_column(column: ColumnSample, table: TableSample) -> Guess:
    cells, ids = column.cells, column.ids
    if pa.types.is_map(cells.type):
        return _guess_map(column)
    if cells.null_count == len(cells) or (not ids and column.reads_as_ids):
        return Guess({}, "empty")
    if not ids:
        return _guess_list(column)
    if len(ids) == 1 and ids.total() == len(cells):
        return Guess({}, "the same in all rows")
    if column.is_number and column.numbers is not None:
        return _guess_number(column, {})
    if time := _guess_time(column):
        return time
    if column.name in table.partition_columns and names.is_called(column.name, names.PERIODS):
        return Guess({}, "a time")
    # A sample of a large log holds most of its users and items only once.
    may_recur = not table.is_whole and names.identifies(column.name, names.USERS | names.ITEMS)
    if _numbers_rows(column, table) and not may_recur:
        return Guess({}, "a row id")
    if column.numbers is not None and len(ids) > 1 and not _holds_numeric_ids(column):
        return _guess_number(column, {})
    if column.numbers is None and (word := _word_among_numbers(column)):
        return _guess_number(column, {"missing": word})
    if column.numbers is None and _needs_decimal_mark(column):
        return Guess({}, "numbers that can be read in two ways: set the source's `decimal`")
    if _is_prose(column):
        return Guess({"kind": "text"}, f"texts of up to {max(map(len, ids)):,} characters")
    if _holds_lists(column):
        return _guess_list(column)
    if len(ids) > 0.98 * ids.total() >= _MIN_ROWS_FOR_ROW_IDS and not may_recur:
        return Guess({}, f"different in {'every' if len(ids) == len(cells) else 'nearly every'} row")
    return guess_id(column)


def _unreadable(column: ColumnSample) -> Guess:
    return Guess({}, f"cannot be read as ids or numbers: its type is {column.cells.type}")


def _guess_map(column: ColumnSample) -> Guess:
    if (ids := column.read_as("ids")) is None:
        return _unreadable(column)
    if not (longest := int(np.diff(ids.offsets.to_numpy()).max())):
        return Guess({}, "empty")
    options: dict[str, Any] = {"kind": "ids", **column.read_from}
    if column.has_small_weights:
        # The mean would lose the size of the values, but it keeps large ones in range.
        options["pooling"] = "sum"
    if 2 * longest > _USUAL_LENGTH:
        options["max_length"] = min(2 * longest, MAX_LIST_WIDTH)
    return Guess(options, f"ids with weights, up to {longest:,} a row")


def _all_match(pattern: re.Pattern[str], column: ColumnSample) -> bool:
    return all(pattern.fullmatch(value) for value in islice(column.ids, _INSPECTED_VALUES))


def _guess_time(column: ColumnSample) -> Guess | None:
    if column.numbers is not None and np.nanmax(column.numbers) < 1e7:
        return Guess({}, "a time") if pa.types.is_temporal(column.cells.type) else None
    present = np.flatnonzero(column.codes)
    some = column.take(present[:: -(-len(present) // _INSPECTED_VALUES)])
    times = some.read_numbers("time") if re.search(r"\d", next(iter(column.ids))) else None
    if times is None:
        is_time = pa.types.is_temporal(column.cells.type) or _all_match(_WRITTEN_TIME, column)
        return Guess({}, "a time") if is_time else None
    if column.numbers is not None and not pa.types.is_temporal(column.cells.type):
        low, high = np.nanquantile(times, [0.005, 0.995])
        is_epoch = any(
            _EPOCH_RANGE[0] < low / unit <= high / unit < _EPOCH_RANGE[1] for unit in 1e3 ** np.r_[:4]
        )
        is_named = names.mentions(column.name, names.TIMES)
        if names.mentions(column.name, names.KEYS | names.USERS | names.ITEMS) and not is_named:
            return None
        if not (is_epoch or is_named or _all_match(_COMPACT_DATE, column)):
            return None
    return Guess({}, "a time", is_time=True)


def _numbers_rows(column: ColumnSample, table: TableSample) -> bool:
    """Return whether the column counts the rows, in the whole table or anew in each file."""
    numbers = column.numbers
    if numbers is None or not column.is_whole or len(column.ids) < _MIN_ROWS_FOR_ROW_IDS:
        return False
    # Large neighbouring ids are equal as float32, so their codes show that they differ.
    rises = (np.diff(numbers) >= 0) & (np.diff(column.codes) != 0)
    is_same_file = np.diff(table.files) == 0
    is_rising = is_same_file.mean() > 0.5 and rises[is_same_file].all()
    is_dense = np.nanmax(numbers) - np.nanmin(numbers) < 1.5 * table.rows
    is_unique = len(column.ids) == len(numbers)
    return bool(is_rising or (is_unique and (is_dense or names.is_called(column.name, names.ROW_NUMBERS))))


def _holds_numeric_ids(column: ColumnSample) -> bool:
    assert column.numbers is not None
    # `item` is an id, and `item_price` is not.
    last_word = "".join(names.split_words(column.name)[-1:])
    is_named = (
        names.mentions(column.name, names.KEYS) or last_word in names.USERS | names.ITEMS | names.CATEGORIES
    )
    is_padded = any(re.fullmatch(r"0\d+", name) for name in islice(column.ids, _INSPECTED_VALUES))
    is_hashed = np.nanmax(np.abs(column.numbers)) > 1e12
    return (
        column.is_whole
        and column.reads_as_ids
        and bool(is_named or column.name.isdecimal() or is_padded or is_hashed)
    )


def _word_among_numbers(column: ColumnSample) -> str | None:
    """Return the one word, such as `?`, that stands for a missing value in a column of numbers."""
    words = list(islice((value for value in column.ids if not re.search(r"\d", value)), 2))
    if len(words) != 1 or len(column.ids) < 5 or names.mentions(column.name, names.KEYS):
        return None
    return words[0] if column.read_numbers("number", missing=(words[0],)) is not None else None


def _needs_decimal_mark(column: ColumnSample) -> bool:
    return _all_match(_DIGITS_AND_MARKS, column) and any(
        replace(column, number_format=NumberFormat(mark)).numbers is not None for mark in ".,"
    )


def _guess_number(column: ColumnSample, options: dict[str, Any]) -> Guess:
    numbers = column.read_numbers("number", missing=(options["missing"],)) if options else column.numbers
    assert numbers is not None
    numbers = numbers[~np.isnan(numbers)]
    if not options and (placeholder := _find_placeholder(numbers)):
        options, numbers = {"missing": placeholder}, numbers[numbers != placeholder]
    sizes = np.abs(numbers[numbers != 0])
    if len(sizes) and sizes.max() > 20 * max(np.median(np.abs(numbers)), 1):
        options = options | {"normalize": "log"}
    return Guess({"kind": "number"} | options, f"{numbers.min():g} to {numbers.max():g}")


def _find_placeholder(numbers: Array) -> int | None:
    """Return a value such as -999 that many rows have, and that lies far from all others."""
    for value in _NUMERIC_PLACEHOLDERS:
        others = numbers[numbers != value]
        if len(others) < 0.99 * len(numbers) and len(np.unique(others)) > 2:
            gap = max(others.min() - value, value - others.max())
            if gap > 3 * others.std() or (value < 0 and others.min() > 1):
                return value
    return None


def _is_prose(column: ColumnSample) -> bool:
    """Return whether cells have several words each, and few of the digits and bars that lists of ids have."""
    sampled = list(column.ids)[:: -(-len(column.ids) // _INSPECTED_VALUES)]
    if sum(" " in cell or not cell.isascii() for cell in sampled) <= len(sampled) / 2:
        return False
    joined = " ".join(sampled)
    tokens = Tokenizer("words").split(joined[:_PROSE_CHARACTERS])
    words = sum(not token.isascii() or token.isalpha() for token in tokens)
    # A few values that recur very often are categories, however many words each has.
    is_category = len(column.ids) <= min(MAX_CLASSES, column.ids.total() / 20)
    is_long = words * max(len(joined) / _PROSE_CHARACTERS, 1) >= 3 * len(sampled)
    return is_long and not is_category and words > len(tokens) / 2 and joined.count("|") < len(sampled) / 5


def _holds_lists(column: ColumnSample) -> bool:
    # A space alone does not make a list of a few names such as `New York`.
    separators = re.compile(r"[|;,\s]" if len(column.ids) > MAX_CLASSES else r"[|;,]|\d \S*\d")
    sampled = list(islice(column.ids.items(), _INSPECTED_VALUES))
    return sum(n for name, n in sampled if separators.search(name)) > 0.2 * sum(n for _, n in sampled)


def _guess_list(column: ColumnSample) -> Guess:
    kind = column.cells.type
    if (numbers := column.read_as("numbers")) is not None:
        lengths = set(np.diff(numbers.offsets.to_numpy()).tolist()) - {0}
        if len(lengths) == 1 and _is_vector(numbers.values.to_numpy(), width := lengths.pop(), kind):
            if width > MAX_LIST_WIDTH:
                return Guess({}, f"{width:,} numbers a row, and a feature takes at most {MAX_LIST_WIDTH:,}")
            return Guess({"kind": "numbers"}, f"{width:,} numbers a row")
        if (numbers.values.to_numpy() % 1 > 0).any():
            return Guess({}, "lists of numbers of different lengths")
    options = {"separator": "|"} if any("|" in name for name in column.ids) else {}
    if (ids := column.read_as("ids", **options)) is None:
        return _unreadable(column)
    longest = np.diff(ids.offsets.to_numpy()).max()
    return Guess({"kind": "ids"} | options, f"lists of up to {longest:,}") if longest else Guess({}, "empty")


def _is_vector(values: Array, width: int, kind: pa.DataType) -> bool:
    """Tell a vector from a padded list of ids. Whole numbers are a vector if each row repeats them, as counts do."""
    if (is_list(kind) and pa.types.is_floating(kind.value_type)) or (values % 1 > 0).any():
        return True
    return len(np.unique(values)) <= width / 2
