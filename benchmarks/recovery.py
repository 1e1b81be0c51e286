"""What recovery makes of learning rates that are too high, from the start or in a surge, on MovieLens.

    MOVIELENS=path/to/ml-latest-small python -m benchmarks.recovery [rates] [surges]

No figure here is a time, so each run is one rank in this process: more ranks compute the same steps.
"""

import os
import sys
import tempfile
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.debug.injections import Injection
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.process import use_threads
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import DetectorSettings
from evenkeel.monitor.distributed.communicator import SingleProcess
from evenkeel.monitor.journal.run_state import RunState

EXAMPLES = Path(str(files("evenkeel.jobs.examples")))
MOVIELENS = EXAMPLES / "movielens.yaml"
GOOD_RATES = {"adam": 0.002, "adagrad": 0.05, "sgd": 3.0}
TIMES_TOO_HIGH = (10, 30, 100, 1000, 10_000)
UNGUARDED = [f"recovery.detectors.{name}=off" for name in DetectorSettings.model_fields] + [
    "recovery.mode=stop"
]


@dataclass(frozen=True)
class Result:
    state: RunState

    @property
    def auc(self) -> float:
        """One half if the run ended in NaN."""
        if self.state.state != "finished" or not self.state.evaluation:
            return 0.5
        return self.state.evaluation.metrics["validation"]["auc"] or 0.5


def run(job_file: Path, *overrides: str, inject: str | None = None) -> Result:
    from evenkeel.jobs.debug.fault_injection import trainer_factory
    from evenkeel.jobs.training.main import train

    job, state = load_job(job_file, overrides), RunState()
    injections = [Injection.parse(inject)] if inject else []
    with tempfile.TemporaryDirectory() as folder:
        run_folder = RunFolder(Path(folder))
        state.apply(
            train(
                job,
                Dataset(job),
                run_folder,
                comm=SingleProcess(),
                publish=state.apply,
                make_trainer=trainer_factory(injections, run_folder),
            )
        )
    return Result(state)


def optimizer(kind: str, rate: float) -> str:
    return f"train.optimizer={{kind: {kind}, learning_rate: {rate:g}}}"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|" + "---|" * len(cells))


def rates() -> None:
    heading(
        "Optimizer", "Rate", "AUC unguarded", "AUC guarded", "Against the good run", "Settled on", "Rollbacks"
    )
    for kind, good_rate in GOOD_RATES.items():
        good = run(MOVIELENS, optimizer(kind, good_rate))
        row(kind, f"{good_rate:g} (good)", "", f"{good.auc:.4f}", "", "", good.state.count("rollback"))
        for times in TIMES_TOO_HIGH:
            too_high = optimizer(kind, good_rate * times)
            bare, guarded = run(MOVIELENS, too_high, *UNGUARDED), run(MOVIELENS, too_high)
            bare_auc = f"{bare.auc:.4f}" if bare.state.state == "finished" else "NaN"
            gap, settled = f"{guarded.auc - good.auc:+.4f}", f"{guarded.state.learning_rate:.3g}"
            row(
                kind,
                f"{good_rate * times:g}",
                bare_auc,
                f"{guarded.auc:.4f}",
                gap,
                settled,
                guarded.state.count("rollback"),
            )


def surges() -> None:
    heading("Optimizer", "Surge at step", "Caught at step", "Cause", "AUC against the clean run")
    for kind, rate in GOOD_RATES.items():
        clean = run(MOVIELENS, optimizer(kind, rate))
        for step in (30, 120, 250):
            surged = run(MOVIELENS, optimizer(kind, rate), inject=f"lr-surge@{step}")
            steps = ", ".join(str(incident.step) for incident in surged.state.incidents)
            causes = ", ".join(incident.cause for incident in surged.state.incidents)
            row(kind, step, steps, causes, f"{surged.auc - clean.auc:+.4f}")


def main() -> None:
    if "MOVIELENS" not in os.environ:
        sys.exit("Set MOVIELENS to a download of ml-latest-small.")
    use_threads(1)
    parts = {part.__name__: part for part in (rates, surges)}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
