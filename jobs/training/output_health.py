"""Measures a step's outputs for the guard: the model's, and those of each of its tasks."""

import math
from collections.abc import Mapping

import numpy as np

from evenkeel.jobs.models.batches import Batch
from evenkeel.jobs.models.bundle import TaskOutput
from evenkeel.jobs.training.output_kernels import expected_log_loss, output_stats
from evenkeel.monitor import Health
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.health.collapse import MIN_SPREAD
from evenkeel.monitor.health.step_stats import MIN_ROWS_FOR_SPREAD


def measure_outputs(
    kind: TaskOutput, outputs: Array, labels: Array, weights: Array, batch: Batch, live: int
) -> Health:
    """Return the health numbers that follow from the outputs. The batch's first `live` rows are no padding."""
    nonfinite, outside, spread, weight, positives = output_stats(outputs, labels, weights)
    are_logits, spread = kind.output != "probability", spread / kind.unit
    # Equal rows must get equal outputs, as the windows of a text that repeats do.
    has_spread = live >= MIN_ROWS_FOR_SPREAD and (spread >= MIN_SPREAD or not batch.rows_are_alike(live))
    expected = weight if kind.is_normalized else math.nan
    if kind.is_log_loss:
        expected = expected_log_loss(outputs, weights, are_logits)
    return Health(
        weight=weight,
        rows=live,
        nonfinite_predictions=nonfinite,
        predictions_out_of_range=0 if are_logits else outside,
        prediction_spread=spread if has_spread else math.inf,
        positives=positives if kind.is_log_loss else math.nan,
        expected_loss=expected,
    )


def measure_tasks(
    tasks: Mapping[str, TaskOutput], results: Array, batch: Batch, live: int
) -> dict[str, Health]:
    """Return each task's health, in which only the rows that it learns from have weight."""
    healths = {}
    for (name, kind), outputs, losses, labels in zip(tasks.items(), *results, strict=True):
        has_label = ~np.isnan(labels)
        weights = batch.weights * has_label
        health = measure_outputs(kind, outputs, np.where(has_label, labels, 0), weights, batch, live)
        with np.errstate(all="ignore"):
            healths[name] = health._replace(loss=float(weights @ losses), rows=int(np.count_nonzero(weights)))
    return healths
