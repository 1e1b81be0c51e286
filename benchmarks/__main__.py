"""How fast Evenkeel trains with every check on, beside Horovod. docs/design/performance.md has the method."""

import argparse
import json
import os
import platform
import sys
import time
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path

import psutil
from threadpoolctl import threadpool_info

from benchmarks.speed import faults, increments, movielens, overheads, runs, sharding, tables, throughput
from benchmarks.speed.plot import bar_chart
from benchmarks.speed.results import Options, Table
from benchmarks.speed.workload import Workload
from evenkeel.monitor.distributed.engines import horovod_problem

RESULTS_FORMAT = 1
_PLOTTED = [
    text for name, text in throughput.PROGRAMS.items() if name != "limit" and not name.startswith("evenkeel")
]
PARTS = {
    **throughput.CONTESTS,
    "movielens": movielens.time_to_auc,
    "guard": overheads.guard,
    "checkpoints": overheads.checkpoints,
    "increments": increments.increments,
    "start-up": overheads.start_up,
    "rollback": faults.rollback,
    "bad-row": faults.bad_row,
    "tables": tables.ten_times,
    "20-million": tables.twenty_million,
    "sharded": sharding.speed,
    "traffic": sharding.traffic,
}


def main() -> None:
    arguments = _arguments()
    programs = arguments.programs
    if problem := horovod_problem():
        print(f"{problem}, so what needs it is skipped. `evenkeel install-horovod` builds it.\n")
        programs = [name for name in programs if name not in throughput.ON_HOROVOD]
    options = Options(Workload().scaled(arguments.scale), arguments.repeats, arguments.seconds, programs)
    found: dict[str, Table] = {}
    for name in arguments.parts or PARTS:
        print(f"Measuring {name} ...", flush=True)
        started = time.monotonic()
        try:
            found[name] = PARTS[name](options)
        except runs.Failed as error:
            found[name] = Table(name, notes=[f"Not measured: {error}"], failed=True)
        print(f"\n{found[name].markdown()}\n({time.monotonic() - started:.0f} s)\n", flush=True)
        _write(arguments.out, options, found)
    print(f"Results are in {arguments.out}")
    sys.exit(any(table.failed for table in found.values()))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; else all")
    add("--repeats", type=int, default=3, help="repeats of each measurement (3)")
    add("--seconds", type=float, default=3, help="of steady training in each measurement (3)")
    add("--scale", type=float, default=1, help="of the workload's ids and rows; 0.05 for a trial (1)")
    add(
        "--programs",
        type=lambda text: text.split(","),
        default=[*throughput.PROGRAMS],
        metavar="A,B",
        help=f"the rivals to run: {', '.join(throughput.PROGRAMS)}",
    )
    add(
        "--out",
        type=Path,
        default=runs.ROOT / "build" / "benchmarks",
        help="for the results (build/benchmarks)",
    )
    arguments = parser.parse_args()
    for given, known in ((arguments.parts, PARTS), (arguments.programs, throughput.PROGRAMS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"there is no {unknown[0]}; choose from {', '.join(known)}")
    if min(arguments.repeats, arguments.seconds, arguments.scale) <= 0:
        parser.error("--repeats, --seconds and --scale must be above 0")
    return arguments


def _write(folder: Path, options: Options, found: dict[str, Table]) -> None:
    """After each part, so that an interrupted run keeps what it has."""
    folder.mkdir(parents=True, exist_ok=True)
    parts = {name: asdict(table) for name, table in found.items()}
    results = {"format": RESULTS_FORMAT, "machine": _machine(), "options": asdict(options), "parts": parts}
    (folder / "results.json").write_text(json.dumps(results, indent=1))
    (folder / "results.md").write_text(
        "\n".join([f"{_machine()}\n", *(t.markdown() for t in found.values())])
    )
    speedups = {
        table.title: [
            replace(figure, name=figure.name.removeprefix(throughput.RATIO))
            for figure in table.figures
            if figure.name.removeprefix(throughput.RATIO) in _PLOTTED
        ]
        for table in found.values()
    }
    if any(speedups.values()):
        (folder / "throughput.svg").write_text(bar_chart("How many times as fast Evenkeel trains", speedups))


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine()
    )
    kernels = {own["architecture"] for own in threadpool_info() if own["internal_api"] == "openblas"}
    return (
        f"{model}, {len(os.sched_getaffinity(0))} cores, {psutil.virtual_memory().total / 1e9:.0f} GB; "
        f"Python {platform.python_version()}, TensorFlow {metadata.version('tensorflow')}, "
        f"OpenBLAS kernels for {', '.join(sorted(kernels)) or 'an unknown processor'}."
    )


if __name__ == "__main__":
    main()
