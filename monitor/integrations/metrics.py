"""The AUC and log loss of a script's predictions, over all ranks."""

from typing import Any

import numpy as np

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.auc import AucSketch
from evenkeel.monitor.journal.events import Evaluated, Scores

_MIN_PROBABILITY = 1e-7


def evaluate(comm: Communicator, step: int, name: str, labels: Any, probabilities: Any) -> Evaluated:
    """Return the metrics. Rows whose prediction is not finite count only in `left_out_rows`. Collective."""
    labels, scores = (np.asarray(values, np.float64).reshape(-1) for values in (labels, probabilities))
    if len(labels) != len(scores):
        raise InputError(f"guard.score got {len(labels)} labels and {len(scores)} probabilities.")
    is_finite = np.isfinite(scores)
    labels, scores = labels[is_finite], scores[is_finite]
    if not np.isin(labels, (0, 1)).all() or ((scores < 0) | (scores > 1)).any():
        raise InputError(
            "guard.score needs labels of 0 and 1, and probabilities from 0 to 1. Put logits through a sigmoid."
        )
    sketch = AucSketch()
    sketch.add(scores, labels, np.ones(len(labels)))
    ranking = sketch.over_ranks(comm)
    loss = -np.log(np.maximum(np.where(labels > 0, scores, 1 - scores), _MIN_PROBABILITY)).sum()
    mine = loss, len(labels), labels.sum(), (~is_finite).sum()
    loss, rows, positives, left_out = np.sum(comm.all_gather_object(mine), axis=0).tolist()
    found: Scores = {"auc": ranking.auc(), "logloss": loss / rows if rows else None, "rows": rows}
    found |= {"positives": positives, "negatives": rows - positives, "left_out_rows": left_out}
    curve = ranking.curve(ranking.scores)
    return Evaluated(step=step, metrics={name: found}, curves={name: curve} if curve else {})
