"""One rank of Evenkeel's own trainer in a bare loop, under mpirun: no guard, AUC, checkpoints or launcher.

python -m benchmarks.speed.bare_rank JOB RUN, where rank 0 notes in RUN/events.jsonl how long its steps take.
"""

import itertools
import sys
import time
from pathlib import Path
from typing import Any

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.feed import Feed
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.process import claim_cores, end_with_parent
from evenkeel.monitor import Guard, Health
from evenkeel.monitor.distributed.engines import start_engine
from evenkeel.monitor.journal.events import Steps

_WINDOW_STEPS = 10


def main() -> None:
    end_with_parent()
    comm = start_engine("mpi")
    claim_cores(comm)
    from evenkeel.jobs.training.trainer import Trainer

    class UncheckedTrainer(Trainer):
        def measure_health(self, result: Any, batch: Any, live: int) -> Any:
            return Health(weight=live), self.embeddings.gradients(batch.ids, result.embedding_grads)

        def _digest(self) -> int:
            return 0

    assert all(hasattr(Trainer, name) for name in ("measure_health", "_digest")), "the checks have moved"
    job, folder = load_job(Path(sys.argv[1]), []), Path(sys.argv[2])
    data = Dataset(job)
    feed = Feed(data, comm.rank, comm.world_size)
    trainer = UncheckedTrainer(job, data, comm, feed.capacity)
    trainer.reset()
    folder.mkdir(exist_ok=True)
    unused, opened_at = (0.0,) * (Guard.slot_width - len(Health._fields)), time.monotonic()
    for step in itertools.count(1):
        trainer.exchange_gradients((*trainer.compute(step, feed.rows(step)), *unused))
        trainer.update(step, job.train.optimizer.base_learning_rate)
        if step % _WINDOW_STEPS == 0 and comm.rank == 0:
            seconds = time.monotonic() - opened_at
            opened_at += seconds
            with (folder / "events.jsonl").open("a") as journal:
                print(_window(step, seconds).model_dump_json(), file=journal)


def _window(last: int, seconds: float) -> Steps:
    blank: dict[str, Any] = {name: [] for name, field in Steps.model_fields.items() if field.is_required()}
    known = {"first": last - _WINDOW_STEPS + 1, "last": last, "seconds": seconds, "examples": 0}
    return Steps(**blank | known | {"learning_rate": None, "thresholds": {}})


if __name__ == "__main__":
    main()
