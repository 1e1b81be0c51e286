"""The process of one rank. The launcher starts it as `python -m evenkeel.jobs.rank RUN ENGINE [INJECTION...]`."""

import faulthandler
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from evenkeel.jobs.debug.injections import Injection
from evenkeel.jobs.gpus import LocalRank, local_rank, take_gpu, visible_gpus
from evenkeel.jobs.process import claim_cores, end_with_parent
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.loading import as_run_began, load_stored_job, read_identity
from evenkeel.monitor import InputError
from evenkeel.monitor.common import leases
from evenkeel.monitor.common.errors import EXIT_BAD_INPUT, EXIT_STATUS
from evenkeel.monitor.common.garbage_collection import allow_gc_freeze, gc_paused_for_imports
from evenkeel.monitor.common.rank_status import RankStatus
from evenkeel.monitor.common.retries import exists
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import from_rank_zero
from evenkeel.monitor.distributed.engines import Engine, start_engine
from evenkeel.monitor.journal.crashes import report_crash
from evenkeel.monitor.journal.events import Ended, Notice, Publish
from evenkeel.monitor.journal.heartbeats import HeartbeatSender, Position, launched_rank
from evenkeel.monitor.journal.pipe import EventSender

if TYPE_CHECKING:
    from evenkeel.jobs.data.dataset import Dataset

_log = logging.getLogger("evenkeel")


class Rank:
    """Once it is constructed, SIGUSR1 makes all ranks save and stop. Call `join` first."""

    engine: Engine

    def __init__(self) -> None:
        self.status = RankStatus(phase="connecting")
        end_with_parent()
        signal.signal(signal.SIGUSR1, lambda number, frame: self.request_stop())
        faulthandler.enable()
        logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
        _log.setLevel(logging.INFO)

    def join(self, engine: str) -> None:
        """Take a GPU, start the engine and connect to the other ranks. Collective."""
        # The GPU comes first, since a CUDA-aware MPI starts CUDA, and so does Horovod.
        self._gpus, place = visible_gpus(), local_rank()
        self._gpu = take_gpu(self._gpus, place) if self._gpus and place else None
        self.engine = start_engine(engine)
        # MPI connects hosts on first use, so a wrong interface shows only now.
        self._hosts = self.engine.all_gather_object(socket.gethostname())
        if self._gpus and not place:
            # Whatever started the ranks has not told them their places, so only MPI knows.
            host, before = self._hosts[self.engine.rank], self._hosts[: self.engine.rank]
            self._gpu = take_gpu(self._gpus, LocalRank(before.count(host), self._hosts.count(host)))
        self.status.phase = "preparing"

    def train(self, job: Job, folder: RunFolder, publish: Publish, injections: Sequence[Injection]) -> Ended:
        """Run the job. Rank 0 has published how it ended when this returns. Collective."""
        comm = self.engine
        cores = claim_cores(comm)
        _log.info("rank %d of %d, process %d, cores %s", comm.rank, comm.world_size, os.getpid(), cores)
        data = self._prepare_data(job, folder)
        self.status.phase = "starting"
        # Only now: TensorFlow sizes its thread pools when it is imported.
        with gc_paused_for_imports():
            from evenkeel.jobs.debug.fault_injection import trainer_factory
            from evenkeel.jobs.execution.devices import set_up_devices
            from evenkeel.jobs.training.main import train

        notices = set_up_devices(comm, job.cluster, self._gpus, self._gpu)
        for message in notices if comm.rank == 0 else ():
            publish(Notice(message=message))
        make_trainer = trainer_factory(injections, folder)
        ending = train(
            job, data, folder, comm=comm, publish=publish, status=self.status, make_trainer=make_trainer
        )
        if comm.rank == 0:
            publish(ending)
        return ending

    def position(self) -> Position:
        """Return how far this rank is. The heartbeat's thread calls it."""
        status = self.status
        return Position(status.step, status.phase, 0 if status.phase == "connecting" else self.engine.calls)

    def request_stop(self) -> None:
        self.status.request_stop()

    def _prepare_data(self, job: Job, folder: RunFolder) -> "Dataset":
        """Return the data from this host's cache, after checking that all hosts have the same. Collective."""
        from evenkeel.jobs.data.cache.store import Cache
        from evenkeel.jobs.data.dataset import Dataset
        from evenkeel.jobs.data.sources.changes import recorded_files, refuse_changed_files
        from evenkeel.jobs.data.sources.listing import as_recorded
        from evenkeel.jobs.host import consistency, software
        from evenkeel.jobs.host.parent_features import share_parent_features

        comm, host = self.engine, self._hosts[self.engine.rank]
        consistency.require_identical(comm, software.versions(), consistency.SAME_SOFTWARE)
        record = from_rank_zero(comm, lambda: recorded_files(folder))
        job = as_run_began(job, from_rank_zero(comm, lambda: read_identity(folder)))
        cache = Cache(job.data.cache)
        inherited = share_parent_features(comm, folder, cache) if job.train.init_from else None
        try:
            data = Dataset(as_recorded(job, record).inheriting_from(inherited))
        except InputError as error:
            if host == self._hosts[0]:
                raise
            raise InputError(f"rank {comm.rank} ({host}): {error}\n{consistency.SAME_FILES}") from None
        from_rank_zero(comm, lambda: refuse_changed_files(record, data.tables))
        consistency.require_identical(comm, consistency.fingerprint_job(job, data), consistency.SAME_FILES)
        return data


def leave(status: int) -> NoReturn:
    """Exit without waiting for threads, or for ranks that are stuck in a collective: mpirun ends those."""
    sys.stdout.flush()
    sys.stderr.flush()
    leases.release_all()
    os._exit(status)


def main() -> NoReturn:
    allow_gc_freeze()
    sender = EventSender()
    folder, engine, *injections = sys.argv[1:]
    try:
        rank = Rank()
        heartbeats = HeartbeatSender(rank.position, sender.publish)
        rank.join(engine)
        run = RunFolder(Path(folder))
        job = from_rank_zero(rank.engine, lambda: _stored_job(run))
        heartbeats.dump_stacks_after(job.recovery.hang_seconds / 2)
        rank.train(job, run, sender.publish, [Injection.parse(text) for text in injections])
        rank.engine.close()
    except BaseException as error:
        report = report_crash(launched_rank(), error)
        print(report.message, file=sys.stderr, flush=True)
        sender.publish(report)
        leave(EXIT_BAD_INPUT if report.is_input_error else EXIT_STATUS["failed"])
    # The launcher takes the run's exit status from the ending.
    leave(0)


def _stored_job(run: RunFolder) -> Job:
    if not exists(run.job):
        raise InputError(
            f"rank 0 ({socket.gethostname()}) cannot see the run folder {run.path}. "
            "Launch from one of the hosts, or choose a --run-dir that the first host shares."
        )
    return load_stored_job(run.job)


if __name__ == "__main__":
    main()
