"""One rank that makes the collectives of a job's steps and computes no model, so that many fit on one machine.

python -m benchmarks.speed.traffic_rank JOB RESULT, where rank 0 writes what the ranks exchanged in a mean step.
"""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.speed.workload import DENSE_WEIGHTS, ROWS_A_RANK
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.embeddings.tables import Embeddings
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.optim.optimizer import Optimizer
from evenkeel.jobs.process import end_with_parent
from evenkeel.jobs.training.exchange import Exchange
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.distributed.engines import start_engine
from evenkeel.monitor.health.step_stats import SLOT_WIDTH

_STEPS = 10


def main() -> None:
    end_with_parent()
    comm = start_engine("mpi")
    job = load_job(Path(sys.argv[1]), [f"train.batch_size={comm.world_size * ROWS_A_RANK}"])
    data = Dataset(job)
    keys = (data.order.shares(range(n, n + 1), comm.rank, comm.world_size)[0] for n in range(1, _STEPS + 1))
    batches, optimizer = [data.train.read(own).ids for own in keys], Optimizer(job.train.table_optimizer)
    tables = [feature.table for feature in data.layout.features.values() if feature.table]
    found = {
        name: comm.all_gather_object(_mean_step(data.layout, optimizer, comm, sharded, batches))
        for name, sharded in (("replicated", []), ("sharded", tables))
    }
    if comm.rank == 0:
        Path(sys.argv[2]).write_text(json.dumps(found))
    comm.close()


def _mean_step(
    layout: Layout, optimizer: Optimizer, comm: Communicator, sharded: list[str], batches: list[Array]
) -> dict[str, float]:
    """Return the bytes exchanged and the rows to update. The tables are never written, so they take no memory."""
    embeddings = Embeddings(layout, optimizer, comm, sharded)
    exchange = Exchange(comm, DENSE_WEIGHTS, 0, SLOT_WIDTH, embeddings.replicated_dims)
    before, used, updated = comm.exchanged_bytes, 0, 0
    for ids in batches:
        gradients = embeddings.gradients(ids, np.zeros_like(embeddings.look_up(ids)))
        used += sum(len(own.rows) for own in gradients)
        replicated, owned = embeddings.split(embeddings.send_to_owners(gradients))
        exchange.all_reduce((0.0,) * SLOT_WIDTH, replicated, 0.0)
        updated += sum(len(own.rows) for own in (*embeddings.merged(exchange.sparse_by_rank()), *owned))
    totals = {"bytes": comm.exchanged_bytes - before, "used_rows": used, "updated_rows": updated}
    return {name: total / len(batches) for name, total in totals.items()}


if __name__ == "__main__":
    main()
