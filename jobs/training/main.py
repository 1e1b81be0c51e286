"""Puts together what one rank needs, and trains."""

from collections.abc import Callable, Sequence
from contextlib import closing

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.feed import Feed
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.debug.fault_injection import FaultInjectingTrainer
from evenkeel.jobs.debug.injections import Injection
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.training.loop import Loop
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.jobs.training.trial_run import TrialRun
from evenkeel.jobs.training.warm_start import WarmStart
from evenkeel.monitor import Guard, RunEnded
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import Communicator, from_rank_zero
from evenkeel.monitor.journal.events import STOPPED_EARLY, Ended, Notice, ParentScored, Publish
from evenkeel.monitor.journal.reader import read_snapshot
from evenkeel.monitor.recovery.policy import RunSize


def train(
    job: Job,
    data: Dataset,
    folder: RunFolder,
    *,
    comm: Communicator,
    publish: Publish,
    injections: Sequence[Injection] = (),
    on_guard: Callable[[Guard], None] = lambda guard: None,
) -> Ended:
    """Collective. Every rank returns the same ending; the caller publishes it, and the journal judges it."""
    from_rank_zero(comm, lambda: Exclusions.load(folder)).apply_to(data)
    feed = Feed(data, comm.rank, comm.world_size)
    trainer = (FaultInjectingTrainer if injections else Trainer)(job, data, comm, feed.capacity)
    if isinstance(trainer, FaultInjectingTrainer):
        trainer.arm(injections, folder.injected)
    size = RunSize(rows=data.order.split.kept, steps=data.last_step)
    guard = Guard(
        folder,
        job,
        trainee=trainer,
        size=size,
        comm=comm,
        publish=publish,
        rehearsal=TrialRun(trainer, feed),
    )
    on_guard(guard)
    if job.train.init_from:
        start = WarmStart(trainer, folder)
        if data.validation and not from_rank_zero(comm, lambda: read_snapshot(folder).state.parent_metrics):
            guard.publish(ParentScored(metrics=start.parents_scores()))
    if trainer.network.runs_as_graph:
        guard.publish(
            Notice(message="XLA cannot compile the model, so it runs as a graph. The rank logs say why.")
        )
    with closing(feed), closing(guard):
        try:
            Loop(trainer, feed, guard).run()
        except RunEnded as ended:
            stopped = ended.state == "stopped"
            return Ended(
                state=ended.state,
                exit_status=ended.exit_status,
                message=str(ended),
                step=guard.step if stopped else guard.step - 1,
                weights_sha256=trainer.weights_sha256() if stopped and comm.rank == 0 else None,
            )
    stopped_early = guard.step <= data.last_step
    return Ended(
        state="finished",
        exit_status=0,
        message=STOPPED_EARLY * stopped_early,
        step=guard.step - 1,
        weights_sha256=trainer.weights_sha256() if comm.rank == 0 else None,
        stopped_early=stopped_early,
    )
