"""The same table gives the same rows in every format, however the file was saved."""

import bz2
import csv
import gzip
import subprocess
import sys
import zlib

import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pytest

from evenkeel.jobs.data.readers import text_file
from support.data import (
    WRITERS,
    cells,
    contents,
    csv_text,
    example,
    framed,
    job_file,
    prepared,
    refusal,
    table,
    write_csv,
    write_excel,
    write_hdf5,
    write_parquet,
    write_tfrecord,
)

TABLE = table() | {"user": [f"Zoë{n % 7}" for n in range(40)]}
TEXT = csv_text(TABLE)
RAW = {"x": {"kind": "number", "normalize": "none"}}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    write_csv(folder / "rows.csv", TABLE)
    found = contents(prepared(folder))
    assert (found["labels"], found["quarantined"]) == (TABLE["label"], 0)
    return found


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows_and_knows_their_lines(tmp_path, clean, name):
    WRITERS[name](tmp_path / name, TABLE)
    data = prepared(tmp_path, train=name)
    assert contents(data) == clean
    has_header = any(suffix in name for suffix in ("csv", "tsv", "xlsx"))
    assert data.train.place(30) == (str(tmp_path / name), 31 + has_header)


def test_no_format_needs_tensorflow(tmp_path):
    for name, write in WRITERS.items():
        write(tmp_path / name, TABLE)
    job = job_file(tmp_path, {"user": {"kind": "id", "hash_buckets": 5}}, list(WRITERS))
    script = (
        "import sys, pathlib; from evenkeel.launcher.commands.data import check; "
        "check(pathlib.Path(sys.argv[1])); sys.exit('tensorflow' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, job], capture_output=True, text=True, check=True)
    assert f"{40 * len(WRITERS)} rows from {len(WRITERS)} files" in done.stdout


_HEADER, _BODY = TEXT.split("\n", 1)
_LABEL_FIRST = csv_text(
    {"label": TABLE["label"], **{k: TABLE[k] for k in TABLE if k != "seen"}, "seen": TABLE["seen"]}
)
SAVED = {
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "bzip2": bz2.compress(TEXT.encode()),
    "gzip in two pieces": gzip.compress(TEXT[:99].encode()) + gzip.compress(TEXT[99:].encode()),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "UTF-16": TEXT.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": TEXT.encode("utf-16-le"),
    "Windows-1252": TEXT.encode("cp1252"),
    "decimal commas": TEXT.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": csv_text(
        TABLE | {"price": [str(price).replace(".", ",") for price in TABLE["price"]]}, delimiter="\t"
    ),
    "double colons": TEXT.replace(",", "::"),
    "title": f"Clicks, by user\n\n{TEXT}",
    "sep line": f"sep=;\n{TEXT.replace(',', ';')}",
    "empty rows": TEXT.replace("\n", "\n\n,,,,,\n"),
    "padded names": f"{_HEADER.upper().replace(',', ' , ')}\n{_BODY}",
    "padded cells": TEXT.replace(",", " , "),
    "trailing fields left off": _LABEL_FIRST.replace(",\n", "\n"),
    "trailing delimiter": TEXT.replace("\n", ",\n"),
    "no last line break": TEXT.rstrip("\n"),
    "all quoted": csv_text(TABLE, quoting=csv.QUOTE_ALL),
    "quoted line breaks": csv_text(TABLE | {"note": ['a\n"b",\n\nc'] * 40}),
    "NA and null": csv_text(
        TABLE | {"seen": [own or ["NA", "null"][n % 2] for n, own in enumerate(TABLE["seen"])]}
    ),
    "words as labels": csv_text(TABLE | {"label": [("no", "True")[label] for label in TABLE["label"]]}),
    "ids as floats": csv_text(TABLE | {"item": list(map(float, TABLE["item"]))}),
    "ids with leading zeros": csv_text(TABLE | {"item": [f"{item:05}" for item in TABLE["item"]]}),
    "thousands": csv_text(TABLE | {"price": [f"{price:,}" for price in TABLE["price"]]}),
}


@pytest.mark.parametrize("how", SAVED)
def test_delimited_text_as_it_is_saved(tmp_path, clean, how):
    saved = SAVED[how]
    (tmp_path / "rows.csv").write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    assert contents(prepared(tmp_path)) == clean


def test_files_without_a_header_or_in_another_encoding(tmp_path, clean):
    (tmp_path / "rows.dat").write_bytes(_BODY.replace(",", "::").encode("cp850"))
    assert "name them with `columns`" in refusal(tmp_path, train="rows.dat")
    source = {"files": "rows.dat", "columns": list(TABLE)}
    assert contents(prepared(tmp_path, train=source | {"encoding": "cp850"})) == clean
    assert "Set the source's `encoding`" in refusal(tmp_path, train=source | {"encoding": "utf-8"})


@pytest.mark.parametrize(
    ("values", "decimal", "expected"),
    [
        (["1,234", "0,5"], None, [1.234, 0.5]),
        (["1,234", "2,000.5"], None, [1234, 2000.5]),
        (["1.234", "2.000,5", "1 000"], None, [1234, 2000.5, 1000]),
        (["1.234", "12.5"], None, [1.234, 12.5]),
        (["1,234", "5"], None, None),
        (["1,234", "0.5"], None, None),
        (["1.234", "0,5"], None, None),
        (["1,234", "5"], ".", [1234, 5]),
        (["1,234", "1.234"], ",", [1.234, 1234]),
    ],
)
def test_a_mark_that_may_be_decimal_is_never_guessed(tmp_path, values, decimal, expected):
    (tmp_path / "rows.csv").write_text(csv_text({"x": values}, delimiter=";"))
    source = {"files": "rows.csv", "label": 1, "delimiter": ";", "decimal": decimal}
    if expected is None:
        assert f"line 2, column x: '{values[0]}' can be read in two ways" in refusal(tmp_path, RAW, source)
    else:
        assert cells(prepared(tmp_path, RAW, source), "x") == pytest.approx(expected)


def test_quotes_that_are_plain_characters(tmp_path):
    (tmp_path / "rows.tsv").write_text('x\tlabel\n"so\t0\nit goes\t1\n')
    assert "line 2: a quote opens and is never closed" in refusal(tmp_path, {"x": "id"}, "rows.tsv")
    (tmp_path / "rows.tsv").write_text('x\tlabel\n"so\t0\nit goes"\t1\n')
    assert "line 2: a quote opens and takes in the rows up to line 3" in refusal(
        tmp_path, {"x": "id"}, "rows.tsv"
    )
    data = prepared(tmp_path, {"x": "id"}, {"files": "rows.tsv", "quotes": False})
    assert data.train.cell(0, "x") == ("x", '"so')


@pytest.mark.parametrize(
    ("name", "junk", "problem"),
    [
        ("rows.csv", b"a,b,c,d,e,f,g\n", "has 7 fields, and the header has 6"),
        ("rows.jsonl", b'{"user": \n', "is not JSON"),
        ("rows.jsonl", b"17\n", "is not a JSON object"),
        ("rows.jsonl", b'{"user": "\\ud800"}\n', "surrogate"),
        ("rows.jsonl", b'{"a":' * 50_000 + b"\n", "nested too deeply"),
        ("part-0", b"user:u1 oops\n", "not slot:value"),
        ("part-0", b"user:u1 user:u2 label:1\n", "is a list, and one value is expected"),
        ("rows.tfrecord", framed(b"\xff\xff"), "is not a tf.Example"),
        ("rows.tfrecord", framed(example({"user": "u1"})), "the label is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_line_that_is_no_row_is_quarantined(tmp_path, name, junk, problem):
    WRITERS[name](tmp_path / name, table(100))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes() + junk)
    (row_error,) = prepared(tmp_path, train=name).row_errors
    assert (row_error.line, problem in row_error.problem) == (101 + (name == "rows.csv"), True)


@pytest.mark.parametrize("name", WRITERS)
def test_a_cut_off_file_is_named(tmp_path, name):
    WRITERS[name](tmp_path / name, TABLE)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-6])
    assert f"{tmp_path / name} " in (message := refusal(tmp_path, train=name))
    assert "cut off" in message


def test_a_cut_in_the_last_column_that_is_read_is_found(tmp_path):
    (tmp_path / "rows.csv").write_text("label,x,note\n0,1000,a\n1,20")
    assert "looks cut off: it ends in line 3 after 2 of 3 fields" in refusal(tmp_path, RAW)
    assert list(cells(prepared(tmp_path, RAW, {"files": "rows.csv", "legacy_types": True}), "x")) == [
        1000,
        20,
    ]


@pytest.mark.parametrize("text", ["label,x,note\n0,1000\n1,20", "label,x,\n0,1000,\n1,20"])
def test_a_last_row_may_omit_what_other_rows_omit_or_the_header_does_not_name(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    assert list(cells(prepared(tmp_path, RAW), "x")) == [1000, 20]


def test_a_flipped_bit_in_a_tfrecord_is_found(tmp_path):
    write_tfrecord(tmp_path / "rows.tfrecord", TABLE)
    whole = (tmp_path / "rows.tfrecord").read_bytes()
    (tmp_path / "rows.tfrecord").write_bytes(whole.replace(b"Zo\xc3\xab3", b"Zo\xc3\xab2", 1))
    assert "the checksum of record 4 does not match" in refusal(tmp_path, train="rows.tfrecord")
    (tmp_path / "rows.tfrecord").write_bytes(zlib.compress(whole))
    assert prepared(tmp_path, train="rows.tfrecord").train.size == 40


@pytest.mark.parametrize("source", [{"format": name} for name in ("csv", "jsonl", "slots", "text")])
def test_a_line_past_the_limit(tmp_path, source):
    first = {"csv": "text\n", "jsonl": '{"text": 1}\n'}.get(source["format"], "text:1\n")
    (tmp_path / "rows").write_text(first * 40 + "x" * text_file.MAX_LINE_CHARACTERS + "\n" + first)
    message = refusal(tmp_path, {"text": "id"}, source | {"files": "rows", "label": 1})
    assert "line 41: longer than 4,194,304 characters" in message


def test_a_record_whose_length_looks_like_zlib(tmp_path):
    write_tfrecord(tmp_path / "shard", {"x": ["a" * 40_017], "label": [1]})
    assert (tmp_path / "shard").read_bytes()[:2] == b"\x78\x9c"
    assert prepared(tmp_path, {"x": "id"}, "shard").train.size == 1


def test_plain_text(tmp_path):
    (tmp_path / "good.txt").write_text('a "fine\xa0film\n\nfine\n')
    (tmp_path / "bad.txt").write_text("a bore")
    sources = [
        {"files": name, "format": "text", "label": n} for n, name in enumerate(["bad.txt", "good.txt"])
    ]
    data = prepared(tmp_path, {"text": "ids"}, sources)
    assert cells(data, "text") == [[3, 4, 0], [3, 2, 5], [6, 0, 0]]
    assert data.train.place(2) == (str(tmp_path / "good.txt"), 3)


def test_records_with_nested_rare_and_differently_cased_fields(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"label": 0}\n' * 1500 + '{"Label": true, "user": {"Tags": ["a", 7]}}\n'
    )
    (tmp_path / "b.jsonl").write_text('{"label": 0}\n')
    source = {"files": "?.jsonl"}
    assert "b.jsonl has no column user.tags" in refusal(tmp_path, {"user.tags": "ids"}, source)
    data = prepared(tmp_path, {"user.tags": "ids"}, source | {"columns": ["user.tags"]})
    assert (cells(data, "user.tags")[-2:], data.class_rows) == ([[3, 2], [0, 0]], [1501, 1])


def test_a_header_of_typed_names_is_not_a_slot_line(tmp_path):
    (tmp_path / "ml.inter").write_text("user_id:token\tlabel\n1\t0\n2\t1\n")
    assert cells(prepared(tmp_path, {"user_id:token": "id"}, "ml.inter"), "user_id:token") == [2, 3]


def test_parquet_types(tmp_path, clean):
    typed = {
        "user": pa.array(TABLE["user"]).dictionary_encode(),
        "item": pa.array(TABLE["item"], pa.float32()),
        "seen": pa.array([own or None for own in TABLE["seen"]], pa.large_list(pa.binary())),
        "price": pa.array(TABLE["price"]).cast(pa.decimal128(9, 3)),
        "shape": pa.array(TABLE["shape"], pa.list_(pa.float32(), 2)),
        "label": pa.array(map(bool, TABLE["label"])),
    }
    write_parquet(tmp_path / "rows.parquet", typed | {"nested": [{"a": 1}] * 40})
    assert contents(prepared(tmp_path, train="rows.parquet")) == clean
    assert "a struct, so name its fields: nested.a." in refusal(tmp_path, {"nested": "id"}, "rows.parquet")


def test_hdf5_groups_and_layouts(tmp_path, clean):
    write_hdf5(tmp_path / "rows.h5", table(seed=1))
    write_hdf5(tmp_path / "rows.h5", TABLE, "runs/2")
    assert "several groups: /events, /runs/2" in refusal(tmp_path, train="rows.h5")
    assert "has no group run" in refusal(tmp_path, train={"files": "rows.h5", "group": "run"})
    assert contents(prepared(tmp_path, train={"files": "rows.h5", "group": "/runs/2/"})) == clean
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["table"] = np.array([(1.5, b"no"), (2.5, b"yes")], [("x", ">f8"), ("label", "S3")])
        file["label"], file["short"] = [0, 1], [1]
        file.create_dataset("ragged", (2,), h5py.vlen_dtype(np.int32))[:] = [np.array([5]), np.array([6, 5])]
    assert cells(prepared(tmp_path, RAW, "other.h5"), "x") == [1.5, 2.5]
    assert cells(prepared(tmp_path, {"ragged": "ids"}, "other.h5"), "ragged") == [[2, 0], [3, 2]]
    assert "short has 1" in refusal(tmp_path, {"short": "id"}, "other.h5")


def test_workbooks_with_titles_and_several_sheets(tmp_path, clean):
    write_excel(tmp_path / "rows.xlsx", TABLE)
    book = openpyxl.load_workbook(tmp_path / "rows.xlsx")
    book.active.move_range("A1:F41", rows=3, cols=1)
    book.active["B2"] = "Clicks"
    book.create_sheet("Notes", 0)["A1"] = "user"
    book.save(tmp_path / "rows.xlsx")
    data = prepared(tmp_path, train="rows.xlsx")
    assert (contents(data), data.train.place(0)[1]) == (clean, 5)
    book.copy_worksheet(book["Sheet"])
    book.save(tmp_path / "rows.xlsx")
    assert "several sheets: Sheet, Sheet Copy" in refusal(tmp_path, train="rows.xlsx")
    assert contents(prepared(tmp_path, train={"files": "rows.xlsx", "sheet": "sheet copy"})) == clean
