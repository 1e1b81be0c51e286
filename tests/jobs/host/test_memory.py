"""Which tables are sharded, and which jobs are refused."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.data.features import Feature, Layout
from evenkeel.jobs.host import memory
from evenkeel.jobs.host.memory import HostMemory, TablePlan
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.common.errors import InputError
from support.common import SMALL_JOB
from support.thread_ranks import on_ranks

GB = 10**9


def plan(sizes, hosts, tables="auto", incremental=False, **train):
    """Each row takes 300 bytes with Adam's slots, and 9 more for bookkeeping."""
    features = [
        Feature(name=f"{name}{use}", kind="id", table=name, vocabulary_size=size, dim=25)
        for name, size in sizes.items()
        for use in ("", "_again")
    ]
    hosts = [HostMemory(f"node{number}", *host) for number, host in enumerate(hosts)]
    job = Job.model_validate(
        SMALL_JOB
        | {"name": "big", "train": {"tables": tables, **train}, "checkpoint": {"incremental": incremental}}
    )
    return TablePlan(Layout(features), job, sum(host.ranks for host in hosts), hosts)


def test_auto_leaves_tables_that_fit_replicated():
    found = plan({"user": 10**7, "country": 200}, [(2, 16 * GB)])
    assert (found.sharded, found.describe_choice(), found.find_shortage()) == ([], None, None)


def test_the_copy_for_checkpoints_counts_only_where_there_is_one():
    assert plan({"user": 10**7}, [(2, 10 * GB)]).sharded == ["user"]
    assert plan({"user": 10**7}, [(2, 10 * GB)], incremental=True).sharded == []
    plan({"user": 10**7}, [(1, 5 * GB)]).check_fits()


def test_auto_shards_the_large_tables_if_one_host_is_too_small_and_says_so():
    found = plan({"country": 200, "item": 10**6, "user": 10**7}, [(2, 64 * GB), (2, 10 * GB)])
    assert (found.sharded, found.find_shortage()) == (["user", "item"], None)
    assert found.describe_choice() == (
        "The embedding tables user, item are sharded over 4 ranks (train.tables: auto). "
        "With replicated tables, 2 ranks would need up to 17.3 GB on node1, which has 10.0 GB."
    )
    assert found.describe_memory().startswith("up to 2.1 GB a rank, for 3.3 GB of embeddings")


def test_auto_shards_small_tables_only_while_they_are_too_much_together():
    found = plan({f"t{number}": 10**5 for number in range(100)}, [(4, 16 * GB)])
    assert 50 < len(found.sharded) < 80
    assert plan({"user": 1000}, [(4, GB)]).sharded == []


def test_a_choice_in_the_job_file_holds_for_tables_of_any_size():
    assert plan({"user": 5, "item": 9}, [(2, 64 * GB)], "sharded").sharded == ["user", "item"]
    with pytest.raises(
        InputError, match=r"12.4 GB for 2 ranks on node0, which has 5.0 GB(.|\n)*tables: sharded"
    ):
        plan({"user": 10**7}, [(2, 5 * GB)], "replicated").check_fits()


def test_tables_that_do_not_fit_even_sharded_are_refused():
    plan({"user": 10**8}, [(2, 16 * GB), (2, 16 * GB)]).check_fits()
    with pytest.raises(InputError, match=r"30.9 GB for 2 ranks(.|\n)*user, sharded(.|\n)*more hosts"):
        plan({"user": 10**8}, [(2, 16 * GB)]).check_fits()


@pytest.mark.parametrize(
    ("kind", "is_advised"), [("adam", True), ("adagrad", True), ("rowwise_adagrad", False), ("sgd", False)]
)
def test_rowwise_adagrad_is_advised_only_where_it_saves_memory(kind, is_advised):
    _, fix = plan({"user": 10**8}, [(1, GB)], embedding_optimizer=kind).find_shortage()
    assert ("rowwise_adagrad" in fix) == is_advised


@given(st.lists(st.integers(2, 10**8), min_size=1, max_size=5), st.integers(1, 8), st.integers(4, 99))
def test_auto_refuses_no_job_that_would_run_sharded(sizes, ranks, gigabytes):
    sizes, hosts = {f"t{n}": size for n, size in enumerate(sizes)}, [(ranks, gigabytes * GB)]
    if plan(sizes, hosts).find_shortage():
        assert plan(sizes, [(ranks, gigabytes * GB - ranks * 128 * 10**6)], "sharded").find_shortage()


def test_all_ranks_see_the_same_hosts(monkeypatch):
    limits = iter([9 * GB, 5 * GB, 7 * GB])
    monkeypatch.setattr(memory, "memory_limit", lambda: next(limits))
    assert on_ranks(3, memory.gather_hosts) == [[HostMemory(memory.socket.gethostname(), 3, 5 * GB)]] * 3
