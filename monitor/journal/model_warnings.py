"""Warnings about a model that its metrics call for. They change no run's state or exit status."""

import math
import re
from collections.abc import Iterator
from typing import Literal

from evenkeel.monitor.common.metric_names import display_name, merit, sliced_set, task_headlines
from evenkeel.monitor.journal.events import Evaluated, Record, Scores

# A model is far worse if it has lost this share of the best one's value, and noise cannot explain the loss.
_FAR_SHARE, _FAR_STANDARD_ERRORS = 0.05, 2.0
_POOR_R2 = -0.1
_LISTED_METRICS = 3
_BASELINE = re.compile(r"popularity_((?:user_)?(?:recall|ndcg)_at_\d+)")


class ModelWarning(Record):
    kind: Literal["worse_than_best", "not_better_than_popularity", "worse_than_mean"]
    message: str

    def __str__(self) -> str:
        return f"Warning: {self.message}"


def find_warnings(evaluation: Evaluated, best: Evaluated | None) -> list[ModelWarning]:
    """Return what anyone who uses the evaluated model should know. `best` is the run's best evaluation."""
    return [*_compare_with_best(evaluation, best), *compare_with_baselines(evaluation.metrics)]


def compare_with_baselines(metrics: dict[str, Scores]) -> list[ModelWarning]:
    """Return a warning for each whole set on which the model does no better than a baseline that learns nothing."""
    return [
        warning
        for name, values in metrics.items()
        if not sliced_set(name, metrics)
        for warning in (*_compare_with_popularity(name, values), *_compare_with_mean(name, values))
    ]


def _compare_with_best(evaluation: Evaluated, best: Evaluated | None) -> Iterator[ModelWarning]:
    if best is None or best.step >= evaluation.step:
        return
    set_name, scores = next(iter(best.metrics.items()), ("", Scores()))
    name = best.chosen_by or "auc"
    peak, value = scores.get(name), evaluation.metrics.get(set_name, {}).get(name)
    if peak is None or value is None:
        return
    noise = _standard_error(name, (peak + value) / 2, scores)
    if merit(name, peak) - merit(name, value) > max(
        _FAR_SHARE * _scale(name, peak), _FAR_STANDARD_ERRORS * noise
    ):
        yield ModelWarning(
            kind="worse_than_best",
            message=f"the model of step {evaluation.step} is far worse than the best one: its {display_name(name)} on "
            f"{set_name} is {value:.4f}, against {peak:.4f} at step {best.step}. To use the best model, "
            "pass --best. Only a run with train.early_stopping passes it on to a warm start.",
        )


def _scale(name: str, value: float) -> float:
    """Return what a change of the metric is measured against: for an AUC, only what it has gained over chance."""
    last_word = name.rpartition("_")[2]
    if last_word == "calibration":
        return 1.0
    if last_word == "r2":
        return 1 - value
    if _is_roc_auc(name) and name != "domain_auc":
        return abs(value - 0.5)
    return abs(value)


def _is_roc_auc(name: str) -> bool:
    return name.rpartition("_")[2] == "auc" and not f"_{name}".endswith("_pr_auc")


def _standard_error(name: str, value: float, scores: Scores) -> float:
    """Estimate a metric's sampling error from the counts of rows, since the journal has no single rows."""
    tasks = [f"{task}_" for task in task_headlines(scores) if name.startswith(f"{task}_")]
    prefix = max(tasks, key=len, default="")
    rows = scores.get("ranked_rows") or scores.get(f"{prefix}rows") or 1
    positives, negatives = (scores.get(prefix + side) for side in ("positives", "negatives"))
    if positives and negatives:
        if _is_roc_auc(name) and 0 <= value <= 1:
            # Hanley and McNeil's formula (1982).
            of_positives = (positives - 1) * (value / (2 - value) - value**2)
            of_negatives = (negatives - 1) * (2 * value**2 / (1 + value) - value**2)
            return math.sqrt((value * (1 - value) + of_positives + of_negatives) / (positives * negatives))
        if not name.endswith("accuracy") and "ranked_rows" not in scores:
            # The rarer class makes most of the noise.
            rows = min(positives, negatives)
    is_share = (
        merit(name, 1) > merit(name, 0) and 0 <= value <= 1 and not name.endswith(("r2", "calibration"))
    )
    # The first is the most that a mean of values from 0 to 1 can vary. A row's loss varies by about its mean.
    return (math.sqrt(value * (1 - value)) if is_share else _scale(name, value)) / math.sqrt(rows)


def _compare_with_popularity(set_name: str, values: Scores) -> Iterator[ModelWarning]:
    pairs = [
        (found[1], own, baseline)
        for name, baseline in values.items()
        if (found := _BASELINE.fullmatch(name)) and (own := values.get(found[1])) is not None
        # Nothing can beat a perfect value, which any ranking gets if K covers the catalogue.
        if baseline is not None and not math.isclose(min(own, baseline), 1)
    ]
    if lost := [(name, own, baseline) for name, own, baseline in pairs if own <= baseline]:
        figures = [
            f"{display_name(name)} is {own:.4f} against {baseline:.4f}" for name, own, baseline in lost
        ]
        extent = "" if len(lost) == len(pairs) else f" by {len(lost)} of {len(pairs)} metrics"
        yield ModelWarning(
            kind="not_better_than_popularity",
            message=f"on {set_name}, the model does not beat popularity{extent}: "
            f"{', '.join(figures[:_LISTED_METRICS])}. Recommending the most popular items would do as well.",
        )


def _compare_with_mean(set_name: str, values: Scores) -> Iterator[ModelWarning]:
    for task in task_headlines(values):
        if (r2 := values.get(f"{task}_r2") or 0) < _POOR_R2:
            yield ModelWarning(
                kind="worse_than_mean",
                message=f"on {set_name}, the task {task} is worse than predicting the mean (R2 {r2:.3g}). "
                "Check its labels.",
            )
