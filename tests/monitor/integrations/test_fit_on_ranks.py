"""`guard.fit` on two real ranks, and the exchange of gradients that it uses."""

import importlib.util
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from evenkeel.monitor.integrations.gradient_exchange import GradientExchange
from support.common import MPIRUN, ROOT
from support.thread_ranks import on_ranks


def run_checks(folder, *checks):
    done = subprocess.run(
        [*MPIRUN, "-n", "2", sys.executable, "-m", "mpi4py", "-m", "support.fit_on_ranks", folder, *checks],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests"), "OMPI_MCA_mpi_yield_when_idle": "1"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert (done.returncode, done.stdout.count("passed")) == (0, 2 * len(checks)), done.stderr[-4000:]


@pytest.mark.long
def test_two_ranks_train_and_decide_as_one(tmp_path):
    run_checks(
        tmp_path,
        "callbacks_see_all_rows_and_decide_alike",
        "embeddings_train_as_in_one_process_through_a_rollback",
        "a_gan_names_a_bad_row_of_one_rank",
    )


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("horovod"), reason="needs `evenkeel install-horovod`")
def test_a_horovod_script_runs_on_keras_3(tmp_path):
    run_checks(tmp_path, "horovods_optimizer_and_callbacks_run_on_keras_3")


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=2, max_size=3))
def test_sparse_gradients_are_averaged_and_only_their_rows_travel(rows_by_rank):
    shapes, random = [(2, 3), (1000, 3), (4,), (1000,)], np.random.default_rng(0)

    def sparse(rows, shape):
        values = random.normal(size=(rows, *shape[1:])).astype("float32")
        return tf.IndexedSlices(tf.constant(values), tf.constant(random.integers(0, 1000, rows)), shape)

    by_rank = [
        [
            tf.constant(random.normal(size=(2, 3)), tf.float32),
            sparse(first, shapes[1]),
            None,
            sparse(second, shapes[3]),
        ]
        for first, second in rows_by_rank
    ]

    def exchange_on(comm):
        own = by_rank[comm.rank]
        exchange = GradientExchange(own, [np.empty(shape) for shape in shapes], comm)
        with mock.patch.object(comm, "all_gather_object", wraps=comm.all_gather_object) as gather:
            means = exchange.unpack(exchange.average(exchange.pack(own)))
        return means, sum(call.args[0].size for call in gather.call_args_list)

    for means, sent in on_ranks(len(by_rank), exchange_on):
        assert means[2] is None and isinstance(means[1], tf.IndexedSlices) and 0 < sent < 60
        for place in (0, 1, 3):
            expected = np.mean([tf.convert_to_tensor(own[place]) for own in by_rank], axis=0)
            np.testing.assert_allclose(tf.convert_to_tensor(means[place]), expected, atol=1e-6)
