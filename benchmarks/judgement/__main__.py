"""How well the guard judges jobs that it was not tuned on. Even seeds are healthy, and odd ones faulty.

    python -m benchmarks.judgement --seeds 0:40

Develop on seeds below 1000, and keep the others for a report that is run once. EVENKEEL_TEST_DATA names
the folder with ml-latest-small, magic04 and shakespeare; it is ../shared/data unless set.
"""

import argparse
import multiprocessing
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.judgement import datasets
from benchmarks.judgement.cases import is_faulty, kind_of
from benchmarks.judgement.faults import KINDS
from benchmarks.judgement.jobs import FAMILIES
from benchmarks.judgement.report import format_outcome, print_report
from benchmarks.judgement.runs import Options, run_case, start_worker

# TensorFlow never frees what it has compiled.
JOBS_PER_WORKER = 35


def parse_seeds(text: str) -> list[int]:
    seeds = []
    for part in text.split(","):
        first, _, end = part.partition(":")
        seeds += range(int(first), int(end) if end else int(first) + 1)
    return seeds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--seeds", type=parse_seeds, default="0:40", help="seeds and ranges without their end: 0:40,57")
    add("--only", choices=["healthy", "faulty"])
    add("--kinds", nargs="+", choices=[*KINDS, *FAMILIES], metavar="KIND", help="any of %(choices)s")
    add("--workers", type=int, default=1, help="processes, of one thread each")
    add("--results", type=Path, metavar="DIR", help="store each run's summary here, and reuse those it has")
    add(
        "--rerun",
        choices=["guarded", "all", "none"],
        default="guarded",
        help="the stored runs to run again (default: %(default)s)",
    )
    add("--keep", type=Path, metavar="DIR", help="keep each seed's job and runs in DIR/seed-N, replacing it")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    for path in (datasets.MOVIELENS, datasets.MAGIC, datasets.SHAKESPEARE):
        if not path.exists():
            sys.exit(f"{path} is missing. Set EVENKEEL_TEST_DATA to the folder with the real data sets.")
    seeds = [
        seed
        for seed in dict.fromkeys(arguments.seeds)
        if arguments.only in (None, "faulty" if is_faulty(seed) else "healthy")
        and (not arguments.kinds or kind_of(seed) in arguments.kinds)
    ]
    if not seeds:
        sys.exit("None of these seeds passes --only and --kinds. Widen --seeds.")
    if arguments.results:
        arguments.results.mkdir(parents=True, exist_ok=True)
    options = Options(arguments.results, arguments.rerun, arguments.keep and arguments.keep.resolve())
    started, outcomes = time.perf_counter(), []
    context = multiprocessing.get_context("spawn")
    with context.Pool(arguments.workers, start_worker, maxtasksperchild=JOBS_PER_WORKER) as pool:
        for outcome in pool.imap_unordered(partial(run_case, options=options), seeds):
            print(f"{outcome.seconds:5.1f} s  {format_outcome(outcome)}", file=sys.stderr, flush=True)
            outcomes.append(outcome)
    print_report(sorted(outcomes, key=lambda outcome: outcome.seed))
    print(f"\n{len(outcomes)} jobs took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
