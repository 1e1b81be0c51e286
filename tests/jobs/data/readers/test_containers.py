"""Compression, the formats that are only named, and the limits on files that expand."""

import bz2
import gzip
import io
import lzma
import pickle
import sqlite3
import tarfile
import zipfile
import zlib
from contextlib import closing

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pytest

from evenkeel.jobs.data.readers import expansion
from evenkeel.monitor.common.errors import InputError
from support.data import example, framed, read_raw, write_excel, write_parquet

TEXT = b"x,label\n" + b"".join(b"%d,1\n" % n for n in range(2000))


def hadoop_snappy(content):
    """Blocks of two chunks each."""
    stored = b""
    for block in (content[at : at + 50_000] for at in range(0, len(content), 50_000)):
        chunks = [pa.compress(own, "snappy", asbytes=True) for own in (block[:999], block[999:]) if own]
        stored += len(block).to_bytes(4) + b"".join(len(own).to_bytes(4) + own for own in chunks)
    return stored


CODECS = {
    "gz": gzip.compress,
    "deflate": lambda content: zlib.compress(content, 9),
    "bz2": bz2.compress,
    "xz": lambda content: lzma.compress(content, preset=0),
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
    "br": lambda content: pa.compress(content, "brotli", asbytes=True),
    "snappy": hadoop_snappy,
}


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(expansion, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    monkeypatch.setattr(expansion, "ALWAYS_ALLOWED_LINES", 100_000)


def refused(path, **options):
    with pytest.raises(InputError) as caught:
        read_raw(path, **options)
    assert str(path) in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("codec", CODECS)
def test_each_compression_whole_and_cut_off(tmp_path, codec):
    (path := tmp_path / f"part-00000-c000.csv.{codec}").write_bytes(CODECS[codec](TEXT))
    assert read_raw(path)[0]["x"] == list(map(str, range(2000)))
    path.write_bytes(path.read_bytes()[:-9])
    assert "cut off" in refused(path)


@pytest.mark.parametrize("name", ["x^2", "XG", "hC", "ORCID", "root", "PARENT", "SEQ", "Obj", "FEA1"])
@pytest.mark.parametrize("rows", [1, 2000])
def test_a_header_that_begins_like_a_binary_format(tmp_path, name, rows):
    (tmp_path / "rows").write_text(f"{name},label\n" + "7,1\n" * rows)
    assert read_raw(tmp_path / "rows")[0][name] == ["7"] * rows


def test_text_with_the_suffix_of_brotli(tmp_path):
    (tmp_path / "reviews.pt.br").write_bytes(TEXT)
    assert len(read_raw(tmp_path / "reviews.pt.br")[1]) == 2000


def write_sqlite(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("create table clicks (x)")


def write_tar(path):
    with tarfile.open(path, "w:gz") as archive:
        (member := tarfile.TarInfo("rows.csv")).size = len(TEXT)
        archive.addfile(member, io.BytesIO(TEXT))


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def saved(save):
    def write(path):
        with path.open("wb") as file:
            save(file)

    return write


def write_gzipped_parquet(path):
    write_parquet(path, {"x": [1]})
    path.write_bytes(gzip.compress(path.read_bytes()))


UNREADABLE = {
    "an Avro file": lambda path: path.write_bytes(b"Obj\x01\x04\x14avro.codec\x08null"),
    "a Python pickle": lambda path: path.write_bytes(gzip.compress(pickle.dumps({"x": [1]}))),
    "a NumPy array": saved(lambda file: np.save(file, np.zeros(3))),
    "a NumPy archive": saved(lambda file: np.savez(file, x=np.zeros(3))),
    "an SQLite database": write_sqlite,
    "a tar archive": write_tar,
    "a zip archive": lambda path: write_zip(path, {"rows.csv": TEXT}),
    "compressed twice": lambda path: path.write_bytes(gzip.compress(bz2.compress(TEXT))),
    "compressed with LZMA": lambda path: path.write_bytes(lzma.compress(TEXT, lzma.FORMAT_ALONE, preset=0)),
    "a Parquet file, but it is compressed": write_gzipped_parquet,
    "a Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"),
}


@pytest.mark.parametrize("name", ["rows", "rows.csv", "rows.json", "rows.tfrecord"])
@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_format_that_is_not_read_is_named(tmp_path, kind, name):
    UNREADABLE[kind](tmp_path / name)
    assert f" is {kind}" in refused(tmp_path / name)


def test_hadoops_lz4_is_named(tmp_path):
    (tmp_path / "part-0.csv.lz4").write_bytes(b"\0\0\0\x04\0\0\0\x05\x40x,y\n")
    assert "Hadoop's LZ4" in refused(tmp_path / "part-0.csv.lz4")


def write_arrow_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)


@pytest.mark.parametrize(
    "write", [pyarrow.orc.write_table, pyarrow.feather.write_feather, write_arrow_stream]
)
def test_nested_columns_of_orc_and_arrow(tmp_path, write):
    columns = {
        "user": [{"age": 3, "id": "a"}, None],
        "a.b": [1, 2],
        "tags": [[{"id": "t", "weight": 0.5}], []],
    }
    write(pa.table(columns), str(tmp_path / "part"))
    expected = {"user.age": [3, None], "user.id": ["a", None], "a.b": [1, 2], "tags": [[("t", 0.5)], []]}
    assert read_raw(tmp_path / "part") == (expected, [1, 2], {})
    assert read_raw(tmp_path / "part", ["user.id"])[0] == {"user.id": ["a", None]}


def test_an_arrow_dictionary_that_expands(tmp_path):
    ids = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int8), ["a" * 1_000_000])
    pyarrow.feather.write_feather(pa.table({"x": ids}), tmp_path / "rows.feather")
    assert "past the limit of 256 MB" in refused(tmp_path / "rows.feather")


@pytest.mark.parametrize("end", [b"\n", b"\r"])
def test_four_billion_line_ends(tmp_path, end):
    piece = pa.compress(end * 4_000_000, "zstd", asbytes=True)
    (tmp_path / "rows.csv.zst").write_bytes(CODECS["zst"](b"x,label\n") + piece * 1000)
    assert "past the limit of 10,000,000 lines" in refused(tmp_path / "rows.csv.zst")


@pytest.mark.parametrize("codec", CODECS)
def test_line_ends_under_each_compression(tmp_path, small_limits, codec):
    (path := tmp_path / f"rows.{codec}").write_bytes(CODECS[codec](b"\n" * 500_000))
    assert "past the limit of 100,000 lines" in refused(path)


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        *[(kind, b" " * 100_000 + b"1\n") for kind in ("csv", "jsonl", "slots", "libsvm", "text")],
        ("tfrecord", framed(b"") * 6000),
        ("tfrecord", framed(example({"x": "a" * 100_000}))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bytes_past_the_limit_in_each_format(tmp_path, small_limits, kind, row):
    (tmp_path / "rows").write_bytes(CODECS["zst"](row * 30))
    assert "past the limit of 1 MB, or 250 times its size" in refused(tmp_path / "rows", format=kind)


def test_a_large_file_with_a_repetitive_start_is_read(tmp_path, small_limits):
    real = b"".join(b"%d,1\n" % n for n in np.random.default_rng(0).integers(1 << 60, size=20_000))
    pieces = [gzip.compress(b"x,label\n" + b"0,0\n" * 900_000), gzip.compress(real, 1)]
    (tmp_path / "rows.csv.gz").write_bytes(b"".join(pieces))
    assert len(read_raw(tmp_path / "rows.csv.gz", ["label"])[1]) == 920_000


def workbook(path, rows, shared=""):
    """A workbook of one sheet, `Sheet`, with this XML for its rows and shared strings."""
    write_excel(path, {"x": ["a"]})
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["xl/worksheets/sheet1.xml"] = f"<worksheet><sheetData>{rows}</sheetData></worksheet>"
    members["xl/sharedStrings.xml"] = f"<sst><si><t>x</t></si>{shared}</sst>"
    return write_zip(path, members)


_HEADER = '<row><c t="s"><v>0</v></c></row>'
_LONG = "<t>" + "a" * 2_500_000 + "</t>"


@pytest.mark.parametrize(
    ("rows", "shared", "message"),
    [
        (
            f'<row><c t="inlineStr"><is><r>{_LONG}</r><r>{_LONG}</r></is></c></row>',
            "",
            "row 2: a cell is longer",
        ),
        ("", f"<si><r>{_LONG}</r><r>{_LONG}</r></si>", "a cell is longer than 4,194,304 characters"),
        ('<row><c t="s"><v>1</v></c></row>' * 50_000, f"<si>{_LONG}</si>", "past the limit of 256 MB"),
        ('<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>', "", "spans more than 20,000,000 cells"),
    ],
    ids=["inline", "shared", "repeated", "stray"],
)
def test_a_workbook_that_expands(tmp_path, rows, shared, message):
    assert message in refused(workbook(tmp_path / "rows.xlsx", _HEADER + rows, shared))


def test_a_far_cell_that_is_only_formatted_or_on_another_sheet(tmp_path):
    rows = _HEADER + '<row><c><v>7</v></c></row><row r="1048576"><c r="XFD1048576" s="0"/></row>'
    assert read_raw(workbook(tmp_path / "rows.xlsx", rows))[0] == {"x": ["7"]}
    write_excel(tmp_path / "rows.xlsx", {"x": [7]})
    book = openpyxl.load_workbook(tmp_path / "rows.xlsx")
    book.create_sheet("Notes")["XFD1048576"] = 1
    book.save(tmp_path / "rows.xlsx")
    assert read_raw(tmp_path / "rows.xlsx", sheet="Sheet")[0] == {"x": ["7"]}


def test_repeated_cells_of_an_open_document(tmp_path):
    def document(cell):
        row = f'<table:table-row table:number-rows-repeated="1000000">{cell}</table:table-row>'
        return write_zip(tmp_path / "rows.ods", {"content.xml": f"<table:table>{row}</table:table>"})

    repeated = '<table:table-cell table:number-columns-repeated="900" office:value-type="float"/>'
    assert "spans more than" in refused(document(repeated))
    spaces = '<table:table-cell><text:p><text:s text:c="2000000000"/></text:p></table:table-cell>'
    assert "a cell is longer" in refused(document(spaces))
