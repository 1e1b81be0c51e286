"""Finds a value that stands for a missing one, such as -999, or 0 where cells used to be empty."""

import numpy as np

from evenkeel.jobs.data.profiles.numbers import Numbers

# Fewer values are codes or small counts, and those get a new one now and then.
_MIN_DISTINCT = 10
# In typical steps between the usual values.
_GAP = 5
LARGEST_CALENDAR_STEP = 52


def find_placeholder(numbers: Numbers, usual: Numbers) -> tuple[float, float] | None:
    """Return a repeated value that lies apart from the usual range, and its share of the values.

    It must be most of the values outside that range, because a distribution that shifts leaves it with many.
    """
    if numbers.low >= usual.low and numbers.high <= usual.high:
        return None
    steps = np.diff(np.unique(usual.quantiles))
    if len(steps) + 1 < _MIN_DISTINCT:
        return None
    values, counts = np.unique(numbers.quantiles, return_counts=True)
    rows = counts * (numbers.count - numbers.zeros) / max(len(numbers.quantiles), 1)
    values, counts, rows = (
        np.append(values, 0),
        np.append(counts, numbers.zeros),
        np.append(rows, numbers.zeros),
    )
    rows[(values >= usual.low) & (values <= usual.high)] = 0
    top = int(rows.argmax())
    if counts[top] < 2 or 2 * rows[top] <= rows.sum():
        return None
    value = float(values[top])
    gap = max(usual.low - value, value - usual.high)
    has_new_sign = value <= 0 <= usual.low
    is_far = gap > max(usual.high - usual.low, LARGEST_CALENDAR_STEP if value.is_integer() else 0)
    if gap > _GAP * np.median(steps) and (has_new_sign or is_far):
        return value, float(rows[top]) / numbers.count
    return None
