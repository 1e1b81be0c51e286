"""`where`, held to SQLite's answers."""

import datetime
import os
import sqlite3
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.rows import read_chunks
from evenkeel.jobs.data.files import find_files
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError
from support.data import job_file, write_csv
from support.lake import click_log, opened, row_numbers, write_part, write_partitioned

VALUES = {
    "dt": ["2026-02-28", "2026-03-01", None],
    "hour": [2, 10, None],
    "country": ["DE", "US", "é", None],
    "price": [-1.5, 0.25, 3.0, None],
}


def constant(value):
    return f"'{value}'" if isinstance(value, str) else str(value)


@st.composite
def comparisons(draw):
    column = draw(st.sampled_from(list(VALUES)))
    one, other = (constant(draw(st.sampled_from(VALUES[column][:-1]))) for _ in range(2))
    sign, negation = (
        draw(st.sampled_from(["=", "!=", "<", "<=", ">", ">="])),
        draw(st.sampled_from(["", "not"])),
    )
    forms = [
        f"{column} {sign} {one}",
        f"{one} {sign} {column}",
        f"{column} {negation} in ({one}, {other})",
        f"{column} {negation} between {one} and {other}",
        f"{column} is {negation} null",
        f"country {negation} like 'D%'",
    ]
    return draw(st.sampled_from(forms))


CONDITIONS = st.recursive(
    comparisons(),
    lambda inner: st.one_of(
        st.builds("not ({})".format, inner),
        st.builds("({}) {} {}".format, inner, st.sampled_from(["and", "or"]), inner),
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("where"), np.random.default_rng(0)
    columns = {name: [own[n] for n in random.integers(len(own), size=150)] for name, own in VALUES.items()}
    table = pa.table({"row": range(150), **columns})
    write_csv(folder / "flat.csv", table.to_pydict())
    write_part(folder / "flat.parquet", table.set_column(1, "dt", table["dt"].cast(pa.date32())))
    write_partitioned(folder / "partitioned", table)
    database = sqlite3.connect(":memory:")
    database.execute("create table t (row, dt, hour, country, price)")
    database.executemany(
        "insert into t values (?, ?, ?, ?, ?)", zip(range(150), *columns.values(), strict=True)
    )
    yield folder, database
    database.close()


def selected(path, where, **options):
    source = Files(files=[str(path)], where=where, **options)
    try:
        files = find_files(source)
    except InputError as error:
        assert "No partition" in str(error)
        return []
    chunks = [chunk for file in files for chunk in read_chunks(file, source, [Column("row", "id")], {})]
    assert not any(chunk.malformed for chunk in chunks)
    return sorted(int(row) for chunk in chunks for row in chunk.columns["row"].to_pylist())


@given(CONDITIONS)
def test_every_layout_gives_the_rows_that_sqlite_does(layouts, where):
    folder, database = layouts
    expected = [row for (row,) in database.execute(f"select row from t where {where} order by row")]
    for name in ("flat.csv", "flat.parquet", "partitioned"):
        assert selected(folder / name, where) == expected, name


@pytest.mark.parametrize(
    ("cells", "where", "rows"),
    [
        ([2**60, 2**60 + 1], f"x = {2**60 + 1}", [1]),
        ([str(2**60), str(2**60 + 1)], f"x > {2**60}", [1]),
        (pa.array([2**63, 2**63 + 1], pa.uint64()), f"x = '{2**63 + 1}'", [1]),
        ([Decimal(10**25), Decimal(10**25 + 1)], f"x in (3, {10**25 + 1})", [1]),
        ([str(10**25), str(10**25 + 1)], f"x < {10**25 + 1}", [0]),
        (["01/03/2024", "15/03/2024"], "x != '2024-03-01'", [1]),
        (["03/01/2024", "03/15/2024"], "x < '2024-03-02'", [0]),
        (["unknown", "2024-03-15"], "x != '2024-03-15'", [0]),
        (["007", "7"], "x = '007'", [0]),
        (["NA", "US"], "x = 'NA'", [0]),
        (["NA", "XX"], "x != 'XX'", [0]),
        (["9", "10"], "x >= '10'", [1]),
        ([9, 10], "x in ('10')", [1]),
        ([True, False], "not x", [1]),
        (["True", "false"], "x = true", [0]),
        (pa.array([0.1, 0.2], pa.float32()), "x <= 0.1", [0]),
        ([datetime.datetime(2026, 3, 1, hour) for hour in (9, 11)], "x > timestamp '2026-03-01 10:00'", [1]),
        (["1 Mar 2026", "28 Feb 2026"], "x < date '2026-03-01'", [1]),
        ([[1], [2]], "X = 2", [1]),
        ([{"y": 1}, {"y": 2}], "x.y = 2", [1]),
    ],
)
def test_a_constant_is_compared_as_its_column_means_it(tmp_path, cells, where, rows):
    assert selected(write_part(tmp_path / "t.parquet", pa.table({"row": [0, 1], "x": cells})), where) == rows


@pytest.mark.parametrize("is_partitioned", [False, True])
@pytest.mark.parametrize(
    ("days", "date_format", "problem"),
    [
        (["01-03-2026", "02-03-2026"], "%d-%m-%Y", "whether the day or the month comes first"),
        (["01Mar26", "02Mar26"], "%d%b%y", "cannot compare"),
    ],
)
def test_a_day_is_never_kept_because_its_date_is_not_understood(
    tmp_path, is_partitioned, days, date_format, problem
):
    table, path, where = (
        pa.table({"row": [0, 1], "label": [0, 1], "dt": days}),
        tmp_path / "t",
        "dt != '2026-03-02'",
    )
    write_partitioned(path, table, ["dt"]) if is_partitioned else write_part(path, table)
    with pytest.raises(InputError, match=problem):
        opened(tmp_path, {"files": "t", "where": where}, {"row": "number"})
    assert selected(path, where, date_format=date_format) == [0]


def test_a_struct_is_named_as_one(tmp_path):
    write_part(tmp_path / "t/dt=1/0.parquet", pa.table({"row": [0], "x": [{"y": 1}]}))
    with pytest.raises(InputError, match=r"It is a struct, so name its fields: x\.y"):
        selected(tmp_path / "t", "x is not null")


def test_partitions_that_are_ruled_out_are_neither_listed_nor_read(tmp_path, monkeypatch):
    table = write_partitioned(tmp_path / "clicks", click_log())
    (table / "dt=2026-03-01/hour=2/part-0.parquet").write_text("damaged")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    data = opened(tmp_path, {"files": "clicks", "where": "dt = '2026-03-02' and hour > 2 and row < 70"})
    assert row_numbers(data) == list(range(60, 70))
    assert {path for path in listed if "dt=" in path} == {
        f"{table}/dt=2026-03-02{end}" for end in ("", "/hour=10")
    }


def test_a_window_that_moves_on_reads_only_its_new_partition(tmp_path):
    write_partitioned(tmp_path / "clicks", click_log())
    first, second = (
        opened(tmp_path, {"files": "clicks", "where": f"dt between '2026-03-0{n}' and '2026-03-0{n + 1}'"})
        for n in (1, 2)
    )
    folders = [[file.folder for file in data.tables.train.files] for data in (first, second)]
    assert folders[0][2:] == folders[1][:2]


def test_rows_keep_their_lines_and_one_that_cannot_be_compared_is_quarantined(tmp_path):
    columns = click_log(rows=100).to_pydict()
    columns["price"][5], columns["price"][400] = "n.a.?", "n.a.?"
    write_csv(tmp_path / "rows.csv", columns)
    data = opened(tmp_path, {"files": "rows.csv", "where": "price > 0 and row >= 300"})
    assert data.train.place(0)[1] == 302
    assert [error.describe(with_file=False) for error in data.row_errors] == [
        "line 402 has price 'n.a.?', which `where` cannot compare with 0"
    ]


@pytest.mark.parametrize(
    ("where", "problem"),
    [
        ("dt > '2027-01-01'", "No partition of .*clicks passes `where`"),
        ("price < 0", "No row of .* or of the 5 other files passes `where`"),
        ("dt = '2026-03-01' or prise > 1", "has no column prise"),
        ("dt > 20260301", "the partition dt=2026-03-0., which `where` cannot compare with 20260301"),
        ("dt > '13/03/2026'", "would compare '13/03/2026' as text"),
        ("hour >= '2026-03-01'", "the partition hour=.*cannot compare"),
    ],
)
def test_a_condition_that_cannot_be_meant_is_refused(tmp_path, where, problem):
    write_partitioned(tmp_path / "clicks", click_log())
    with pytest.raises(InputError, match=problem):
        opened(tmp_path, {"files": "clicks", "where": where})


@pytest.mark.parametrize(
    ("where", "problem"),
    [
        ("dt >= 2026-03-01", "put text and dates in quotes"),
        ("country = US", "US is not a constant"),
        ("year(dt) = 2026", "is not a column"),
        ("dt = null", "IS NULL"),
        ("dt = 'a", "not closed"),
        ("dt >", "not a condition in SQL"),
        ("a = 1; drop table t", "one condition"),
        ("a in (select 1)", "is not supported"),
        ("(" * 3000 + "a" + ")" * 3000, "(nested too deeply|cannot be read)"),
    ],
    ids=lambda value: value[:20],
)
def test_sql_that_is_not_supported_is_refused_with_its_line(tmp_path, where, problem):
    with pytest.raises(InputError, match=rf"line 4: data\.train\.where: .*{problem}"):
        load_job(job_file(tmp_path, train={"files": "clicks", "where": where}))
