"""Trainers in this process, alone or on threads that stand for ranks."""

import io
import threading
from unittest import mock

import numpy as np

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.feed import Feed
from evenkeel.jobs.debug.fault_injection import trainer_factory
from evenkeel.jobs.debug.injections import Injection
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.models.batches import NO_KEYS
from evenkeel.jobs.training.main import train
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.launcher.console.progress import Terminal
from evenkeel.launcher.runs.open import JobRunOpener
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import SingleProcess
from evenkeel.monitor.journal.reader import read_state
from support.thread_ranks import on_ranks


def fresh_trainer(job_file, *overrides, ranks=1):
    job = load_job(job_file, overrides)
    data = Dataset(job)
    trainer = Trainer(job, data, SingleProcess(), Feed(data, 0, ranks).capacity)
    trainer.reset()
    return trainer


def rows_of_step(trainer, step, rank=0, ranks=1):
    return trainer.data.train.read(trainer.data.order.shares(range(step, step + 1), rank, ranks)[0])


def _add_up(parts):
    """Takes each rank's health, dense gradient and table gradients."""
    loss, weight, dense, tables = 0.0, 0.0, 0.0, {}
    for health, dense_grads, sparse in parts:
        loss, weight, dense = loss + health.loss, weight + health.weight, dense + dense_grads
        for table, gradient in enumerate(sparse):
            for row, values in zip(gradient.rows.tolist(), gradient.sums, strict=True):
                tables[table, row] = tables.get((table, row), 0) + values
    return loss, weight, dense, tables


def summed_over(trainer, ranks, step=1, quarantined=NO_KEYS):
    """A step's loss, weight, dense gradient and table gradients, from batches that need no other rank."""

    def parts():
        for rank in range(ranks):
            if len(rows := rows_of_step(trainer, step, rank, ranks).without(quarantined)):
                batch = trainer.batcher.batch(step, rows, quarantined)
                result = trainer.forward_backward(step, batch)
                health, sparse = trainer.measure_health(result, batch, len(rows))
                yield health, result.dense_grads, sparse

    return _add_up(parts())


def summed_step(job_file, overrides, ranks, step, quarantined):
    """The same, from ranks that run the step together as in training."""

    def work(trainer):
        rows = rows_of_step(trainer, step, trainer.comm.rank, ranks).without(quarantined)
        return trainer.compute(step, rows, quarantined), trainer._exchange.dense, trainer._sparse

    return _add_up(on_trainers(job_file, overrides, ranks, work))


def on_trainers(job_file, overrides, ranks, work):
    job = load_job(job_file, overrides)
    data = Dataset(job)

    def build_and_work(comm):
        trainer = Trainer(job, data, comm, Feed(data, 0, ranks).capacity)
        trainer.reset()
        return work(trainer)

    with _building_one_at_a_time():
        return on_ranks(ranks, build_and_work)


def _building_one_at_a_time():
    lock, build = threading.Lock(), Trainer.__init__

    def build_alone(*arguments, **options):
        # Keras draws first weights from one global seed.
        with lock:
            build(*arguments, **options)

    return mock.patch.object(Trainer, "__init__", build_alone)


def assert_same_step(one, many):
    np.testing.assert_allclose(many[:2], one[:2], rtol=1e-5)
    np.testing.assert_allclose(many[2], one[2], rtol=1e-3, atol=1e-3)
    assert many[3].keys() == one[3].keys()
    for key, values in one[3].items():
        np.testing.assert_allclose(many[3][key], values, rtol=1e-3, atol=1e-3)


def train_on_threads(job_file, run_dir, *overrides, ranks=2, inject=()):
    job, folder = (
        load_job(job_file, ["metrics.tensorboard=false", *overrides, f"ranks={ranks}"]),
        RunFolder(run_dir),
    )
    make_trainer = trainer_factory([Injection.parse(text) for text in inject], folder)
    with (
        _building_one_at_a_time(),
        JobRunOpener(job, Dataset(job), folder, Terminal(io.StringIO())).open() as journal,
    ):
        endings = on_ranks(
            ranks,
            lambda world: train(
                job, Dataset(job), folder, comm=world, publish=journal.publish, make_trainer=make_trainer
            ),
        )
        journal.publish(endings[0])
    return read_state(folder).summary()
