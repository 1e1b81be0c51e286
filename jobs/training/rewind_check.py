"""Checks a custom model's code against the weights that a rewind goes back to, before the rewind deletes anything.

The launcher runs it as a process of its own, since it never imports TensorFlow. Standard input holds the pickled
arguments of `check_code`. A refusal is sent as a reply.
"""

import pickle
import sys
from contextlib import suppress

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.feed import Feed
from evenkeel.jobs.process import end_with_parent
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.training.custom_model import CustomModel
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.jobs.training.warm_start import WarmStart
from evenkeel.monitor.checkpoints.directory import CheckpointDirectory
from evenkeel.monitor.checkpoints.format import DamagedCheckpoint, read_into
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.rank_status import RankStatus
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import SingleProcess
from evenkeel.monitor.journal.pipe import send_reply


def check_code(job: Job, folder: RunFolder, step: int) -> None:
    """Raise the `InputError` with which the ranks would refuse to go on from that step. The run is only read."""
    data, comm = Dataset(job), SingleProcess()
    warm_start = WarmStart(folder, data.features, comm, RankStatus()) if job.train.init_from else None
    trainer = Trainer(job, data, comm, Feed(data, 0, job.ranks).capacity, warm_start=warm_start)
    if warm_start and step == 0:
        CustomModel(trainer, folder).compare_with_parent(warm_start)
    # The ranks take another checkpoint in place of a damaged one, and step 0 needs none.
    with suppress(DamagedCheckpoint):
        shapes = {name: array.shape for name, array in trainer.arrays().items()}
        read_into(CheckpointDirectory(folder.checkpoints).find(step), {}, shapes)


if __name__ == "__main__":
    end_with_parent()
    try:
        check_code(*pickle.load(sys.stdin.buffer))
    except InputError as error:
        send_reply(str(error))
