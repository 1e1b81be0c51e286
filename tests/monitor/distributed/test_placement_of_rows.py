import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.monitor.distributed.placement import Placement
from evenkeel.monitor.distributed.table import row_checksums


@given(st.integers(0, 400), st.integers(1, 70), st.integers(0, 420), st.integers(0, 420))
def test_each_row_has_one_owner_and_one_local_row(size, ranks, start, length):
    rows, held = np.arange(size), []
    for rank in range(ranks):
        placement = Placement.sharded(size, 8, rank, ranks)
        own = rows[placement.owner(rows) == rank]
        assert placement.to_local(own).tolist() == list(range(placement.local_size))
        assert placement.to_global(np.arange(len(own))).tolist() == own.tolist()
        within = own[placement.local_range(start, start + length)]
        assert within.tolist() == [row for row in own if start <= row < start + length]
        held += own.tolist()
    assert sorted(held) == rows.tolist()


def test_the_number_of_shards_follows_from_the_size_of_the_table_alone():
    assert [Placement.replicated(rows, 32).shards for rows in (10, 10**8, 10**10)] == [64, 1024, 131072]
    assert {Placement.sharded(10**8, 32, 0, ranks).shards for ranks in (1, 3, 512)} == {1024}


def test_any_flipped_bit_and_a_negated_row_change_the_checksum():
    row = np.random.default_rng(0).normal(size=(1, 8)).astype(np.float32)
    flips = np.kron(np.eye(8, dtype=np.uint32), np.uint32(1) << np.arange(32, dtype=np.uint32)[:, None])
    changed = np.concatenate([(row.view(np.uint32) ^ flips).view(np.float32), -row])
    assert row_checksums(row)[0] not in row_checksums(changed)
