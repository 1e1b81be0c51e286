"""Sharded tables against replicated ones, with threads for ranks."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenkeel.jobs.data.features import Feature, Layout
from evenkeel.jobs.embeddings import blocks
from evenkeel.jobs.embeddings.gradients import SparseGradient
from evenkeel.jobs.embeddings.tables import Embeddings
from evenkeel.jobs.optim.optimizer import RULES, Optimizer
from evenkeel.jobs.spec.train import UpdateRuleSpec
from evenkeel.monitor.distributed.table import row_checksums
from evenkeel.monitor.health.state_check import check_state
from evenkeel.monitor.health.table_check import check_table
from support.thread_ranks import on_ranks

SIZES = {"item": (211, 3), "user": (97, 4), "flag": (3, 1)}


def feature(name, table, **options):
    size, dim = SIZES[table]
    return Feature(name=name, table=table, vocabulary_size=size, dim=dim, **{"kind": "id"} | options)


LAYOUT = Layout(
    [
        feature("item", "item"),
        feature("user", "user"),
        feature("seen", "item", kind="ids", width=3),
        feature("flag", "flag"),
        feature("last", "item", kind="ids", width=2, pooling="none"),
    ]
)
LIMITS = [SIZES[own.table][0] for own in LAYOUT.features.values() for _ in range(own.width)]


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_BLOCK_VALUES", 70)
        yield


def fresh(comm, sharded, kind="adagrad", pretrained=None):
    optimizer = Optimizer(UpdateRuleSpec(kind=kind))
    optimizer.begin(1, 0.1, 1.0)
    embeddings = Embeddings(LAYOUT, optimizer, comm, sharded)
    embeddings.reset(7, pretrained or {})
    for table in embeddings.tables:
        table.compute_checksums()
    return embeddings


def draw_ids(random, rows):
    """Low ids are frequent, so that ranks share rows, and some cells are padding."""
    return (random.random((rows, len(LIMITS))) ** 3 * LIMITS).astype(np.int32)


def step(embeddings, ids):
    embedded = embeddings.look_up(ids)
    gradients = embeddings.send_to_owners(embeddings.gradients(ids, np.sin(100 * embedded + 1)))
    assert not embeddings.has_altered_rows(gradients)
    replicated, owned = embeddings.split(gradients)
    copies = [SparseGradient(own.rows.copy(), own.sums.copy()) for own in replicated]
    assert embeddings.update(embeddings.merged(embeddings.comm.all_gather_object(copies)), owned) == 0
    return embedded.tobytes()


def whole(embeddings):
    return b"".join(block.tobytes() for block in embeddings.stream_weights())


@settings(max_examples=25)
@given(
    st.integers(1, 5),
    st.sets(st.sampled_from(list(SIZES)), min_size=1),
    st.sampled_from(list(RULES)),
    st.integers(0, 99),
)
def test_any_placement_gives_the_same_embeddings_weights_and_slots(ranks, sharded, kind, seed):
    def train(comm):
        random, both = (
            np.random.default_rng([seed, comm.rank]),
            [fresh(comm, own, kind) for own in ((), sharded)],
        )
        for _ in range(3):
            ids = draw_ids(random, random.choice([0, 1, 30]))
            assert step(both[0], ids) == step(both[1], ids)
        for full, part in zip(both[0].tables, both[1].tables, strict=True):
            local_rows = np.arange(len(part.weights))
            assert (
                part.read(local_rows).tobytes() == full.read(part.placement.to_global(local_rows)).tobytes()
            )
            assert part.touched.tolist() == full.touched[part.placement.to_global(local_rows)].tolist()
            if part.placement.is_sharded:
                assert part.checksums.tolist() == row_checksums(part.read(local_rows)).tolist()
        return list(map(whole, both)), [len(table.weights) for table in both[1].tables]

    results = on_ranks(ranks, train)
    assert len(set(results[0][0])) == 1
    held = np.sum([sizes for _, sizes in results], axis=0).tolist()
    assert held == [size * (1 if name in sharded else ranks) for name, (size, _) in SIZES.items()]


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_first_values_are_one_stream_of_random_numbers_with_pretrained_vectors_laid_over_it(ranks):
    rows, vectors = np.arange(5, 90, 2), np.arange(43 * 4, dtype=np.float32).reshape(-1, 4)
    expected = []
    for number, shape in enumerate(SIZES.values()):
        table = np.random.default_rng([7, number]).random(shape, np.float32) - np.float32(0.5)
        table *= 0.05 * math.sqrt(12)
        table[:2] = 0
        expected.append(table)
    expected[1][rows] = vectors
    found = on_ranks(ranks, lambda comm: whole(fresh(comm, SIZES, pretrained={"user": (rows, vectors)})))[0]
    assert found == b"".join(table.tobytes() for table in expected)


def test_ranks_that_wait_in_a_collective_answer_those_that_still_look_up():
    def look_up_unevenly(comm):
        replicated, sharded, random = fresh(comm, ()), fresh(comm, SIZES), np.random.default_rng(comm.rank)
        for turn in range(3):
            batches = [draw_ids(random, 9) for _ in range(2 * ((comm.rank + turn) % 3))]
            are_right = [np.array_equal(sharded.look_up(ids), replicated.look_up(ids)) for ids in batches]
            assert sorted(sharded.comm.all_gather_object(sum(are_right))) == [0, 2, 4]
        return True

    assert on_ranks(3, look_up_unevenly) == [True] * 3


def table_fault(tables, comm):
    return check_state({}, [check_table(table) for table in tables]).fault(comm)


@pytest.mark.parametrize(
    ("array", "change", "problem"),
    [
        ("weights", np.nan, "are not finite"),
        ("slots", np.inf, "are not finite"),
        ("weights", 1e-6, "changed between two updates"),
        ("slots", 1e-6, "changed between two updates"),
    ],
)
def test_a_bad_value_in_a_shard_is_seen_by_the_step_that_uses_it_and_named(array, change, problem):
    def damage(comm):
        embeddings = fresh(comm, SIZES)
        table = embeddings.tables[1]
        table.id_of = "u{}".format
        assert table_fault(embeddings.tables, embeddings.comm) is None
        if comm.rank == table.placement.owner(np.array(68)):
            getattr(table, array)[..., table.placement.to_local(np.array(68)), 2] += change
        seen = []
        for user in (67, 68):
            ids = np.zeros((1 if comm.rank == 0 else 0, len(LIMITS)), np.int32)
            ids[:, 1] = user
            gradients = embeddings.send_to_owners(embeddings.gradients(ids, embeddings.look_up(ids)))
            seen.append(embeddings.has_altered_rows(gradients))
        fault = table_fault(embeddings.tables, embeddings.comm)
        return seen, fault

    seen, faults = zip(*on_ranks(3, damage), strict=True)
    assert seen == ([False, False], [False, True], [False, False])
    assert {(fault.ranks, fault.what) for fault in faults} == {
        ((1,), f"holds values that {problem} in row 68 of the table user (id 'u68')")
    }
