"""The entry point of training: builds a rank's trainer, guard and loop, and runs them."""

from collections.abc import Callable
from contextlib import closing

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.feed import Feed
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.host.memory import TablePlan, gather_hosts
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.training.additions import check_additions
from evenkeel.jobs.training.custom_model import CustomModel, with_launch_code
from evenkeel.jobs.training.loop import Loop
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.jobs.training.trial_run import TrialRun
from evenkeel.jobs.training.validation import Validator
from evenkeel.jobs.training.warm_start import WarmStart
from evenkeel.monitor import Guard, RunEnded
from evenkeel.monitor.common.rank_status import RankStatus
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import Communicator, from_rank_zero
from evenkeel.monitor.journal.events import STOPPED_EARLY, Ended, Notice, Publish
from evenkeel.monitor.journal.reader import read_snapshot
from evenkeel.monitor.recovery.policy import RunSize


def train(
    job: Job,
    data: Dataset,
    folder: RunFolder,
    *,
    comm: Communicator,
    publish: Publish,
    status: RankStatus | None = None,
    make_trainer: Callable[..., Trainer] = Trainer,
) -> Ended:
    """Train until the run ends, and return how it ended, for the caller to publish. Collective."""
    status = status or RankStatus()
    from_rank_zero(comm, lambda: Exclusions.load(folder)).apply_to(data)
    feed = Feed(data, comm.rank, comm.world_size)
    warm_start = WarmStart(folder, data.features, comm, status) if job.train.init_from else None
    plan = TablePlan(data.layout, job, comm.world_size, gather_hosts(comm))
    plan.check_fits()
    job = with_launch_code(job, folder, data.last_step, comm)
    trainer = make_trainer(job, data, comm, feed.capacity, warm_start=warm_start, sharded=plan.sharded)
    comm = trainer.comm
    custom = CustomModel(trainer, folder) if trainer.network.bundle.code else None
    if custom:
        custom.store_code()
    size = RunSize(rows=data.order.split.kept, steps=data.last_step)
    guard = Guard(
        folder,
        job,
        train_state=trainer,
        size=size,
        comm=comm,
        publish=publish,
        trials=TrialRun(trainer, feed),
        status=status,
        tables=trainer.embeddings.tables,
        tasks=trainer.tasks,
        describe_model=custom.describe if custom else None,
    )
    if choice := plan.describe_choice():
        guard.publish(Notice(message=choice))
    guard.publish(trainer.network.describe_path())
    status.phase = "training"
    validator = Validator(trainer, guard, status)
    if warm_start:
        is_evaluated = from_rank_zero(comm, lambda: bool(read_snapshot(folder).state.parent_metrics))
        if not is_evaluated:
            check_additions(trainer, warm_start)
        # At every launch, since a rewind can go back to the parent's weights with other code.
        if change := custom and custom.check_parent(warm_start):
            guard.publish(Notice(message=change))
        if data.validation and (change or not is_evaluated):
            validator.evaluate_parent(warm_start.new_tasks)
    with closing(feed), closing(guard):
        try:
            guard.start()
            if custom and (notice := custom.check_resume(guard.step - 1)):
                guard.publish(Notice(message=notice))
            Loop(trainer, feed, guard, validator).run()
        except RunEnded as ended:
            stopped = ended.state == "stopped"
            return Ended(
                state=ended.state,
                exit_status=ended.exit_status,
                message=str(ended),
                step=ended.step if stopped else guard.step - 1,
                weights_sha256=_hash_weights(trainer, status) if stopped else None,
            )
    stopped_early = guard.step <= data.last_step
    return Ended(
        state="finished",
        exit_status=0,
        message=STOPPED_EARLY if stopped_early else "",
        step=guard.step - 1,
        weights_sha256=_hash_weights(trainer, status),
        stopped_early=stopped_early,
    )


def _hash_weights(trainer: Trainer, status: RankStatus) -> str | None:
    with status.in_phase("saving"):
        return trainer.weights_sha256()
