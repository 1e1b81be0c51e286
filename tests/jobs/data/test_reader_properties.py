"""Round trips, and damaged files: no crash, no hang, and no row dropped in silence.

For a longer run: EVENKEEL_FUZZ_EXAMPLES=20000 pytest tests/jobs/data/test_reader_properties.py
"""

import csv
import io
import os
import re
import shutil
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.ingest import cache_file
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.data.files import DataFile
from evenkeel.jobs.data.readers import delimited, reader_for
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError
from support.data import WRITERS, example, framed, records_of, table

examples = settings(max_examples=int(os.environ.get("EVENKEEL_FUZZ_EXAMPLES", "25")))
COLUMNS = [Column("user", "id"), Column("seen", "ids"), Column("price", "number"), Column("shape", "numbers")]


@contextmanager
def cached(path, columns=COLUMNS, **options):
    try:
        yield cache_file(
            Cache(str(path.parent / "cache")), DataFile(path), Files(files=[str(path)], **options), columns
        )
    finally:
        shutil.rmtree(path.parent / "cache", ignore_errors=True)


def row_lines(file):
    return [line for part in file.parts() for line in part.lines.tolist()]


ids = st.text("abcXYZ019_-#é漢😀\\", min_size=1, max_size=6).map("k".__add__)
numbers = st.floats(width=32, allow_nan=False, allow_infinity=False)
rows = st.tuples(
    ids, st.lists(ids, min_size=1, max_size=3), numbers, st.lists(numbers, min_size=2, max_size=2)
)


@pytest.mark.parametrize(
    "name", ["rows.csv", "rows.parquet", "rows.jsonl", "rows.tfrecord", "rows.h5", "rows.xlsx", "part-0"]
)
@examples
@given(st.lists(rows, min_size=1, max_size=5))
def test_what_is_written_is_read(tmp_path, name, written):
    columns = {
        column.name: list(values) for column, values in zip(COLUMNS, zip(*written, strict=True), strict=True)
    }
    WRITERS[name](tmp_path / name, columns)
    with cached(tmp_path / name) as file:
        (part,) = file.parts()
        assert [{c.name: part.cell(c, row) for c in COLUMNS} for row in range(part.rows)] == records_of(
            columns
        )


awkward = st.text('ab ,;"\n\\é', max_size=5)


@settings(examples, max_examples=4 * examples.max_examples)
@given(
    st.lists(st.tuples(awkward, awkward), min_size=1, max_size=6), st.sampled_from(",;\t"), st.integers(1, 60)
)
def test_delimited_cells_and_lines_survive_any_block_size(tmp_path, monkeypatch, written, delimiter, block):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", block)
    text, expected = io.StringIO(), []
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(["a", "n", "b"])
    for number, (a, b) in enumerate(written):
        expected.append((text.getvalue().count("\n") + 1, a.strip(), b.strip()))
        writer.writerow([a, number, b])
    path = tmp_path / "rows.csv"
    path.write_text(text.getvalue(), encoding="utf-8")
    found = [
        (line, a.strip(), b.strip())
        for chunk in delimited.read(path, Files(files=[str(path)]), ["a", "b"])
        for line, a, b in zip(
            chunk.lines, *(cells.to_pylist() for cells in chunk.columns.values()), strict=True
        )
    ]
    assert found == expected


@examples
@given(st.lists(st.text('ab ,"\t#é', max_size=5), max_size=6))
def test_plain_lines_survive(tmp_path, written):
    path = tmp_path / "lines.txt"
    path.write_text("\r\n".join(written), encoding="utf-8")
    options = Files(files=[str(path)], format="text")
    chunks = reader_for(path, options).read(path, options, ["text"])
    found = [
        pair for chunk in chunks for pair in zip(chunk.lines, chunk.columns["text"].to_pylist(), strict=True)
    ]
    assert found == [(number, line.strip()) for number, line in enumerate(written, 1) if line.strip()]


_PIECES = [
    b'"',
    b"\n",
    b"\r",
    b",",
    b":",
    b"{",
    b"[",
    b"]",
    b"\\",
    b" ",
    b"\0",
    b"\xff",
    b"e999",
    b"|",
    b".",
    b"null",
]
edits = st.lists(
    st.tuples(st.integers(0, 1 << 16), st.integers(0, 9), st.sampled_from(_PIECES) | st.binary(max_size=4)),
    min_size=1,
    max_size=4,
)


def edited(content, changes, *, keep=0):
    for place, cut, inserted in changes:
        at = keep + place * 7919 % (len(content) - keep + 1)
        content = content[:at] + inserted + content[at + cut :]
    return content


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "part-0"])
@settings(examples, max_examples=4 * examples.max_examples)
@given(edits)
def test_each_line_of_damaged_text_is_a_row_or_is_reported(tmp_path, name, changes):
    path = tmp_path / name
    WRITERS[name](path, table(6))
    content = edited(path.read_bytes(), changes, keep=path.read_bytes().index(b"\n") + 1)
    path.write_bytes(content)
    try:
        with cached(path) as file:
            accounted = {*row_lines(file), *(row_error.line for row_error in file.row_errors)}
    except InputError as error:
        assert name in str(error)
        return
    lines = re.split(rb"\r\n|\r|\n", content)
    starts = list(range(1, len(lines) + 1))
    if name == "rows.csv":
        reader = csv.reader((line.decode("latin-1") for line in lines), skipinitialspace=True)
        starts = [reader.line_num + 1 for _ in reader][:-1]
    assert {start for start in starts if re.search(rb"\w", lines[start - 1])} <= accounted


@settings(examples, max_examples=4 * examples.max_examples)
@given(edits)
def test_a_damaged_example_in_an_intact_record_is_a_row_or_is_reported(tmp_path, changes):
    sound = example(records_of(table(1))[0])
    (tmp_path / "rows.tfrecord").write_bytes(framed(sound) + framed(edited(sound, changes)) + framed(sound))
    with cached(tmp_path / "rows.tfrecord") as file:
        assert len(row_lines(file)) + file.malformed_lines == 3


@pytest.mark.parametrize("name", ["rows.tfrecord", "rows.csv.gz", "rows.parquet", "rows.xlsx"])
@examples
@given(edits)
def test_a_damaged_binary_file_is_whole_or_refused(tmp_path, name, changes):
    path = tmp_path / name
    WRITERS[name](path, table(6))
    path.write_bytes(edited(path.read_bytes(), changes))
    try:
        with cached(path) as file:
            assert len(row_lines(file)) == 6
    except InputError as error:
        assert name in str(error)
