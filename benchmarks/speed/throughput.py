"""Examples a second: Evenkeel beside its rivals."""

import math
import statistics
from collections import defaultdict

from benchmarks.speed import runs
from benchmarks.speed.results import Figure, Options, Table, ratios
from benchmarks.speed.workload import ROWS_A_RANK
from evenkeel.monitor.journal.events import Incident, Steps

PROGRAMS = {
    "evenkeel": "Evenkeel, guarded",
    "evenkeel-horovod": "Evenkeel on Horovod, guarded",
    "evenkeel-alone": "Evenkeel on one rank, guarded",
    "distinct": "Tuned Horovod, merged rows and distinct items",
    "xla": "Tuned Horovod, merged rows and XLA towers",
    "merged": "Tuned Horovod, merged rows",
    "tuned": "Tuned Horovod",
    "checked": "Tuned Horovod with enable_check_numerics",
    "stock": "Stock Horovod with Keras",
    "mirrored": "MultiWorkerMirroredStrategy",
    "limit": "The towers' matrix products alone",
}
ON_HOROVOD = ("distinct", "xla", "merged", "tuned", "checked", "stock")
_TUNED = ("distinct", "xla", "merged", "tuned")
_SMALL_BATCH = 128
_MOST_LOSS_GAP, _MOST_SHARE_OF_THE_FALL = 0.02, 0.25


def reference(options: Options) -> Table:
    return _Contest(options, ROWS_A_RANK, options.programs).table(has_targets=True)


def small_batch(options: Options) -> Table:
    left_out = ("evenkeel-alone", "mirrored", "stock")
    return _Contest(
        options, _SMALL_BATCH, [name for name in options.programs if name not in left_out]
    ).table()


class _Contest:
    """Each round runs every program once, and every other round runs them backwards."""

    def __init__(self, options: Options, rows_a_rank: int, programs: list[str]) -> None:
        self._job, self._seconds, self._rows_a_rank = options.workload.job(), options.seconds, rows_a_rank
        self._rates: dict[str, list[float]] = defaultdict(list)
        self._losses: dict[str, list[float]] = {}
        self._windows: dict[str, list[Steps]] = {}
        self._notes: list[str] = []
        starts = [[name] for name in programs if name.startswith("evenkeel") or name == "mirrored"]
        starts.insert(1, [name for name in programs if name in (*ON_HOROVOD, "limit")])
        for number in range(options.repeats):
            direction = -1 if number % 2 else 1
            for names in [names for names in starts if names][::direction]:
                if names[0].startswith("evenkeel"):
                    self._run_evenkeel(names[0])
                elif not self._run_rivals(names[::direction]):
                    starts.remove(names)

    def table(self, *, has_targets: bool = False) -> Table:
        rates = self._rates
        table = Table(f"Examples a second, {self._rows_a_rank:,} rows a rank", notes=self._notes)
        table.figures = [
            Figure(text, rates[name], "{:,.0f}") for name, text in PROGRAMS.items() if name in rates
        ]
        fastest = max(
            (n for n in _TUNED if n in rates), key=lambda n: statistics.median(rates[n]), default="tuned"
        )
        rivals = {fastest: "the fastest tuned Horovod", "tuned": "tuned Horovod"}
        comparisons = [
            *(("evenkeel", name, f"Evenkeel against {text}", 2.0) for name, text in rivals.items()),
            *(
                ("evenkeel-horovod", name, f"Evenkeel on Horovod against {text}", 1.0)
                for name, text in rivals.items()
            ),
            ("evenkeel", "limit", "Evenkeel's share of the matrix-product limit", None),
            ("evenkeel", "evenkeel-alone", "Two ranks against one", None),
        ]
        for above, below, text, target in comparisons:
            if above in rates and below in rates:
                samples = ratios(rates[above], rates[below])
                table.figures.append(Figure(text, samples, at_least=target if has_targets else None))
        self._check_learning(table)
        return table

    def _run_evenkeel(self, name: str) -> None:
        ranks = 1 if name == "evenkeel-alone" else 2
        settings = [f"ranks={ranks}", f"train.batch_size={ranks * self._rows_a_rank}"]
        settings.append(f"engine={'horovod' if name == 'evenkeel-horovod' else 'mpi'}")
        with runs.scratch() as folder, runs.evenkeel(self._job, folder, settings) as run:
            self._rates[name].append(runs.rate_of(run.steady(self._seconds)))
            if incidents := run.events(Incident):
                raise runs.Failed(f"the guard stepped in:\n{incidents[0].message}")
            if ranks == 2:
                self._windows[name] = run.events(Steps)

    def _run_rivals(self, names: list[str]) -> bool:
        settings = [f"train.batch_size={2 * self._rows_a_rank}"]
        try:
            found = runs.rivals(self._job, names, settings, "--seconds", self._seconds)
        except runs.Failed as error:
            if names != ["mirrored"]:
                raise
            print(error)
            self._notes.append(f"{PROGRAMS['mirrored']} did not run here.")
            return False
        for name, result in found.items():
            self._rates[name].append(result["rate"])
            if result["losses"]:
                self._losses[name] = result["losses"]
        return True

    def _check_learning(self, table: Table) -> None:
        """Each rival's loss over the last third of its steps, against Evenkeel's over the same steps."""
        gaps, falls = [], []
        for windows in self._windows.values():
            for losses in self._losses.values():
                shared = [window for window in windows if window.last <= len(losses)]
                late = [window for window in shared if window.last > shared[-1].last * 2 / 3]
                theirs = statistics.fmean(losses[late[0].first - 1 : late[-1].last])
                ours = statistics.fmean(map(runs.loss_of, late), [*map(runs.steps_in, late)])
                gaps.append(abs(theirs / ours - 1) if math.isfinite(theirs) else math.inf)
                falls.append(1 - ours / runs.loss_of(windows[0]))
        if gaps:
            allowed = (min(_MOST_LOSS_GAP, _MOST_SHARE_OF_THE_FALL * fall) for fall in falls)
            table.failed = any(gap > most for gap, most in zip(gaps, allowed, strict=True))
            table.notes.append(
                f"They {'do not learn' if table.failed else 'learn'} alike: over the same steps, every program's "
                f"loss is within {max(gaps):.2%} of Evenkeel's, which by then has fallen by "
                f"at least {min(falls):.0%}."
            )
