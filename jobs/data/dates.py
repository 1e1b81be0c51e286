"""Parses dates and times, and finds what dates such as 13/03/2024 say about the order of day and month."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import to_mask
from evenkeel.jobs.data.parsing import NumberFormat, ParsedNumbers, parse_numbers
from evenkeel.monitor.common.arrays import Array

_MONTHS = dict(
    zip(re.findall("...", "janfebmaraprmayjunjulaugsepoctnovdec"), map(str, range(1, 13)), strict=True)
)
# Each pattern comes with the numbers of its groups for year, month and day.
_OTHER_DATES = [
    (re.compile(r"(\d{4})[/.](\d\d?)[/.](\d\d?)"), (1, 2, 3)),
    (re.compile(r"(\d\d?)\.(\d\d?)\.(\d{4})"), (3, 2, 1)),
    (re.compile(r"(\d\d?)[ -]([A-Za-z]{3})[a-z]*[ -](\d{4})"), (3, 2, 1)),
]
_EITHER_ORDER = re.compile(r"^\s*(?P<first>[0-9]{1,2})[/-](?P<second>[0-9]{1,2})[/-](?P<year>[0-9]{4})")
_ISO_DAY_LENGTH = len("2024-01-31")
_CLOCK = re.compile(r",? +(\d\d?)(:[\d:.]+)\s*([AP]M)?", re.IGNORECASE)


@dataclass(frozen=True)
class DateFormat:
    pattern: str | None = None
    """The source's `date_format`, for `strptime`."""
    month_first: bool | None = False
    """How 01/02/2024 is read. With None, neither it nor 13/03/2024 is a date."""
    is_legacy: bool = False
    """The source's `legacy_types`, under which a time of day must be in ISO 8601."""


def parse_times(cells: pa.Array, notation: NumberFormat, dates: DateFormat) -> ParsedNumbers:
    """Parse numbers as they are, and dates as seconds since 1970. A date without a time zone is in UTC."""
    if pa.types.is_string(cells.type) and not dates.pattern:
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                cells = cells.cast(pa.timestamp("us", zone))
                break
    is_typed = pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)
    if is_typed:
        microseconds = cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        cells = pc.divide(microseconds.cast(pa.float64(), safe=False), 1e6)
    numbers = parse_numbers(cells, notation, (), is_label=False)
    is_date = numbers.is_bad
    if (
        dates.pattern
        and not is_typed
        and datetime(2000, 1, 1, tzinfo=UTC).strftime(dates.pattern).isdecimal()
    ):
        is_date = is_date | ~np.isnan(numbers.values)
    if not is_date.any():
        return numbers
    encoded = pc.dictionary_encode(pc.utf8_trim_whitespace(cells.cast(pa.string())), null_encoding="encode")
    distinct = np.array([_parse_date(text or "", dates) for text in encoded.dictionary.to_pylist()])
    seconds = distinct[encoded.indices.to_numpy()]
    values = np.where(is_date, seconds, numbers.values)
    return ParsedNumbers(values, is_date & np.isnan(seconds), numbers.is_ambiguous)


def classify_order(cells: pa.Array) -> dict[str, Array]:
    """Return which cells can only have the `day` first, only the `month`, and which name two days: `ambiguous`."""
    if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
        return {}
    if not pc.any(pc.match_substring_regex(cells, _EITHER_ORDER.pattern)).as_py():
        return {}
    parts = pc.extract_regex(cells, _EITHER_ORDER.pattern)
    first, second = (pc.struct_field(parts, [n]).cast(pa.int8()).fill_null(0).to_numpy() for n in (0, 1))
    is_date = to_mask(parts.is_valid()) & (np.minimum(first, second) >= 1) & (np.maximum(first, second) <= 31)
    return {
        "day": is_date & (first > 12) & (second <= 12),
        "month": is_date & (first <= 12) & (second > 12),
        "ambiguous": is_date & (first <= 12) & (second <= 12) & (first != second),
    }


def _parse_date(text: str, dates: DateFormat) -> float:
    """Return a date's Unix time, or NaN."""
    try:
        if dates.pattern:
            text = _apply_pattern(text, dates.pattern)
        elif dates.month_first is not None and (found := _EITHER_ORDER.match(text)):
            first, second, year = map(int, found.groups())
            is_month_first = second > 12 or (dates.month_first and first <= 12)
            month, day = (first, second) if is_month_first else (second, first)
            text = f"{year:04}-{month:02}-{day:02}{text[found.end() :]}"
        for pattern, order in _OTHER_DATES:
            if found := pattern.match(text):
                parts = [found[group] for group in order]
                text = f"{parts[0]}-{_MONTHS.get(parts[1].lower(), parts[1]):0>2}-{parts[2]:0>2}{text[found.end() :]}"
        if not dates.is_legacy:
            text = text[:_ISO_DAY_LENGTH] + _to_iso_clock(text[_ISO_DAY_LENGTH:])
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return np.nan


def _apply_pattern(text: str, pattern: str) -> str:
    """Rewrite a date of this pattern, which a time of day may follow, as ISO 8601. Raises `ValueError`."""
    with suppress(ValueError):
        return datetime.strptime(text, pattern).isoformat()
    if clock := _CLOCK.search(text):
        with suppress(ValueError):
            day = datetime.strptime(text[: clock.start()], pattern).date()
            return f"{day}{_to_iso_clock(text[clock.start() :])}"
    # Another column of the source may hold ISO dates, unless those could be of this pattern.
    if re.match(r"\d{4}-", text) and not pattern.startswith("%Y-"):
        return text
    raise ValueError(text)


def _to_iso_clock(text: str) -> str:
    """Rewrite a time of day as spreadsheets write it, such as ` 9:05 PM`."""
    if not (found := _CLOCK.match(text)):
        return text
    hour, half = int(found[1]), (found[3] or "").upper()
    if half and hour <= 12:
        hour = hour % 12 + (12 if half == "PM" else 0)
    rest = text[found.end() :].strip()
    return f" {hour:02}{found[2]}{'' if rest == 'UTC' else rest}"
