"""Models with several tasks: on MovieLens 100k, and on a generated log with planted crosses."""

import os
import statistics
from pathlib import Path

from benchmarks.quality.recommenders import cut_ratings
from benchmarks.quality.runs import EXAMPLES, tested
from benchmarks.speed.results import Figure, Table
from evenkeel.jobs.examples.clicks import write_csv
from evenkeel.jobs.examples.shop import impressions

_SCORE = "{:.4f}"
_ROWS = {"shop": 200_000, "validation": 200_000, "test": 400_000}
# A purchase is predicted for every impression, so that it is the same task with and without the others.
_SHOP = "data.slices=[]", "model.tasks.buy.given=null"
# Each rival has the settings that did best for it on the validation rows.
_DENSE_ONLY = (
    "model.cross_layers=0",
    "model.layers=[256, 128]",
    "train.epochs=16",
    "train.optimizer.weight_decay=0.1",
)
_BUY_ALONE = "model.tasks={buy: bought}", "train.epochs=12", "train.optimizer.weight_decay=0.5"


def tasks(scratch: Path) -> Table:
    files = cut_ratings(scratch, train=80_000, validation=10_000, test=10_000)
    scores = tested(
        EXAMPLES / "ml100k_tasks.yaml", files["validation"], files["test"], f"data.train={files['train']}"
    )
    figures = [
        Figure("Liked: AUC", [own["liked_auc"] for own in scores], _SCORE, at_least=0.79),
        Figure("The rating: RMSE", [own["rating_rmse"] for own in scores], _SCORE, at_most=0.925),
    ]
    return Table("MovieLens 100k: two tasks", figures)


def crosses(scratch: Path) -> Table:
    for seed, (name, rows) in enumerate(_ROWS.items()):
        write_csv(impressions(rows, seed), scratch / f"{name}.csv")
    os.environ["SHOP"] = str(scratch)

    def aucs(task: str, *settings: str) -> list[float]:
        files = scratch / "validation.csv", scratch / "test.csv"
        scores = tested(EXAMPLES / "shop.yaml", *files, *_SHOP, f"train.best_by={task}_auc", *settings)
        return [own[f"{task}_auc"] for own in scores]

    figures = []
    for name, ours, rival, theirs in (
        ("Click AUC, with cross layers", aucs("click"), "dense layers alone", aucs("click", *_DENSE_ONLY)),
        ("Purchase AUC, learned jointly", aucs("buy"), "learned alone", aucs("buy", *_BUY_ALONE)),
    ):
        gain = statistics.fmean(ours) - statistics.fmean(theirs)
        figures += [
            Figure(name, ours, _SCORE),
            Figure(f"  {rival}", theirs, _SCORE),
            Figure("  the gain", [gain], _SCORE, at_least=0),
        ]
    return Table("A generated log with planted crosses", figures)
