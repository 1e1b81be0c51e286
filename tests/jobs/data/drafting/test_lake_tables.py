"""Drafts from tables as Spark and Delta Lake write them: sorted, partitioned, and with nested types."""

import json

import numpy as np
import pyarrow as pa
import pytest

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.monitor.common.errors import InputError
from support.drafts import COIN, ITEM, ROWS, USER, X, Y, draft_job, draft_table, kinds, normal, unused_columns
from support.lake import write_part, write_partitioned

PAIRS = {"user_id": USER % 20, "item_id": ITEM % 15}


def write_json(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def write_nested(folder, name, columns):
    table = pa.table(columns)
    return (
        write_json(folder / name, table.to_pylist())
        if name.endswith("json")
        else write_part(folder / name, table)
    )


@pytest.mark.parametrize("is_partitioned", [False, True])
@pytest.mark.parametrize("others", [PAIRS, {"x": X, "kind": ITEM % 3}], ids=["pairs", "table"])
def test_an_outcome_that_the_rows_are_sorted_or_partitioned_by_is_asked_for(tmp_path, is_partitioned, others):
    table, path = pa.table(others | {"engaged": Y}).sort_by("engaged"), tmp_path / "t"
    write_partitioned(path, table, ["engaged"]) if is_partitioned else write_part(path, table)
    if others is PAIRS or is_partitioned:
        with pytest.raises(InputError, match=r"It could be engaged \(2 values\)"):
            draft_job(tmp_path, path)
    else:
        assert draft_job(tmp_path, path)[0].data.label.column == "engaged"


def test_a_partition_is_context_and_a_period_is_a_time(tmp_path):
    partitions = {"country": np.array(["DE", "NA"])[COIN], "month": 1 + np.arange(ROWS) % 2}
    path = write_partitioned(tmp_path / "t", pa.table(PAIRS | partitions), list(partitions))
    job, text = draft_job(tmp_path, path)
    assert list(job.model.user) == ["user_id", "country"] and list(job.model.item) == ["item_id"]
    assert unused_columns(text) == {"month": "a time"}


def test_what_is_set_only_after_a_click_is_dropped_from_a_log_and_doubted_in_a_table(tmp_path, capsys):
    later = {"seconds": Y * COIN * (1 + ITEM), "label": Y}
    assert (
        "only in positive rows" in unused_columns(draft_table(tmp_path / "log", PAIRS | later)[1])["seconds"]
    )
    assert "seconds" in kinds(draft_table(tmp_path / "table", {"x": X} | later)[0])
    assert "seconds is set only in positive rows" in capsys.readouterr().out


def test_an_item_that_gives_the_label_away_is_found_in_a_list_and_in_a_vector(tmp_path, capsys):
    columns = {
        "x": X,
        "noise": normal(5),
        "other": normal(6),
        "acts": [["view", f"i{item}", *["buy"] * label] for item, label in zip(ITEM, Y, strict=True)],
        "vector": np.c_[normal(7), Y + normal(8) / 20].tolist(),
        "label": Y,
    }
    text = draft_job(tmp_path, write_part(tmp_path / "t.parquet", pa.table(columns)))[1]
    assert list(unused_columns(text)) == ["acts"]
    assert "The strongest are vector, x," in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("field", ["", "3:"], ids=["libsvm", "libffm"])
def test_unscaled_indices_become_numbers_that_are_zero_where_a_line_lacks_them(tmp_path, field):
    lines = [
        f"{label} {field}2:{5000 + 1000 * x:.0f}" + f" {field}10:0.5" * coin
        for label, x, coin in zip(Y, X, COIN, strict=True)
    ]
    (tmp_path / "rows.txt").write_text("\n".join(lines) + "\n")
    job, name = draft_job(tmp_path, tmp_path / "rows.txt")[0], "field_3" if field else "features"
    assert kinds(job) == {f"{name}.2": "number", f"{name}.10": "number"}
    table = Dataset(job).tables.train
    (part,) = table.parts
    assert part.values(table.columns[f"{name}.10"]).tolist() == (COIN / 2).tolist()
    assert part.values(table.columns[f"{name}.2"]).tolist() == (5000 + 1000 * X).round().tolist()


def test_ids_that_two_writers_store_in_different_types_are_one_column(tmp_path):
    users = [bytes([255, user]) for user in USER]
    for number, kind in enumerate((pa.binary(), pa.large_binary())):
        table = pa.table({"user_id": pa.array(users, kind), "item_id": ITEM, "label": Y})
        write_part(tmp_path / f"t/part-{number}.parquet", table.slice(number * ROWS // 2, ROWS // 2))
    assert "user_id: id  # 70 ids" in draft_job(tmp_path, tmp_path / "t")[1]


def test_a_json_object_with_changing_keys_is_a_map_and_one_with_fixed_keys_a_struct(tmp_path):
    for number in range(3):
        records = (
            {"likes": {f"k{number}{user}": 0.5}, "geo": {"x": x}, "label": int(label)}
            for user, x, label in zip(USER, normal(number), Y, strict=True)
        )
        write_json(tmp_path / f"t/part-{number}.json", records)
    job = draft_job(tmp_path, tmp_path / "t")[0]
    assert kinds(job) == {"likes": "ids", "geo.x": "number"}
    assert Dataset(job).layout.features["likes"].is_weighted


@pytest.mark.parametrize("name", ["t.parquet", "t.json"])
def test_a_wide_sparse_vector_is_weighted_ids_and_nested_lists_are_not_used(tmp_path, name):
    vectors = [{"type": 0, "size": 1 << 18, "indices": [int(item)], "values": [0.5]} for item in ITEM]
    path = write_nested(tmp_path, name, {"x": X, "tf": vectors, "shape": [[[1], [2]]] * ROWS, "label": Y})
    job, text = draft_job(tmp_path, path)
    assert "tf: {kind: ids, column: tf.indices, weights: tf.values, pooling: sum}" in text
    assert list(unused_columns(text)) == ["shape"] and Dataset(job).layout.features["tf"].is_weighted
