"""Guesses a job from the first rows of a file, for `evenkeel init`."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.cache.cells import Column, ListTooLong, convert_column
from evenkeel.jobs.data.parsing import NumberFormat
from evenkeel.jobs.data.readers import delimited, reader_for, text_file
from evenkeel.jobs.data.readers.chunk import column_hint, has_column, normalize_name
from evenkeel.jobs.data.text.tokenizer import Tokenizer
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

_SAMPLE_ROWS = 100_000
_TOP_LINES = 50
_PROSE_CELLS, _PROSE_CHARACTERS = 1000, 100_000
_LABEL_NAMES = ("label", "clicked", "click", "target", "class", "y", "outcome", "rating", "liked", "score")
_RATING_WORDS = {"rating", "score", "stars"}
_MAX_CLASSES = 30
# Two leading columns with so many ids each are taken for users and items, whatever their names.
_MANY_IDS = 50
_USER_ID_WORDS = {
    "user",
    "uid",
    "userid",
    "customer",
    "client",
    "member",
    "visitor",
    "query",
    "qtext",
    "question",
}
_USER_WORDS = _USER_ID_WORDS | {"history", "age", "gender", "sex"}
_KEY_WORDS = {"id", "uid", "key", "code", "zip", "token"}
_ID_WORDS = _KEY_WORDS | _USER_ID_WORDS | {"item", "product", "movie", "sku", "category", "type"}
_TIME_WORDS = {"timestamp", "time", "date", "datetime", "ts"}


@dataclass(frozen=True)
class Guess:
    """The guessed feature options of a column. Without options the column is left out, and the note says why."""

    options: dict[str, Any]
    note: str
    is_time: bool = False
    ids: int = 0
    """The number of distinct ids, if it is a column of ids."""


@dataclass
class Draft:
    source: dict[str, Any] = field(default_factory=dict)
    """The source's options other than its files."""
    label: dict[str, Any] = field(default_factory=dict)
    """The label's options. They are empty if no column looks like a label."""
    has_many_classes: bool = False
    has_negatives: bool = False
    columns: dict[str, Guess] = field(default_factory=dict)
    user: list[str] = field(default_factory=list)
    """The user tower's columns. The list is empty unless the rows pair users with items."""
    rows: int = 0
    """The number of rows, counted no further than the size of a sample."""

    @property
    def ranks_items(self) -> bool:
        return bool(self.user) and not self.has_negatives


def _split_words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def draft(files: list[Path], label: str | None) -> Draft:
    path = files[0]
    options = Files(files=[str(path)])
    is_delimited = reader_for(path, options) is delimited
    found = Draft(source=_guess_text_options(path, options, label) if is_delimited else {})
    options = options.model_copy(update=found.source)
    reader = reader_for(path, options)
    names = reader.columns(path, options, [label] if label else [])
    spellings = Counter(map(normalize_name, names))
    names = [name.strip() for name in names if normalize_name(name) and spellings[normalize_name(name)] == 1]
    chunks = reader.read(path, options, names) if names else iter(())
    chunk = next((chunk for chunk in chunks if len(chunk.lines)), None)
    if chunk is None:
        raise InputError(f"{path} has no rows.")
    number_format = NumberFormat(suggests_comma=chunk.decimal_comma)
    # Spread over the chunk, since a file may be sorted by its label.
    rows = np.arange(0, len(chunk.lines), -(-len(chunk.lines) // _SAMPLE_ROWS))
    samples = {name: _Sample(name, chunk.columns[name].take(rows), number_format) for name in names}
    found.rows = len(chunk.lines) * len(files)
    while found.rows < _SAMPLE_ROWS and (more := next(chunks, None)):
        found.rows += len(more.lines) * len(files)
    guesses = {name: _guess_feature(sample) for name, sample in samples.items()}
    if "columns" in found.source and len(names) <= 4:
        guesses |= _guess_unnamed_ids(list(samples.values())[:2])
    column = _guess_label_column(path, samples, guesses, label)
    found.columns = {name: guess for name, guess in guesses.items() if name != column}
    if not any(guess.options for guess in found.columns.values()):
        raise InputError(f"{path} has no column that could be a feature.")
    found.user = _guess_user_columns(found.columns)
    if column is not None:
        _guess_label_options(path, samples[column], found)
    return found


def _guess_unnamed_ids(leading: "list[_Sample]") -> dict[str, Guess]:
    """Recognise the ids of a narrow file without a header, such as `user::film::rating`, by their values alone."""
    counts = {sample.name: len(sample.ids() or ()) for sample in leading if sample.is_whole()}
    if len(counts) < 2 or not all(_MANY_IDS <= count < len(leading[0].cells) for count in counts.values()):
        return {}
    return {name: _guess_id(count) for name, count in counts.items()}


def _guess_user_columns(columns: dict[str, Guess]) -> list[str]:
    """Return the user tower's columns, beginning with the one that identifies the user."""
    used = [name for name, guess in columns.items() if guess.options]
    naming = [name for name in used if columns[name].options["kind"] in ("id", "text")]
    user_ids = [name for name in naming if _identifies_user(name)]
    if not user_ids and all(columns[name].ids >= _MANY_IDS for name in used[:2]):
        user_ids = used[:1]
    user = list(dict.fromkeys(user_ids + [name for name in used if _USER_WORDS & set(_split_words(name))]))
    return user if user_ids and set(naming) - set(user) else []


def _identifies_user(name: str) -> bool:
    words = set(_split_words(name))
    return bool(words & _USER_ID_WORDS) and words <= _USER_ID_WORDS | _KEY_WORDS | {"name", "text"}


def _guess_text_options(path: Path, options: Files, label: str | None) -> dict[str, Any]:
    """Return the source options that a text file needs if it is no table, or if it has no header."""
    header = delimited.find_header(path, options, [label] if label else [])
    with text_file.open_lines(path, None) as lines:
        top = [lines.read_lines() for _ in range(header.lines + _TOP_LINES)][header.lines :]
    rows = [header.split(line) for line in top if line.strip()]
    is_ragged = 2 * sum(len(row) == len(header.names) for row in rows) < len(rows)
    if (is_ragged or len(header.names) == 1) and not (label or {".csv", ".tsv"} & set(path.suffixes)):
        if any("\0" in line for line in top):
            raise InputError(f"{path} is neither a table nor text. Save it as CSV, Parquet or Excel.")
        return {"format": "text"}
    names = [name.strip() for name in header.names]
    is_counting = names == [str(number) for number in range(len(names))]
    has_numbers = 3 * sum(bool(re.fullmatch(r"-?[\d.,]*\d", name)) for name in names) >= len(names)
    pairs = (pair for row in rows if row != header.names for pair in zip(names, row, strict=False))
    recurs = any(name and name == cell for name, cell in pairs)
    if is_counting or (label and has_column(names, label)) or not (has_numbers or recurs):
        return {}
    return {"columns": [f"c{number}" for number in range(1, len(names) + 1)], "delimiter": header.delimiter}


@dataclass(frozen=True)
class _Sample:
    name: str
    cells: pa.Array
    number_format: NumberFormat

    def read_as(self, kind: Any, separator: str = "") -> pa.Array | None:
        """Convert the cells to this kind, or return None if more than a few do not fit it."""
        column = Column(self.name, kind, separator)
        try:
            values, bad = convert_column({self.name: self.cells}, column, self.number_format)
        except (pa.ArrowException, ListTooLong):
            return None
        rows = np.unique(np.concatenate([np.empty(0), *(error.rows for error in bad)]))
        return values if len(rows) <= 0.005 * len(self.cells) else None

    def numbers(self, kind: str = "number") -> Array | None:
        if (values := self.read_as(kind)) is None:
            return None
        return np.asarray(values.to_numpy()[~np.isnan(values.to_numpy())])

    def ids(self) -> Counter[str] | None:
        values = self.read_as("id")
        return None if values is None else Counter(values.dictionary_decode().drop_null().to_pylist())

    def is_whole(self) -> bool:
        numbers = self.numbers()
        return numbers is not None and bool((numbers == np.round(numbers)).all())

    def holds_classes(self) -> bool:
        """Return whether the cells are a few names or whole numbers that recur."""
        is_few = 2 <= len(self.ids() or ()) <= min(_MAX_CLASSES, len(self.cells) / 2)
        return is_few and (self.numbers() is None or self.is_whole())

    def is_yes_or_no(self) -> bool:
        values = self.numbers("label")
        return values is not None and len(values) > 0 and any(set(values) <= {no, 1} for no in (0, -1))


def _guess_label_column(
    path: Path, samples: dict[str, _Sample], guesses: dict[str, Guess], chosen: str | None
) -> str | None:
    if chosen:
        for name in samples:
            if normalize_name(name) == normalize_name(chosen):
                return name
        raise InputError(f"{path} has no column {chosen}. {column_hint(chosen, list(samples), header=False)}")
    names = [name for word in _LABEL_NAMES for name in samples if normalize_name(name).split(":")[0] == word]
    if names:
        return names[0]
    used = [name for name, guess in guesses.items() if guess.options]
    user = _guess_user_columns(guesses)
    pairs = [name for name in reversed(used) if name not in user and len(samples[name].ids() or ()) == 2]
    if user:
        # In a log, a column of two names is more often a device or a shop than an outcome.
        names = [name for name in pairs if samples[name].is_yes_or_no()]
    elif len(used) > 1:
        last, first = ([name] if samples[name].holds_classes() else [] for name in (used[-1], used[0]))
        names = last + pairs + first
    return next(iter(names), None)


def _guess_label_options(path: Path, sample: _Sample, found: Draft) -> None:
    found.label, found.has_negatives = {"column": sample.name}, True
    values, classes = sample.numbers("label"), sample.ids()
    if values is None or not len(values):
        if not classes:
            raise InputError(
                f"{path}: column {sample.name} holds no labels. Name another with --label COLUMN."
            )
        if len(classes) > 2:
            found.has_many_classes, found.user = True, []
        else:
            found.label["positive"] = classes.most_common(2)[-1][0]
        return
    distinct = np.unique(values)
    is_rating = found.user or _RATING_WORDS & set(_split_words(sample.name))
    if sample.is_yes_or_no():
        found.has_negatives = bool(distinct[0] < 1)
    elif len(distinct) > 2 and sample.holds_classes() and not is_rating:
        found.has_many_classes = True
    else:
        above = distinct[1:]
        threshold = above[np.abs(above - np.median(values)).argmin()] if len(above) else distinct[0]
        found.label["at_least"], found.has_negatives = float(str(threshold)), len(above) > 0


def _guess_id(count: int) -> Guess:
    return Guess({"kind": "id"}, f"{count:,} ids", ids=count)


def _guess_feature(sample: _Sample) -> Guess:
    words, ids, numbers = set(_split_words(sample.name)), sample.ids(), sample.numbers()
    if ids is not None and len(ids) < 2:
        return Guess({}, "the same in all rows" if ids else "empty")
    may_be_time = ids and sample.numbers("time") is not None
    if may_be_time and (numbers is None or (words & _TIME_WORDS and numbers.min() > 1e7)):
        return Guess({}, "a time", is_time=True)
    if numbers is not None and len(numbers):
        is_padded = any(re.fullmatch(r"0\d+", name) for name in ids or ())
        # `item` is an id, and `item_price` is not.
        is_named = words & _KEY_WORDS or _ID_WORDS & set(_split_words(sample.name)[-1:])
        looks_like_id = is_named or sample.name.isdecimal() or is_padded or np.abs(numbers).max() > 1e12
        if not (ids and sample.is_whole() and looks_like_id):
            is_skewed = numbers.min() >= -1 and numbers.max() > 20 * max(np.median(numbers), 1)
            options = {"kind": "number"} | ({"normalize": "log"} if is_skewed else {})
            return Guess(options, f"{numbers.min():g} to {numbers.max():g}")
    if ids and _is_prose(ids):
        return Guess({"kind": "text"}, f"texts of up to {max(map(len, ids)):,} characters")
    if ids is None or sum(n for name, n in ids.items() if re.search(r"[|;,\s]", name)) > 0.2 * ids.total():
        return _guess_list(sample, any("|" in name for name in ids or ()))
    if len(ids) == len(sample.cells) > 100:
        return Guess({}, "different in every row")
    return _guess_id(len(ids))


def _is_prose(cells: Counter[str]) -> bool:
    """Return whether cells have several words each, and few of the digits and bars that lists of ids have."""
    joined = " ".join(sampled := list(cells)[:_PROSE_CELLS])
    tokens = Tokenizer("words").split(joined[:_PROSE_CHARACTERS])
    words = sum(token.isalpha() for token in tokens)
    has_gaps = sum(" " in cell or not cell.isascii() for cell in sampled) > len(sampled) / 2
    is_long = words * max(len(joined) / _PROSE_CHARACTERS, 1) >= 3 * len(sampled)
    return has_gaps and is_long and words > len(tokens) / 2 and joined.count("|") < len(sampled) / 5


def _guess_list(sample: _Sample, has_bars: bool) -> Guess:
    if (numbers := sample.read_as("numbers")) is not None:
        lengths, values = set(np.diff(numbers.offsets.to_numpy()).tolist()) - {0}, numbers.values.to_numpy()
        if len(lengths) == 1 and (values % 1 > 0).any():
            return Guess({"kind": "numbers"}, f"{lengths.pop()} numbers a row")
    if (ids := sample.read_as("ids", "|" if has_bars else "")) is None:
        return Guess({}, "neither ids nor numbers")
    longest = np.diff(ids.offsets.to_numpy()).max()
    return Guess({"kind": "ids"} | ({"separator": "|"} if has_bars else {}), f"lists of up to {longest:,}")
