"""Delta tables that `deltalake` writes, and logs made here for deletion vectors and column mapping."""

import json
import struct
import sys
import uuid
import zlib

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from evenkeel.monitor.common.errors import InputError
from support.data import contents
from support.lake import click_log, ids_of, opened, row_numbers, write_part

LOG = click_log()


@pytest.fixture
def table(tmp_path):
    """Version 0 has other rows than version 1, and its files are still there."""
    write_deltalake(tmp_path / "clicks", click_log(rows=5), partition_by=["dt", "hour"])
    write_deltalake(tmp_path / "clicks", LOG, mode="overwrite")
    return tmp_path / "clicks"


def test_a_table_whose_rows_were_all_deleted_says_so(tmp_path, table):
    DeltaTable(table).delete()
    with pytest.raises(InputError, match="has no rows at version 2"):
        opened(tmp_path, "clicks")


def write_log(folder, *commits):
    (folder / "_delta_log").mkdir(exist_ok=True)
    for number, actions in enumerate(commits):
        lines = "".join(json.dumps(action) + "\n" for action in actions)
        (folder / f"_delta_log/{number:020}.json").write_text(lines)


def add(folder, name, rows, **more):
    size = write_part(folder / name, rows).stat().st_size
    action = {"path": name, "partitionValues": {}, "size": size, "modificationTime": 1, "dataChange": True}
    return {"add": action | {"stats": json.dumps({"numRecords": len(rows)})} | more}


def declare(fields, features, partitions=(), **configuration):
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    metadata = {
        "id": str(uuid.UUID(int=1)),
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": list(partitions),
        "configuration": configuration,
    }
    return [
        {"protocol": protocol | {"readerFeatures": features, "writerFeatures": features}},
        {"metaData": metadata},
    ]


def field(name, kind="long", number=None):
    mapping = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"col-{number}"}
    return {"name": name, "type": kind, "nullable": True, "metadata": mapping if number else {}}


@pytest.mark.parametrize("pattern", ["clicks", "clicks/**/*.parquet", "clicks/dt=*", "click*"])
def test_an_overwritten_table_gives_its_live_rows_however_it_is_named(tmp_path, table, pattern):
    write_part(tmp_path / "flat.parquet", LOG)
    assert contents(opened(tmp_path, pattern)) == contents(opened(tmp_path, "flat.parquet"))


def test_a_partition_of_a_table_gives_its_live_rows(tmp_path, table):
    for source in ("clicks/dt=2026-03-02", {"files": "clicks", "where": "dt = '2026-03-02'"}):
        assert row_numbers(opened(tmp_path, source)) == list(range(40, 80))


def test_a_version_can_be_named(tmp_path, table):
    assert opened(tmp_path, {"files": "clicks", "version": 0}).train.size == 30
    with pytest.raises(InputError, match="clicks cannot be read at version 9"):
        opened(tmp_path, {"files": "clicks", "version": 9})
    DeltaTable(table).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(InputError, match="Has VACUUM"):
        opened(tmp_path, {"files": "clicks", "version": 0})
    write_part(tmp_path / "flat.parquet", LOG)
    with pytest.raises(InputError, match="is not a Delta table"):
        opened(tmp_path, {"files": "flat.parquet", "version": 0})


def test_deletes_checkpoints_and_a_new_column(tmp_path, table):
    DeltaTable(table).delete("row < 30")
    later = click_log(days=4).slice(120).append_column("coupon", pa.array(["c"] * 40))
    write_deltalake(table, later, mode="append", schema_mode="merge")
    DeltaTable(table).create_checkpoint()
    for commit in sorted((table / "_delta_log").glob("*.json"))[:-1]:
        commit.unlink()
    data = opened(tmp_path, "clicks", {"row": {"kind": "number", "normalize": "none"}, "coupon": "id"})
    assert row_numbers(data) == list(range(30, 160))
    assert ids_of(data, "coupon") == [None] * 90 + ["c"] * 40


def test_partition_values_come_from_the_log(tmp_path):
    values = ["a b/c%", "NA", None]
    write_deltalake(
        tmp_path / "t", LOG.slice(0, 30).append_column("p", pa.array(values * 10)), partition_by="p"
    )
    assert set(ids_of(opened(tmp_path, "t", {"p": "id"}), "p")) == set(values)


def test_a_deletion_vector_removes_its_rows(tmp_path):
    folder, deleted = tmp_path / "t", [0, 7, 8, 41]
    # One 32-bit Roaring bitmap with one array container, in the portable form that the protocol asks for.
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + struct.pack("<IIHHI4H", 12346, 1, 0, 3, 16, *deleted)
    vector = {"storageType": "p", "pathOrInlineDv": (folder / "deleted.bin").as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": 4}
    start = declare([field("row"), field("label")], ["deletionVectors"])
    whole = add(folder, "a.parquet", LOG)
    (folder / "deleted.bin").write_bytes(
        b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    )
    replaced = [
        {"remove": {"path": "a.parquet", "dataChange": True}},
        {"add": whole["add"] | {"deletionVector": vector}},
    ]
    write_log(folder, [*start, whole], replaced)
    before, after = (opened(tmp_path, {"files": "t", "version": version}) for version in (0, 1))
    assert row_numbers(before) == list(range(120))
    assert row_numbers(after) == [row for row in range(120) if row not in deleted]
    assert before.tables.train.files[0].fingerprint != after.tables.train.files[0].fingerprint


def test_mapped_columns_go_by_the_tables_names(tmp_path):
    folder, nested = tmp_path / "t", {"type": "struct", "fields": [field("name", "string", 5)]}
    fields = [
        field("row", number=1),
        field("label", number=2),
        field("dt", "string", 3),
        field("who", nested, 4),
    ]
    start = declare(fields, ["columnMapping"], ["dt"], **{"delta.columnMapping.mode": "name"})
    who = pa.StructArray.from_arrays([LOG["user"].combine_chunks()], ["col-5"])
    rows = pa.table({"col-1": LOG["row"], "col-2": LOG["label"], "col-4": who, "dropped": LOG["item"]})
    parts = [
        add(folder, f"{prefix}/a.parquet", rows.slice(60 * n, 60), partitionValues={"col-3": f"day {n}"})
        for n, prefix in enumerate(["zz", "Ab"])
    ]
    write_log(folder, start + parts)
    data = opened(
        tmp_path, "t", {"row": {"kind": "number", "normalize": "none"}, "dt": "id", "who.name": "id"}
    )
    assert row_numbers(data) == list(range(120))
    assert ids_of(data, "dt")[::60] == ["day 0", "day 1"]
    assert ids_of(data, "who.name") == LOG["user"].to_pylist()
    with pytest.raises(InputError, match="no column dropped"):
        opened(tmp_path, "t", {"dropped": "id"})


def test_a_log_without_a_schema_is_read_only_if_it_is_whole(tmp_path):
    folder = tmp_path / "t"
    first = [{"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}, add(folder, "a.parquet", LOG)]
    second = [{"remove": {"path": "a.parquet", "dataChange": True}}, add(folder, "b.parquet", LOG.slice(100))]
    write_log(folder, first, second)
    assert row_numbers(opened(tmp_path, "t")) == list(range(100, 120))
    (folder / f"_delta_log/{0:020}.json").unlink()
    with pytest.raises(InputError, match=r"The Delta table .* cannot be read"):
        opened(tmp_path, "t")


def test_a_feature_that_is_not_known_is_refused(tmp_path):
    write_log(
        folder := tmp_path / "t", *[[add(folder, "a.parquet", LOG), *declare([field("row")], ["novel"])]]
    )
    with pytest.raises(InputError, match="novel"):
        opened(tmp_path, "t")


def test_without_the_package_the_extra_is_named(tmp_path, table, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match="needs the extra `delta`"):
        opened(tmp_path, "clicks")
