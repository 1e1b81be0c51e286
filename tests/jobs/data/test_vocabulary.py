"""Vocabularies that are fitted on disk, against dictionaries in memory, and eviction along a chain of runs."""

import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenkeel.jobs.data.cache import scratch
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.preprocessing import id_counts, id_sets
from evenkeel.jobs.data.preprocessing.vocabulary import Vocabulary, fit_vocabulary
from evenkeel.jobs.job_file import load_job
from evenkeel.monitor.common.errors import InputError
from support.data import job_file, write_csv

NAMES = [*"abcdefgé\U0001f600\uffee", "a\0", "longer than eight", "longer than eight too"]
runs = st.lists(st.lists(st.lists(st.sampled_from(NAMES), max_size=6), max_size=5), min_size=1, max_size=5)


def next_rows(rows, last_seen, run, counts, min_count, max_size, evict_after):
    """The rule of the docs: return the id of each row, and the rows that must start fresh."""
    last_seen |= dict.fromkeys(counts, run)
    rows = [name if name and run - last_seen[name] < (evict_after or np.inf) else None for name in rows]
    free = [row for row, name in enumerate(rows) if name is None]
    new = [name for name in counts if name not in rows and counts[name] >= min_count]
    room = max_size and max(0, max_size - len(rows) + len(free))
    new = sorted(sorted(new, key=lambda name: (-counts[name], name))[:room])
    for row, name in zip(free, new, strict=False):
        rows[row] = name
    return rows + new[len(free) :], free


@settings(max_examples=60)
@given(runs, st.integers(1, 2), st.none() | st.integers(1, 8), st.none() | st.integers(1, 3))
def test_a_chain_that_spills_to_disk_follows_the_rule(chain, min_count, max_size, evict_after):
    rows, last_seen, parent = [], {}, None
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(id_counts, "_MERGE_BYTES", 100),
        mock.patch.object(scratch, "BLOCK_ITEMS", 4),
    ):
        for run, parts in enumerate(chain):
            counter, counts = id_counts.IdCounter(Path(folder)), Counter(name for p in parts for name in p)
            for part in parts:
                counter.add(pa.array([*part, None, "never"]), np.array([1] * len(part) + [1, 0]))
            options = {"min_count": min_count, "max_size": max_size, "evict_after_runs": evict_after}
            fitted, change = fit_vocabulary(counter.finish(), parent, Path(folder), **options)
            fitted.save(Path(folder) / str(run))
            parent, before = Vocabulary.load(Path(folder) / str(run)), set(rows) - {None}
            rows, fresh = next_rows(rows, last_seen, run, counts, min_count, max_size, evict_after)
            assert parent.ids.to_pylist() == rows
            assert np.flatnonzero(parent.is_replaced.to_pylist()).tolist() == fresh
            assert (change.evicted, change.new) == (len(before - set(rows)), len(set(rows) - before - {None}))
            found = parent.index.find(pa.array([*NAMES, "", None])).tolist()
            assert found == [rows.index(name) if name in rows else -1 for name in NAMES] + [-1, -1]


def test_ids_that_share_a_hash_are_told_apart(monkeypatch):
    monkeypatch.setattr(id_sets, "fingerprint64", lambda ids: np.full(len(ids), 2**64 - 1, np.uint64))
    index = id_sets.IdIndex(pa.array(["c", None, "a", "b", "a"]))
    assert index.find(pa.array(["a", "b", "c", "d", None])).tolist() == [2, 3, 0, -1, -1]


EVICTING = {"kind": "id", "dim": 2, "evict_after_runs": 1}


def run_day(folder, features, day, rows, **data):
    names = ["user", "item", "time", "label"]
    write_csv(folder / f"{day}.csv", dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))
    parent = folder / f"features-{day - 1}" if day else None
    found = Dataset(load_job(job_file(folder, features, f"{day}.csv", **data)), inherit_from=parent)
    found.store_features(folder / f"features-{day}")
    return found


def test_a_newcomer_inherits_neither_the_history_nor_the_place_in_histories_of_an_evicted_id(tmp_path):
    past = {"kind": "ids", "history": {"of": "item", "by": "user", "time": "time"}}
    features = {"user": EVICTING, "item": EVICTING, "past": past}
    first = [("gone", "kept", 1, 1), ("stays", "old", 2, 1), ("stays", "kept", 3, 1), ("stays", "old", 4, 0)]
    run_day(tmp_path, features, 0, first)
    data = run_day(tmp_path, features, 1, [("new", "young", 5, 1), ("stays", "kept", 6, 0)])
    assert data.features.vocabulary("item").to_pylist() == ["kept", "young"]
    assert data.features.history_indexes["past"].users.ids.to_pylist() == ["new", "stays"]
    assert data.train.read(np.arange(2)).cells(data.layout, "past").tolist() == [[0, 0], [2, 0]]
    assert "item evicts 1 id, unseen for 1 run. Its table has 0 free rows left." in data.remarks


def test_an_id_is_seen_in_any_feature_of_its_table_and_in_joined_rows_only(tmp_path):
    write_csv(tmp_path / "items.csv", {"item": list("abc"), "shop": list("xyz")})
    features = {"user": EVICTING, "item": {"kind": "id", "table": "user"}, "shop": EVICTING}
    join = [{"files": "items.csv", "key": "item"}]
    run_day(tmp_path, features, 0, [("u", "a", 1, 1), ("b", "c", 2, 0)], join=join)
    data = run_day(tmp_path, features, 1, [("u", "b", 3, 1), ("u", "c", 4, 0)], join=join)
    assert data.features.vocabulary("user").to_pylist() == [None, "b", "c", "u"]
    assert data.features.vocabulary("shop").to_pylist() == ["y", "z"]
    assert [data.features.fresh_rows(table).tolist() for table in ("user", "shop")] == [[2], [2]]
    assert [data.features.id_of("user", row) for row in range(4)] == [None, None, None, "b"]


@pytest.mark.parametrize(
    ("feature", "expected"),
    [
        (EVICTING | {"dim": None}, "needs a `dim` for user"),
        (EVICTING | {"hash_buckets": 9}, "needs a vocabulary"),
        (EVICTING | {"kind": "text"}, "is for id and ids features"),
    ],
)
def test_eviction_is_refused_where_rows_cannot_be_reset(tmp_path, feature, expected):
    with pytest.raises(InputError, match=expected):
        load_job(
            job_file(tmp_path, model={"kind": "custom", "file": "model.py", "features": {"user": feature}})
        )
