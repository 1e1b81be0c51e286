"""Structs, vectors, decimals, binary ids, missing strings and dates, and the limit on a Parquet file's expansion."""

import json
import random
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.readers import parquet, parquet_sizes, reader_for
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.data import Files
from evenkeel.jobs.spec.loading import job_as_stored, load_stored_job
from evenkeel.launcher.runs.fingerprint import compute_fingerprint, diff_fingerprints, read_fingerprint
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from support.data import WRITERS, classifier, job_file, open_new, prepared, refusal, stored_run, write_csv

NESTING = ["rows.parquet", "rows.jsonl"]
VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def write(folder, name, **columns):
    rows = len(next(iter(columns.values())))
    columns = {"label": [n % 2 for n in range(rows)]} | columns
    if name.endswith(".jsonl"):
        columns = {key: own.to_pylist() if isinstance(own, pa.Array) else own for key, own in columns.items()}
    WRITERS.get(name, write_csv)(folder / name, columns)
    return folder / name


def parsed(data, name):
    """A feature's cells as the cache has them."""
    table = data.tables.train
    return [cell for part in table.parts for cell in part.stored(table.columns[name]).to_pylist()]


def listed(path):
    options = Files(files=[str(path)])
    return reader_for(path, options).columns(path, options, [])


@pytest.mark.parametrize("name", NESTING)
def test_fields_of_structs_are_columns(tmp_path, name):
    user = [
        {"age": 3, "geo": {"country": "fr"}},
        None,
        {"age": 4, "geo": None},
        {"age": 5, "geo": {"country": "de"}},
    ]
    events = [[{"item": "a", "at": 1}, {"item": "b", "at": 2}], [], None, [None, {"item": "c", "at": 3}]]
    path = write(tmp_path, name, user=user, events=events, **{"a.b": list("wxyz")})
    assert listed(path) == ["label", "user.age", "user.geo.country", "events.item", "events.at", "a.b"]
    features = {"user.*": {"kind": "id"}, "events.item": "ids", "a.b": "id"}
    data = prepared(tmp_path, train=name, model=classifier(features))
    assert parsed(data, "user.geo.country") == ["fr", None, None, "de"]
    assert parsed(data, "user.age") == ["3", None, "4", "5"]
    assert parsed(data, "events.item") == [["a", "b"], [], [], ["c"]]
    assert parsed(data, "a.b") == list("wxyz")
    others = classifier({"*": {"kind": "id", "exclude": ["user", "events"]}})
    assert list(prepared(tmp_path, train=name, model=others).layout.features) == ["a.b"]
    for whole, fields in {"user": "user.age, user.geo.country", "events": "events.item, events.at"}.items():
        for kind in ("id", "ids"):
            model = classifier({whole: kind, "user.age": "number"})
            assert f"name its fields: {fields}." in refusal(tmp_path, train=name, model=model)


def test_a_column_and_a_field_of_one_dotted_name_are_both_read(tmp_path):
    path = write(tmp_path, "rows.parquet", a=[{"b": "field"}] * 2, **{"a.b": ["column"] * 2})
    assert listed(path) == ["label", "`a`.`b`", "a.b"]
    data = prepared(tmp_path, train=path.name, model=classifier({"a.b": "id", "`a`.`b`": "id"}))
    assert (parsed(data, "a.b"), parsed(data, "`a`.`b`")) == (["column"] * 2, ["field"] * 2)


@pytest.mark.parametrize("name", NESTING)
def test_dense_and_sparse_vectors_are_numbers(tmp_path, name):
    generator = np.random.default_rng(0)
    dense = generator.integers(-4, 5, (300, 6)) * (generator.random((300, 6)) < 0.3) / 2
    vectors = [
        {"type": 0, "size": 6, "indices": np.flatnonzero(row).tolist(), "values": row[row != 0].tolist()}
        if generator.random() < 0.5
        else {"type": 1, "values": row.tolist()}
        for row in dense
    ]
    broken = [{"type": 0, "size": 6, "indices": own, "values": [1.0, 2.0]} for own in ([1, 6], [2, 2], [1])]
    path = write(tmp_path, name, v=pa.array([*vectors, *broken, None], VECTOR))
    assert listed(path) == ["label", "v"]
    data = prepared(tmp_path, train=name, model=classifier({"v": "numbers"}))
    assert parsed(data, "v") == [*dense.tolist(), []]
    assert [(e.line, e.problem) for e in data.row_errors] == [
        (line, "has an invalid vector in column v") for line in (301, 302, 303)
    ]


@pytest.mark.parametrize("name", NESTING)
def test_a_wide_sparse_vector_is_refused_with_advice_that_works(tmp_path, name):
    vectors = [{"type": 0, "size": 2**30, "indices": [n, 2**29], "values": [0.5, 2.0]} for n in range(2)]
    write(tmp_path, name, v=pa.array(vectors, VECTOR))
    message = refusal(tmp_path, train=name, model=classifier({"v": "numbers"}))
    assert "limit is 10,000" in message
    assert "{kind: ids, column: v.indices, weights: v.values" in message
    model = classifier({"v": {"kind": "ids", "column": "v.indices", "weights": "v.values"}})
    data = prepared(tmp_path, train=name, model=model)
    assert parsed(data, "v") == [["0", str(2**29)], ["1", str(2**29)]]
    assert data.layout.features["v"].is_weighted


def test_decimals_are_exact(tmp_path):
    def decimals(values, scale=18):
        return pa.array(map(Decimal, values), pa.decimal128(38, scale))

    big = [str(10**19 + n) for n in range(2)]
    columns = {
        "id": decimals(["0", *big]),
        "x": decimals(["1.234", "0.0000001", "0"]),
        "label": decimals("010"),
    }
    write(tmp_path, "rows.parquet", **columns)
    source = {"files": "rows.parquet", "decimal": ","}
    model = classifier({"id": "id", "x": "number", "xs": {"kind": "numbers", "column": "x"}})
    data = prepared(tmp_path, train=source, model=model)
    assert parsed(data, "id") == ["0", *big]
    assert parsed(data, "x") == np.float32([1.234, 1e-7, 0]).tolist() == [x for (x,) in parsed(data, "xs")]
    assert data.train.read(np.arange(3)).labels.tolist() == [0, 1, 0]


def test_binary_ids_are_spelled_as_text_and_stay_distinct(tmp_path):
    ids = [uuid.UUID(int=random.Random(n).getrandbits(128)) for n in range(5)]
    raw = [own.bytes for own in ids]
    short = [b"caf\xc3\xa9", b"\xff\xfe", b"\0\0\0\t", b"\0\0\0\n", None]
    columns = {"uuid": pa.array(raw, pa.uuid()), "fixed": pa.array(raw, pa.binary(16)), "short": short}
    write(tmp_path, "rows.parquet", **columns, many=[[own] for own in raw])
    data = prepared(
        tmp_path, train="rows.parquet", model=classifier(dict.fromkeys(columns, "id") | {"many": "ids"})
    )
    assert parsed(data, "uuid") == parsed(data, "fixed") == list(map(str, ids))
    assert parsed(data, "many") == [[str(own)] for own in ids]
    assert parsed(data, "short") == ["café", "0xfffe", "0x00000009", "0x0000000a", None]
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["uuid"], file["label"] = np.array(raw, "V16"), [0, 1, 0, 1, 0]
    data = prepared(tmp_path, train="rows.h5", model=classifier({"uuid": "id"}))
    assert parsed(data, "uuid") == list(map(str, ids))


@pytest.mark.parametrize(
    ("name", "cells", "kind", "expected"),
    [
        ("rows.parquet", [[[1], [2]]] * 2, "numbers", "column x holds list<element: list<"),
        ("rows.jsonl", [[[1], [2]]] * 2, "ids", "line 1: column x holds nested lists"),
        (
            "rows.parquet",
            pa.array([{"k": "v"}] * 2, pa.map_(pa.string(), pa.string())),
            "ids",
            "only a map of ids to",
        ),
        (
            "rows.parquet",
            pa.array([{"k": 1}] * 2, pa.map_(pa.string(), pa.int8())),
            "text",
            "x has the keys 'k'.",
        ),
        ("rows.jsonl", [{"a": 1, "b": 2}] * 2, "numbers", "column x has the keys 'a', 'b'."),
    ],
)
def test_a_type_that_cannot_be_read_is_named(tmp_path, name, cells, kind, expected):
    write(tmp_path, name, x=cells)
    assert expected in refusal(tmp_path, train=name, model=classifier({"x": kind}))


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl", "rows.h5", "rows.tfrecord", "rows.csv"])
def test_which_strings_are_missing(tmp_path, name):
    write(
        tmp_path, name, country=["NA", "null", "?", ""], x=["1", "NA", "2", "3"], tags=["NA", "a", "a", "a"]
    )

    def read(**options):
        model = classifier({"country": "id", "x": "number", "tags": "ids"})
        data = prepared(tmp_path, train={"files": name, **options}, model=model)
        assert np.isnan(parsed(data, "x")).tolist() == [False, True, False, False]
        return parsed(data, "country"), parsed(data, "tags")[0]

    usual, none = ([None, None, "?", None], []), (["NA", "null", "?", None], ["NA"])
    assert read() == (usual if name == "rows.csv" else none)
    assert read(legacy_types=True) == usual
    assert read(missing=[]) == none
    assert read(missing=["?", "NA"]) == ([None, "null", None, None], [])


def test_a_bare_nan_in_json_is_missing(tmp_path):
    write(tmp_path, "rows.jsonl", x=[float("nan"), "NaN"])
    assert parsed(prepared(tmp_path, train="rows.jsonl", model=classifier({"x": "id"})), "x") == [None, "NaN"]


@pytest.mark.parametrize(("trained", "new"), [("rows.parquet", "rows.csv"), ("rows.csv", "rows.parquet")])
def test_new_rows_of_any_format_have_the_missing_strings_of_training(tmp_path, trained, new):
    for name in (trained, new):
        write(tmp_path, name, country=["NA", "US"])
    model = classifier({"country": {"kind": "id", "hash_buckets": 1000}})
    job, data, stored = stored_run(tmp_path, train=trained, model=model)
    with open_new(job, stored, tmp_path / new) as rows:
        ids = rows.read(np.arange(2)).ids.tolist()
    assert ids == data.train.read(np.arange(2)).ids.tolist()
    assert (ids[0] == [1]) == (trained == "rows.csv")


def test_a_run_of_an_earlier_release_keeps_its_reading_and_its_child_is_told(tmp_path):
    write(tmp_path, "rows.jsonl", country=["NA", "US"], pairs=[[{"id": 1, "weight": 2}]] * 2)
    model = classifier({"country": "id", "pairs": "ids"})
    job, data, stored = stored_run(tmp_path, train={"files": "rows.jsonl", "legacy_types": True}, model=model)
    folder, added = RunFolder(tmp_path / "run"), ("legacy_types", ".0.missing", "date_format")
    identity = compute_fingerprint(job, data)
    identity["settings"] = {k: v for k, v in identity["settings"].items() if not k.endswith(added)}
    del identity["legacy_types"]
    folder.identity.write_text(json.dumps({"format": 1, **identity}))
    folder.job.write_text(job_as_stored(job).replace("legacy_types: true", ""))

    resumed = load_stored_job(folder.job)
    again = Dataset(resumed)
    assert parsed(again, "country") == [None, "US"]
    assert parsed(again, "pairs")[0] == ['{"id": "1", "weight": "2"}']
    assert not diff_fingerprints(read_fingerprint(folder), compute_fingerprint(resumed, again))
    changed = load_job(job_file(tmp_path, train={"files": "rows.jsonl", "missing": ["US"]}, model=model))
    changes = diff_fingerprints(read_fingerprint(folder), compute_fingerprint(changed, data))
    assert changes == ["data.train.0.missing was None, and is now ['US']"]

    write(tmp_path, "rows.parquet", country=["NA", "US"], pairs=[["a"]] * 2)
    child = Dataset(
        load_job(job_file(tmp_path, train="rows.parquet", model=model)), inherit_from=stored.folder
    )
    assert child.features.vocabulary("country").to_pylist() == ["US", "NA"]
    assert any("the parent took NA for missing" in remark for remark in child.remarks)


def read_times(folder, train):
    data = prepared(
        folder, train=train, model=classifier({"x": "id"}), validation={"share": 0.3, "by_time": "day"}
    )
    seconds = np.concatenate([part.values(data.tables.split) for part in data.tables.train.parts])
    return [datetime.fromtimestamp(own, UTC).replace(tzinfo=None) for own in seconds]


@pytest.mark.parametrize("pattern", ["%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y %H:%M:%S", "%m/%d/%Y %I:%M %p"])
def test_one_date_of_any_file_settles_the_order_of_all(tmp_path, pattern):
    generator, has_clock = random.Random(pattern), "%M" in pattern
    days = [date(2024, generator.randint(1, 12), generator.randint(1, 12)) for _ in range(29)]
    times = [
        datetime.fromordinal(day.toordinal())
        + timedelta(minutes=generator.randrange(1440) if has_clock else 0)
        for day in [*days, date(2024, 3, 13)]
    ]
    for n in range(3):
        write(tmp_path, f"{n}.csv", x=["a"] * 10, day=[own.strftime(pattern) for own in times[10 * n :][:10]])
    assert read_times(tmp_path, "*.csv") == times
    with pytest.raises(InputError, match=r"0\.csv, line \d+, column day: .* two ways.*`date_format`"):
        read_times(tmp_path, "[01].csv")
    assert read_times(tmp_path, {"files": "[01].csv", "date_format": pattern[:8]}) == times[:20]


@pytest.mark.parametrize("day", ["2024-01-31", "2024/01/31", "31.01.2024", "31 Jan 2024", "31/01/2024"])
def test_each_form_of_date_takes_a_time_of_day_as_spreadsheets_write_it(tmp_path, day):
    clocks = {" 9:05": 9, " 9:05 PM": 21, " 12:05:00 am": 0, " 09:05:00+02:00": 7, " 9:05 UTC": 9}
    write(tmp_path, "a.csv", x=["a"] * len(clocks), day=[day + clock for clock in clocks])
    assert read_times(tmp_path, "a.csv") == [
        datetime.fromisoformat(f"2024-01-31 {hour:02}:05") for hour in clocks.values()
    ]
    with pytest.raises(InputError, match="9:05' is neither a number nor a date"):
        read_times(tmp_path, {"files": "a.csv", "legacy_types": True})


def test_dates_in_both_orders_are_refused(tmp_path):
    write(tmp_path, "a.csv", x=["a"] * 2, day=["01/01/2024", "13/03/2024"])
    write(tmp_path, "b.csv", x=["a"] * 2, day=["3/14/2024", "01/01/2024"])
    with pytest.raises(InputError, match=r"a\.csv, line 3.* day first, but .*b\.csv, line 2.* month first"):
        read_times(tmp_path, "*.csv")


@pytest.mark.parametrize(
    ("pattern", "cells"), [("%d%m%Y", ["13032024", "01042024"]), ("%y.%m.%d", ["24.3.13", "24.4.1"])]
)
def test_a_date_format_reads_other_dates(tmp_path, pattern, cells):
    write(tmp_path, "a.csv", x=["a"] * 2, day=cells)
    times = read_times(tmp_path, {"files": "a.csv", "date_format": pattern})
    assert [own.date() for own in times] == [date(2024, 3, 13), date(2024, 4, 1)]
    with pytest.raises(InputError, match="codes of strptime"):
        read_times(tmp_path, {"files": "a.csv", "date_format": "dd/MM/yyyy"})


def test_new_rows_take_the_order_of_dates_from_training(tmp_path):
    write(tmp_path, "rows.csv", user=["u"] * 2, item=["a", "b"], day=["01/20/2024", "03/20/2024"])
    write(tmp_path, "new.csv", user=["u"], item=["a"], day=["02/04/2024"])
    seen = {"kind": "ids", "history": {"of": "item", "by": "user", "time": "day", "rows": "all"}}
    job, _, stored = stored_run(tmp_path, model=classifier({"user": "id", "item": "id", "seen": seen}))
    with open_new(job, stored, tmp_path / "new.csv") as rows:
        assert rows.read(np.arange(1)).cells(stored.layout, "seen").tolist() == [[2, 0]]


def repeated(value, rows):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), pa.array([value]))


EXPANDING = {
    "dictionary": (lambda: repeated("x" * 10**5, 2000), {}),
    "in a list": (lambda: pa.ListArray.from_arrays([0, 2000], repeated("x" * 10**5, 2000)), {}),
    "prefixes": (
        lambda: pa.array(["x" * 10**4] * 2000),
        {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ),
    "compression": (lambda: pa.array(["x" * 10**7]), {"use_dictionary": False}),
    "run lengths": (lambda: pa.ListArray.from_arrays([0, 10**6], np.zeros(10**6, np.int8)), {}),
}


@pytest.mark.parametrize("kind", EXPANDING)
def test_a_parquet_file_that_expands_is_refused_before_it_is_decoded(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(parquet_sizes, "ALLOWED_BYTES", 1 << 20)
    (cells, options), path = EXPANDING[kind], tmp_path / "rows.parquet"
    pq.write_table(pa.table({"x": cells()}), path, compression="zstd", store_schema=False, **options)
    with pytest.raises(InputError, match=r"with column x it expands .* limit is 1,000 times"):
        next(parquet.read(path, Files(files=[str(path)]), ["x"]))


def test_large_cells_within_the_limit_come_in_bounded_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_sizes, "BATCH_BYTES", 1 << 22)
    path, text = tmp_path / "rows.parquet", random.Random(0).randbytes(50_000).hex()
    pq.write_table(pa.table({"x": repeated(text, 300)}), path, store_schema=False)
    chunks = [chunk.columns["x"] for chunk in parquet.read(path, Files(files=[str(path)]), ["x"])]
    assert sum(map(len, chunks)) == 300
    assert max(cells.nbytes for cells in chunks) <= 1 << 22
