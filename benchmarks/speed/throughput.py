"""Examples a second: Evenkeel beside each of its rivals, for each model."""

import math
import signal
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed import runs
from benchmarks.speed.results import Figure, Options, Table
from benchmarks.speed.workload import ROWS_A_RANK, Workload
from evenkeel.monitor.journal.events import Incident, Steps

PROGRAMS = {
    "tuned": "Tuned Horovod",
    "distinct": "Tuned Horovod, merged rows and distinct items",
    "merged": "Tuned Horovod, merged rows",
    "xla": "Tuned Horovod, merged rows and XLA towers",
    "gathered": "Tuned Horovod, gathered item vectors and an XLA loss",
    "gathered-distinct": "Tuned Horovod, gathered distinct items and an XLA loss",
    "checked": "Tuned Horovod with enable_check_numerics",
    "stock": "Stock Horovod with Keras",
    "mirrored": "MultiWorkerMirroredStrategy",
    "tfrs": "TensorFlow Recommenders",
    "limit": "The towers' matrix products alone",
    "evenkeel-horovod": "Evenkeel on Horovod",
    "evenkeel-alone": "Evenkeel on one rank with both cores",
}
ON_HOROVOD = (
    "tuned",
    "distinct",
    "merged",
    "xla",
    "gathered",
    "gathered-distinct",
    "checked",
    "stock",
    "evenkeel-horovod",
)
RATIO = "Evenkeel against: "

_ROUNDS_A_REPEAT = 4
# A round counts if the rival reached this share of its best round.
_NEAR_ITS_BEST = 0.9
_MOST_LOSS_GAP, _MOST_SHARE_OF_THE_FALL = 0.02, 0.25
# These train on other batches or with another loss, or do not train.
_NOT_COMPARABLE = ("tfrs", "limit", "evenkeel-alone")


@dataclass(frozen=True)
class Contest:
    """Evenkeel and one rival at a time stay up and take turns, one frozen while the other runs.

    So both sides of a ratio are measured within seconds of each other, on a machine whose speed may change as fast.
    """

    title: str
    rivals: Sequence[str]
    settings: Sequence[str] = ()
    rows_a_rank: int = ROWS_A_RANK
    ranks: int = 2
    write_job: Callable[[Workload], Path] = Workload.job

    def __call__(self, options: Options) -> Table:
        job, table = self.write_job(options.workload), Table(self.title)
        with runs.scratch() as folder, runs.evenkeel(job, folder, self._settings(self.ranks)) as ours:
            ours.steady(0.1)
            ours.signal(signal.SIGSTOP)
            for name in (name for name in self.rivals if name in options.programs):
                try:
                    self._compare(ours, name, job, options, table)
                except runs.Failed as error:
                    if name != "mirrored":
                        raise
                    print(error)
                    table.notes.append(f"{PROGRAMS[name]} did not run here.")
            if incidents := ours.events(Incident):
                raise runs.Failed(f"the guard stepped in:\n{incidents[0].message}")
        return table

    def _settings(self, ranks: int) -> list[str]:
        sizes = f"ranks={ranks}", f"train.batch_size={ranks * self.rows_a_rank}"
        return [*self.settings, *sizes, "checkpoint.every_seconds=1e6"]

    def _start(self, name: str, job: Path, folder: Path) -> runs.Run:
        if name == "evenkeel-alone":
            return runs.evenkeel(job, folder, self._settings(1))
        if name == "evenkeel-horovod":
            return runs.evenkeel(job, folder, [*self._settings(self.ranks), "engine=horovod"])
        return runs.rival(name, self.ranks, job, folder, self._settings(self.ranks))

    def _compare(self, ours: runs.Run, name: str, job: Path, options: Options, table: Table) -> None:
        with runs.scratch() as folder, self._start(name, job, folder) as theirs:
            if name.startswith("evenkeel"):
                theirs.steady(0.1)
            theirs.wait_for(lambda: len(theirs.events(Steps)) > 2)
            theirs.signal(signal.SIGSTOP)
            rounds = [
                [runs.rate_of(run.take_turn(options.seconds / 4)) for run in (ours, theirs)]
                for _ in range(_ROUNDS_A_REPEAT * options.repeats)
            ]
        best = max(rate for _, rate in rounds)
        counted = [own for own in rounds if own[1] >= _NEAR_ITS_BEST * best]
        table.figures += [
            Figure(f"{RATIO}{PROGRAMS[name]}", [our_rate / rate for our_rate, rate in counted]),
            Figure(
                f"  in all {len(rounds)} rounds, not only those {len(counted)}", [a / b for a, b in rounds]
            ),
            Figure("  Evenkeel, examples a second", [rate for rate, _ in counted], "{:,.0f}"),
            Figure("  the rival, examples a second", [rate for _, rate in counted], "{:,.0f}"),
        ]
        if name not in _NOT_COMPARABLE:
            _check_learning(ours.events(Steps), theirs.events(Steps), name, table)
        elif name == "tfrs":
            fall = 1 - _loss(theirs.events(Steps)[-1]) / _loss(theirs.events(Steps)[0])
            table.failed |= not fall > 0
            table.notes.append(
                f"`tfrs` keeps repeated items in its softmax, and its loss fell by {fall:.0%}."
            )


def _check_learning(ours: list[Steps], theirs: list[Steps], name: str, table: Table) -> None:
    """Compare rank 0's loss over the last third of the steps that both programs ran on the same batches."""
    last = min(ours[-1].last, theirs[-1].last, runs.RIVAL_BATCHES)
    late = [window for window in ours if last * 2 / 3 < window.last <= last]
    if not late:
        raise runs.Failed(f"`{name}` ran only {last} steps, too few to compare; raise --seconds")
    steps = range(late[0].first, late[-1].last + 1)
    our_loss, their_loss = (_mean_loss(windows, steps) for windows in (ours, theirs))
    gap = abs(their_loss / our_loss - 1) if math.isfinite(their_loss) else math.inf
    fall = 1 - our_loss / _loss(ours[0])
    is_alike = gap <= min(_MOST_LOSS_GAP, _MOST_SHARE_OF_THE_FALL * fall)
    table.failed |= not is_alike
    table.notes.append(
        f"`{name}` {'learns' if is_alike else 'does not learn'} alike: up to step {steps[-1]}, its loss is within "
        f"{gap:.2%} of Evenkeel's, which has fallen by {fall:.0%}."
    )


def _mean_loss(windows: list[Steps], steps: range) -> float:
    return statistics.fmean(
        _loss(own) for own in windows for step in range(own.first, own.last + 1) if step in steps
    )


def _loss(window: Steps) -> float:
    return math.nan if window.loss_mean[0] is None else window.loss_mean[0]


CONTESTS = {
    "reference": Contest("Logistic loss", ("tuned", "distinct", "xla", "limit", "evenkeel-alone")),
    "softmax": Contest(
        "In-batch softmax", ("gathered", "gathered-distinct"), write_job=Workload.job_for_retrieval
    ),
    "dropout": Contest(
        "Dropout and layer norm", ("tuned", "distinct", "xla"), ("model.dropout=0.1", "model.layer_norm=true")
    ),
    "ranker": Contest("Ranker", ("tuned", "merged", "xla"), write_job=Workload.job_for_ranking),
    "large-ranker": Contest(
        "Ranker with larger experts",
        ("tuned", "merged", "xla"),
        ("model.layers=[256, 128]", "model.task_layers=[64]"),
        write_job=Workload.job_for_ranking,
    ),
    "tfrs": Contest(
        "In-batch softmax, on one rank", ("tfrs",), ranks=1, write_job=Workload.job_for_retrieval
    ),
    "small-batch": Contest("Logistic loss, 128 rows a rank", ("tuned", "distinct"), rows_a_rank=128),
    "others": Contest("Logistic loss, other programs", ("checked", "stock", "mirrored", "evenkeel-horovod")),
}
