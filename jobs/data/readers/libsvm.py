"""Reads LIBSVM lines, `label qid:N index:value ... # comment`, and libffm lines, `label field:index:value ...`.

The columns are `label`, `qid` if a line has one, and maps from index to value: `features`, or one `field_N` for each
field of libffm. One index is also a column of numbers, such as `features.7`, which is 0 where a line lacks it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import flatten_lists, to_mask
from evenkeel.jobs.data.readers import records, text_file
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat, has_column, normalize_name
from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

FORMAT = FileFormat(("libsvm", "libffm"))

_BLOCK_CHARACTERS = 1 << 22
_NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|(?i:nan|inf(?:inity)?))"
_PAIRS = {"libsvm": rf"[0-9]+:{_NUMBER}", "libffm": rf"[0-9]{{1,9}}:[0-9]+:{_NUMBER}"}
_PAIR_NAMES = {"libsvm": "index:value", "libffm": "field:index:value"}
_COLUMN_NAME = re.compile(r"label|qid|features|field_\d+")
_INDEX_NAME = re.compile(r"(features|field_\d+)\.([0-9]+)")


def detect(lines: Sequence[str], options: Files) -> str | None:
    """Return the format that most of these lines have, if they have a label and pairs.

    A source whose `columns` are not this format's names the fields of delimited text instead.
    """
    names = [normalize_name(name) for name in options.columns or ()]
    if not all(map(_COLUMN_NAME.fullmatch, names)):
        return None
    rows = [row for line in lines if len(row := line.partition("#")[0].split()) > 1]
    for name, pair in _PAIRS.items():
        pattern = re.compile(rf"{_NUMBER}(,{_NUMBER})*( qid:\S+)?( {pair})+")
        if 2 * sum(bool(pattern.fullmatch(" ".join(row))) for row in rows) > len(rows):
            return name
    return None


def columns(path: Readable, options: Files, wanted: Sequence[str]) -> list[str]:
    names = dict.fromkeys(options.columns or ())
    sought = [name for name in wanted if _COLUMN_NAME.fullmatch(normalize_name(name).partition(".")[0])]
    for rows in _parse_file(path, options):
        names |= dict.fromkeys(rows.names(wanted))
        if all(has_column(names, name) for name in sought):
            break
    return list(names)


def read(path: Readable, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    matcher, has_rows = records.FieldMatcher(wanted), False
    for rows in _parse_file(path, options):
        matcher.observe(dict.fromkeys(rows.names(wanted)))
        has_rows |= bool(len(rows.lines))
        yield Chunk(rows.lines, {name: rows.column(normalize_name(name)) for name in wanted}, rows.malformed)
    if has_rows:
        matcher.check_all_seen(path, options)


@dataclass(frozen=True)
class _Rows:
    lines: Array
    malformed: dict[int, str]
    scalars: dict[str, pa.Array]
    """The columns `label` and `qid`."""
    pair_rows: Array
    fields: Array | None
    """The field of each pair, in libffm."""
    indices: pa.Array
    values: pa.Array

    def names(self, wanted: Sequence[str]) -> list[str]:
        """Return the columns. Those of single indices are listed only if they are wanted."""
        scalars = [name for name, cells in self.scalars.items() if cells.null_count < len(cells)]
        maps = ["features"] if self.fields is None else [f"field_{field}" for field in np.unique(self.fields)]
        indices = filter(None, map(_INDEX_NAME.fullmatch, map(normalize_name, wanted)))
        return [*scalars, *maps, *(found[0] for found in indices if found[1] in maps)]

    def column(self, name: str) -> pa.Array:
        """Return a column. One that these rows do not have holds empty maps."""
        if name in self.scalars:
            return self.scalars[name]
        if found := _INDEX_NAME.fullmatch(name):
            pairs = self._pairs_by_index.get(found[2], np.empty(0, np.int64))
            pairs = pairs[self._is_in(found[1], pairs)]
            values = self.values.take(pairs).to_numpy()
            return pa.array(np.bincount(self.pair_rows[pairs], values, len(self.lines)).astype(np.float32))
        is_chosen = self._is_in(name, slice(None))
        offsets = np.searchsorted(self.pair_rows[is_chosen], np.arange(len(self.lines) + 1)).astype(np.int32)
        return pa.MapArray.from_arrays(offsets, self.indices.filter(is_chosen), self.values.filter(is_chosen))

    def _is_in(self, name: str, pairs: Array | slice) -> Array:
        """Return which of some pairs belong to the map of this name."""
        if self.fields is not None and (field := re.fullmatch(r"field_([0-9]{1,9})", name)):
            return np.asarray(self.fields[pairs] == int(field[1]))
        return np.full(len(self.pair_rows[pairs]), self.fields is None and name == "features")

    @cached_property
    def _pairs_by_index(self) -> dict[str, Array]:
        encoded = pc.dictionary_encode(self.indices)
        codes = encoded.indices.to_numpy()
        groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        return dict(zip(encoded.dictionary.to_pylist(), groups, strict=False))


def _parse_file(path: Readable, options: Files) -> Iterator[_Rows]:
    kind: str | None = options.format
    with text_file.open_lines(path, options.encoding) as lines:
        for first, block in lines.numbered_blocks(_BLOCK_CHARACTERS):
            kind = kind or detect(text_file.sample_lines(path, options.encoding), options) or "libsvm"
            rows = _parse_block(block, first, kind)
            if not block.endswith("\n") and (problem := rows.malformed.get(lines.lines_read)):
                raise InputError(f"{path} looks cut off: its last line, line {lines.lines_read}, {problem}.")
            yield rows


def _parse_block(block: str, first: int, kind: str) -> _Rows:
    texts = pa.array(block.split("\n"), pa.string())
    if "#" in block:
        texts = pc.list_element(pc.split_pattern(texts, "#", max_splits=1), 0)
    texts = pc.utf8_trim_whitespace(texts)
    is_filled = pc.not_equal(texts, "")
    lines = first + np.flatnonzero(to_mask(is_filled))
    tokens, rows = flatten_lists(pc.utf8_split_whitespace(texts.filter(is_filled)))

    # Rows to predict may come without a label.
    is_label = (np.diff(rows, prepend=-1) > 0) & ~to_mask(pc.match_substring(tokens, ":"))
    is_qid = to_mask(pc.starts_with(tokens, "qid:"))
    is_pair = to_mask(pc.match_substring_regex(tokens, f"^{_PAIRS[kind]}$"))
    malformed: dict[int, str] = {}
    wrong = np.flatnonzero(~(is_label | is_qid | is_pair))
    for at in wrong[np.unique(rows[wrong], return_index=True)[1]]:
        malformed[int(lines[rows[at]])] = (
            f"holds {tokens[at].as_py()!r:.40}, which is not {_PAIR_NAMES[kind]}"
        )
    is_sound = ~np.isin(lines, list(malformed))

    def one_for_each_row(is_chosen: Array) -> pa.Array:
        positions = np.full(len(lines), -1)
        positions[rows[is_chosen]] = np.flatnonzero(is_chosen)
        return tokens.take(pa.array(positions, mask=positions < 0)).filter(is_sound)

    scalars = {
        "label": pc.ascii_ltrim(one_for_each_row(is_label), "+"),
        "qid": pc.replace_substring(one_for_each_row(is_qid), "qid:", "", max_replacements=1),
    }
    is_pair = is_pair & is_sound[rows]
    pieces = pc.split_pattern(tokens.filter(is_pair), ":")
    *fields, indices, values = (pc.list_element(pieces, n) for n in range(_PAIR_NAMES[kind].count(":") + 1))
    return _Rows(
        lines[is_sound],
        malformed,
        scalars,
        (np.cumsum(is_sound) - 1)[rows[is_pair]],
        fields[0].cast(pa.int32()).to_numpy() if fields else None,
        indices,
        pc.ascii_ltrim(values, "+").cast(pa.float32()),
    )
