"""Spark's escapes, Hive's files, and cells that hold other delimiters."""

import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evenkeel.jobs.data.readers import delimited
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError
from support.data import decoded, prepared, read_raw

SPARK_NAME = "part-00000-95269dd4-96a1-41be-a29a-386307a15a76-c000.csv"
# Each cell, and how Spark 4 writes it.
SPARK_CELLS = {
    'tv 55" black': r'"tv 55\" black"',
    'the "big" one, boxed': r'"the \"big\" one, boxed"',
    '27"': r'"27\""',
    "C:\\dir\\": "C:\\dir\\",
    "C:\\a,b\\": r'"C:\\a,b\\"',
    r"\\server\share": r"\\server\share",
    'two\n"lines"\\': '"two\n\\"lines\\"\\\\"',
    r'{"a": "b\"c", "p": "C:\\x"}': r'"{\"a\": \"b\\\"c\", \"p\": \"C:\\\\x\"}"',
    "": '""',
}
examples = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
texts = st.lists(st.text('a"\\,\n', max_size=5), min_size=1, max_size=6)


def as_spark(cell):
    if not set(cell) & set('",\n'):
        return cell
    return '"{}"'.format(cell.replace("\\", "\\\\").replace('"', '\\"'))


def write_rows(path, written):
    path.write_text("n,t,label\n" + "".join(f"{n},{cell},1\n" for n, cell in enumerate(written)))
    return path


@pytest.mark.parametrize("block", [1, 30, 1 << 20])
def test_cells_as_spark_writes_them(tmp_path, monkeypatch, block):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", block)
    columns, lines, malformed = read_raw(write_rows(tmp_path / "rows.csv", SPARK_CELLS.values()))
    assert (columns["t"], lines, malformed) == (list(SPARK_CELLS), [2, 3, 4, 5, 6, 7, 8, 10, 11], {})


@examples
@given(texts)
def test_any_cells_of_spark_survive(tmp_path, written):
    path = write_rows(tmp_path / SPARK_NAME, map(as_spark, written))
    assert read_raw(path, ["n", "t"])[0]["t"] == written


@examples
@given(texts)
def test_any_cells_of_ordinary_csv_survive(tmp_path, written):
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([("n", "t"), *enumerate(written)])
    (tmp_path / "rows.csv").write_text(text.getvalue())
    assert read_raw(tmp_path / "rows.csv", ["n", "t"])[0]["t"] == written


def test_a_late_escape_also_decides_the_cells_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 20)
    path = write_rows(tmp_path / "rows.csv", [r'"a,\\b"', *["plain"] * 50, r'"5\" disk"'])
    assert read_raw(path)[0]["t"][::51] == [r"a,\b", '5" disk']


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("rows.csv", {}, r"a,\\b"),
        ("rows.csv", {"escape": "\\"}, r"a,\b"),
        (SPARK_NAME, {}, r"a,\b"),
        (SPARK_NAME, {"escape": '"'}, r"a,\\b"),
        (SPARK_NAME, {"legacy_types": True}, r"a,\\b"),
    ],
)
def test_where_the_content_does_not_show_the_escape(tmp_path, name, options, expected):
    assert read_raw(write_rows(tmp_path / name, [r'"a,\\b"']), **options)[0]["t"] == [expected]


def test_an_escaped_field_that_never_closes(tmp_path):
    path = write_rows(tmp_path / "rows.csv", ["a", r'"b\"', "c"])
    with pytest.raises(InputError, match="line 3: a quote opens and is never closed"):
        read_raw(path, escape="\\")


def test_hive_text(tmp_path):
    (tmp_path / "000000_0").write_text("Zoë, A\x01a\x02b\x011\n\\N\x01b\x010\n", encoding="utf-8")
    source = {"files": "000000_0", "columns": ["user", "seen", "label"]}
    for own in (source, source | {"delimiter": r"\001"}):
        data = prepared(tmp_path, {"user": "id", "seen": "ids"}, own)
        assert (decoded(data, "seen"), data.class_rows) == ([["a", "b"], ["b"]], [1, 1])
        assert data.features.vocabulary("user").to_pylist() == ["Zoë, A"]


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("0,1,0\t1,1,0\t0,0,1", ["0,1,0", "1,1,0", "0,0,1"]),
        ("0;1;0\t1;1;0", ["0;1;0", "1;1;0"]),
        ("0,5;1,5;2", ["0,5", "1,5", "2"]),
        ("1,\t2,3", ["1", "\t2", "3"]),
        ("u1,a;b,1", ["u1", "a;b", "1"]),
        (r'7,"{\"a\":1,\"b\":2}",0', ["7", '{"a":1,"b":2}', "0"]),
    ],
)
def test_a_delimiter_inside_the_cells_does_not_split_them(tmp_path, line, names):
    (path := tmp_path / "train.txt").write_text(f"{line}\n" * 5)
    assert delimited.find_header(path, Files(files=[str(path)]), []).names == names
