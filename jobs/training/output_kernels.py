"""The inner loops that measure a step's outputs."""

import numpy as np

from evenkeel.jobs.kernels import kernel
from evenkeel.monitor.common.arrays import Array

_ONE, _LEAST_PROBABILITY = np.float32(1), np.float32(1e-7)


@kernel
def output_stats(outputs: Array, labels: Array, weights: Array) -> tuple[float, float, float, float, float]:
    """Return the counts of non-finite and out-of-range outputs, their deviation, and the total and positive weight."""
    nonfinite = outside = total = squares = weight = positives = 0.0
    for row in range(len(outputs)):
        output = np.float64(outputs[row])
        nonfinite += not np.isfinite(output)
        outside += output < 0 or output > 1
        total += output - outputs[0]
        squares += (output - outputs[0]) ** 2
        weight += weights[row]
        positives += weights[row] * labels[row]
    variance = squares / len(outputs) - (total / len(outputs)) ** 2
    return nonfinite, outside, np.sqrt(abs(variance)), weight, positives


@kernel
def expected_log_loss(outputs: Array, weights: Array, are_logits: bool) -> float:
    """The weighted sum of log losses to expect, if labels were drawn as the outputs say."""
    mean = 0.0
    for row in range(len(outputs)):
        output = outputs[row]
        if not are_logits:
            output = min(max(output, _LEAST_PROBABILITY), _ONE - _LEAST_PROBABILITY)
            output = np.log(output / (_ONE - output))
        margin = abs(output)
        odds = np.exp(-margin)
        miss = odds / (_ONE + odds)
        mean += weights[row] * (miss * margin + np.log(_ONE + odds))
    return mean
