"""One rank of the rivals, under mpirun. It times the named programs in turn, and rank 0 writes what it found."""

import argparse
import json
import math
import os
import socket
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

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

_WARM_UP_STEPS, _BLOCK_STEPS, _MOST_BATCHES = 5, 5, 600
# Even the slowest program must get far enough to show that it learns.
_LEAST_STEPS = 12
_CYCLE_MILLISECONDS = "0.1"


class Contest:
    """The rivals get Evenkeel's own batches, already in memory as tensors."""

    def __init__(self, job: Job, comm: Engine) -> None:
        import tensorflow as tf

        self._job, self._comm, self._data = job, comm, Dataset(job)
        feed, self._batches = Feed(self._data, comm.rank, comm.world_size), []
        for step in range(1, min(self._data.last_step, _MOST_BATCHES) + 1):
            rows = feed.rows(step)
            shares = np.zeros(feed.capacity, np.float32)
            shares[: len(rows)] = 1 / self._data.order.rows_in(step)
            rows = rows[np.arange(feed.capacity) % len(rows)]
            self._batches.append([*map(tf.constant, (rows.ids, rows.numbers, rows.labels, shares))])
        self._rows_a_rank = feed.capacity
        feed.close()

    def speed(self, program: str, seconds: float) -> dict[str, Any]:
        if program == "limit":
            return {"rate": self._rate(self._products(), seconds), "losses": []}
        step, losses = self._program(program)[1], []

        def train() -> None:
            losses.append(float(step(*self._batches[len(losses) % len(self._batches)])))

        rate = self._rate(train, seconds)
        return {
            "rate": rate,
            "losses": np.sum(self._comm.all_gather_object(losses), 0)[:_MOST_BATCHES].tolist(),
        }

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

        from benchmarks.speed import rivals

        tf.debugging.disable_check_numerics()
        model = rivals.Model(self._job, self._data)
        if name == "checked":
            tf.debugging.enable_check_numerics()
        build = {
            "stock": rivals.stock,
            "tuned": rivals.tuned,
            "checked": rivals.tuned,
            "merged": lambda model: rivals.expert(model, xla=False),
            "distinct": lambda model: rivals.expert(model, xla=False, distinct=True),
            "xla": lambda model: rivals.expert(model, xla=True),
            "mirrored": lambda model: rivals.mirrored(model, _STRATEGIES[0]),
        }
        return model, build[name](model)

    def _products(self) -> Callable[[], None]:
        """The three products of each layer: its output, and the gradients of its input and its matrix."""
        spec, features, layers = self._job.model, self._data.layout.features, []
        assert isinstance(spec, DssmSpec)
        for tower in (spec.user, spec.item):
            widths = [sum(math.prod(features[name].shape) for name in tower), *spec.layers]
            for before, after in pairwise(widths):
                shapes = (self._rows_a_rank, before), (before, after), (self._rows_a_rank, after)
                layers.append([np.ones(shape, np.float32) for shape in shapes * 2])

        def multiply() -> None:
            for inputs, matrix, of_outputs, of_inputs, of_matrix, outputs in layers:
                np.matmul(inputs, matrix, out=outputs)
                np.matmul(of_outputs, matrix.T, out=of_inputs)
                np.matmul(inputs.T, of_outputs, out=of_matrix)

        return multiply

    def _rate(self, step: Callable[[], None], seconds: float) -> float:
        for _ in range(_WARM_UP_STEPS):
            step()
        self._comm.all_gather_object(None)
        steps, block, elapsed, started = 0, _BLOCK_STEPS, 0.0, time.perf_counter()
        while elapsed < seconds or steps < _LEAST_STEPS:
            for _ in range(block):
                step()
            steps += block
            elapsed = max(self._comm.all_gather_object(time.perf_counter() - started))
            block = max(_BLOCK_STEPS, round((seconds - elapsed) * steps / elapsed))
        return steps * self._job.train.batch_size / elapsed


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
    parser.add_argument("result", type=Path)
    parser.add_argument("programs", nargs="+")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--until-auc", type=float)
    options = parser.parse_args()

    end_with_parent()
    # Before Evenkeel's engine would ask for less: Horovod calls MPI from its own thread.
    from mpi4py import MPI  # noqa: F401

    comm = MpiEngine()
    claim_cores(comm)
    if "mirrored" in options.programs:
        _join_strategy(comm)
    contest, found = Contest(load_job(options.job, options.set), comm), {}
    # The limit comes first, while Horovod's thread takes nothing from it.
    for program in sorted(options.programs, key=lambda name: name != "limit"):
        if program not in ("limit", "mirrored"):
            os.environ.setdefault("HOROVOD_CYCLE_TIME", _CYCLE_MILLISECONDS)
            import horovod.tensorflow as hvd

            hvd.init()
        if options.until_auc:
            found[program] = contest.time_to(program, options.until_auc)
        else:
            found[program] = contest.speed(program, options.seconds)
    if comm.rank == 0:
        options.result.write_text(json.dumps(found))
    comm.all_gather_object(None)
    # TensorFlow takes seconds to leave. The caller goes by the result, not by mpirun's exit status.
    os._exit(0)


if __name__ == "__main__":
    main()
