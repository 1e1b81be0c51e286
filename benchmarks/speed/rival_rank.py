"""One rank of a rival, under mpirun."""

import argparse
import itertools
import json
import math
import os
import socket
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.runs import RIVAL_BATCHES
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.feed import Feed
from evenkeel.jobs.data.order import share_of
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.process import claim_cores, end_with_parent
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.distributed.engines import Engine
from evenkeel.monitor.distributed.mpi import MpiEngine
from evenkeel.monitor.health.auc import AucSketch
from evenkeel.monitor.journal.events import Steps

_WINDOW_SECONDS = 0.2
_CYCLE_MILLISECONDS = "0.1"


class Rival:
    """The rivals get Evenkeel's own batches, already in memory as tensors."""

    def __init__(self, job: Job, comm: Engine) -> None:
        import tensorflow as tf

        self._job, self._comm, self._data = job, comm, Dataset(job)
        feed, self._batches = Feed(self._data, comm.rank, comm.world_size), []
        for step in range(1, min(self._data.last_step, RIVAL_BATCHES) + 1):
            rows = feed.rows(step)
            shares = np.zeros(feed.capacity, np.float32)
            shares[: len(rows)] = 1 / self._data.order.rows_in(step)
            rows = rows[np.arange(feed.capacity) % len(rows)]
            self._batches.append([*map(tf.constant, (rows.ids, rows.numbers, rows.labels, shares))])
        self._rows_a_rank = feed.capacity
        feed.close()

    def run(self, program: str, journal: Path) -> None:
        """Train until killed. Rank 0 writes the speed and its own loss to `journal`, as Evenkeel does."""
        step = self._products() if program == "limit" else self._program(program)[1]
        batches, last = itertools.cycle(self._batches), 0
        while True:
            opened_at, losses = time.monotonic(), []
            while time.monotonic() - opened_at < _WINDOW_SECONDS:
                losses.append(float(step(*next(batches))) * self._comm.world_size)
            blank: dict[str, Any] = {
                name: [] for name, own in Steps.model_fields.items() if own.is_required()
            }
            known = {"first": last + 1, "last": last + len(losses), "loss_mean": [statistics.fmean(losses)]}
            known |= {
                "seconds": time.monotonic() - opened_at,
                "examples": len(losses) * self._job.train.batch_size,
            }
            last += len(losses)
            if self._comm.rank == 0:
                with journal.open("a") as file:
                    window = Steps(**blank | known | {"learning_rate": None, "thresholds": {}})
                    print(window.model_dump_json(), file=file)

    def time_to(self, program: str, auc: float) -> dict[str, Any]:
        """When the first step ended, and when an evaluation first reached the AUC."""
        import tensorflow as tf

        comm, validation = self._comm, self._data.validation["validation"]
        held = validation.rows.read(
            validation.keys(np.array(share_of(range(validation.size), comm.rank, comm.world_size)))
        )
        model, step = self._program(program)
        predict = tf.function(lambda ids, numbers: model.logits(model.look_up(ids), numbers), autograph=False)
        for number, batch in enumerate(self._batches, 1):
            step(*batch)
            if number == 1:
                first_step_at = time.time()
            if number % (self._job.train.evaluate_every_steps or 1) == 0:
                sketch = AucSketch()
                sketch.add(predict(held.ids, held.numbers).numpy(), held.labels, held.weights)
                if (sketch.over_ranks(comm).auc() or 0) >= auc:
                    return {"first_step_at": first_step_at, "reached_at": time.time(), "step": number}
        return {}

    def _program(self, name: str) -> tuple[Any, Callable[..., Any]]:
        import tensorflow as tf

        from benchmarks.speed import rival_softmax, rivals

        model, spec = rivals.Model(self._job, self._data), self._job.model
        if isinstance(spec, DssmSpec) and spec.negative_sampling:
            shares, log_q = rival_softmax.item_statistics(spec, self._data)
        if name == "checked":
            tf.debugging.enable_check_numerics()
        build = {
            "stock": rivals.stock,
            "tuned": rivals.tuned,
            "checked": rivals.tuned,
            "gathered": lambda model: rival_softmax.gathered(model, log_q, distinct=False),
            "gathered-distinct": lambda model: rival_softmax.gathered(model, log_q, distinct=True),
            "tfrs": lambda model: rival_softmax.recommenders(model, spec, shares),
            "distinct": lambda model: rivals.expert(model, xla=False, distinct=True),
            "merged": lambda model: rivals.expert(model, xla=False),
            "xla": lambda model: rivals.expert(model, xla=True),
            "mirrored": lambda model: rivals.mirrored(model, _STRATEGIES[0]),
        }
        return model, build[name](model)

    def _products(self) -> Callable[..., float]:
        """The three products of each layer: its output, and the gradients of its input and its matrix."""
        spec, features, layers = self._job.model, self._data.layout.features, []
        assert isinstance(spec, DssmSpec)
        for tower in (spec.user, spec.item):
            widths = [sum(math.prod(features[name].shape) for name in tower), *spec.layers]
            for before, after in itertools.pairwise(widths):
                shapes = (self._rows_a_rank, before), (before, after), (self._rows_a_rank, after)
                layers.append([np.ones(shape, np.float32) for shape in shapes * 2])

        def multiply(*batch: Any) -> float:
            for inputs, matrix, of_outputs, of_inputs, of_matrix, outputs in layers:
                np.matmul(inputs, matrix, out=outputs)
                np.matmul(of_outputs, matrix.T, out=of_inputs)
                np.matmul(inputs.T, of_outputs, out=of_matrix)
            return 0.0

        return multiply


_STRATEGIES: list[Any] = []


def _join_strategy(comm: Engine) -> None:
    import tensorflow as tf

    with socket.create_server(("127.0.0.1", 0)) as free:
        workers = comm.all_gather_object(f"127.0.0.1:{free.getsockname()[1]}")
    task = {"type": "worker", "index": comm.rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    _STRATEGIES.append(tf.distribute.MultiWorkerMirroredStrategy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("output", type=Path, help="the journal, or with --until-auc the result")
    parser.add_argument("program")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--until-auc", type=float)
    options = parser.parse_args()

    end_with_parent()
    # Before Evenkeel's engine would ask for less: Horovod calls MPI from its own thread.
    from mpi4py import MPI  # noqa: F401

    comm = MpiEngine()
    claim_cores(comm)
    if options.program == "tfrs":
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
    elif options.program == "mirrored":
        _join_strategy(comm)
    elif options.program != "limit":
        os.environ.setdefault("HOROVOD_CYCLE_TIME", _CYCLE_MILLISECONDS)
        import horovod.tensorflow as hvd

        hvd.init()
    rival = Rival(load_job(options.job, options.set), comm)
    if not options.until_auc:
        rival.run(options.program, options.output)
    found = rival.time_to(options.program, options.until_auc)
    if comm.rank == 0:
        options.output.write_text(json.dumps(found))
    comm.all_gather_object(None)
    # TensorFlow takes seconds to leave. The caller goes by the result, not by mpirun's exit status.
    os._exit(0)


if __name__ == "__main__":
    main()
