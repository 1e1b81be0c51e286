"""Finds labels that no longer belong to their rows. No feature predicts such labels, and no feature is at fault."""

import math
from collections.abc import Sequence

import numpy as np

from evenkeel.jobs.data.findings.columns import Comparison
from evenkeel.jobs.data.findings.statistics import LABEL_AUC, measure_label_auc
from evenkeel.jobs.data.findings.table import ProfiledTable
from evenkeel.jobs.data.findings.wording import Found, describe_files
from evenkeel.monitor.common.arrays import Array

# In standard errors: how far a feature's AUC must be above 0.5 to count, and how far it must fall.
_PREDICTIVE, _FALLEN = 4, 3
_MIN_GAIN, _MAX_KEPT_GAIN = 0.03, 0.25


def blame_labels(table: ProfiledTable, comparison: Comparison, found: Sequence[Found]) -> list[Found]:
    """Return the findings, with one about the label in place of those about features that no longer predict it."""
    lost = [own for own in found if own.statistic is LABEL_AUC and own.kind != "leak"]
    candidates = [own.files for own in lost] or ([] if comparison.is_sample else [table.rows > 0])
    for files in sorted(candidates, key=lambda files: -files.sum()):
        if finding := _find_unrelated_labels(table, comparison, files):
            return [finding, *(own for own in found if not any(own is other for other in lost))]
    return list(found)


def _find_unrelated_labels(table: ProfiledTable, comparison: Comparison, files: Array) -> Found | None:
    """At least two features must have lost their power to predict the label, and none may have kept it."""
    # A target encoding learns less from a smaller file.
    if not table.label or 2 * np.median(table.rows[files]) < np.median(comparison.reference.rows):
        return None
    fallen = []
    for name, reference in comparison.reference.columns.items():
        if table.roles.get(name) != "feature":
            continue
        baseline = table.baseline(reference.profile)
        before, before_error = measure_label_auc(reference.profile, baseline)
        if not before - 0.5 > max(_MIN_GAIN, _PREDICTIVE * before_error):
            continue
        after, error = measure_label_auc(table.pooled(name, files), baseline)
        if after - 0.5 > _MAX_KEPT_GAIN * (before - 0.5) + 2 * error:
            return None
        if before - after > _FALLEN * math.hypot(error, before_error):
            fallen.append((before, after, name))
    if len(fallen) < 2:
        return None
    before, after, name = max(fallen)
    text = (
        f"no feature predicts it {describe_files(table, files)}, so the labels may belong to other rows. "
        f"The AUC of {name} alone is {before:.3f} {comparison.place}, and now {after:.3f}"
    )
    features = tuple(name for name, role in table.roles.items() if role == "feature")
    return Found("distribution", table.label, files, text, also_spoils=features)
