from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.feed import Feed
from evenkeel.jobs.data.order import Order, Split, permute
from evenkeel.jobs.data.preprocessing import id_sets
from evenkeel.jobs.data.preprocessing.quantiles import quantiles
from evenkeel.jobs.job_file import load_job
from support.data import job_file, table, write_csv

seeds = st.integers(0, 2**32 - 1)


@st.composite
def splits(draw):
    rows = draw(st.integers(1, 150))
    return Split(rows, draw(st.integers(0, rows - 1)), draw(seeds))


@given(st.integers(1, 3000), seeds)
def test_the_shuffle_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))


def test_the_shuffle_mixes_and_differs_by_epoch():
    first, second = (permute(np.arange(10_000), 10_000, 0, epoch) for epoch in (0, 1))
    for a, b in ((first, np.arange(10_000)), (first, second), (first[1:], first[:-1])):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.04


@given(splits(), st.data())
def test_each_row_is_on_one_side(split, data):
    kept, held = (
        split.kept_rows(np.arange(split.kept)),
        np.flatnonzero(split.is_held_in(slice(0, split.rows))),
    )
    assert sorted([*kept, *held]) == list(range(split.rows))
    assert not split.held or held.tolist() == split.held_rows(np.arange(split.held)).tolist()
    start = data.draw(st.integers(0, split.rows - 1))
    assert (start + np.flatnonzero(split.is_held_in(slice(start, split.rows)))).tolist() == held[
        held >= start
    ].tolist()


def test_a_trillion_rows_split_without_overflow():
    split = Split(10**12 + 7, 10**11 + 3, 5)
    kept = split.kept_rows(np.arange(split.kept - 900, split.kept))
    span = slice(kept[0], split.rows)
    assert (span.start + np.flatnonzero(~split.is_held_in(span))).tolist() == kept.tolist()


@given(splits(), st.integers(8, 60), st.integers(1, 7), st.booleans(), st.integers(0, 2))
def test_steps_hold_the_same_rows_on_any_ranks_and_each_row_once_an_epoch(
    split, batch, ranks, shuffled, epoch
):
    order, seen = Order(split, batch, shuffled), []
    for step in range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1):
        shares = [order.shares(range(step, step + 1), rank, ranks)[0] for rank in range(ranks)]
        whole = order.shares(range(step, step + 1), 0, 1)[0].tolist()
        assert np.concatenate(shares).tolist() == whole
        assert len(whole) == order.rows_in(step)
        assert max(map(len, shares)) - min(map(len, shares)) <= 1 <= len(shares[0])
        seen += whole
    assert sorted(seen) == split.kept_rows(np.arange(split.kept)).tolist()


@pytest.mark.parametrize(
    ("rows", "ranks"), [(2, 5), (9, 3), (600, 2)], ids=["few rows", "last batch of one", "blocks"]
)
def test_feeds_give_every_row_once_an_epoch_and_can_go_back(tmp_path, rows, ranks):
    write_csv(tmp_path / "rows.csv", table(rows))
    data = Dataset(load_job(job_file(tmp_path), ["train.batch_size=2"]))
    feeds, steps = [Feed(data, rank, ranks) for rank in range(ranks)], data.order.steps_per_epoch
    keys = [[key for feed in feeds for key in feed.rows(step).keys] for step in range(1, 2 * steps + 1)]
    for epoch in (keys[:steps], keys[steps:]):
        assert sorted(key for step in epoch for key in step) == list(range(rows))
    assert [key for feed in feeds for key in feed.rows(1).keys] == keys[0]
    for feed in feeds:
        feed.close()


@given(
    st.lists(st.tuples(st.floats(width=32, allow_infinity=False), st.integers(0, 3)), max_size=40),
    st.sampled_from([np.float32, np.float64]),
)
def test_quantiles_are_those_of_a_sort(pairs, dtype):
    values, counts = np.array([p[0] for p in pairs], dtype), np.array([p[1] for p in pairs], int)
    rising, shares = np.sort(np.repeat(values, counts * ~np.isnan(values))), [0, 0.25, 0.5, 0.75]
    found = quantiles(lambda: iter([(values[:5], counts[:5]), (values[5:], counts[5:])]), shares, dtype)
    assert found.tolist() == [rising[int(share * len(rising))] for share in shares if len(rising)]


some_ids = st.one_of(
    *(
        st.lists(st.text(letters, min_size=1, max_size=size), max_size=12)
        for letters, size in (("aé", 4), ("a\0", 2), ("aé", 9))
    )
)


@given(some_ids, some_ids)
def test_short_and_long_ids_are_counted_sorted_and_found_alike(known, sought):
    stored = pa.array(["sliced off", *known], pa.string())[1:]
    ids, counts = id_sets.sum_counts(stored, np.ones(len(known)))
    assert dict(zip(ids.to_pylist(), counts, strict=True)) == Counter(known)
    assert ids.take(id_sets.sort_order(ids)).to_pylist() == sorted(set(known))
    found = id_sets.IdIndex(stored).find(pa.array([*sought, *known, None], pa.string()))
    assert found.tolist() == [known.index(name) if name in known else -1 for name in [*sought, *known, None]]
