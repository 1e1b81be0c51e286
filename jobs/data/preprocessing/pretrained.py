"""Reads pretrained embeddings for a vocabulary, from GloVe, word2vec or fastText text, or from Parquet."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import is_list, to_mask
from evenkeel.jobs.data.cache import scratch
from evenkeel.jobs.data.cache.cell_rules import CellRules
from evenkeel.jobs.data.cache.cells import convert_column
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.files import DataFile, find_files
from evenkeel.jobs.data.parsing import MissingStrings, NumberFormat
from evenkeel.jobs.data.preprocessing.vocabulary import Vocabulary
from evenkeel.jobs.data.readers import READERS, detect_format, parquet, text_file
from evenkeel.jobs.data.readers.chunk import has_column, normalize_name
from evenkeel.jobs.data.text.tokenizer import Tokenizer
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted

_BLOCK_CHARACTERS = 1 << 23
_UNMATCHED, _OTHER_CASE, _EXACT = range(3)


class _Block(NamedTuple):
    ids: pa.Array
    lines: Array
    vectors: pa.Array | list[str]
    """The vectors are left unparsed, since most are not needed."""


def read_vectors(
    options: Files, vocabulary: Vocabulary, column: Column, dim: int, folder: Path
) -> tuple[Array, Array]:
    """Return the positions in the vocabulary that the file covers, and their vectors, in a temporary file in `folder`.

    Of several lines for one id the first counts. In lower case, `Paris` is used only if there is no `paris`.
    """
    path, *others = find_files(options)
    if others:
        raise InputError(f"{options.files[0]} has {len(others) + 1:,} files. `pretrained` names one file.")
    found = detect_format(path, options)
    if found != "parquet" and not READERS[found].FORMAT.is_text:
        raise InputError(f"{path} is neither text nor Parquet. If it is an archive, unpack it first.")
    if found == "parquet":
        blocks = _read_parquet_blocks(path, options, column)
    else:
        blocks = _read_text_blocks(path, options.encoding, dim)
    matches = np.full(len(vocabulary.ids), _UNMATCHED, np.int8)
    parsed, places = scratch.ArrayWriter(folder, np.float32), np.zeros(len(matches), np.uint32)
    for block in blocks:
        ids, is_exact = _normalize_ids(block.ids, column)
        positions = vocabulary.index.find(ids)
        for row in np.flatnonzero(positions >= 0).tolist():
            position, match = positions[row], _EXACT if is_exact[row] else _OTHER_CASE
            if match > matches[position]:
                cells = block.vectors[row]
                numbers = cells.split() if isinstance(cells, str) else cells.as_py() or []
                matches[position], places[position] = match, parsed.size // dim
                parsed.append(_parse_vector(numbers, dim, f"{path}, line {block.lines[row]}"))
    covered = np.flatnonzero(matches)
    vectors, in_order = parsed.finish().reshape(-1, dim), scratch.ArrayWriter(folder, np.float32)
    for span in scratch.blocks(len(covered), scratch.BLOCK_ITEMS // dim):
        in_order.append(vectors[places[covered[span]]])
    return covered, in_order.finish().reshape(-1, dim)


def _normalize_ids(ids: pa.Array, column: Column) -> tuple[pa.Array, Array]:
    if column.tokens:
        texts = ids.cast(pa.string()).fill_null("")
        tokens = column.tokenizer.normalize(texts)
        return tokens, to_mask(pc.equal(tokens, Tokenizer("words", lowercase=False).normalize(texts)))
    # The vocabulary says which words are ids.
    rules = CellRules(MissingStrings(has_usual_words=False))
    names, _ = convert_column(
        {"": ids}, Column("", "id", strip_zeros=column.strip_zeros), NumberFormat(), rules
    )
    return names.dictionary_decode(), np.ones(len(ids), bool)


def _parse_vector(numbers: list[str] | list[float], dim: int, place: str) -> Array:
    if len(numbers) != dim:
        raise _width_error(place, len(numbers), dim)
    try:
        with np.errstate(over="ignore"):
            vector = np.array(numbers, np.float64).astype(np.float32)
    except (ValueError, TypeError):
        vector = np.full(1, np.nan, np.float32)
    if not np.isfinite(vector).all():
        raise InputError(f"{place}: the vector holds something that is not a finite number.")
    return vector


def _width_error(place: str, found: int, dim: int) -> InputError:
    return InputError(
        f"{place}: the vector has {counted(found, 'number')}, and the feature's `dim` is {dim}."
    )


def _read_text_blocks(path: DataFile, encoding: str | None, dim: int) -> Iterator[_Block]:
    is_first = True
    with text_file.open_lines(path, encoding, "Save the vectors as UTF-8.") as lines:
        for first, block in lines.numbered_blocks(_BLOCK_CHARACTERS):
            if "\0" in block:
                raise InputError(
                    f"{path} is binary. Save the vectors as text, one id and its numbers a line."
                )
            ids, numbers, vectors = [], [], []
            for number, line in enumerate(block.replace("\t", " ").split("\n"), first):
                name, _, rest = line.strip(" ").partition(" ")
                if not name:
                    continue
                is_header, is_first = is_first and name.isdecimal() and rest.isdecimal(), False
                if is_header and int(rest) == dim:
                    continue
                if is_header or (rest.count(" ") != dim - 1 and _has_wrong_width(rest.split(), dim)):
                    found = int(rest) if is_header else len(rest.split())
                    raise _width_error(f"{path}, line {number}", found, dim)
                if rest.count(" ") < dim or len(rest.split()) == dim:
                    ids.append(name)
                    numbers.append(number)
                    vectors.append(rest)
            yield _Block(pa.array(ids, pa.string()), np.array(numbers), vectors)
    if is_first:
        raise InputError(f"{path} is empty.")


def _has_wrong_width(fields: list[str], dim: int) -> bool:
    """Tell a vector of the wrong width from one of GloVe's words with spaces, such as `at name@domain.com`."""
    if len(fields) <= dim:
        return len(fields) < dim
    try:
        float(fields[0])
    except ValueError:
        return False
    return True


def _read_parquet_blocks(path: DataFile, options: Files, column: Column) -> Iterator[_Block]:
    schema = parquet.schema(path)
    lists = [field.name for field in schema if is_list(field.type)]
    others = [name for name in schema.names if name not in lists]
    if not (lists and others):
        raise InputError(
            f"{path} needs a column `id`, and a column `vector` with a list of numbers in each row."
        )
    vector = next((name for name in lists if normalize_name(name) == "vector"), lists[0])
    key = next((name for name in others if has_column(["id", column.name], name)), others[0])
    for chunk in parquet.read(path, options, [key, vector]):
        yield _Block(chunk.columns[key], chunk.lines, chunk.columns[vector])
