"""python -m benchmarks.quality [PART...], with the variables that the examples' job files name."""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.quality import ablations, drafts, others, ranking, recommenders, sparse_logs

PARTS = {
    "liked": (recommenders.liked, ["ML100K"]),
    "retrieval": (recommenders.retrieval, ["ML100K"]),
    "sparse": (sparse_logs.sparse_ratings, ["MOVIELENS"]),
    "by_time": (sparse_logs.by_time, ["ML100K"]),
    "amazon": (sparse_logs.amazon, ["DATA"]),
    "regularization": (ablations.regularization, ["MOVIELENS"]),
    "cold_start": (ablations.cold_start, ["ML100K"]),
    "warm_start": (ablations.warm_start, ["MOVIELENS"]),
    "tasks": (ranking.tasks, ["ML100K"]),
    "crosses": (ranking.crosses, []),
    "questions": (recommenders.questions, ["TRECQA"]),
    "classifiers": (others.classifiers, ["MAGIC", "FACT", "REVIEWS"]),
    "texts": (others.texts, ["TEXT", "PAIRS"]),
    "drafts": (drafts.drafts, ["DATA"]),
}

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"There is no part {unknown.pop()}. The parts are: {', '.join(PARTS)}.")
for name in sys.argv[1:] or PARTS:
    measure, variables = PARTS[name]
    if unset := [variable for variable in variables if variable not in os.environ]:
        print(f"{name} is skipped: set {', '.join(unset)}.\n")
        continue
    with tempfile.TemporaryDirectory() as scratch:
        print(measure(Path(scratch)).markdown(statistics.fmean, "Mean"), flush=True)
