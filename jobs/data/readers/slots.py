"""Reads Paddle's slot lines: `slot:value` or `value:slot` pairs between spaces. A slot that repeats is a list."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from evenkeel.jobs.data.readers import records, text_file
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat, count_wanted_names
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

FORMAT = FileFormat(("slots",))

_NUMBER = r"-?\d[\d.eE+-]*"


def is_slot_line(line: str) -> bool:
    """Tell a slot line from a header such as `user:token item:token`, which has the same shape but no number."""
    pairs = line.split()
    has_shape = len(pairs) > 1 and all(re.match(r"[^:,;]+:(?!:)", pair) for pair in pairs)
    return has_shape and any(re.fullmatch(rf"[^:]+:{_NUMBER}|{_NUMBER}:[^:]+", pair) for pair in pairs)


def columns(path: Path, options: Files, wanted: Sequence[str]) -> list[str]:
    return records.field_names(_parse_records(path, options, wanted), options, wanted)


def read(path: Path, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    return records.chunks(path, _parse_records(path, options, wanted), options, wanted)


def _parse_records(path: Path, options: Files, wanted: Sequence[str]) -> Iterator[records.Record]:
    order = options.slot_order or (
        "slot:value" if options.legacy_types else _detect_order(path, options, wanted)
    )
    with text_file.open_lines(path, options.encoding) as lines:
        for number, line in lines.numbered_lines():
            if not (pairs := line.split()):
                continue
            fields = _parse_pairs(pairs, order)
            if not line.endswith("\n") and (isinstance(fields, str) or pairs[-1].endswith(":")):
                raise InputError(f"{path} looks cut off: it ends in line {number} with {pairs[-1]!r:.40}.")
            yield number, fields


def _parse_pairs(pairs: list[str], order: str) -> dict[str, list[str]] | str:
    fields: dict[str, list[str]] = {}
    is_slot_first = order == "slot:value"
    for pair in pairs:
        slot, colon, value = pair.partition(":") if is_slot_first else pair.rpartition(":")[::-1]
        if not (slot and colon):
            return f"holds {pair!r:.40}, which is not {order}"
        fields.setdefault(slot, []).append(value)
    return fields


def _detect_order(path: Path, options: Files, wanted: Sequence[str]) -> str:
    """The slots are the side that has more of the wanted names, or else words, or else the same names in each line."""
    lines = [line.split() for line in text_file.sample_lines(path, options.encoding)]
    left = Counter(name for line in lines for name in {pair.partition(":")[0] for pair in line})
    right = Counter(name for line in lines for name in {pair.rpartition(":")[2] for pair in line})
    left_evidence, right_evidence = (
        (
            count_wanted_names(list(side), [*wanted, *(options.columns or ())]),
            any(name and not re.fullmatch(_NUMBER, name) for name in side),
        )
        for side in (left, right)
    )
    left_share, right_share = (side.total() / max(len(side) * len(lines), 1) for side in (left, right))
    if left_evidence[0] != right_evidence[0] or left_evidence > right_evidence or left_share >= right_share:
        return "value:slot" if left_evidence[0] < right_evidence[0] else "slot:value"
    if right_evidence > left_evidence or left_share < 0.5 <= right_share:
        return "value:slot"
    raise InputError(
        f"{path} does not show on which side of the colon its slots are. "
        "Set the source's `slot_order` to slot:value or value:slot."
    )
