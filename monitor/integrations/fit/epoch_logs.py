"""Joins the ranks' logs of an epoch, so that the callbacks of all ranks see the same numbers and decide alike."""

import math
from typing import Any, NamedTuple

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.integrations.keras_api import assign_all, metric_variables

Logs = dict[str, Any]


class RankLogs(NamedTuple):
    """What one rank measured in training or in validation."""

    logs: Logs
    rows: int
    state: list[Array]
    """The values of the metrics' variables."""
    of_metrics: list[str]
    """The keys of the logs that hold a metric's result. Any other is a value that the step returned."""

    @classmethod
    def capture(cls, model: Any, logs: Logs, rows: int) -> "RankLogs":
        logs, results = to_plain(logs), to_plain(model.get_metrics_result())
        same = [
            key for key in logs if key in results and np.allclose(logs[key], results[key], equal_nan=True)
        ]
        return cls(logs, rows, [variable.numpy() for variable in metric_variables([model])], same)


def join_logs(model: Any, by_rank: list[RankLogs | None]) -> Logs:
    """Return the logs of all ranks' rows together.

    Metrics are computed from the sums of their variables, as under `tf.distribute`: the AUC of all rows is not the
    mean of the ranks'. Any other value is averaged by rows.
    """
    present = [own for own in by_rank if own]
    scored = [own for own in present if own.rows]
    if len(scored) < 2:
        return scored[0].logs if scored else {key: math.nan for own in present for key in own.logs}
    results, variables = {}, metric_variables([model])
    if all(len(own.state) == len(variables) for own in scored):
        mine = [variable.read_value() for variable in variables]
        assign_all(variables, (sum(values) for values in zip(*(own.state for own in scored), strict=True)))
        results = to_plain(model.get_metrics_result())
        assign_all(variables, mine)
    weights = [own.rows for own in scored]
    return {
        key: results[key]
        if key in results and all(key in own.of_metrics for own in scored)
        else np.average([own.logs[key] for own in scored], axis=0, weights=weights).tolist()
        for key in scored[0].logs
        if all(key in own.logs for own in scored)
    }


def to_plain(logs: Logs) -> Logs:
    """Return the logs that are numbers or arrays of them as JSON values, and flat, as Keras makes them."""
    plain: Logs = {}
    for key, value in logs.items():
        if isinstance(value, dict):
            plain |= to_plain(value)
        elif (array := np.asarray(value)).dtype.kind in "fiub":
            plain[str(key)] = array.tolist()
    return plain
