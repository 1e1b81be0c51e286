"""Parses ids and numbers in the many ways that people and programs write them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import compose_accents, to_mask
from evenkeel.monitor.common.arrays import Array

MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "\\n", "<na>")

_BOOLEANS = {"true": "1", "false": "0"}
_LABEL_WORDS = _BOOLEANS | {"yes": "1", "y": "1", "t": "1", "no": "0", "n": "0", "f": "0"}
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_SPACES = r" '\x{a0}\x{202f}\x{2009}\x{2019}"
_GROUPED = r"^[-+]?[1-9]\d{0,2}([%s]\d{3})+([%s]\d*)?$"
_AMBIGUOUS_NUMBER = r"^[-+]?[1-9]\d{0,2}[%s]\d{3}$"
_ROUNDED_ID = r"^-?\d(\.\d+[eE]\+|E\+)\d\d$"


@dataclass(frozen=True)
class NumberFormat:
    decimal: str | None = None
    """The decimal mark, if the job file sets one."""
    suggests_comma: bool = False


@dataclass(frozen=True)
class MissingStrings:
    """The strings that are missing ids, beside the empty one. In a column of numbers, `MISSING_WORDS` always are."""

    has_usual_words: bool = True
    """Whether `MISSING_WORDS` are, in any case."""
    listed: tuple[str, ...] = ()

    def __contains__(self, word: str) -> bool:
        return word in self.listed or (self.has_usual_words and word.lower() in MISSING_WORDS)

    @classmethod
    def common_to(cls, rules: Sequence["MissingStrings"]) -> "MissingStrings":
        """Return the strings that are missing by each of these rules."""
        listed = {word for rule in rules for word in rule.listed if all(word in other for other in rules)}
        return cls(all(rule.has_usual_words for rule in rules), tuple(sorted(listed)))


@dataclass(frozen=True)
class ParsedNumbers:
    values: Array
    """The numbers as float64, with NaN for missing and bad cells."""
    is_bad: Array
    is_ambiguous: Array


def is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _null_if_missing(text: pa.Array, words: Sequence[str]) -> pa.Array:
    """Trim the strings, and replace these words, in any case, with null."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array([word.lower() for word in words])), None, text)


def canonicalize_ids(
    names: pa.Array, *, strip_zeros: bool, has_usual_words: bool = True
) -> tuple[pa.Array, Array]:
    """Return the ids as canonical text, null where missing, and a mask of those that a float has rounded.

    The empty string is missing, and with `has_usual_words` so are `MISSING_WORDS`.
    """
    if pa.types.is_floating(names.type):
        values = names.to_numpy(zero_copy_only=False)
        is_rounded = np.abs(values) > 2.0 ** (np.finfo(values.dtype).nmant + 1)
        # Arrow would write large whole numbers with an exponent.
        whole = [None if v != v else f"{v:.0f}" if v.is_integer() else str(v) for v in values]
        return pa.array(whole, pa.string()), is_rounded
    names, is_rounded = names.cast(pa.string()), np.zeros(len(names), bool)
    if not pc.all(pc.ascii_is_decimal(names)).as_py():
        names = _null_if_missing(names, MISSING_WORDS if has_usual_words else [""])
        characters = bytes(names.buffers()[2] or b"")
        if b".0" in characters:
            names = pc.replace_substring_regex(names, r"^(-?\d+)\.0+$", r"\1")
        if b"+" in characters:
            is_rounded = to_mask(pc.match_substring_regex(names, _ROUNDED_ID))
        if any(word in characters for word in (b"True", b"TRUE", b"False", b"FALSE")):
            lower = pc.ascii_lower(names)
            names = pc.if_else(pc.is_in(lower, pa.array(list(_BOOLEANS))), lower, names)
        if not characters.isascii():
            names = compose_accents(names)
    return strip_leading_zeros(names) if strip_zeros else names, is_rounded


def canonicalize_missing(words: Sequence[str], *, strip_zeros: bool) -> pa.Array:
    """Return the canonical ids of the words that a job lists as missing."""
    ids, _ = canonicalize_ids(pa.array(words, pa.string()), strip_zeros=strip_zeros, has_usual_words=False)
    return ids.drop_null()


def strip_leading_zeros(names: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(names, r"^0+(\d+)$", r"\1")


def parse_numbers(
    cells: pa.Array, notation: NumberFormat, missing: Sequence[str], *, is_label: bool
) -> ParsedNumbers:
    all_false = np.zeros(len(cells), bool)
    if is_numeric(cells.type):
        return ParsedNumbers(_to_floats(cells), all_false, all_false)
    if pa.types.is_decimal(cells.type):
        notation = NumberFormat(".")
    text = cells.cast(pa.string())
    if notation.decimal != "," and not notation.suggests_comma:
        with suppress(pa.ArrowInvalid):
            is_empty = pc.equal(pc.binary_length(text), pa.scalar(0, pa.int32()))
            values = _to_floats(pc.if_else(is_empty, None, text) if is_empty.true_count else text)
            return ParsedNumbers(values, all_false, all_false)
    # Each distinct string is parsed once, since such columns often hold few.
    encoded = pc.dictionary_encode(text, null_encoding="encode")
    parsed = _parse_formatted(encoded.dictionary, notation, missing, is_label)
    codes = encoded.indices.to_numpy()
    return ParsedNumbers(parsed.values[codes], parsed.is_bad[codes], parsed.is_ambiguous[codes])


class NumberReadings:
    """Texts as numbers under each decimal mark, with NaN for a text that is no such number."""

    def __init__(self, cells: pa.Array, missing: Sequence[str] = (), *, is_label: bool = False) -> None:
        text = pc.replace_substring(
            _null_if_missing(cells, [*MISSING_WORDS, *missing]), "\N{MINUS SIGN}", "-"
        )
        words = _LABEL_WORDS if is_label else _BOOLEANS
        written = pa.array(list(words.values())).take(
            pc.index_in(pc.ascii_lower(text), pa.array(list(words)))
        )
        self.text = pc.coalesce(written, text)
        self.with_point = _parse_with_marks(self.text, ".", ",")
        self.with_comma = _parse_with_marks(self.text, ",", ".")
        self.only_point = np.isnan(self.with_comma) & ~np.isnan(self.with_point)
        self.only_comma = np.isnan(self.with_point) & ~np.isnan(self.with_comma)

    def may_separate_thousands(self, mark: str) -> Array:
        """Return which texts are like 1.234, in which this mark could separate decimals or thousands."""
        return to_mask(pc.match_substring_regex(self.text, _AMBIGUOUS_NUMBER % mark))


def _to_floats(cells: pa.Array) -> Array:
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _parse_formatted(
    cells: pa.Array, notation: NumberFormat, missing: Sequence[str], is_label: bool
) -> ParsedNumbers:
    readings = NumberReadings(cells, missing, is_label=is_label)
    if notation.decimal:
        values = readings.with_point if notation.decimal == "." else readings.with_comma
        is_ambiguous = np.zeros(len(cells), bool)
    else:
        values, is_ambiguous = _choose_decimal_mark(readings, notation.suggests_comma)
    return ParsedNumbers(values, to_mask(readings.text.is_valid()) & np.isnan(values), is_ambiguous)


def _choose_decimal_mark(readings: NumberReadings, suggests_comma: bool) -> tuple[Array, Array]:
    """Choose the decimal mark that the column's other cells show. Also return the cells that stay ambiguous."""
    text, only_point, only_comma = readings.text, readings.only_point, readings.only_comma
    has_both_marks = to_mask(pc.and_(pc.match_substring(text, "."), pc.match_substring(text, ",")))
    comma_cells, point_cells = readings.may_separate_thousands(","), readings.may_separate_thousands(".")
    if only_comma.any() and not only_point.any():
        values, is_ambiguous = readings.with_comma, point_cells & ~(only_comma & has_both_marks).any()
    else:
        values = np.where(only_comma, readings.with_comma, readings.with_point)
        is_ambiguous = comma_cells & (only_comma.any() or not (only_point & has_both_marks).any())
        is_ambiguous |= point_cells & (only_comma.any() or (suggests_comma and not only_point.any()))
    return np.where(is_ambiguous, np.nan, values), is_ambiguous


def _parse_with_marks(text: pa.Array, decimal: str, thousands: str) -> Array:
    """Parse with the given decimal and thousands marks. Text that is no such number gives NaN."""
    is_grouped = pc.match_substring_regex(text, _GROUPED % (thousands + _SPACES, decimal))
    if pc.any(is_grouped).as_py():
        text = pc.if_else(is_grouped, pc.replace_substring_regex(text, f"[{thousands}{_SPACES}]", ""), text)
    text = pc.replace_substring(pc.if_else(pc.match_substring(text, thousands), None, text), decimal, ".")
    is_number = pc.match_substring_regex(text, _NUMBER)
    return _to_floats(pc.if_else(is_number, pc.ascii_ltrim(text, "+"), None)).copy()
