"""What single settings contribute. Each variant changes an example, and is trained once."""

import os
from pathlib import Path

import numpy as np
import pyarrow.csv

from benchmarks.quality.runs import EXAMPLES, run
from benchmarks.speed.results import Figure, Table

_SCORE = "{:.3f}"
_PERIODS = 5


def _measure_variants(example: str, metric: str, variants: dict[str, tuple[str, ...]]) -> list[Figure]:
    """Train the example with each variant's settings, and return the metric at the last step."""
    return [
        Figure(name, [run(EXAMPLES / example, *settings)["metrics"]["validation"][metric]], _SCORE)
        for name, settings in variants.items()
    ]


def regularization(scratch: Path) -> Table:
    """Measure the AUC at the last step of `movielens_liked`, without each of its regularizers."""
    no_per_id, no_decay = "train.optimizer.embedding_l2_per_id=0", "train.optimizer.weight_decay=0"
    variants = {
        "The example": (),
        "Without weight_decay": (no_decay,),
        "Without embedding_l2_per_id": (no_per_id,),
        "Without any regularization": (no_per_id, no_decay, "train.optimizer.embedding_l2=0"),
    }
    figures = _measure_variants("movielens_liked.yaml", "auc", variants)
    return Table("MovieLens latest small: AUC by regularization", figures)


def cold_start(scratch: Path) -> Table:
    """Measure recall@100 at the last step of `ml100k_by_time`, without its settings for new users."""
    no_recency = "data.recency=null"
    variants = {
        "The example": (),
        "Without recency": (no_recency,),
        "Without recency and unknown_rate": (no_recency, "model.user.user.unknown_rate=0"),
    }
    figures = _measure_variants("ml100k_by_time.yaml", "recall_at_100", variants)
    return Table("MovieLens 100k: recall@100 by cold-start setting", figures)


def warm_start(scratch: Path) -> Table:
    """Compare a chain of warm starts with a run on the chain's last period alone, on the period after it."""
    ratings = pyarrow.csv.read_csv(Path(os.environ["MOVIELENS"]) / "ratings.csv").sort_by("timestamp")
    for period, rows in enumerate(np.array_split(np.arange(len(ratings)), _PERIODS), 1):
        pyarrow.csv.write_csv(ratings.take(rows), scratch / f"{period}.csv")

    def auc(period: int, run_dir: Path, *start: str) -> float:
        data = f"data.train={scratch}/{period}.csv", f"data.validation={scratch}/{period + 1}.csv"
        settings = *data, *start, "train.batch_size=256", "train.epochs=1"
        return run(EXAMPLES / "movielens.yaml", *settings, run_dir=run_dir)["metrics"]["validation"]["auc"]

    chain = [auc(1, scratch / "run-1")]
    for period in range(2, _PERIODS):
        chain.append(auc(period, scratch / f"run-{period}", f"train.init_from={scratch}/run-{period - 1}"))
    figures = [
        Figure("A chain of warm starts", [chain[-1]], _SCORE),
        Figure("From scratch", [auc(_PERIODS - 1, scratch / "alone")], _SCORE),
    ]
    return Table("MovieLens latest small: AUC on the latest period", figures)
